"""Detects that a Python model no longer returns the values that it returned when it was calibrated.

The stored bias corrects one model. Added to another, it gives wrong predictions with no visible symptom.
"""

from dataclasses import dataclass

import numpy as np

from orthocal.models.base import Model
from orthocal.results.record import Record
from orthocal.results.stored_model import StoredValues
from orthocal.utilities.arrays import FloatArray, select_evenly_spaced

_COMPARED_DRAW_COUNT = 5
# For a stochastic model: the tolerance, in root-mean-square differences between two identical calls.
_RANDOM_TOLERANCE = 10.0


@dataclass(frozen=True)
class ReferenceValues:
    """The calibrated model's `values` (θ, outputs, points) at a few posterior draws."""

    points: FloatArray
    theta: FloatArray
    values: FloatArray


def compute_reference_values(record: Record, model: Model) -> ReferenceValues:
    """Evaluate `model` at the measured inputs."""
    points = record.get_measurements().points
    theta = record.theta[select_evenly_spaced(len(record.theta), _COMPARED_DRAW_COUNT)]
    return ReferenceValues(points, theta, model.bind_inputs(points)(theta))


def read_reference_values(stored: StoredValues) -> ReferenceValues:
    """Extract the reference values from a saved fit's table at the measured inputs."""
    table, indices = stored.tables[0], select_evenly_spaced(len(stored.theta), _COMPARED_DRAW_COUNT)
    return ReferenceValues(table.points, stored.theta[indices], table.get_values(indices, slice(None)))


def describe_model_change(record: Record, model: Model, reference: ReferenceValues) -> str | None:
    """Return a clause that names the first output that differs from `reference`, or None if all agree."""
    evaluate = model.bind_inputs(reference.points)
    current = evaluate(reference.theta)
    repeated = evaluate(reference.theta) if record.numerics.is_stochastic else current
    for index, output in enumerate(record.outputs):
        expected, actual = reference.values[:, index], current[:, index]
        with np.errstate(invalid="ignore"):  # the model may be infinite where an output was not measured
            # Another machine's solver may differ slightly, which is harmless while the noise is far larger.
            tolerance = 0.01 * np.median(output.bias.noise_sd) + 1e-3 * np.ptp(expected, axis=0)
            scatter, difference = actual - repeated[:, index], np.abs(actual - expected)
        if record.numerics.is_stochastic:
            has_changed = _compute_rms(difference) > _RANDOM_TOLERANCE * _compute_rms(scatter) > 0
        else:
            has_changed = not np.isclose(
                actual, expected, rtol=1e-9, atol=np.nan_to_num(tolerance), equal_nan=True
            ).all()
        if not has_changed:
            continue
        if (np.isfinite(actual) != np.isfinite(expected)).any():
            return f"at the measured inputs, its {output.name} is finite in only one of the two versions"
        name = output.measured.transformed_name
        return f"at the measured inputs, its {name} differs by up to {np.nanmax(difference):.3g}"
    return None


def _compute_rms(values: FloatArray) -> float:
    return float(np.sqrt(np.mean(np.nan_to_num(values, posinf=0, neginf=0) ** 2)))
