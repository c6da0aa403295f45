"""Find a table's header row, and with it the separator or worksheet, from the requested column names."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orthocal.errors import InputError, suggest_name
from orthocal.tables.cells import Row, is_number, is_unit, normalise_text
from orthocal.tables.grids import HEAD_ROW_COUNT, Grid
from orthocal.tables.units import split_unit

_LOOKAHEAD_ROW_COUNT = 8


class MissingColumnError(InputError):
    """A table lacks `column`."""

    column: str


@dataclass(frozen=True)
class Header:
    """Row `index` of `grid`, whose normalised cells are `names`."""

    grid: Grid
    index: int
    names: list[str]

    def is_unnamed(self, column_index: int) -> bool:
        """Return whether the heading at `column_index` is empty, or is pandas's placeholder for an empty one."""
        return bool(re.fullmatch(r"(?:Unnamed: \d+)?", self.names[column_index]))


def _fold_name(name: str) -> str:
    """Remove the letter case and punctuation in which `Height (m)` differs from `height_m`."""
    return re.sub(
        r"[\s_()\[\]#]|(?<!\d)[-./]|[-./](?!\d)", "", unicodedata.normalize("NFKC", name).casefold()
    )


# Pairs of key functions, for a heading and for a requested name, in order of decreasing strictness.
_MATCH_KEYS: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
    (str, normalise_text),
    (lambda heading: split_unit(heading)[0], normalise_text),
    (_fold_name, _fold_name),
    (lambda heading: _fold_name(split_unit(heading)[0]), _fold_name),
]


def match_columns(headings: Sequence[str], requested_names: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the `headings` that match each of `requested_names`, omitting unmatched names.

    Stricter matches are assigned first, so that `T` and `t` remain distinct.
    """
    matches: dict[str, list[int]] = {}
    for get_heading_key, get_name_key in _MATCH_KEYS:
        matched_indices = {index for indices in matches.values() for index in indices}
        indices_by_key: dict[str, list[int]] = {}
        for index, heading in enumerate(headings):
            if heading and index not in matched_indices:
                indices_by_key.setdefault(get_heading_key(heading), []).append(index)
        for name in requested_names:
            if name not in matches and (key := get_name_key(name)) in indices_by_key:
                matches[name] = indices_by_key.pop(key)
        if len(matches) == len(requested_names):
            break
    return matches


def find_header(grids: list[Grid], required: Sequence[str], optional: Sequence[str]) -> Header:
    """Return the row that matches the most requested names, breaking ties by `_score_header`.

    Args:
        grids: the candidate grids of one file.
        required: the column names whose absence raises `MissingColumnError`.
        optional: further column names to match.
    """
    requested_names = [*required, *optional]
    has_numeric_names = any(map(is_number, requested_names))
    candidates = [
        Header(grid, index, [normalise_text(cell) for cell in row])
        for grid in grids
        for index, row in enumerate(grid.head)
        if _is_header_candidate(row, has_numeric_names)
    ]
    if not candidates:
        raise InputError(
            f"has no row of column names in its first {HEAD_ROW_COUNT} rows. Put the names above the numbers."
            if any(normalise_text(cell) for grid in grids for row in grid.head for cell in row)
            else "is empty. Save or export it again."
        )
    match_counts = [len(match_columns(header.names, requested_names)) for header in candidates]
    max_count = max(match_counts)
    candidates = [
        header for header, count in zip(candidates, match_counts, strict=True) if count == max_count
    ]
    best_header = max(candidates, key=_score_header)
    matches = match_columns(best_header.names, requested_names)
    for name in required:
        if name not in matches:
            is_ascii = "".join(best_header.names).isascii()
            error = MissingColumnError(
                f"has no column {name!r}. {suggest_name(name, filter(None, best_header.names[:50]))}"
                + ("" if is_ascii else " If these look garbled, save it as CSV UTF-8.")
            )
            error.column = name
            raise error
    sheets = dict.fromkeys(header.grid.sheet for header in candidates if _score_header(header)[0])
    if requested_names and len(sheets) > 1:
        raise InputError(
            f"has these columns on several sheets: {', '.join(map(repr, sheets))}. Set `sheet` (--sheet)."
        )
    return best_header


def _is_header_candidate(row: Row, has_numeric_names: bool) -> bool:
    cells = [cell for cell in row if str(cell).strip()]
    return bool(cells) and (has_numeric_names or not all(map(is_number, cells)))


def _score_header(header: Header) -> tuple[bool, bool, bool, int]:
    """Return the sort key (numbers follow, no name is numeric, later rows have its width, distinct name count)."""
    names = [name for name in header.names if name]
    later_rows = header.grid.head[header.index + 1 : header.index + 1 + 3 * _LOOKAHEAD_ROW_COUNT]
    rows = [row for row in later_rows if any(str(cell).strip() for cell in row)][:_LOOKAHEAD_ROW_COUNT]
    while rows and all(is_unit(cell) for cell in rows[0]):
        rows.pop(0)
    is_data_row = [len(row) == len(header.names) and any(map(is_number, row)) for row in rows]
    return (
        any(is_number(cell) for row in rows for cell in row),
        not any(map(is_number, names)),
        bool(rows) and is_data_row[0] and 2 * sum(is_data_row) > len(rows),
        len(set(names)),
    )
