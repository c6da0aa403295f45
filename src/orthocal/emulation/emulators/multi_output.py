"""The emulator of a simulator: one emulator for each output, with a shared normalisation."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from orthocal.emulation.axes import Axis, Columns, build_axes, to_unit_coordinates
from orthocal.emulation.emulators.curves import CurveEmulator
from orthocal.emulation.emulators.predictor import Predictor
from orthocal.emulation.emulators.scattered import ScatteredEmulator
from orthocal.emulation.runs.table import RunTable, average_duplicates, find_unique_column_rows, select_rows
from orthocal.errors import InputError
from orthocal.utilities.arrays import BoolArray, FloatArray

# The mean, the variance, a lengthscale and the nugget are all estimated from the runs.
MIN_RUN_COUNT = 4
# Exact Gaussian-process regression takes O(runs³) time and O(runs²) memory.
MAX_RUN_COUNT = 5000


@dataclass(frozen=True)
class Emulator:
    """Gaussian-process emulators of all outputs of a simulator.

    Attributes:
        input_axes: the normalisation of each input.
        parameter_axes: the normalisation of each parameter that varies between the runs.
        outputs: each output's emulator, by name.
    """

    input_axes: tuple[Axis, ...]
    parameter_axes: tuple[Axis, ...]
    outputs: dict[str, CurveEmulator | ScatteredEmulator]

    @classmethod
    def from_table(cls, table: RunTable, linear_parameters: Collection[str] = ()) -> Emulator:
        """Train an emulator.

        Args:
            table: the runs. Failed runs are ignored.
            linear_parameters: the names of parameters that keep a linear axis even if their runs are log-spaced.
        """
        validate_run_count(table)
        table = table.select_runs(~table.is_failed)
        input_axes = build_axes(table.inputs)
        parameter_axes = tuple(
            replace(axis, is_logarithmic=False) if axis.name in linear_parameters else axis
            for axis in build_axes(table.theta)
            if axis.high > axis.low
        )
        if not parameter_axes:
            raise InputError(
                "Every finished run has the same parameters. Add runs at other parameter values: see oc.design."
            )
        return cls(input_axes, parameter_axes, {}).retrain_outputs(table)

    def retrain_outputs(self, table: RunTable) -> Emulator:
        """Return an emulator with the same axes, trained on the successful runs in `table`."""
        table = table.select_runs(~table.is_failed)
        inputs, theta = (
            to_unit_coordinates(self.input_axes, table.inputs),
            to_unit_coordinates(self.parameter_axes, table.theta),
        )
        # Sorting makes the result independent of the row order. Duplicates would bias leave-one-out validation.
        unique_rows, group_indices = find_unique_column_rows(
            table.theta if table.has_curves else {**table.theta, **table.inputs}
        )
        theta = theta[unique_rows]
        outputs: dict[str, CurveEmulator | ScatteredEmulator] = {}
        for name, raw_values in table.outputs.items():
            if len(unique_rows) == len(raw_values):
                values = raw_values[unique_rows]
            else:
                values = average_duplicates(raw_values, group_indices, len(unique_rows))
            if table.has_curves:
                outputs[name] = _train_curve_emulator(name, inputs, theta, values)
            else:
                is_usable = ~np.isnan(values)
                _validate_usable_count(name, is_usable)
                outputs[name] = ScatteredEmulator.from_runs(
                    inputs[unique_rows][is_usable], theta[is_usable], values[is_usable]
                )
        return replace(self, outputs=outputs)

    @property
    def relative_error(self) -> float:
        """The relative leave-one-out error, summed over the outputs."""
        return sum(output.cross_validation.relative_error for output in self.outputs.values())

    def bind_inputs(self, output: str, points: Columns) -> Predictor:
        """Return the predictor of the named `output` at `points`, which are physical input columns by name."""
        return self.outputs[output].bind_inputs(to_unit_coordinates(self.input_axes, points))

    def get_emulated_grid(self, table: RunTable, output: str) -> dict[str, FloatArray]:
        """Return the input columns of the grid points in `table` at which the named `output` is emulated."""
        return select_rows(table.inputs, _find_emulated_points(table.outputs[output]))


def validate_run_count(table: RunTable) -> None:
    """Raise `InputError` if `table` exceeds `MAX_RUN_COUNT`, or an output has under `MIN_RUN_COUNT` usable runs."""
    if len(table) > MAX_RUN_COUNT:
        layout = "curves" if table.has_curves else "scattered rows"
        raise InputError(
            f"The run table has {len(table):,} {layout}, and the emulator takes at most {MAX_RUN_COUNT:,}. Keep the "
            "runs nearest to plausible parameter values. If each run is a curve with its own steps, interpolate "
            "the curves to one grid."
        )
    for name, values in table.outputs.items():
        _validate_usable_count(name, np.asarray(~np.isnan(values).all(axis=tuple(range(1, values.ndim)))))


def _find_emulated_points(values: FloatArray) -> BoolArray:
    """Return a mask of the columns of `values` (runs, points) that have enough runs for an emulator."""
    return np.asarray(np.sum(~np.isnan(values), axis=0) >= MIN_RUN_COUNT)


def _train_curve_emulator(
    name: str, grid: FloatArray, theta: FloatArray, values: FloatArray
) -> CurveEmulator:
    is_emulated = _find_emulated_points(values)
    is_usable = np.asarray(~np.isnan(values[:, is_emulated]).all(axis=1))
    _validate_usable_count(name, is_usable)
    return CurveEmulator.from_runs(
        grid[is_emulated], theta[is_usable], values[np.ix_(is_usable, is_emulated)]
    )


def _validate_usable_count(name: str, is_usable: BoolArray) -> None:
    if is_usable.sum() < MIN_RUN_COUNT:
        raise InputError(
            f"Only {is_usable.sum()} distinct run(s) have a usable value of {name!r}, and an emulator needs at "
            f"least {MIN_RUN_COUNT}. About ten runs per parameter are recommended: oc.design selects them."
        )
