"""The interface through which a sampler sees a posterior.

The density is p(θ) p(φ₁) … p(φₖ) L(θ, φ), for parameters θ and blocks of hyperparameters φ. Its cost is split in
three, so that a sampler can batch and reuse the expensive parts:

    Target.evaluate_parameters          depends on θ only
    HyperparameterBlock.condition_on    depends on one block only
    Target.compute_likelihood           combines the two, and draws any latent variables

A density without hyperparameters implements only `limits`, `evaluate_parameters` and `linearise_at`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from orthocal.sampling.mixture import Mixture
from orthocal.sampling.trace import Trace
from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from orthocal.sampling.importance import PooledSample

# What the likelihood needs to know about each θ: arrays whose leading axes index the points.
type Evaluation = tuple[FloatArray, ...]
# What it needs to know about each value of one block, such as a Cholesky factor. A sampler only copies it, and
# gets and sets items by slices and index arrays, as it would for an array whose first axis indexes the values.
type Conditioned = Any


@dataclass(frozen=True)
class LikelihoodDraw:
    """The likelihood with the latent variables integrated out, and one draw of them.

    Attributes:
        log_likelihood: (values, points).
        latents: (values, points, latent dimension), from their conditional distribution.
        is_allowed: (values, points). Where it is false the joint density with these latents is zero.
    """

    log_likelihood: FloatArray
    latents: FloatArray
    is_allowed: BoolArray


@dataclass(frozen=True)
class GaussianApproximation:
    """The posterior of θ in a linearised target, for each value of the hyperparameters.

    Attributes:
        means: (values, dimension).
        covariance_factors: (values, dimension, dimension). A factor `L` gives the covariance `L @ L.T`.
        log_marginal: (values,), the log likelihood with θ integrated out, up to a constant.
    """

    means: FloatArray
    covariance_factors: FloatArray
    log_marginal: FloatArray


@dataclass(frozen=True)
class HyperparameterSample:
    """A proposal for each block, and a few values from the hyperparameters' approximate posterior.

    Attributes:
        proposals: For each block; None if its dimension is zero.
        coordinates: For each block, (values, block dimension).
        conditioned: For each block, `condition_on` of its coordinates.
        log_marginal: (values,), of the Gaussian approximation at the main mode.
    """

    proposals: Sequence[Mixture | None]
    coordinates: Sequence[FloatArray]
    conditioned: Sequence[Conditioned]
    log_marginal: FloatArray

    @property
    def value_count(self) -> int:
        return len(self.log_marginal)

    def compute_medians(self) -> list[FloatArray]:
        """Return the median coordinates of each block, (1, block dimension)."""
        return [np.median(coordinates, axis=0)[None] for coordinates in self.coordinates]


class HyperparameterBlock(ABC):
    """Hyperparameters that are updated together. `coordinates` are unconstrained, (values, dimension)."""

    @property
    @abstractmethod
    def dimension(self) -> int:
        """The number of coordinates, which may be zero."""

    @property
    def conditioned_size(self) -> int:
        """About how many array elements `condition_on` returns for each value. It determines batch sizes."""
        return 1

    @abstractmethod
    def compute_log_prior(self, coordinates: FloatArray) -> FloatArray:
        """Return the log prior density of `coordinates` up to a constant, (values,)."""

    def condition_on(self, coordinates: FloatArray) -> Conditioned:
        """Return the part of the likelihood's computation that depends on `coordinates` only."""
        return coordinates.copy()


class ResidualFunction(Protocol):
    """Residuals whose density is approximately that of independent Student-t variables of unit scale."""

    def __call__(
        self, points: FloatArray, *, coordinates: Sequence[FloatArray], reference_points: FloatArray
    ) -> FloatArray:
        """Return the standardised residuals at `points` (points, dimension), (points, residuals).

        Their scale is that at one value of each block's `coordinates`, averaged over `reference_points`.
        """


class Target(ABC):
    """A posterior density. `points` are values of θ, (points, dimension), throughout."""

    # Required.

    @property
    @abstractmethod
    def limits(self) -> FloatArray:
        """The lower and upper limits of the density's support, (2, dimension)."""

    @abstractmethod
    def evaluate_parameters(self, points: FloatArray) -> tuple[Evaluation, FloatArray]:
        """Return the evaluation of `points`, and their log prior density (points,).

        The log prior is minus infinity outside `limits`, and wherever the evaluation fails.
        """

    @abstractmethod
    def linearise_at(self, point: FloatArray, conditioned: Sequence[Conditioned]) -> GaussianApproximation:
        """Return the Gauss-Newton approximation at `point` (dimension,), for each value in `conditioned`."""

    # The density. By default the prior is uniform, and there are no hyperparameters or latent variables.

    @property
    def blocks(self) -> Sequence[HyperparameterBlock]:
        """The blocks of hyperparameters. Every `conditioned` argument has one element for each."""
        return ()

    @property
    def evaluation_size(self) -> int:
        """About how many array elements the evaluation of one point holds. It determines batch sizes."""
        return 1

    def compute_log_prior(self, points: FloatArray) -> FloatArray:
        """Return the log prior density of `points` up to a constant, (points,), without evaluating them."""
        is_inside = ((points >= self.limits[0]) & (points <= self.limits[1])).all(axis=1)
        return np.where(is_inside, 0.0, -np.inf)

    def sample_prior(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return at least `count` points that cover the prior. They only initialise a proposal."""
        return rng.uniform(self.limits[0], self.limits[1], (count, self.limits.shape[1]))

    def compute_likelihood(
        self, evaluation: Evaluation, conditioned: Sequence[Conditioned], rng: np.random.Generator
    ) -> LikelihoodDraw:
        """Return the likelihood of an `evaluation` that leads with (values, points), under each value's row.

        By default the evaluation is one array, the log likelihood itself.
        """
        (log_likelihood,) = evaluation
        latents = np.empty((*log_likelihood.shape, 0))
        return LikelihoodDraw(log_likelihood, latents, np.isfinite(log_likelihood))

    # The output.

    def record_draws(
        self, evaluation: Evaluation, *, indices: IntArray, latents: FloatArray, thinned_indices: IntArray
    ) -> dict[str, FloatArray]:
        """Return the arrays to store in `Trace.recorded`, each leading with (chains, sweeps).

        Args:
            evaluation: Of a batch of points.
            indices: The draws, as indices into that batch, (chains, sweeps, draws).
            latents: (chains, sweeps, draws, latent dimension).
            thinned_indices: The draws within each sweep for which memory allows large arrays.
        """
        return {}

    def extract_monitored_draws(self, trace: Trace) -> dict[Any, FloatArray]:
        """Return the quantities besides θ that must converge, each (chains, draws), under any keys."""
        return {
            (block_index, axis): coordinates[..., axis]
            for block_index, coordinates in enumerate(trace.hyperparameter_coordinates)
            for axis in range(coordinates.shape[-1])
        }

    # Optional aids to adaptation. They affect the sampler's efficiency, and the defaults are valid.

    @property
    def diffuse_proposal(self) -> Mixture | None:
        """A mixture as wide as the prior, if there may be mass far from every mode."""
        return None

    @property
    def residual_function(self) -> ResidualFunction | None:
        """The residuals from which to fit a rejection filter, if they are few and nearly independent."""
        return None

    def sample_ridge(self, modes: Mixture, rng: np.random.Generator) -> FloatArray:
        """Return draws from `modes` projected onto the posterior's curved ridge, or no points."""
        return np.empty((0, modes.dimension))

    def refit_hyperparameters(
        self, hyperparameters: HyperparameterSample, point: FloatArray, rng: np.random.Generator
    ) -> HyperparameterSample:
        """Return `hyperparameters` fitted again at `point` (dimension,), which is more typical than the mode."""
        return hyperparameters

    # Optional revisions of the density itself, which precede sampling.

    @property
    def bounds(self) -> FloatArray:
        """The limits within which the density is not extrapolated, (2, dimension). They lie within `limits`."""
        return self.limits

    def restrict_limits(self, limits: FloatArray) -> Self:
        """Return the target truncated to `limits`, which lie between `bounds` and the present limits."""
        return self

    def revalidate_surrogates(
        self,
        sample: PooledSample,
        *,
        modes: Mixture,
        hyperparameters: HyperparameterSample,
        rng: np.random.Generator,
    ) -> Self:
        """Return `self`, or a corrected target if an approximation in it fails where `sample` has weight."""
        return self


@dataclass(frozen=True)
class InitialApproximation:
    """Where sampling starts: a mixture component at each mode of θ, the main one first, and the hyperparameters."""

    modes: Mixture
    hyperparameters: HyperparameterSample


def approximate_at_modes(target: Target, mode_points: FloatArray) -> InitialApproximation:
    """Linearise a `target` without hyperparameters at `mode_points` (modes, dimension), the main mode first."""
    gaussians = [target.linearise_at(point, ()) for point in mode_points]
    factors = np.concatenate([gaussian.covariance_factors for gaussian in gaussians])
    modes = Mixture(np.ones(len(mode_points)), mode_points, factors)
    return InitialApproximation(modes, HyperparameterSample((), (), (), gaussians[0].log_marginal))


def index_evaluation(evaluation: Evaluation, index: IntArray) -> Evaluation:
    """Select points from `evaluation`. The shape of `index` replaces the first axis of each array."""
    return tuple(array[index] for array in evaluation)
