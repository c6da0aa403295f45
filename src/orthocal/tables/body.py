"""Extract the requested columns from the rows below a header."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched

import numpy as np

from orthocal.errors import InputError
from orthocal.tables.cells import (
    Cell,
    CellError,
    Row,
    is_label_column,
    is_missing,
    is_number,
    is_unit,
    normalise_text,
    parse_labels,
    read_numbers,
)
from orthocal.tables.header import Header
from orthocal.tables.units import FRACTION_UNIT, split_unit
from orthocal.utilities.arrays import FloatArray, IntArray
from orthocal.utilities.inequalities import split_inequality

_DECORATION = re.compile(r"\s*(?:```\w*|[-=+:|_ ]{3,}|\x1a)?\s*")  # code fences, rules, DOS's end-of-file
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]?$|\d)")
_SUMMARY_LABEL = re.compile(
    r"(?:grand |sub-?)?(?:totals?|sum|mean|average|avg|median|st\.? ?dev|std|sd|min|max|count"
    r"|summe|gesamt|mittelwert|somme|moyenne|totale|suma|promedio|итого|合计|合計)\W*",
    re.IGNORECASE,
)
_MAX_SUMMARY_ROWS = 6
_MAX_UNIT_ROWS = 3
_BATCH_SIZE = 500


@dataclass(frozen=True)
class Layout:
    """Settings that a file's content may not determine.

    Attributes:
        sheet: the worksheet to read.
        decimal: the decimal mark, "." or ",".
        encoding: the Python codec name of a text file.
        text: the columns to read as labels even if they look like numbers or dates.
    """

    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    text: Collection[str] = ()


@dataclass(frozen=True)
class NumericBody:
    """The requested columns of a table that contains only plain numbers. It has the interface of `CellBody`."""

    columns: dict[str, FloatArray]
    row_numbers: IntArray
    units: dict[str, str]
    notes: list[str] = field(default_factory=list)

    def reject_summary_labels(self) -> None:
        """Do nothing, since there is no text."""

    def extract_inequalities(self, names: Collection[str]) -> dict[str, FloatArray]:
        """Return no signs, since there is no text."""
        return {}

    def parse_columns(self, names: Sequence[str], outputs: Collection[str]) -> dict[str, FloatArray]:
        """Return a contiguous copy of each column in `names`. `outputs` is unused."""
        return {name: self.columns[name].copy() for name in names}


def read_body(
    header: Header, column_indices: dict[str, int], layout: Layout, by_program: bool
) -> NumericBody | CellBody:
    """Return the requested columns below `header`, with the fast parser where it applies.

    Args:
        header: the header row.
        column_indices: the index of each requested column, by name.
        layout: the user's settings.
        by_program: as for `read_table`.
    """
    if layout.decimal != "," and not layout.text and not _find_unnamed_neighbours(header, column_indices):
        numbers = header.grid.load_numeric_body(header.index)
        if numbers is not None and numbers.shape[1] == len(header.names):
            columns = {name: numbers[:, index] for name, index in column_indices.items()}
            row_numbers = np.arange(len(numbers)) + header.index + 2
            return NumericBody(columns, row_numbers, _get_heading_units(header, column_indices))
    return CellBody(header, column_indices, layout, by_program)


def _get_heading_units(header: Header, column_indices: dict[str, int]) -> dict[str, str]:
    return {
        name: unit for name, index in column_indices.items() if (unit := split_unit(header.names[index])[1])
    }


def _find_unnamed_neighbours(header: Header, column_indices: dict[str, int]) -> dict[str, int]:
    """Return the index of each unnamed column that directly follows a requested one, by the latter's name."""
    return {
        name: index + 1
        for name, index in column_indices.items()
        if index + 1 < len(header.names) and header.is_unnamed(index + 1) and not header.is_unnamed(index)
    }


def _find_table_extent(header: Header, indices: Collection[int]) -> slice:
    """Return the columns that span `indices` and extend to the nearest unnamed column on each side."""
    start, stop = min(indices, default=0), max(indices, default=len(header.names) - 1) + 1
    while start > 0 and not header.is_unnamed(start - 1):
        start -= 1
    while stop < len(header.names) and not header.is_unnamed(stop):
        stop += 1
    return slice(start, stop)


class CellBody:
    """The cells of the requested columns, without blank rows, comments and unit rows.

    Attributes:
        row_numbers: the one-based row number in the file of each data row.
        notes: messages about how the file was interpreted.
        units: the units that the heading, the first unit row or percent signs state, by column name.
    """

    def __init__(
        self, header: Header, column_indices: dict[str, int], layout: Layout, by_program: bool
    ) -> None:
        self._header, self._layout, self._by_program = header, layout, by_program
        self._extent = _find_table_extent(header, column_indices.values())
        self._columns: dict[str, list[Cell]] = {name: [] for name in column_indices}
        # A summary row may be labelled in a column that was not requested, so the last rows keep every cell.
        self._last_rows: list[Row] = []
        self.row_numbers: list[int] = []
        self.notes: list[str] = []
        self.units = _get_heading_units(header, column_indices)
        unnamed_neighbours = _find_unnamed_neighbours(header, column_indices)
        for rows in batched(self._iterate_data_rows(), _BATCH_SIZE, strict=False):
            for name, index in column_indices.items():
                self._columns[name] += [row[index] for row in rows]
            for name, index in unnamed_neighbours.items():
                self._reject_replicates(name, index, rows)
            self._last_rows = [*self._last_rows[-100:], *rows]
        if not self.row_numbers:
            raise InputError(f"has column names in row {header.index + 1} but no rows below them.")
        self._extract_unit_rows()

    def _iterate_data_rows(self) -> Iterator[Row]:
        header, first_index = self._header, self._extent.start
        column_count = len(header.names)
        for row_number, row in enumerate(header.grid.iterate_body(header.index), header.index + 2):
            if len(row) != column_count or not str(row[first_index])[-1:].isdigit():  # false for most rows
                if row and len(row) < column_count and _COMMENT.match(str(row[0])):
                    continue
                if all(_DECORATION.fullmatch(str(cell)) for cell in row):
                    continue
                row = self._pad_row(row, row_number)
                if self._is_outside_table(row):
                    continue
            self.row_numbers.append(row_number)
            yield row

    def _is_outside_table(self, row: Row) -> bool:
        """Return whether `row` has content only beside the table, and no replicate or row label adjacent to it."""
        cells = row[max(self._extent.start - 1, 0) : self._extent.stop + 1]
        return not any(str(cell).strip() for cell in cells)

    def _pad_row(self, row: Row, row_number: int) -> Row:
        names = self._header.names
        if len(row) > len(names):
            named_count = max(index for index, name in enumerate(names) if name) + 1
            if any(str(cell).strip() for cell in row[named_count:]):
                raise InputError(
                    f"row {row_number} has {len(row)} cells, but the header has {len(names)}. Give every "
                    "column a heading. If numbers or text contain the separator, as decimal commas do, put "
                    "them in quotes or save with semicolons."
                )
        return row + [""] * (len(names) - len(row))

    def _reject_replicates(self, name: str, column_index: int, rows: Sequence[Row]) -> None:
        """Raise `InputError` if the unnamed column after `name` has a number, as under a merged heading."""
        for row_index, row in enumerate(rows, -len(rows)):
            if is_number(row[column_index]):
                raise InputError(
                    f"row {self.row_numbers[row_index]} has {normalise_text(row[column_index])} in column "
                    f"{column_index + 1}, which follows {name!r} and has no heading. If it holds replicates "
                    f"of {name!r}, put each in its own row, with the inputs repeated. Otherwise give it a heading."
                )

    def _extract_unit_rows(self) -> None:
        for _ in range(min(_MAX_UNIT_ROWS, len(self.row_numbers) - 1)):
            columns = [column for column in self._columns.values() if not is_missing(column[0])]
            # Unlike a data row with a word in place of a number, a unit row shares no cell with later rows.
            if not (
                all(is_unit(column[0]) and column.count(column[0]) == 1 for column in columns)
                and any(any(map(is_number, column[1:50])) for column in columns)
            ):
                return
            texts = {name: normalise_text(column.pop(0)) for name, column in self._columns.items()}
            for name, text in texts.items():
                if not is_missing(text):
                    self.units.setdefault(name, split_unit(text)[1] or text)
            summary = ", ".join(filter(None, texts.values()))[:80]
            self.notes.append(f"row {self.row_numbers.pop(0)} is taken as units, not data ({summary}).")

    def reject_summary_labels(self) -> None:
        """Raise `CellError` for a word such as "Total" in the last rows, unless other rows use it as a label."""
        names = self._header.names
        for offset, row in enumerate(reversed(self._last_rows[-_MAX_SUMMARY_ROWS:]), 1):
            for index, (name, cell) in enumerate(zip(names, row, strict=False)):
                if (
                    _SUMMARY_LABEL.fullmatch(normalise_text(cell))
                    and name not in self._layout.text
                    and not self._is_side_statistic(row, index)
                    and sum(other_row[index] == cell for other_row in self._last_rows) == 1
                    and not any(cell in column[: -len(self._last_rows)] for column in self._columns.values())
                ):
                    problem = f"has {cell!r}, so the row looks like a summary. Delete it, or reword the cell."
                    raise CellError(name or str(index + 1), -offset, problem)

    def _is_side_statistic(self, row: Row, index: int) -> bool:
        """Return whether the label at `index` describes a value beside the table rather than `row`."""
        is_followed_by_number = index + 1 < len(row) and is_number(row[index + 1])
        if index < self._extent.start - 1:
            return is_followed_by_number
        return index > self._extent.stop or (index == self._extent.stop and is_followed_by_number)

    def extract_inequalities(self, names: Collection[str]) -> dict[str, FloatArray]:
        """Reduce cells such as "<0.05" in the columns `names` to their limits, and return those columns' signs."""
        signs: dict[str, FloatArray] = {}
        for name in self._columns.keys() & set(names):
            cells = self._columns[name]
            for row_index, (sign, limit) in enumerate(map(split_inequality, cells)):
                if sign and is_number(limit):
                    if name not in signs:
                        signs[name] = np.zeros(len(cells))
                    signs[name][row_index], cells[row_index] = sign, limit
        return signs

    def parse_columns(self, names: Sequence[str], outputs: Collection[str]) -> dict[str, FloatArray]:
        """Return the columns in `names` as numbers or labels. Those in `outputs` are always numbers."""
        cells, layout, grid = self._columns, self._layout, self._header.grid
        label_columns = {
            name: parse_labels(name, cells[name], name in layout.text)
            for name in names
            if name not in outputs and (name in layout.text or is_label_column(cells[name]))
        }
        file_cells = (
            [cell for row in rows for cell in row]
            for rows in batched(grid.iterate_body(self._header.index), _BATCH_SIZE, strict=False)
        )
        numeric_cells = {name: cells[name] for name in names if name not in label_columns}
        columns = read_numbers(numeric_cells, layout.decimal, grid.separator, file_cells, self._by_program)
        for name, values in columns.items():
            # A column that mixes percentages with other nonzero numbers has been rejected, so one cell decides.
            if "%" in str(cells[name][int(np.argmax(np.abs(values) > 0))]):
                self.units[name] = FRACTION_UNIT
                self.notes.append(
                    f"column {name!r} has percentages, which are read as fractions (10% is 0.1)."
                )
        return {name: (columns | label_columns)[name] for name in names}
