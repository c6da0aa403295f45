"""The interface of one output's emulator at fixed inputs.

Throughout, `theta` is (batch, parameters) in unit coordinates, and "points" counts the fixed inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from orthocal.utilities.arrays import FloatArray

# Truncation of the emulator's error covariance.
# The cost of the likelihood at each θ grows with the rank.
MAX_ERROR_RANK = 48
# A direction whose variance is this fraction of the noise variance widens no interval by more than 0.2%.
NEGLIGIBLE_VARIANCE_RATIO = 0.003

# Matrices whose columns define the retained directions of error. Each emulator class has its own layout.
# They are saved with a fit, whose latent error variables refer to them.
ErrorDirections = tuple[FloatArray, ...]


@dataclass(frozen=True)
class ErrorFactor:
    """A factor of the error covariance: U(θ) = basis @ expand_core(compute_core(θ)), (batch, points, rank).

    Attributes:
        rank: the number of standard normal latent variables.
        compute_core: the expensive step. Its result is small, so that it can be interpolated in θ.
        expand_core: maps the core to (batch, basis vectors, rank).
        basis: (points, basis vectors) with orthonormal columns. No other part grows with the number of points.
        flop_count: the multiplications per θ in `compute_core`.
    """

    rank: int
    compute_core: Callable[[FloatArray], FloatArray]
    expand_core: Callable[[FloatArray], FloatArray]
    basis: FloatArray
    flop_count: float


class Predictor(Protocol):
    """The posterior distribution of one simulator output f at fixed inputs, as a function of θ."""

    @property
    def flop_count(self) -> float:
        """The multiplications per θ for the variance of one linear functional of f."""

    @property
    def functional_count(self) -> int:
        """The number of such functionals that `compute_total_variance` evaluates."""

    @property
    def has_interpolation_error(self) -> bool:
        """Whether any input lies between the points of the runs' grid, where interpolation is inexact."""

    def compute_mean(self, theta: FloatArray) -> FloatArray:
        """Return the posterior mean at `theta`, as (batch, points)."""

    def compute_gradient(self, theta: FloatArray) -> FloatArray:
        """Return the gradient of the posterior mean at `theta`, as (batch, points, parameters)."""

    def bind_projected_gradient(self, projection: FloatArray) -> Callable[[FloatArray], FloatArray]:
        """Return the function θ ↦ `projection @ compute_gradient(θ)`, for `projection` (rows, points).

        Its cost does not depend on the number of points.
        """

    def compute_covariance(self, theta: FloatArray) -> FloatArray:
        """Return the posterior covariance (points, points) at a single `theta` (1, parameters)."""

    def compute_total_variance(self, theta: FloatArray, weights: FloatArray) -> FloatArray:
        """Return Σ `weights` · Var f followed by its gradient, as (batch, 1 + parameters). `weights` is (points,)."""

    def compute_functional_covariance(self, theta: FloatArray, functional: FloatArray) -> FloatArray:
        """Return the joint covariance of Σ `functional` · f and its gradient: (batch, 1 + parameters, 1 + parameters).

        `functional` is (batch, points), and is held constant in the differentiation.
        """

    def compute_interpolation_error(self, theta: FloatArray, functional: FloatArray) -> FloatArray:
        """Return a factor (any, parameters) of the covariance of Σ `functional` · ∇f due to grid interpolation.

        `theta` is (1, parameters) and `functional` is (points,). `compute_functional_covariance` omits this term.
        """

    def select_error_directions(self, typical_theta: FloatArray, noise_sd: float) -> ErrorDirections:
        """Return the directions in which the error at `typical_theta` is not negligible relative to `noise_sd`."""

    def build_error_factor(self, directions: ErrorDirections) -> ErrorFactor:
        """Return a factor of the error covariance, restricted to `directions` from `select_error_directions`."""

    def sample_errors(
        self,
        directions: ErrorDirections,
        new_points: FloatArray,
        *,
        theta: FloatArray,
        latents: FloatArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        """Sample the emulator's error at other inputs, conditional on its error at the fixed inputs.

        Args:
            directions: from `select_error_directions`.
            new_points: (new points, inputs) in unit coordinates.
            theta: (batch, parameters).
            latents: (batch, rank) the latent variables of `build_error_factor(directions)`.
            rng: the source of the remaining variation.

        Returns:
            (batch, new points).
        """
