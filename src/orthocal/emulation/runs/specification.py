"""Finished runs as the user gives them, and how they are matched to a calibration's names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from orthocal.data.containers import convert_to_array, require_aligned, require_eager
from orthocal.data.inputs import get_indexed_columns
from orthocal.emulation.axes import Columns, is_text
from orthocal.emulation.runs.table import RunTable
from orthocal.errors import InputError, suggest_name
from orthocal.utilities.arrays import FloatArray


class Runs:
    """A table of finished simulator runs, to calibrate in place of the simulator itself.

    `Runs(table)` takes a mapping or DataFrame with one row for each (x, θ), and finds the inputs, parameters
    and outputs by their names. Rows that share a grid of inputs are treated as curves.

    `Runs(x, params, y)` takes `params` as name → (runs,), and `y` as (runs,) with one row of `x` for each
    run, or as curves (runs, len(x)) on the grid `x`. `y` is a mapping of these for several outputs. `x` has
    any form that `calibrate` accepts, and is `None` when there are no inputs.

    An output of NaN marks a run that failed, or the part of a curve that a run did not reach.
    """

    def __init__(self, x: Any, params: Any = None, y: Any = None) -> None:
        self._is_single_table = params is None and y is None
        if self._is_single_table:
            self._inputs = self._theta = self._outputs = _read_named_columns(x, "The table of runs")
            _count_rows(self._theta, "The table of runs")
            require_aligned(get_indexed_columns(x, "The runs'"))
            return
        if params is None or y is None:
            raise InputError(
                "Give Runs(table), or all of Runs(x, params, y) with x=None if there are no inputs."
            )
        self._inputs = (
            {}
            if x is None
            else _read_named_columns(x, "Runs' x")
            if _has_names(x)
            else _read_positional_columns(x)
        )
        self._theta = _read_named_columns(params, "Runs' params")
        self._outputs = _read_named_columns(y, "Runs' y") if _has_names(y) else {0: _copy_array(y, "Runs' y")}
        self._check_shapes()
        self._check_indices(x, params, y)

    def _check_indices(self, x: Any, params: Any, y: Any) -> None:
        inputs, outputs = get_indexed_columns(x, "Runs' x"), get_indexed_columns(y, "Runs' y")
        by_run = get_indexed_columns(params, "Runs' params") | outputs
        has_curves = next(iter(self._outputs.values())).ndim == 2
        if has_curves:
            require_aligned(by_run)
            grids = {
                f"the second axis of {name}": values.T
                for name, values in outputs.items()
                if hasattr(values, "dims")
            }
            require_aligned(inputs | grids)
        else:
            require_aligned(inputs | by_run)

    def __len__(self) -> int:
        return len(next(iter(self._theta.values())))

    def __repr__(self) -> str:
        return f"<Runs: {len(self):,} rows of {', '.join(map(str, self._theta))}>"

    def match_names(
        self, inputs: Columns, free: Sequence[str], fixed: Mapping[str, float], outputs: Sequence[str]
    ) -> RunTable:
        """Return the runs under a calibration's names.

        Args:
            inputs: the measured inputs, which determine the columns that are text.
            free: the names of the calibrated parameters.
            fixed: the fixed parameters, whose columns are optional.
            outputs: the names of the measured outputs.
        """
        if not self._is_single_table:
            self._require_known_names(list(inputs), [*free, *fixed])
        names = [*free, *(name for name in fixed if name in self._theta)]
        theta = {
            name: _convert_to_floats(self._get_column(self._theta, name, names, "parameter"), name)
            for name in names
        }
        values = {
            name: _convert_to_floats(
                self._get_column(self._outputs, name, outputs, "output"), name, infinite_as_nan=True
            )
            for name in outputs
        }
        input_columns = {}
        for name, measured in inputs.items():
            column = self._get_column(self._inputs, name, list(inputs), "input")
            input_columns[name] = (
                _convert_to_labels(column) if is_text(measured) else _convert_to_floats(column, name)
            )
        used = {*input_columns, *theta, *values}
        ignored = tuple(str(name) for name in self._theta if self._is_single_table and name not in used)
        return RunTable.from_columns(input_columns, theta, values, ignored)

    def _get_column(
        self, columns: dict[Any, FloatArray], name: str, expected_names: Sequence[str], role: str
    ) -> FloatArray:
        if name in columns:
            return columns[name]
        if not self._is_single_table and role != "parameter" and len(columns) == len(expected_names):
            # Names cannot be compared if either side has none, and one column cannot be mistaken.
            unnamed = list(columns) == list(range(len(columns))) or all(
                _is_default_input_name(expected) for expected in expected_names
            )
            if unnamed or len(expected_names) == 1:
                return list(columns.values())[list(expected_names).index(name)]
        known = [key for key in columns if isinstance(key, str)]
        remedy = suggest_name(name, known) or f"Give the runs' {role}s as a mapping from their names."
        raise InputError(f"The runs have no column for the {role} {name!r}. {remedy}")

    def _require_known_names(self, inputs: list[str], parameters: list[str]) -> None:
        for name, values in self._theta.items():
            if name not in parameters and len(np.unique(values.astype(str))) > 1:
                raise InputError(
                    f"The runs vary the parameter {name!r}, but `params` does not have it. Give it a range to "
                    f"calibrate it, or a number to hold it fixed. {suggest_name(str(name), parameters)}"
                )
        if len(self._inputs) != len(inputs):
            raise InputError(
                f"The runs have {len(self._inputs)} input(s), but the measurements have {len(inputs)}"
                f"{': ' + ', '.join(inputs) if inputs else ''}. Give both the same inputs."
            )

    def _check_shapes(self) -> None:
        run_count = _count_rows(self._theta, "Runs' params")
        row_count = _count_rows(self._inputs, "Runs' x") if self._inputs else run_count
        shapes = {values.shape for values in self._outputs.values()}
        allowed = ([(run_count,)] if row_count == run_count else []) + (
            [(run_count, row_count)] if self._inputs else []
        )
        if len(shapes) > 1 or not shapes <= set(allowed):
            given = f"{row_count} rows of x" if self._inputs else "no x"
            raise InputError(
                f"Runs' y has shape {' and '.join(map(str, sorted(shapes)))}, but with {run_count} runs and {given} "
                f"every output must be {' or '.join(map(str, allowed))}. Give one value for each run and row of "
                "x, or one curve for each run on the grid x, and several outputs as a mapping."
            )


def _has_names(value: Any) -> bool:
    require_eager(value, "An argument of Runs")
    return isinstance(value, Mapping) or hasattr(value, "columns")


def _is_default_input_name(name: str) -> bool:
    return name.rstrip("0123456789") == "x"


def _copy_array(values: Any, label: str) -> FloatArray:
    return convert_to_array(values, label).copy()


def _read_named_columns(table: Any, label: str) -> dict[Any, FloatArray]:
    if not _has_names(table):
        raise InputError(
            f"{label} must be a mapping or DataFrame of named columns, not {type(table).__name__}. "
            "To use a file, read it first, for example with pandas.read_csv."
        )
    names = list(table if isinstance(table, Mapping) else table.columns)
    if not names or len(set(names)) < len(names):
        raise InputError(f"{label} needs columns with distinct names, but has {names}.")
    return {name: _copy_array(table[name], f"The runs' column {name!r}") for name in names}


def _read_positional_columns(x: Any) -> dict[Any, FloatArray]:
    array = _copy_array(x, "Runs' x")
    if array.ndim not in (1, 2):
        raise InputError(f"Runs' x has shape {array.shape}, but must be (rows,) or (rows, inputs).")
    return dict(enumerate(array.T if array.ndim == 2 else [array]))


def _count_rows(columns: dict[Any, FloatArray], label: str) -> int:
    shapes = {values.shape for values in columns.values()}
    if len(shapes) > 1 or len(shape := next(iter(shapes))) != 1 or not shape[0]:
        found = ", ".join(f"{name!r} is {values.shape}" for name, values in columns.items())
        raise InputError(f"{label} must have flat columns of one length, with at least one row, but {found}.")
    return int(shape[0])


def _is_empty(cell: Any) -> bool:
    return str(cell).strip() in ("", "None", "nan", "<NA>")


def _convert_to_floats(values: FloatArray, name: str, *, infinite_as_nan: bool = False) -> FloatArray:
    """Return floats, with NaN for empty cells and, if `infinite_as_nan`, for the output of a diverged run."""
    if values.dtype.kind == "c" or (values.dtype == object and any(map(np.iscomplexobj, values.flat))):
        raise InputError(
            f"The runs have complex values for {name!r}. Give the real quantity that was measured, such as "
            "np.abs(z), or z.real and z.imag as two outputs."
        )
    if values.dtype.kind in "mM":
        raise InputError(
            f"The runs have dates or durations for {name!r}. Convert them to numbers in the model's unit of time."
        )
    if values.dtype.kind in "biuf":
        numbers = values.astype(float)
    else:
        numbers = np.empty(values.shape)
        for index, cell in np.ndenumerate(values):
            try:
                numbers[index] = np.nan if _is_empty(cell) else float(cell)
            except TypeError, ValueError:
                raise InputError(
                    f"Row {index[0] + 1} of the runs has {str(cell)!r} for {name!r}, which must be a number. "
                    "Correct it, and leave the output of a failed run empty."
                ) from None
    return np.where(np.isinf(numbers), np.nan, numbers) if infinite_as_nan else numbers


def _convert_to_labels(values: FloatArray) -> FloatArray:
    """Return text labels. Numeric-looking labels have often been parsed as floats."""
    labels = [f"{cell:.15g}" if isinstance(cell, float) else cell for cell in values]
    return np.array(["" if label in (None, "nan") else label for label in labels], dtype=str)
