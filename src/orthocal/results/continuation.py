"""The part of the bias that comes from continuing the model linearly in θ.

A draw past a bound continues the model to where it was sampled, and a projected bias continues it by −δ. The stored
process is relative to the continued model. The continuation is therefore part of that draw's bias within the
domain. Beyond the domain the model's gradient is unbounded, so it is not used there.
"""

import numpy as np

from orthocal.bias.kernels import Correlation, Sites
from orthocal.models.base import Model
from orthocal.models.finite_differences import differentiate_along
from orthocal.results.extrapolation import Projection
from orthocal.results.record import Record
from orthocal.results.row_matching import RowMatch, find_nearest_rows
from orthocal.utilities.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    select_evenly_spaced,
    split_into_batches,
)

# The number of measured rows over which the continuation's mean square is estimated.
_SAMPLED_ROW_COUNT = 64


def find_continued_draws(record: Record, chosen: IntArray) -> IntArray:
    """Return the positions in `chosen` of the kept draws whose stored process is relative to a continued model."""
    has_tangent = record.thinned_draws.tangent_shifts[chosen].any(axis=1)
    return np.flatnonzero(has_tangent | _is_past_bound(record, chosen))


def _is_past_bound(record: Record, chosen: IntArray) -> BoolArray:
    free = record.thinned_draws.unclipped_points[chosen]
    return np.asarray((np.clip(free, *record.transform.bounds) != free).any(axis=1))


def evaluate_continuation(
    record: Record, model: Model, points: FloatArray, rows: IntArray | None, chosen: IntArray
) -> FloatArray:
    """Return the continued model minus the model, (chosen, outputs, points). A driven model needs `rows`."""
    result = np.zeros((len(chosen), len(record.outputs), len(points)))
    coordinates, steps = record.transform, record.numerics.finite_difference_steps
    if not find_continued_draws(record, chosen).size or not len(points):
        return result
    inputs, columns = (
        (record.x, rows) if record.input_space.drivers and rows is not None else (points, slice(None))
    )
    evaluate = model.bind_inputs(inputs)

    def evaluate_working(working: FloatArray) -> FloatArray:
        return evaluate(coordinates.to_physical(working))[..., columns]

    theta = record.theta[record.thinned_draws.draw_indices[chosen]]
    free, shifts = record.thinned_draws.unclipped_points[chosen], record.thinned_draws.tangent_shifts[chosen]
    clipped = np.clip(free, *coordinates.bounds)
    for batch in _split_selected(_is_past_bound(record, chosen), len(inputs)):
        at_bound = evaluate_working(clipped[batch])
        result[batch] = coordinates.extrapolate_linearly(evaluate_working, free[batch], at_bound, steps)
        result[batch] -= evaluate(theta[batch])[..., columns]
    for batch in _split_selected(shifts.any(axis=1), len(inputs)):
        result[batch] -= differentiate_along(
            evaluate_working, clipped[batch], shifts[batch], steps, coordinates.bounds
        )
    return result


def _split_selected(is_selected: BoolArray, input_count: int) -> list[IntArray]:
    """Return the indices of the selected draws, in batches that bound the memory of the model's values."""
    indices = np.flatnonzero(is_selected)
    return [indices[part] for part in split_into_batches(len(indices), input_count, limit=4_000_000)]


def extrapolate_continuation(
    record: Record, model: Model, output_index: int, match: RowMatch, projection: Projection, chosen: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the continuation's mean and its correlation with the domain, (chosen, points outside the domain).

    The mean decays from its value on the domain's boundary at the rate of the bias's kernel.
    """
    outside = np.flatnonzero(projection.is_outside[: match.new_driver_start])
    output, boundary, rows = record.outputs[output_index], projection.points[outside], match.rows[outside]
    # A driven model, and a saved table of values, can be evaluated at rows of `record.x` only.
    measured_rows, is_row = output.measured.measured_rows, rows >= 0
    rows[is_row] = measured_rows[find_nearest_rows(record, record.x[measured_rows], boundary[is_row])]
    boundary[is_row] = record.x[rows[is_row]]
    values = evaluate_continuation(record, model, boundary, rows, chosen)[:, output_index]
    offsets = Sites.from_points(match.points[outside] - boundary)
    origin = Sites.from_points(np.zeros((1, boundary.shape[1])))
    correlation = Correlation(record.kernel, origin, offsets)(output.bias.lengthscales[chosen])[:, 0]
    return np.nan_to_num(values, posinf=0, neginf=0) * correlation, correlation


def compute_continuation_variance(
    record: Record, model: Model, output_index: int, chosen: IntArray
) -> FloatArray:
    """Return each draw's mean square of the continuation at the output's measured rows."""
    rows = record.outputs[output_index].measured.measured_rows
    rows = rows[select_evenly_spaced(len(rows), _SAMPLED_ROW_COUNT)]
    values = evaluate_continuation(record, model, record.x[rows], rows, chosen)[:, output_index]
    return np.asarray(np.mean(values**2, axis=1))
