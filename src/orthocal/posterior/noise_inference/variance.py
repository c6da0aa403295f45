"""Selecting the variance function: a constant sd, or one linear in the signal's distance from an origin."""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.special import expit, logsumexp, softmax

from orthocal.noise.base import NoiseModel
from orthocal.noise.gaussian import InferredNoise, SignalNoise
from orthocal.posterior.noise_inference.evidence import Evidence
from orthocal.utilities.arrays import FloatArray

# The prior: this mass on a varying sd, with a log-uniform ratio of the largest sd to the smallest.
_PRIOR_PROBABILITY = 0.3
_LOG_SD_RATIOS = np.linspace(np.log(1.3), np.log(300), 9)
# The evidence is smooth in that ratio, so a spline integrates it between the grid's values.
_INTEGRATION_POINT_COUNT = 200
# A wrong weighting costs more than a missed mild one, so a varying sd needs this posterior probability.
_MIN_PROBABILITY = 0.8
# The other ratios are evaluated only for the origin that is best at this one, and only if it beats a constant sd.
_SCREENING_LOG_RATIO = np.log(2)


def to_constant_variance(noise: NoiseModel) -> NoiseModel:
    """Return `noise` without its variance function."""
    return InferredNoise(np.ones(len(noise.scale_factors)), **noise.get_shared_fields())


def select_variance_function(
    noise: NoiseModel, signal: FloatArray, compute_evidence: Callable[[NoiseModel], Evidence]
) -> NoiseModel:
    """Return `noise` with the variance function that the evidence supports.

    Args:
        noise: the current model, whose outliers and autocorrelation are kept.
        signal: the fitted reality in each row; NaN where the output was not measured.
        compute_evidence: of a candidate.
    """
    constant = to_constant_variance(noise)
    low, high = float(np.nanmin(signal)), float(np.nanmax(signal))
    if not high > low:
        return constant

    def build_candidate(origin: float, log_sd_ratio: float) -> NoiseModel:
        return SignalNoise.from_signal(
            signal, origin, float(np.exp(log_sd_ratio)), **noise.get_shared_fields()
        )

    is_required = noise.specification.variance == "signal"
    origins = [low, high, 0.0] if low < 0 < high else [low, high]
    screening = [
        compute_evidence(build_candidate(origin, _SCREENING_LOG_RATIO)).log_marginal for origin in origins
    ]
    log_constant = compute_evidence(constant).log_marginal
    if max(screening) < log_constant and not is_required:
        return constant
    origin = origins[int(np.argmax(screening))]
    log_marginals = [
        compute_evidence(build_candidate(origin, value)).log_marginal for value in _LOG_SD_RATIOS
    ]
    log_ratios = np.linspace(_LOG_SD_RATIOS[0], _LOG_SD_RATIOS[-1], _INTEGRATION_POINT_COUNT)
    interpolated = make_interp_spline(_LOG_SD_RATIOS, log_marginals)(log_ratios)
    log_bayes_factor = logsumexp(interpolated) - np.log(len(log_ratios) * len(origins)) - log_constant
    probability = expit(log_bayes_factor + np.log(_PRIOR_PROBABILITY / (1 - _PRIOR_PROBABILITY)))
    if probability < _MIN_PROBABILITY and not is_required:
        return constant
    # The few quietest rows hardly bound the ratio from above, so their variance is averaged, not its logarithm.
    return build_candidate(origin, -0.5 * np.log(softmax(interpolated) @ np.exp(-2 * log_ratios)))
