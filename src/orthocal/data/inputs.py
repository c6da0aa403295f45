"""Encoding the inputs x as a float matrix, and decoding it to the user's container."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from orthocal.data.containers import (
    convert_to_array,
    get_row_index,
    get_unit_attribute,
    require_aligned,
    require_eager,
)
from orthocal.errors import InputError, suggest_name
from orthocal.utilities.arrays import ColumnArray, FloatArray
from orthocal.utilities.formatting import format_input_value
from orthocal.utilities.inequalities import split_inequality


@dataclass(frozen=True)
class InputSpace:
    """The schema of an encoded input matrix. A categorical value is stored as its index in `labels`."""

    names: tuple[str, ...]
    container_type: str  # how the user gave x: "none", "vector", "matrix", "mapping" or "frame"
    labels: dict[str, tuple[str, ...]]
    drivers: tuple[str, ...] = ()
    dtypes: dict[str, str] = field(default_factory=dict)  # "bool" or "int", for columns given in those types
    units: dict[str, str] = field(default_factory=dict)  # for columns whose metadata names a unit
    is_series: bool = False  # whether x was a pandas Series
    row_index: str = ""  # the driver column that `row_order` adds, which the model does not receive

    def decode_columns(self, points: FloatArray) -> dict[str, ColumnArray]:
        """Return the columns of `points` by name, with labels restored. They are copies, so a model may mutate them."""
        return {
            name: np.array(self.labels[name])[column.astype(int)] if name in self.labels else column.copy()
            for name, column in zip(self.names, points.T, strict=True)
        }

    def scale_for_distances(self, points: FloatArray) -> FloatArray:
        """Return the columns of `points` other than drivers, with unit range. Two labels are at least 1 apart."""
        columns = [index for index, name in enumerate(self.names) if name not in self.drivers]
        ranges = np.ptp(points[:, columns], axis=0)
        is_scaled = (ranges > 0) & np.array(
            [self.names[index] not in self.labels for index in columns], dtype=bool
        )
        return points[:, columns] / np.where(is_scaled, ranges, 1)

    def restore_dtypes(
        self, columns: Mapping[str, ColumnArray], dtypes: Collection[str] = ("bool", "int")
    ) -> dict[str, ColumnArray]:
        """Return `columns` in their original `dtypes`. A column stays float if the cast would change a value."""
        restored = dict(columns)
        for name, dtype in self.dtypes.items():
            if dtype in dtypes and name in columns and (np.abs(columns[name]) < 2**63).all():
                cast = columns[name].astype(bool if dtype == "bool" else np.int64)
                restored[name] = cast if np.array_equal(cast, columns[name]) else columns[name]
        return restored

    def to_user_container(self, columns: Mapping[str, ColumnArray]) -> Any:
        """Return `columns` in the container type of the original x."""
        index = columns[self.row_index].astype(np.int64) if self.row_index else None
        columns = {name: column for name, column in columns.items() if name != self.row_index or not name}
        if self.container_type == "none":
            return None
        if self.container_type == "vector":
            return columns[self.names[0]]
        if self.container_type == "matrix":
            return np.column_stack([columns[name] for name in self.names if name in columns])
        if self.container_type == "frame":
            import pandas as pd

            return pd.DataFrame(dict(columns), index=index)
        return dict(columns)

    def encode_inputs(self, x: Any, argument: str = "x") -> FloatArray:
        """Return `x` as a matrix (rows, inputs). Named columns are matched by name, others by position."""
        if not self.names:
            return np.empty((1, 0))
        container_type, columns = _split_columns(x, argument)
        if self.row_index and self.row_index not in columns:
            points = replace(self, names=self.names[:-1], row_index="").encode_inputs(x, argument)
            index = get_frame_index(x) if self.container_type == "frame" else None
            return np.column_stack([points, np.arange(len(points)) if index is None else index])
        if container_type in ("mapping", "frame"):
            missing = [name for name in self.names if name not in columns]
            if missing:
                raise InputError(
                    f"{argument} has no column {missing[0]!r}. It needs {_format_names(self.names)}."
                )
        elif len(columns) == len(self.names):
            columns = dict(zip(self.names, columns.values(), strict=True))
        else:
            raise InputError(
                f"{argument} has {len(columns)} column(s), but the inputs are {_format_names(self.names)}. "
                "Give one row for each point and one column for each input."
            )
        require_aligned({f"{argument} column {name!r}": columns[name] for name in self.names})
        return _stack_columns(
            {name: self.encode_column(name, columns[name], argument) for name in self.names}, argument
        )

    def encode_column(self, name: str, values: Any, argument: str) -> FloatArray:
        """Return the `values` of input `name` as floats. Error messages refer to `argument`."""
        argument_name = argument if self.container_type == "vector" else f"{argument} column {name!r}"
        unit = get_unit_attribute(values)
        if unit and unit != self.units.get(name, unit):
            raise InputError(
                f"{argument_name} is in {unit!r}, but the measured input is in {self.units[name]!r}. Convert it."
            )
        if name not in self.labels:
            return _require_finite(convert_to_floats(values, argument_name), argument_name)
        codes = {label: code for code, label in enumerate(self.labels[name])}
        texts = _convert_to_objects(values, argument_name)
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                raise InputError(
                    f"{argument_name} holds text, but row {row} is {text!r}. Give every row a label."
                )
            if text not in codes:
                raise InputError(f"{argument_name}: {text!r} was never measured. {suggest_name(text, codes)}")
        return np.array([codes[text] for text in texts], dtype=float)


def read_inputs(x: Any, drivers: str | Sequence[str] | None = None) -> tuple[InputSpace, FloatArray]:
    """Return the schema of `x` and its encoded matrix (rows, inputs), which is (1, 0) if `x` is None."""
    container_type, columns = ("none", {}) if x is None else _split_columns(x, "x")
    driver_names = (drivers,) if isinstance(drivers, str) else tuple(drivers or ())
    for name in driver_names:
        if name not in columns:
            raise InputError(
                f"drivers names {name!r}, which is no column of x. {suggest_name(str(name), columns)}"
            )
    labels = {
        name: column_labels
        for name, column in columns.items()
        if (column_labels := _find_labels(name, column))
    }
    space = InputSpace(
        tuple(columns),
        container_type if columns else "none",
        labels,
        driver_names,
        dtypes={name: dtype for name, column in columns.items() if (dtype := _detect_dtype(name, column))},
        units={name: unit for name, column in columns.items() if (unit := get_unit_attribute(column))},
        is_series=container_type == "vector" and hasattr(type(x), "iloc"),
    )
    return space, space.encode_inputs(columns)


def get_frame_index(x: Any) -> ColumnArray | None:
    """Return the integer index of a pandas DataFrame, unless it is the default 0, 1, 2, ..."""
    index = get_row_index(x) if hasattr(type(x), "columns") else None
    if index is None or index.dtype.kind not in "iu" or np.array_equal(index, np.arange(len(index))):
        return None
    return np.asarray(index)


def get_indexed_columns(table: Any, argument: str) -> dict[str, Any]:
    """Return each column of `table`, or `table` itself, by the name that an error message gives it."""
    columns = get_named_columns(table, argument)
    if columns is None:
        return {argument: table}
    return {f"{argument} column {name!r}": column for name, column in columns.items()}


def get_named_columns(table: Any, argument: str = "The table") -> dict[str, Any] | None:
    """Return the columns of a mapping or DataFrame, or None for anything else."""
    if isinstance(table, Mapping):
        return {str(name): column for name, column in table.items()}
    require_eager(table, argument)
    if hasattr(table, "columns"):
        return {str(name): table[name] for name in table.columns}
    return None


def convert_to_floats(values: Any, argument_name: str) -> FloatArray:
    """Return one column as floats, with masked and missing entries as NaN."""
    array = np.atleast_1d(convert_to_array(values, argument_name))
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"{argument_name} has shape {array.shape}. Give one value for each row.")
    if array.dtype.kind in "mM":
        raise InputError(
            f"{argument_name} holds dates or durations. Convert them to numbers in the model's unit of time."
        )
    if array.dtype.kind == "c":
        raise InputError(
            f"{argument_name} holds complex numbers. Give the real and imaginary parts as two columns."
        )
    if array.dtype.kind in "biuf":
        return array.astype(float)
    return np.array(
        [_convert_to_float(value, row, argument_name) for row, value in enumerate(array.tolist())],
        dtype=float,
    )


def _convert_to_float(value: Any, row: int, argument_name: str) -> float:
    if isinstance(value, complex | np.complexfloating):
        raise InputError(
            f"{argument_name} row {row} is complex. Give the real and imaginary parts as two columns."
        )
    if split_inequality(value)[0]:
        raise InputError(
            f"{argument_name} row {row} is {value!r}, but only a measurement in y can be beyond a detection "
            "limit. Give a plain number, or drop the row."
        )
    try:
        return np.nan if value is None else float(value)
    except TypeError, ValueError:
        raise InputError(
            f"{argument_name} row {row} is {value!r}, which is not a number. Correct or remove it."
        ) from None


def _convert_to_objects(values: Any, argument_name: str) -> list[Any]:
    """Return a column's elements. NumPy would turn the numbers in a list that also holds text into text."""
    elements = np.array(values, dtype=object) if isinstance(values, list | tuple) else values
    return list(convert_to_array(elements, argument_name).astype(object).ravel())


def _detect_dtype(name: str, column: Any) -> str:
    array = convert_to_array(column, f"x column {name!r}")
    if array.dtype == object:
        kinds = {np.dtype(element_type).kind for element_type in set(map(type, array.flat))}
    else:
        kinds = {array.dtype.kind}
    if kinds == {"b"}:
        return "bool"
    return "int" if kinds <= {"i", "u"} else ""


def _split_columns(x: Any, argument: str) -> tuple[str, dict[str, Any]]:
    columns = get_named_columns(x, argument)
    if columns is not None:
        return ("mapping" if isinstance(x, Mapping) else "frame"), columns
    array = convert_to_array(x, argument)
    if array.ndim <= 1:
        name = getattr(x, "name", None)
        return "vector", {name if isinstance(name, str) else "x": x}
    if array.ndim > 2:
        raise InputError(
            f"{argument} has shape {array.shape}. Give one row for each point, one column for each input."
        )
    if array.dtype.kind in "US":
        raise InputError(
            f"{argument} is a matrix with text in it. Give a mapping or DataFrame of named columns."
        )
    names = ["x"] if array.shape[1] == 1 else [f"x{index + 1}" for index in range(array.shape[1])]
    return "matrix", dict(zip(names, array.T, strict=True))


def _find_labels(name: str, column: Any) -> tuple[str, ...]:
    """Return the sorted labels of a text column, or () for a numeric one."""
    if convert_to_array(column, f"x column {name!r}").dtype.kind not in "OUT":
        return ()
    values = _convert_to_objects(column, f"x column {name!r}")
    texts = [value for value in values if isinstance(value, str)]
    number_count = sum(isinstance(value, Real) for value in values)
    # A minority of text cells indicates errors in a numeric column, which conversion then reports.
    return tuple(sorted(set(texts))) if len(texts) > number_count else ()


def _require_finite(values: FloatArray, argument_name: str) -> FloatArray:
    invalid_rows = np.flatnonzero(~np.isfinite(values))
    if invalid_rows.size:
        raise InputError(
            f"{argument_name} row {invalid_rows[0]} is {values[invalid_rows[0]]}. "
            "Inputs must be finite: fill it in or drop the row."
        )
    return values


def _stack_columns(columns: dict[str, FloatArray], argument: str) -> FloatArray:
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise InputError(
            f"The columns of {argument} differ in length: {lengths}. Give one value for each row."
        )
    return np.column_stack(list(columns.values()))


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def format_input_row(space: InputSpace, x: FloatArray, row: int) -> str:
    """Format the inputs in one row of `x`, with enough digits to find it."""
    phrases = []
    for index, (name, column) in enumerate(space.decode_columns(x[row : row + 1]).items()):
        if name in space.labels:
            phrases.append(f"{name} = {column[0]}")
        else:
            input_range = float(x[:, index].max() - x[:, index].min())
            phrases.append(f"{name} = {format_input_value(column[0], input_range)}")
    return ", ".join(phrases)
