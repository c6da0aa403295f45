"""Simulator runs under the calibration's names: scattered rows, or curves on a grid."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from orthocal.data.output_transform import OutputTransform
from orthocal.emulation.axes import Columns, is_text
from orthocal.errors import InputError
from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray

# Rows are treated as curves with missing values if they fill this fraction of distinct θ × distinct inputs.
_MIN_CURVE_DENSITY = 0.6


@dataclass(frozen=True)
class RunTable:
    """Finished runs, as named columns."""

    inputs: Columns  # one row for each run, or the grid of the curves
    theta: Columns  # (runs,)
    outputs: Columns  # (runs,) or, for curves, (runs, points); NaN where a run failed
    unlocated_count: int = 0  # failed runs whose inputs or parameters are missing too
    ignored_columns: tuple[str, ...] = ()  # columns of the user's table that are unused

    @classmethod
    def from_columns(
        cls, inputs: Columns, theta: Columns, outputs: Columns, ignored: tuple[str, ...] = ()
    ) -> RunTable:
        """Build a table without empty rows, and detect curves in long format. Missing settings raise `InputError`."""
        table = cls(inputs, theta, outputs, ignored_columns=ignored)
        if table.has_curves:
            _require_values(inputs, np.ones(table.point_count, dtype=bool), "the runs' grid")
        settings = theta if table.has_curves else {**inputs, **theta}
        _require_values(settings, ~table.is_failed, "the runs")
        is_located = ~np.any([_find_missing_values(values) for values in settings.values()], axis=0)
        table = replace(table.select_runs(is_located), unlocated_count=int(np.sum(~is_located)))
        if not inputs:
            return replace(table, outputs={name: values[:, None] for name, values in table.outputs.items()})
        return table if table.has_curves or not len(table) else table._to_curves_if_gridded()

    def __len__(self) -> int:
        return len(next(iter(self.outputs.values())))

    @property
    def has_curves(self) -> bool:
        return next(iter(self.outputs.values())).ndim == 2

    @property
    def point_count(self) -> int:
        return int(next(iter(self.outputs.values())).shape[1]) if self.has_curves else 1

    @property
    def _is_missing(self) -> BoolArray:
        return np.column_stack([np.isnan(values) for values in self.outputs.values()])

    @property
    def is_failed(self) -> BoolArray:
        return np.asarray(self._is_missing.all(axis=1))

    @property
    def successful_count(self) -> int:
        return int((~self.is_failed).sum())

    @property
    def is_partial(self) -> BoolArray:
        """Whether each run returned some, but not all, of the values that other runs returned."""
        is_missing = self._is_missing
        return np.asarray(is_missing[:, ~is_missing.all(axis=0)].any(axis=1) & ~is_missing.all(axis=1))

    def select_runs(self, rows: BoolArray | IntArray) -> RunTable:
        inputs = self.inputs if self.has_curves else select_rows(self.inputs, rows)
        return replace(
            self, inputs=inputs, theta=select_rows(self.theta, rows), outputs=select_rows(self.outputs, rows)
        )

    def concatenate_with(self, other: RunTable) -> RunTable:
        """Return these runs followed by those of `other`. Two tables of curves must have the same grid."""
        if self.has_curves != other.has_curves:
            return self.to_scattered().concatenate_with(other.to_scattered())
        inputs = self.inputs if self.has_curves else concatenate_columns(self.inputs, other.inputs)
        theta, outputs = (
            concatenate_columns(self.theta, other.theta),
            concatenate_columns(self.outputs, other.outputs),
        )
        return RunTable(
            inputs,
            theta,
            outputs,
            self.unlocated_count + other.unlocated_count,
            self.ignored_columns + other.ignored_columns,
        )

    def apply_transforms(self, transforms: Mapping[str, OutputTransform]) -> RunTable:
        """Return the table with these outputs transformed. A value outside a transform's domain becomes missing."""
        outputs = dict(self.outputs)
        for name, transform in transforms.items():
            values = transform.apply_to(outputs[name])
            outputs[name] = np.where(np.isfinite(values), values, np.nan)
        return replace(self, outputs=outputs)

    def add_fixed_parameters(self, fixed: Mapping[str, float]) -> RunTable:
        """Return the table with a constant column for each parameter in `fixed` that it lacks."""
        absent = {
            name: np.full(len(self), float(value)) for name, value in fixed.items() if name not in self.theta
        }
        return replace(self, theta={**self.theta, **absent})

    def sort_grid(self) -> RunTable:
        """Return the curves with their grid sorted and duplicate grid points averaged."""
        if not self.inputs:
            outputs = {
                name: average_duplicates(values.T, np.zeros(self.point_count, int), 1).T
                for name, values in self.outputs.items()
            }
            return replace(self, outputs=outputs)
        first_rows, group_indices = find_unique_column_rows(self.inputs)
        outputs = {
            name: average_duplicates(values.T, group_indices, len(first_rows)).T
            for name, values in self.outputs.items()
        }
        return replace(self, inputs=select_rows(self.inputs, first_rows), outputs=outputs)

    def to_scattered(self) -> RunTable:
        if not self.has_curves:
            return self
        run, point = np.divmod(np.arange(len(self) * self.point_count), self.point_count)
        outputs = {name: values.ravel() for name, values in self.outputs.items()}
        return replace(
            self, inputs=select_rows(self.inputs, point), theta=select_rows(self.theta, run), outputs=outputs
        )

    def _to_curves_if_gridded(self) -> RunTable:
        (runs, run_indices), (points, point_indices) = (
            find_unique_column_rows(self.theta),
            find_unique_column_rows(self.inputs),
        )
        cell_indices, cell_count = run_indices * len(points) + point_indices, len(runs) * len(points)
        if len(np.unique(cell_indices)) < _MIN_CURVE_DENSITY * cell_count:
            return self
        outputs = {
            name: average_duplicates(values, cell_indices, cell_count).reshape(len(runs), -1)
            for name, values in self.outputs.items()
        }
        return replace(
            self,
            inputs=select_rows(self.inputs, points),
            theta=select_rows(self.theta, runs),
            outputs=outputs,
        )


def select_rows(columns: Columns, rows: BoolArray | IntArray) -> dict[str, FloatArray]:
    return {name: values[rows] for name, values in columns.items()}


def concatenate_columns(*tables: Columns) -> dict[str, FloatArray]:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def find_unique_column_rows(columns: Columns) -> tuple[IntArray, IntArray]:
    """Return the first index of each distinct row, in sorted order, and each row's index among those."""
    group_indices: IntArray = np.zeros(1, dtype=np.int64)
    first_rows = group_indices
    for values in columns.values():
        distinct, codes = np.unique(values, return_inverse=True)
        _, first_rows, group_indices = np.unique(
            group_indices * len(distinct) + codes, return_index=True, return_inverse=True
        )
    return first_rows, group_indices


def average_duplicates(values: FloatArray, group_indices: IntArray, group_count: int) -> FloatArray:
    """Return the mean of the rows of `values` in each group, ignoring NaN."""
    totals, counts = np.zeros((2, group_count, *values.shape[1:]))
    np.add.at(totals, group_indices, np.nan_to_num(values))
    np.add.at(counts, group_indices, ~np.isnan(values))
    return np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def _find_missing_values(values: FloatArray) -> BoolArray:
    return np.asarray(values == "" if is_text(values) else ~np.isfinite(values))


def _require_values(columns: Columns, is_required: BoolArray, label: str) -> None:
    for name, values in columns.items():
        if (missing_rows := np.flatnonzero(_find_missing_values(values) & is_required)).size:
            raise InputError(
                f"Row {missing_rows[0] + 1} of {label} has no finite value for {name!r}. Fill it in or delete the row: "
                "only outputs may be missing."
            )
