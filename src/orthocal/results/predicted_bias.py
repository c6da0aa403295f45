"""The bias at the inputs of a prediction: within the domain, beyond it, and under new drivers."""

from collections.abc import Iterator

import numpy as np

from orthocal.bias.posterior.base import ConditionalDraws
from orthocal.models.base import Model
from orthocal.results.continuation import (
    compute_continuation_variance,
    evaluate_continuation,
    extrapolate_continuation,
    find_continued_draws,
)
from orthocal.results.extrapolation import Projection, project_onto_domain
from orthocal.results.record import Record
from orthocal.results.row_matching import RowMatch
from orthocal.utilities.arrays import FloatArray, IntArray

# A model's error usually grows beyond the domain, which a stationary prior does not allow for. An independent
# zero-mean term is added, whose sd rises linearly to this multiple of the bias's sd at one domain width away.
_EXTRAPOLATION_SD_RATIO = 3.0
# An input that was constant has no width. Its term has the sd of the difference of two independent biases.
_CONSTANT_INPUT_SD_RATIO = 2**0.5


def predict_bias(
    record: Record, model: Model, match: RowMatch, chosen: IntArray, rng: np.random.Generator
) -> Iterator[ConditionalDraws]:
    """Yield each output's bias at `match.points`, in the `chosen` kept draws."""
    continuation = None
    if find_continued_draws(record, chosen).size:
        rows = match.rows[: match.new_driver_start]
        continuation = evaluate_continuation(record, model, match.known_points, rows, chosen)
    for index, output in enumerate(record.outputs):
        bias = _draw_process(record, index, match, chosen, rng)
        projection = project_onto_domain(record, output, match.points)
        columns = np.flatnonzero(
            projection.is_outside | (np.arange(len(match.points)) >= match.new_driver_start)
        )
        relative_sd = _compute_relative_sd(record, output.name, projection.excess[columns])
        variance = output.bias.bias_sd[chosen, None] ** 2 * relative_sd**2
        if continuation is not None:
            mean, correlation = _limit_to_domain(
                record, model, index, match, projection, chosen, continuation[:, index]
            )
            bias = bias.add_offset(mean)
            if columns.size:
                # Where it is uncorrelated with the domain, the continuation adds only to the prior variance.
                prior_variance = compute_continuation_variance(record, model, index, chosen)[:, None]
                variance += prior_variance * (
                    np.maximum(1 - correlation[:, columns] ** 2, 0) + relative_sd**2
                )
        yield _add_variance(bias, columns, variance, rng)


def _compute_relative_sd(record: Record, output_name: str, excess: FloatArray) -> FloatArray:
    """Return the sd of the extrapolation term at each point, as a multiple of the bias's sd."""
    is_constant = np.isinf(excess)
    distance = np.minimum(np.linalg.norm(np.where(is_constant, 0, excess), axis=1), 1)
    # `Bias(sd=...)` states the prior along the inputs that vary, so it is used as given.
    distance *= record.get_draw_key("bias_sd", output_name) in record.hyperparameters
    return np.asarray(
        np.hypot(_EXTRAPOLATION_SD_RATIO * distance, _CONSTANT_INPUT_SD_RATIO * is_constant.any(axis=1))
    )


def _limit_to_domain(
    record: Record,
    model: Model,
    output_index: int,
    match: RowMatch,
    projection: Projection,
    chosen: IntArray,
    continuation: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the continuation's mean at every point, and its correlation with its values in the domain."""
    mean, correlation = np.zeros((2, len(chosen), len(match.points)))
    mean[:, : match.new_driver_start], correlation[:, : match.new_driver_start] = continuation, 1
    outside = np.flatnonzero(projection.is_outside[: match.new_driver_start])
    if outside.size:
        mean[:, outside], correlation[:, outside] = extrapolate_continuation(
            record, model, output_index, match, projection, chosen
        )
    return mean, correlation


def _draw_process(
    record: Record, output_index: int, match: RowMatch, chosen: IntArray, rng: np.random.Generator
) -> ConditionalDraws:
    """Draw the Gaussian process given the measurements, and from its prior at the rows with new drivers."""
    bias = record.restore_bias(output_index, record.get_measurements())
    segments = zip(np.split(match.points, [match.new_driver_start]), (False, True), strict=True)
    parts = [
        bias.sample_bias(
            points,
            chosen,
            sweep_indices=record.thinned_draws.sweep_indices[chosen],
            from_prior=uses_prior,
            rng=rng,
        )
        for points, uses_prior in segments
        if len(points)
    ]
    if len(parts) == 1:
        return parts[0]
    return ConditionalDraws(*map(np.hstack, zip(*(vars(part).values() for part in parts), strict=True)))


def _add_variance(
    bias: ConditionalDraws, columns: IntArray, variance: FloatArray, rng: np.random.Generator
) -> ConditionalDraws:
    """Add a zero-mean term with `variance` (draws, columns). One normal variate per draw keeps curves smooth."""
    if not variance.any():
        return bias
    draws, total_variance = bias.draws.copy(), bias.variance.copy()
    draws[:, columns] += np.sqrt(variance) * rng.standard_normal((len(draws), 1))
    total_variance[columns] += variance.mean(axis=0)
    return ConditionalDraws(bias.means, total_variance, draws)
