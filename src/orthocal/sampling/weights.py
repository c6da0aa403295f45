"""Operations on importance weights."""

import numpy as np

from orthocal.utilities.arrays import FloatArray, IntArray

# Tempering lowers the inverse temperature by this factor in each step.
_FINE_TEMPERING_FACTOR = 0.8
# Below this inverse temperature the weights are far from usable, so the steps are larger.
_COARSE_TEMPERING_BELOW = 0.01
_COARSE_TEMPERING_FACTOR = 0.3
# Ends the search if the log weights span so many orders of magnitude that no temperature suffices.
_MIN_INVERSE_TEMPERATURE = 1e-30

# Keeps a position strictly below the last cumulative weight despite rounding.
CUMULATIVE_SUM_MARGIN = 1 - 1e-12


def log_sum_exp(terms: FloatArray) -> FloatArray:
    """Return `log(sum(exp(terms)))` over the first axis. SciPy's takes several times as long on small arrays."""
    maximum = terms.max(axis=0)
    return np.asarray(maximum + np.log(np.exp(terms - maximum).sum(axis=0)))


def compute_relative_weights(log_weights: FloatArray) -> FloatArray:
    """Return `exp(log_weights)`, scaled so that the largest weight is 1."""
    return np.asarray(np.exp(log_weights - log_weights.max()))


def compute_ess(weights: FloatArray) -> float:
    """Return Kish's effective sample size of `weights` (points,), which need not be normalised."""
    return float(weights.sum() ** 2 / (weights @ weights))


def temper_weights(log_weights: FloatArray, min_ess: float) -> FloatArray:
    """Return normalised weights proportional to `exp(beta * log_weights)`.

    `beta` decreases from 1 until the effective sample size reaches `min_ess`, or half the number of finite
    `log_weights` if that is smaller.
    """
    shifted = log_weights - log_weights.max()
    min_ess = min(min_ess, 0.5 * np.isfinite(shifted).sum())
    beta = 1.0
    weights = np.exp(shifted)
    while compute_ess(weights) < min_ess and beta > _MIN_INVERSE_TEMPERATURE:
        beta *= _FINE_TEMPERING_FACTOR if beta > _COARSE_TEMPERING_BELOW else _COARSE_TEMPERING_FACTOR
        weights = np.exp(beta * shifted)
    return np.asarray(weights / weights.sum())


def resample_indices(weights: FloatArray, count: int, rng: np.random.Generator) -> IntArray:
    """Return `count` indices into `weights` by systematic resampling, in random order."""
    positions = (np.arange(count) + rng.random()) / count * weights.sum() * CUMULATIVE_SUM_MARGIN
    return rng.permutation(np.searchsorted(np.cumsum(weights), positions))


def resample_distinct(
    weights: FloatArray, count: int, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    """Resample `count` times from `weights`, and return the distinct indices and their multiplicities."""
    indices, multiplicities = np.unique(resample_indices(weights, count, rng), return_counts=True)
    return indices, multiplicities.astype(float)
