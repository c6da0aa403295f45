"""A proposal that rejects improbable draws by a cheap surrogate, before the target is evaluated.

Accepting a draw from q with probability min(1, s / q) gives draws of density proportional to min(q, s)
(Tierney 1994). That density is known, so the sampler is exact however inaccurate the surrogate s is.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.optimize import brentq

from orthocal.sampling.proposals import Proposal
from orthocal.utilities.arrays import FloatArray, split_into_batches

# The filter.
# The fraction of draws that pass. The surrogate is cheap enough to evaluate the other 39 in 40.
_ACCEPTANCE_RATE = 0.025
# Every draw passes with at least this probability, in case the surrogate misses a part of the posterior.
_MIN_ACCEPTANCE_PROBABILITY = 0.05 * _ACCEPTANCE_RATE
# Bounds the memory of one batch of candidates.
_MAX_CANDIDATE_COUNT = 20_000
# The draws from which the acceptance rate is estimated, of which about 250 pass.
_TUNING_DRAW_COUNT = 10_000

# The surrogate.
# Trades the surrogate's accuracy against its cost for each candidate.
_FEATURE_COUNT = 384
# Heavy tails allow for the residuals' unknown scales and for the surrogate's own error.
_DEGREES_OF_FREEDOM = 3
# A feature depends on this many parameters on average, since interactions of high order are rare.
_MEAN_ACTIVE_PARAMETERS = 3.5
# No parameter enters every feature.
_MAX_INCLUSION_PROBABILITY = 0.8
# These keep tanh mildly nonlinear over the standardised points.
_SLOPE_SD = 0.6
_OFFSET_SD = 0.7
# The ridge penalty for each point, which keeps the normal equations well conditioned.
_RIDGE_PENALTY = 1e-7
# About this many points suffice to estimate how nonlinearly each parameter acts.
_CURVATURE_POINT_COUNT = 300
# The array elements in one batch of features, which then fits the processor's cache.
_BATCH_SIZE = 60_000


@dataclass(frozen=True)
class RandomFeatureSurrogate:
    """An approximate posterior: each standardised residual is linear in random tanh features, and Student-t."""

    compute_log_prior: Callable[[FloatArray], FloatArray]
    slopes: FloatArray  # (dimension, features)
    offsets: FloatArray  # (features,)
    coefficients: FloatArray  # (features, residuals)

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        """Return the unnormalised log density at `points` (points, dimension), (points,)."""
        single_precision, penalties = points.astype(np.float32), np.empty(len(points))
        for batch in split_into_batches(len(points), _FEATURE_COUNT, limit=_BATCH_SIZE):
            features = single_precision[batch] @ self.slopes
            features += self.offsets
            residuals = np.tanh(features, out=features) @ self.coefficients
            penalties[batch] = np.log1p(residuals**2 / _DEGREES_OF_FREEDOM).sum(axis=1)
        return np.asarray(self.compute_log_prior(points) - (_DEGREES_OF_FREEDOM + 1) / 2 * penalties)


def fit_surrogate(
    points: FloatArray,
    residuals: FloatArray,
    *,
    compute_log_prior: Callable[[FloatArray], FloatArray],
    rng: np.random.Generator,
) -> RandomFeatureSurrogate:
    """Regress `residuals` (points, residuals) on random features of `points` (points, dimension).

    Points with small residuals have more weight. A first pass finds the parameters that act nonlinearly, and the
    second includes those in more features.
    """
    shape, sds = (points.shape[1], _FEATURE_COUNT), points.std(axis=0)[:, None]
    sqrt_weights = 1 / np.sqrt(1 + np.mean(residuals**2, axis=1, keepdims=True))
    curvature = np.ones(len(sds))
    for _ in range(2):
        inclusion = np.minimum(
            _MEAN_ACTIVE_PARAMETERS * curvature / curvature.sum(), _MAX_INCLUSION_PROBABILITY
        )
        slopes = _SLOPE_SD * rng.standard_normal(shape) * (rng.random(shape) < inclusion[:, None]) / sds
        offsets = _OFFSET_SD * rng.standard_normal(_FEATURE_COUNT) - points.mean(axis=0) @ slopes
        features = np.tanh(points @ slopes + offsets)
        design = features * sqrt_weights
        gram = design.T @ design + _RIDGE_PENALTY * len(points) * np.eye(_FEATURE_COUNT)
        coefficients = np.linalg.solve(gram, design.T @ (residuals * sqrt_weights))
        derivatives = 1 - features[:: len(points) // _CURVATURE_POINT_COUNT + 1] ** 2
        gradients = (derivatives * (slopes * sds)[:, None]) @ coefficients
        curvature = np.sqrt(gradients.var(axis=1).sum(axis=1)) + 1e-12
    arrays = (array.astype(np.float32) for array in (slopes, offsets, coefficients))
    return RandomFeatureSurrogate(compute_log_prior, *arrays)


@dataclass(frozen=True)
class RejectionFilteredProposal(Proposal):
    """A proposal that is thinned wherever its density exceeds `exp(log_scale)` times the surrogate's."""

    surrogate: RandomFeatureSurrogate = field(kw_only=True)
    log_scale: float = field(kw_only=True)

    is_normalised: ClassVar[bool] = False

    def sample_points(self, count: int, rng: np.random.Generator) -> FloatArray:
        candidate_count = min(_MAX_CANDIDATE_COUNT, int(count / _ACCEPTANCE_RATE))
        accepted: list[FloatArray] = []
        while sum(map(len, accepted)) < count:
            transformed = self.mixture.sample_points(candidate_count, rng)
            points = self.transform.apply_inverse(transformed)
            log_unfiltered = self._compute_log_density_from_transformed(transformed)
            log_acceptance = self._compute_log_acceptance(points, log_unfiltered)
            accepted.append(points[log_acceptance > -rng.standard_exponential(len(points))])
        return np.vstack(accepted)[:count]

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        log_unfiltered = super().compute_log_density(points)
        return log_unfiltered + self._compute_log_acceptance(points, log_unfiltered)

    def _compute_log_acceptance(self, points: FloatArray, log_unfiltered: FloatArray) -> FloatArray:
        return _clip_log_ratios(self.surrogate.compute_log_density(points) + self.log_scale - log_unfiltered)


def add_rejection_filter(
    proposal: Proposal, surrogate: RandomFeatureSurrogate, rng: np.random.Generator
) -> RejectionFilteredProposal:
    """Return `proposal` filtered by `surrogate`, which is scaled so that `_ACCEPTANCE_RATE` of the draws pass."""
    points = proposal.sample_points(_TUNING_DRAW_COUNT, rng)
    log_ratios = surrogate.compute_log_density(points) - proposal.compute_log_density(points)
    log_ratios = log_ratios[np.isfinite(log_ratios)]

    def compute_rate_error(log_scale: float) -> float:
        return float(np.exp(_clip_log_ratios(log_ratios + log_scale)).mean() - _ACCEPTANCE_RATE)

    # At the lower end of the bracket every probability is at its minimum, and at the upper end it is 1.
    log_scale = brentq(compute_rate_error, -log_ratios.max() - 20, -log_ratios.min())
    return RejectionFilteredProposal(
        proposal.mixture, proposal.transform, surrogate=surrogate, log_scale=log_scale
    )


def _clip_log_ratios(log_ratios: FloatArray) -> FloatArray:
    return np.asarray(np.clip(log_ratios, np.log(_MIN_ACCEPTANCE_PROBABILITY), 0))
