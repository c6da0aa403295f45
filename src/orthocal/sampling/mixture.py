"""Mixtures of multivariate Student-t distributions, and their fit to weighted points."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthocal.sampling.weights import CUMULATIVE_SUM_MARGIN, compute_ess, log_sum_exp
from orthocal.utilities.arrays import (
    BoolArray,
    FloatArray,
    compute_qr_factor,
    split_into_batches,
    sum_squares,
)

# Defensive mixture (Hesterberg 1995). Each inflation is divided by the square root of the dimension.
# A fit to few points underestimates the scale, so the main components are inflated slightly.
_MAIN_INFLATION = 0.08
# The defensive components are wide enough to bound the importance weights in the tails.
_DEFENSIVE_INFLATION = 2
# The weights of the main and the defensive components. Most defensive draws are wasted, so they are few.
_DEFENSIVE_FRACTIONS = (0.92, 0.08)

# Repeated combination leaves components below this relative weight, which cost time and are almost never drawn.
_MIN_RELATIVE_WEIGHT = 2e-4
# A Gaussian's draws lie at a Mahalanobis distance of about sqrt(dimension), and rarely this much further.
_TAIL_MARGIN = 3
# The array elements in one batch of density evaluations, which then fits the processor's cache.
_BATCH_SIZE = 100_000

# Expectation-maximisation (EM).
# Points below this fraction of the mean weight cost time and do not affect the fit.
_MIN_POINT_WEIGHT = 1e-4
# A component with less total responsibility has no points from which to estimate a scale.
_MIN_COMPONENT_WEIGHT = 1e-4
# A proposal need not be the optimum, so the iteration count is fixed.
_ITERATION_COUNT = 12
# With one component only the latent precisions change, and they converge quickly.
_SINGLE_COMPONENT_ITERATION_COUNT = 3
# A smaller relative diagonal element of the covariance factor is rounding error.
_RANK_TOLERANCE = 1e-14
# Keeps the pooled scatter of the whitened points positive definite.
_JITTER = 1e-12


@dataclass(frozen=True)
class Mixture:
    """A Student-t mixture. Its log densities omit a constant that depends on the dimension only.

    Attributes:
        weights: (components,), not necessarily normalised.
        means: (components, dimension).
        scale_factors: (components, dimension, dimension). A factor `L` gives the scale matrix `L @ L.T`.
    """

    weights: FloatArray
    means: FloatArray
    scale_factors: FloatArray

    @classmethod
    def from_component(cls, mean: FloatArray, scale_factor: FloatArray) -> Mixture:
        """Return one component with `mean` (dimension,) and `scale_factor` (dimension, dimension)."""
        return cls(np.ones(1), mean[None], scale_factor[None])

    @property
    def dimension(self) -> int:
        return int(self.means.shape[1])

    @property
    def component_count(self) -> int:
        return len(self.weights)

    @property
    def degrees_of_freedom(self) -> float:
        """In many dimensions a heavy tail also depletes the centre, so this grows with the dimension."""
        return float(4 + 2 * self.dimension)

    @property
    def points_per_component(self) -> int:
        """The effective sample size that the fit of one mean and scale matrix needs."""
        return 20 + 4 * self.dimension + self.dimension**2 // 2

    @cached_property
    def _whitening_matrix(self) -> FloatArray:
        """Whitens for all components at once. It applies to `point - means[0]` with a 1 appended."""
        inverses = np.linalg.inv(self.scale_factors)
        offsets = inverses @ (self.means[0] - self.means)[..., None]
        return np.concatenate([inverses, offsets], axis=-1).reshape(self.means.size, -1)

    @cached_property
    def _log_normalisers(self) -> FloatArray:
        log_weights = np.log(self.weights / self.weights.sum())
        return np.asarray(log_weights - np.linalg.slogdet(self.scale_factors)[1])

    def sample_points(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return independent draws, (count, dimension)."""
        components = np.searchsorted(np.cumsum(self.weights)[:-1], rng.random(count) * self.weights.sum())
        standard = rng.standard_normal((count, self.dimension))
        standard *= np.sqrt(self.degrees_of_freedom / rng.chisquare(self.degrees_of_freedom, count))[:, None]
        offsets = (self.scale_factors[components] @ standard[..., None])[..., 0]
        return np.asarray(self.means[components] + offsets)

    def compute_squared_distances(self, points: FloatArray) -> FloatArray:
        """Return the squared Mahalanobis distances of `points` (points, dimension), (components, points)."""
        augmented = np.vstack([points.T - self.means[0][:, None], np.ones(len(points))])
        whitened = (self._whitening_matrix @ augmented).reshape(*self.means.shape, len(points))
        return np.asarray(np.einsum("kdn,kdn->kn", whitened, whitened))

    def is_in_tail(self, points: FloatArray) -> BoolArray:
        """Return whether each of `points` (points, dimension) would be an outlier of every Gaussian component."""
        threshold = (np.sqrt(self.dimension) + _TAIL_MARGIN) ** 2
        return np.asarray(self.compute_squared_distances(points).min(axis=0) > threshold)

    def compute_component_log_densities(self, squared_distances: FloatArray) -> FloatArray:
        """Return each component's weighted log density at `squared_distances`. Both are (components, points)."""
        exponent = (self.degrees_of_freedom + self.dimension) / 2
        log_kernels = exponent * np.log1p(squared_distances / self.degrees_of_freedom)
        return np.asarray(self._log_normalisers[:, None] - log_kernels)

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        """Return the log density at `points` (points, dimension), (points,)."""
        log_densities = []
        for batch in split_into_batches(len(points), self.means.size, limit=_BATCH_SIZE):
            squared_distances = self.compute_squared_distances(points[batch])
            log_densities.append(log_sum_exp(self.compute_component_log_densities(squared_distances)))
        return np.concatenate(log_densities)

    def inflate_scale(self, factor: float) -> Mixture:
        """Return the mixture with every scale factor multiplied by `factor`."""
        return Mixture(self.weights, self.means, self.scale_factors * factor)

    def prune_components(self) -> Mixture:
        """Return the mixture without its components of negligible weight."""
        is_retained = self.weights > _MIN_RELATIVE_WEIGHT * self.weights.sum()
        return Mixture(self.weights[is_retained], self.means[is_retained], self.scale_factors[is_retained])

    def add_defensive_components(self) -> Mixture:
        """Return the mixture with a wider copy of each component, to cover the target's tails."""
        main = self.inflate_scale(1 + _MAIN_INFLATION / self.dimension**0.5)
        defensive = self.inflate_scale(1 + _DEFENSIVE_INFLATION / self.dimension**0.5)
        return combine_mixtures([main, defensive], _DEFENSIVE_FRACTIONS)


def combine_mixtures(mixtures: Sequence[Mixture], fractions: Sequence[float] | None = None) -> Mixture:
    """Return one mixture of `mixtures`, weighted in proportion to `fractions`, or equally by default."""
    if fractions is None:
        fractions = [1] * len(mixtures)
    weights = [
        fraction * mixture.weights / mixture.weights.sum()
        for mixture, fraction in zip(mixtures, fractions, strict=True)
    ]
    return Mixture(
        np.concatenate(weights) / sum(fractions),
        np.concatenate([mixture.means for mixture in mixtures]),
        np.concatenate([mixture.scale_factors for mixture in mixtures]),
    )


def fit_mixture(
    points: FloatArray, weights: FloatArray, *, component_count: int, rng: np.random.Generator
) -> Mixture | None:
    """Fit a mixture by weighted expectation-maximisation.

    Args:
        points: (points, dimension).
        weights: (points,), not necessarily normalised.
        component_count: The maximum number of components. Those that lose their points are dropped.
        rng: Selects the initial centres.

    Returns:
        The mixture, or None if the points do not span every direction.
    """
    is_used = weights > _MIN_POINT_WEIGHT * weights.mean()
    points, weights = points[is_used], weights[is_used] / weights[is_used].sum()
    dimension, ess = points.shape[1], compute_ess(weights)
    if len(points) < dimension + 3:
        return None
    centre = weights @ points
    # QR preserves the narrow directions of an ill-conditioned sample, which its covariance would round away.
    factor = compute_qr_factor((points - centre) * np.sqrt(weights)[:, None]).T
    if not (np.abs(np.diag(factor)) > _RANK_TOLERANCE * np.abs(factor).max(axis=1)).all():
        return None
    whitened = np.linalg.solve(factor, (points - centre).T).T
    responsibilities = _initialise_responsibilities(whitened, weights, component_count, rng)
    latent_precisions = np.ones_like(responsibilities)
    for _ in range(_SINGLE_COMPONENT_ITERATION_COUNT if component_count == 1 else _ITERATION_COUNT):
        mixture = _run_maximisation_step(whitened, responsibilities * weights, latent_precisions, ess)
        responsibilities, latent_precisions = _run_expectation_step(mixture, whitened)
    return Mixture(mixture.weights, centre + mixture.means @ factor.T, factor @ mixture.scale_factors)


def _initialise_responsibilities(
    points: FloatArray, weights: FloatArray, component_count: int, rng: np.random.Generator
) -> FloatArray:
    """Assign each point to the nearest of the centres that k-means++ selects. Returns (components, points)."""
    squared_distances: list[FloatArray] = []
    probabilities = weights
    while len(squared_distances) < component_count and probabilities.sum() > 0:
        position = rng.random() * probabilities.sum() * CUMULATIVE_SUM_MARGIN
        centre = points[np.searchsorted(np.cumsum(probabilities), position)]
        squared_distances.append(sum_squares(points - centre))
        probabilities = weights * np.min(squared_distances, axis=0)
    return np.asarray(np.eye(len(squared_distances))[np.argmin(squared_distances, axis=0)].T)


def _run_expectation_step(mixture: Mixture, points: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the responsibilities and the expected latent precisions, both (components, points)."""
    squared_distances = mixture.compute_squared_distances(points)
    log_densities = mixture.compute_component_log_densities(squared_distances)
    degrees = mixture.degrees_of_freedom
    latent_precisions = (degrees + mixture.dimension) / (degrees + squared_distances)
    return np.exp(log_densities - log_sum_exp(log_densities)), latent_precisions


def _run_maximisation_step(
    points: FloatArray, weighted_responsibilities: FloatArray, latent_precisions: FloatArray, ess: float
) -> Mixture:
    dimension = points.shape[1]
    totals = weighted_responsibilities.sum(axis=1)
    is_retained = totals > _MIN_COMPONENT_WEIGHT
    totals = totals[is_retained]
    weights = (weighted_responsibilities * latent_precisions)[is_retained]
    means = weights @ points / weights.sum(axis=1)[:, None]
    deviations = points - means[:, None]
    scatter = (deviations * weights[..., None]).mT @ deviations
    # Each scale matrix is shrunk towards the pooled one by a few pseudo-observations.
    shrinkage = (0.5 + 0.25 * dimension) / ess
    pooled_scatter = scatter.sum(axis=0) + _JITTER * np.eye(dimension)
    scale_matrices = (scatter + shrinkage * pooled_scatter) / (totals + shrinkage)[:, None, None]
    return Mixture(totals, means, np.linalg.cholesky(scale_matrices))
