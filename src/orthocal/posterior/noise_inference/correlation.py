"""Selecting the autocorrelated part of the noise.

On a short series the data cannot tell such noise from a rough bias, and the most probable model alone would give
intervals that are too narrow. So θ's linearised posterior is averaged over all candidates, and the sampler gets the
most probable candidate whose own posterior is close to that average (a projection, as in Goutis and Robert 1998).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize
from scipy.special import expit, logit

from orthocal.noise.autocorrelation import Autocorrelation, Series
from orthocal.noise.base import NoiseModel
from orthocal.posterior.noise_inference.evidence import Evidence, mix_evidence
from orthocal.utilities.arrays import FloatArray

# The prior: this mass on an autocorrelated part, spread evenly over its variance fraction and its log length.
_PRIOR_PROBABILITY = 0.2
_FRACTIONS = (0.15, 0.5, 0.8, 0.98)
_MAX_LENGTH_STEP = 2.2
# In mean spacings of the rows. A shorter correlation hardly widens the intervals.
_MIN_LENGTH = 0.9
# As a fraction of the series. Slower drift cannot be told from bias, and a longer part would absorb a smooth bias.
_MAX_LENGTH_FRACTION = 0.08
# The search stops after the first fraction if that leaves a smaller probability of any autocorrelation.
_NEGLIGIBLE_PROBABILITY = 0.01
# Per parameter. A posterior sd that is a tenth too small has this divergence, and its 95% interval covers 92%.
_MAX_DIVERGENCE = 0.01
# A candidate with more of the posterior than this shows that the grid is too coarse, and is refined.
_DOMINANT_PROBABILITY = 0.5
_MAX_REFINEMENT_EVALUATIONS = 30


@dataclass(frozen=True)
class _Candidate:
    autocorrelation: Autocorrelation | None
    evidence: Evidence


def select_autocorrelation(
    noise: NoiseModel, series: Series, compute_evidence: Callable[[NoiseModel], Evidence]
) -> Autocorrelation | None:
    """Return the autocorrelated part for `noise` along `series`, or None if independent noise serves."""

    def evaluate_candidate(fraction: float, length: float) -> _Candidate:
        autocorrelation = Autocorrelation(float(fraction), float(length), series.positions)
        return _Candidate(autocorrelation, compute_evidence(replace(noise, autocorrelation=autocorrelation)))

    prior_probability = 1.0 if noise.specification.correlation == "ar1" else _PRIOR_PROBABILITY
    max_length = max(_MAX_LENGTH_FRACTION * series.length, _MIN_LENGTH)
    length_count = 1 + int(np.ceil(np.log(max_length / _MIN_LENGTH) / np.log(_MAX_LENGTH_STEP)))
    candidates = [_Candidate(None, compute_evidence(replace(noise, autocorrelation=None)))]
    for fraction in _FRACTIONS:
        lengths = np.geomspace(_MIN_LENGTH, max_length, length_count)
        candidates += [evaluate_candidate(fraction, length) for length in lengths]
        probabilities, average = _compare_candidates(candidates, prior_probability)
        if 1 - probabilities[0] < _NEGLIGIBLE_PROBABILITY:
            return None
    index = _select_closest(candidates, probabilities, average)
    selected = candidates[index].autocorrelation
    if selected is None:
        return None
    if probabilities[index] > _DOMINANT_PROBABILITY:
        selected = _maximise_evidence(selected, max_length, evaluate_candidate)
    return replace(selected, probability=float(1 - probabilities[0]))


def _compare_candidates(
    candidates: list[_Candidate], prior_probability: float
) -> tuple[FloatArray, Evidence]:
    """Return each candidate's posterior probability, and their average. The first is independent noise."""
    priors = np.full(len(candidates), prior_probability / (len(candidates) - 1))
    priors[0] = 1 - prior_probability
    average = mix_evidence([candidate.evidence for candidate in candidates], priors)
    log_marginals = np.array([candidate.evidence.log_marginal for candidate in candidates])
    return priors * np.exp(np.where(priors > 0, log_marginals - average.log_marginal, 0)), average


def _select_closest(candidates: list[_Candidate], probabilities: FloatArray, average: Evidence) -> int:
    divergences = np.array([average.compute_divergence(candidate.evidence) for candidate in candidates])
    divergences[probabilities == 0] = np.inf
    return int(np.lexsort((-probabilities, np.maximum(divergences, _MAX_DIVERGENCE)))[0])


def _maximise_evidence(
    start: Autocorrelation, max_length: float, evaluate_candidate: Callable[[float, float], _Candidate]
) -> Autocorrelation:
    def to_values(coordinates: FloatArray) -> tuple[float, float]:
        return min(float(expit(coordinates[0])), _FRACTIONS[-1]), min(
            float(np.exp(coordinates[1])), max_length
        )

    first = np.array([logit(start.fraction), np.log(start.length)])
    result = optimize.minimize(
        lambda coordinates: -evaluate_candidate(*to_values(coordinates)).evidence.log_marginal,
        first,
        method="Nelder-Mead",
        options={
            "initial_simplex": first - [[0, 0], [0.5, 0], [0, 0.3]],
            "maxfev": _MAX_REFINEMENT_EVALUATIONS,
            "xatol": np.inf,
            "fatol": 0.1,
        },
    )
    return Autocorrelation(*to_values(result.x), start.positions)
