"""Read named columns from a table, or report the row and column that prevent it."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from orthocal.errors import InputError
from orthocal.tables.body import CellBody, Layout, NumericBody, read_body
from orthocal.tables.cells import CellError
from orthocal.tables.grids import read_grids
from orthocal.tables.header import Header, find_header, match_columns
from orthocal.utilities.arrays import FloatArray, IntArray

_TOTAL_TOLERANCE = 5e-4  # relative to the column's range


@dataclass(frozen=True)
class Table:
    """The result of `read_table`.

    Attributes:
        columns: arrays of floats or labels, by requested name.
        rows: the one-based row number in the file of each data row.
        notes: messages about how the file was interpreted.
        unread: the headings that were not requested by name.
        units: the unit of each numeric column whose heading, unit row or percent signs state one.
        censoring_signs: for each column with cells such as "<0.05": −1 for "<", 1 for ">" and 0 for other rows.
    """

    columns: dict[str, FloatArray]
    rows: IntArray
    notes: list[str]
    unread: list[str]
    units: dict[str, str]
    censoring_signs: dict[str, FloatArray] = field(default_factory=dict)


def read_table(
    path: str | os.PathLike[str],
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    *,
    optional: Sequence[str] = (),
    censorable: Sequence[str] = (),
    others: bool = False,
    layout: Layout | None = None,
    by_program: bool = False,
) -> Table:
    """Read columns from a file, or raise `InputError`.

    Args:
        path: a CSV, TSV or space-aligned text file, or a workbook.
        inputs: columns with a number or label in every row.
        outputs: numeric columns, in which missing values become NaN.
        optional: columns that may be absent. They are inputs unless also listed in `outputs`.
        censorable: outputs in which a cell such as "<0.05" is read as its limit, with its sign recorded.
        others: whether to add every other named column that parses as numbers or labels.
        layout: the worksheet, decimal mark, encoding and label columns, where they are not inferred.
        by_program: whether a program wrote the file, so that it has no summary row, its outputs may be
            infinite, and 1.234 has a decimal point unless other numbers contradict that.
    """
    layout = layout or Layout()
    try:
        required = [name for name in dict.fromkeys([*inputs, *outputs]) if name not in optional]
        header = find_header(read_grids(Path(path), layout.sheet, layout.encoding), required, optional)
        indices = _get_column_indices(header, [*required, *optional])
        other_names = _get_other_names(header, indices)
        other_indices = _get_column_indices(header, other_names) if others else {}
        body = read_body(header, indices | other_indices, layout, by_program)
        try:
            if not by_program:
                body.reject_summary_labels()
            signs = body.extract_inequalities(censorable)
            columns = body.parse_columns(list(indices), outputs)
            _validate_finite(columns, outputs, allow_infinite_outputs=by_program)
            columns |= _parse_other_columns(body, list(other_indices))
            if not by_program:
                _reject_total_row(columns)
        except CellError as error:
            row_number = body.row_numbers[error.row_index]
            raise InputError(f"row {row_number}, column {error.column!r} {error.problem}") from None
    except InputError as error:
        separator = "," if str(error).startswith("row") else ""
        error.args = (f"{path}{separator} {error}",)
        raise
    numeric_names = [name for name, column in columns.items() if column.dtype.kind == "f"]
    units = {name: body.units[name] for name in numeric_names if name in body.units}
    notes = [f"{path}: {note}" for note in body.notes]
    return Table(columns, np.array(body.row_numbers), notes, other_names, units, signs)


def _get_column_indices(header: Header, names: Sequence[str]) -> dict[str, int]:
    matches = match_columns(header.names, names)
    for name, indices in matches.items():
        if len(indices) > 1:
            raise InputError(
                f"row {header.index + 1} has {name!r} in columns {indices[0] + 1} and {indices[1] + 1}. "
                "Rename one of them. If they hold replicates, put each in its own row, with the inputs repeated."
            )
    return {name: matches[name][0] for name in names if name in matches}


def _get_other_names(header: Header, indices: dict[str, int]) -> list[str]:
    requested_indices = set(indices.values())
    return [
        name
        for index, name in enumerate(header.names)
        if not (header.is_unnamed(index) or index in requested_indices or name in indices)
    ]


def _parse_other_columns(body: CellBody | NumericBody, names: Sequence[str]) -> dict[str, FloatArray]:
    """Return the columns in `names` that parse, and add a note to `body` for each of the rest."""
    try:
        return body.parse_columns(names, ())
    except CellError as error:
        if len(names) > 1:
            return {
                key: column for name in names for key, column in _parse_other_columns(body, [name]).items()
            }
        row_number = body.row_numbers[error.row_index]
        body.notes.append(f"{error.column!r} is left out, as row {row_number} {error.problem}")
        return {}


def _validate_finite(
    columns: dict[str, FloatArray], outputs: Collection[str], allow_infinite_outputs: bool
) -> None:
    for name, column in columns.items():
        if column.dtype.kind != "f" or (name in outputs and allow_infinite_outputs):
            continue
        if (is_infinite := np.isinf(column)).any():
            raise CellError(name, int(is_infinite.argmax()), "is infinite. Correct it, or delete the row.")
        if name not in outputs and (is_missing := np.isnan(column)).any():
            problem = "has no value, and only a measurement may be missing. Fill it in, or delete the row."
            raise CellError(name, int(is_missing.argmax()), problem)


def _reject_total_row(columns: dict[str, FloatArray]) -> None:
    """Raise `CellError` if the last row is the sum or mean of the others in every non-constant column."""
    numeric_columns = {name: column for name, column in columns.items() if column.dtype.kind == "f"}
    preceding = {name: column[:-1][np.isfinite(column[:-1])] for name, column in numeric_columns.items()}
    varying_names = [name for name, values in preceding.items() if len(values) >= 4 and np.ptp(values) > 0]
    for statistic, aggregate in (("sum", np.sum), ("mean", np.mean)):
        if len(varying_names) >= 2 and all(
            abs(columns[name][-1] - aggregate(preceding[name])) < _TOTAL_TOLERANCE * np.ptp(preceding[name])
            for name in varying_names
        ):
            raise CellError(
                varying_names[0],
                -1,
                f"is the {statistic} of the rows above, as is the rest of that row. Delete the row, or move "
                "it up if it is a measurement.",
            )
