"""Warnings about priors that conflict with the data, or that the data do not update."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orthocal.diagnostics.identifiability import find_redundancy
from orthocal.models.base import Model
from orthocal.models.finite_differences import FiniteDifferences
from orthocal.noise.base import NoiseModel
from orthocal.results.record import PRIOR_PROBABILITIES, FitWarning, Parameter, Record
from orthocal.utilities.arrays import FloatArray, select_evenly_spaced
from orthocal.utilities.formatting import format_list, format_to_precision

# A posterior within this many nats of its prior is uninformed. Excluding 5% of the prior's range gives 0.05.
_MIN_DIVERGENCE = 0.05
_BIN_COUNT = 10
# Above this probability of lying on a bound, the optimum is taken to be beyond it.
_MAX_BOUND_PROBABILITY = 0.995
# In standard errors: how far past the prior's end least squares must lie.
_CONFLICT_Z_SCORE = 3.0
# Bounds the cost of the Gauss-Newton step.
_MAX_ROWS = 20_000


def find_prior_warnings(record: Record, model: Model) -> Iterator[FitWarning]:
    """Yield a warning for each prior-data conflict, and one for all uninformed parameters."""
    directions = _find_conflict_directions(record, model)
    for parameter_index, parameter in enumerate(record.parameters):
        if evidence := _describe_conflict(record, parameter_index, directions[parameter_index]):
            yield FitWarning(
                "prior-conflict",
                f"The prior of {parameter.name} ({parameter.prior_description}) conflicts with the data: {evidence}. "
                "Widen the prior unless you are sure of it, and check the units.",
            )
    uninformed = [
        parameter.name
        for parameter, direction in zip(record.parameters, directions, strict=True)
        if _compute_divergence(parameter, record.draws[parameter.name]) < _MIN_DIVERGENCE and not direction
    ]
    if uninformed:
        yield _build_uninformed_warning(record, uninformed)


def _compute_divergence(parameter: Parameter, draws: FloatArray) -> float:
    """The Kullback-Leibler divergence of the posterior from the prior, over bins of equal prior mass."""
    edges = np.interp(np.arange(1, _BIN_COUNT) / _BIN_COUNT, PRIOR_PROBABILITIES, parameter.prior_quantiles)
    fractions = np.bincount(np.searchsorted(edges, draws.ravel())) / draws.size
    return float(fractions[fractions > 0] @ np.log(_BIN_COUNT * fractions[fractions > 0]))


def _build_uninformed_warning(record: Record, names: list[str]) -> FitWarning:
    its, it = ("its", "it") if len(names) == 1 else ("each one's", "them")
    is_together = any(name in group for group in find_redundancy(record).groups for name in names)
    return FitWarning(
        "uninformed-parameter",
        f"The data did not inform {format_list(names)}{', except in combination' if is_together else ''}: {its} "
        f"interval is just the prior's. Do not quote that as a result. Hold {'one' if is_together else it} fixed, "
        f"or measure where the model is sensitive to {it} (see fit.sensitivity()).",
    )


def _describe_conflict(record: Record, parameter_index: int, direction: int) -> str | None:
    parameter, limits = record.parameters[parameter_index], _compute_prior_limits(record)[:, parameter_index]
    side = int(np.argmax(parameter.bound_probabilities))
    if parameter.bound_probabilities[side] > _MAX_BOUND_PROBABILITY:
        return f"the best fit almost surely lies past its bound, {record.transform.support[side, parameter_index]:.15g}"
    draws = record.draws[parameter.name]
    median, sd = float(np.median(draws)), float(draws.std())
    if not limits[0] <= median <= limits[1]:
        return f"the estimate, {format_to_precision(median, sd)}, lies far out in the prior's tail"
    # Under another loss, θ can lie well within the prior although least squares does not.
    limit = limits[int(direction > 0)]
    if direction and direction * (limit - median) < 5 * sd and not any(parameter.bound_probabilities):
        return f"least squares lies {'above' if direction > 0 else 'below'} {format_to_precision(limit, sd)}"
    return None


def _compute_prior_limits(record: Record) -> FloatArray:
    """Return (2, parameters): a prior's extreme quantile on a side with a tail, and otherwise its bound."""
    quantiles = np.array([parameter.prior_quantiles for parameter in record.parameters]).T
    # A prior spread evenly over decades thins out on one of these scales only.
    spacings = np.diff([quantiles, record.transform.to_standardised(quantiles)], axis=1)
    has_tail = (spacings[:, [0, -1]] > 5 * spacings[:, [len(quantiles) // 2]]).all(axis=0)
    return np.where(has_tail, quantiles[[0, -1]], record.transform.support)


def _find_conflict_directions(record: Record, model: Model) -> list[int]:
    """For each parameter, +1 or −1 if least squares lies clearly above or below the ends of its prior.

    A narrow prior determines the posterior whatever the data, and the residuals are attributed to noise. So the
    posterior alone cannot show this conflict.
    """
    transform = record.transform
    fitted = np.array([parameter.least_squares for parameter in record.parameters])
    point, (low, high) = (
        transform.to_standardised(fitted),
        transform.to_standardised(_compute_prior_limits(record)),
    )
    is_outside = (point < low + 1e-6) | (point > high - 1e-6)
    if not is_outside.any():
        return [0] * len(fitted)
    estimate, standard_errors = _estimate_unbounded_least_squares(
        record, model, np.clip(point, *transform.bounds)
    )
    is_above, is_below = (
        estimate - high > _CONFLICT_Z_SCORE * standard_errors,
        low - estimate > _CONFLICT_Z_SCORE * standard_errors,
    )
    return list((is_above.astype(int) - is_below) * is_outside)


def _select_reference_noise(record: Record, noise: NoiseModel) -> NoiseModel:
    """Return the noise model under which a conflict is judged.

    With no bias, an inferred correlation absorbs the smooth misfit that a conflicting prior causes. It would
    inflate the standard errors and mask the conflict, so it is omitted.
    """
    is_confounded = record.bias_kind == "none" and noise.specification.correlation == "auto"
    return replace(noise, autocorrelation=None) if is_confounded else noise


def _estimate_unbounded_least_squares(
    record: Record, model: Model, point: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """One Gauss-Newton step from `point` that ignores the bounds, and its standard errors."""
    transform, numerics = record.transform, record.numerics
    rows = select_evenly_spaced(len(record.x), _MAX_ROWS if model.is_pointwise else len(record.x))
    evaluate = model.bind_inputs(record.x[rows])
    measured = np.array([output.measured.values[rows] for output in record.outputs])
    is_measured = ~np.isnan(measured)
    noises = [_select_reference_noise(record, output.measured.noise) for output in record.outputs]
    series_rows = [noise.sort_rows(rows[mask]) for noise, mask in zip(noises, is_measured, strict=True)]

    def compute_residuals(points: FloatArray) -> FloatArray:
        values = np.nan_to_num(measured - evaluate(transform.to_physical(points)), posinf=0, neginf=0)
        for index, series in enumerate(series_rows):
            if series.size:
                columns, covariance = np.searchsorted(rows, series), noises[index].build_covariance(series)
                values[:, index, columns] = covariance.whiten_values(values[:, index, columns])
        return values.reshape(len(points), -1)

    residuals = compute_residuals(point[None])
    differencing = FiniteDifferences(
        numerics.finite_difference_steps, False, numerics.gradient_error, transform.bounds
    )
    jacobian = -differencing.compute_gradients(compute_residuals, point[None], residuals)[0]
    # Bias counts as noise here, and no output is taken to be more exact than its noise.
    counts = np.maximum(is_measured.sum(axis=1), 1)
    residual_rms = np.sqrt((residuals.reshape(measured.shape) ** 2).sum(axis=1) / counts)
    known_sds = np.array([output.measured.noise.known_sd or 0.0 for output in record.outputs])
    inflation = np.sqrt(counts.sum() / max(counts.sum() - len(point) - 2, 1))
    weights = np.repeat(1 / np.maximum(np.maximum(inflation * residual_rms, known_sds), 1e-150), len(rows))
    # The small ridge term gives an unidentified direction a large standard error, rather than zero.
    inverse = np.linalg.pinv(np.hstack([jacobian * weights, 1e-4 * np.eye(len(point))]), rcond=0)
    return point + (residuals[0] * weights) @ inverse[: len(weights)], np.linalg.norm(inverse, axis=0)
