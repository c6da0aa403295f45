"""Restriction of a calibration to the range of the runs, and detection of extrapolation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from orthocal.emulation.axes import Axis, Columns, to_unit_coordinates
from orthocal.emulation.emulators.curves import CurveEmulator
from orthocal.emulation.emulators.multi_output import Emulator
from orthocal.emulation.runs.table import RunTable
from orthocal.errors import InputError
from orthocal.parameters.space import Prior
from orthocal.utilities.arrays import FloatArray

# Beyond the runs by this fraction of their range, the emulator has nearly reverted to its prior mean.
_MAX_EXTRAPOLATION = 0.5
# Extrapolation of curves by up to this fraction of their grid's range is not reported.
_GRID_MARGIN = 0.02
# A prior is not truncated if it would lose less probability than this.
_NEGLIGIBLE_PROBABILITY = 1e-3


def _compute_margin(run_count: int) -> float:
    """Return the fraction of its range that a random design of `run_count` runs may leave empty at each end."""
    return float(np.clip(3 / run_count, 0.05, 0.25))


def validate_parameter_coverage(table: RunTable, free: tuple[str, ...], fixed: Mapping[str, float]) -> None:
    """Refuse a free parameter that the runs do not vary, and a fixed value that they do not cover."""
    for name, values in table.theta.items():
        axis = Axis.from_values(name, values[~table.is_failed])
        if name in free and axis.low == axis.high:
            raise InputError(
                f"Every finished run has {name} = {axis.low:g}, so they cannot calibrate it. Hold it fixed at "
                "that value, or add runs that vary it."
            )
        if name in fixed and axis.is_out_of_bounds(np.array([fixed[name]]), _compute_margin(len(table)))[0]:
            raise InputError(
                f"params holds {name} at {fixed[name]:g}, but the runs have it {_format_range(axis)}. Choose a value "
                "that they cover, or add runs there."
            )


def truncate_prior(prior: Prior, axis: Axis, run_count: int) -> tuple[Prior, str | None]:
    """Return `prior` truncated to the runs' range on `axis`, and a description if it was truncated."""
    low, high = np.clip(axis.compute_bounds(_compute_margin(run_count)), prior.low, prior.high).tolist()
    if (low, high) == (prior.low, prior.high):
        return prior, None
    below, above = _compute_cdf(prior, np.array([low, high]))
    if above - below < 1e-9:
        raise InputError(
            f"The prior of {axis.name} is {prior.description}, but the runs have it {_format_range(axis)}. "
            "Check its units, or add runs where the prior is."
        )
    if above - below > 1 - _NEGLIGIBLE_PROBABILITY:
        return prior, None
    description = f"{prior.description}, limited to what the runs cover ({low:.4g} to {high:.4g})"

    def compute_quantile(probabilities: FloatArray) -> FloatArray:
        return np.asarray(np.clip(prior.quantile(below + probabilities * (above - below)), low, high))

    sentence = (
        f"{1 - (above - below):.1%} of the prior of {axis.name} lies beyond the runs, which have it "
        f"{_format_range(axis)}, so only {low:.4g} to {high:.4g} was considered."
    )
    return replace(prior, description=description, low=low, high=high, quantile=compute_quantile), sentence


def _compute_cdf(prior: Prior, values: FloatArray) -> FloatArray:
    low, high = np.zeros(len(values)), np.ones(len(values))
    for _ in range(45):
        middle = (low + high) / 2
        is_under = prior.quantile(middle) < values
        low, high = np.where(is_under, middle, low), np.where(is_under, high, middle)
    return (low + high) / 2


def describe_input_extrapolation(emulator: Emulator, output: str, points: Columns, label: str) -> str | None:
    """Describe any extrapolation of `output` to `points`, named `label`. Raise `InputError` if it is too far."""
    output_emulator = emulator.outputs[output]
    if isinstance(output_emulator, CurveEmulator):
        training_inputs, margin = output_emulator.grid, _GRID_MARGIN
    else:
        training_inputs, margin = (
            output_emulator.process.training_points[:, : output_emulator.process.input_count],
            _compute_margin(len(output_emulator.process)),
        )
    start, sentences = 0, []
    for axis in emulator.input_axes:
        unit_points = to_unit_coordinates((axis,), points)
        covered = training_inputs[:, start : start + unit_points.shape[1]]
        start += unit_points.shape[1]
        excess = np.maximum(covered.min(axis=0) - unit_points, unit_points - covered.max(axis=0)).max(axis=1)
        is_constant = not axis.levels and axis.low == axis.high
        if excess.max() <= (1e-6 if is_constant else margin):
            continue
        location = f"{label} reach {axis.name} = {points[axis.name][excess.argmax()]}"
        if axis.levels:
            raise InputError(
                f"{location}, where no run gave {output!r}. Add runs there, or leave those rows out."
            )
        low, high = axis.to_physical(np.array([covered.min(), covered.max()]))
        sentence = f"{location}, but the runs of {output!r} have it {_format_range(replace(axis, low=low, high=high))}."
        if is_constant or excess.max() > _MAX_EXTRAPOLATION * np.ptp(covered):
            raise InputError(
                f"{sentence} That is too far to extrapolate. Check the units, or add runs there."
            )
        sentences.append(sentence)
    return " ".join(sentences) or None


def _format_range(axis: Axis) -> str:
    return f"from {axis.low:.4g} to {axis.high:.4g}" if axis.high > axis.low else f"only at {axis.low:g}"
