"""Independence proposals for θ."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from orthocal.sampling.mixture import Mixture
from orthocal.sampling.transforms import IdentityTransform, Transform
from orthocal.utilities.arrays import FloatArray

# From the current mixture and points in its coordinates to a new mixture.
type MixtureUpdate = Callable[[Mixture, FloatArray], Mixture]


@dataclass(frozen=True)
class Proposal:
    """A mixture in the coordinates that `transform` maps to."""

    mixture: Mixture
    transform: Transform = field(default_factory=IdentityTransform)

    # Whether the log density omits only the constant that `Mixture` omits. Pooling proposals requires it.
    is_normalised: ClassVar[bool] = True

    def sample_points(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return independent draws in the target's coordinates, (count, dimension)."""
        return self.transform.apply_inverse(self.mixture.sample_points(count, rng))

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        """Return the log density at `points` (points, dimension), (points,)."""
        return self._compute_log_density_from_transformed(self.transform.apply_forward(points))

    def refit_mixtures(self, update: MixtureUpdate, points: FloatArray) -> Self:
        """Return the proposal with `update` applied to each mixture and to `points` in its coordinates."""
        return replace(self, mixture=update(self.mixture, self.transform.apply_forward(points)))

    def _compute_log_density_from_transformed(self, transformed: FloatArray) -> FloatArray:
        return self.transform.add_log_jacobian(self.mixture.compute_log_density(transformed), transformed)


@dataclass(frozen=True)
class CompositeProposal(Proposal):
    """Draws from `bulk` with probability `bulk_fraction`, and otherwise from `mixture`.

    The transform that suits the bulk of a posterior may not suit its tails, so the two parts have their own.
    """

    bulk: Proposal = field(kw_only=True)
    bulk_fraction: float = field(kw_only=True)

    def sample_points(self, count: int, rng: np.random.Generator) -> FloatArray:
        bulk_count = rng.binomial(count, self.bulk_fraction)
        bulk_points = self.bulk.sample_points(bulk_count, rng)
        tail_points = super().sample_points(count - bulk_count, rng)
        return rng.permutation(np.vstack([bulk_points, tail_points]))

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        log_bulk, log_tail = self.bulk.compute_log_density(points), super().compute_log_density(points)
        return mix_log_densities(log_bulk, log_tail, self.bulk_fraction)

    def refit_mixtures(self, update: MixtureUpdate, points: FloatArray) -> Self:
        refitted = super().refit_mixtures(update, points)
        return replace(refitted, bulk=self.bulk.refit_mixtures(update, points))


def mix_log_densities(first: FloatArray, second: FloatArray, first_fraction: float) -> FloatArray:
    """Return `log(first_fraction * exp(first) + (1 - first_fraction) * exp(second))`."""
    return np.asarray(np.logaddexp(first + np.log(first_fraction), second + np.log1p(-first_fraction)))
