"""Predictions of a curve emulator at fixed inputs."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from orthocal.emulation.emulators.predictor import (
    MAX_ERROR_RANK,
    NEGLIGIBLE_VARIANCE_RATIO,
    ErrorDirections,
    ErrorFactor,
)
from orthocal.emulation.gaussian_process.chunks import apply_in_chunks
from orthocal.emulation.gaussian_process.missing_values import MissingRunCorrection
from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.utilities.arrays import FloatArray, IntArray
from orthocal.utilities.linear_algebra import compute_gram

if TYPE_CHECKING:
    from orthocal.emulation.emulators.curves import CurveEmulator

# Higher than `MAX_ERROR_RANK`, because a sum over points cancels much of the error's smooth, leading part.
_MAX_FUNCTIONAL_ERROR_RANK = 256


class ScorePredictor:
    """The posterior mean scores and their gradient, for a `process` and its kriging `weights` (runs, components).

    The likelihood requests both at the same θ, so the last joint evaluation is memoised. A memoised mean is
    bit-identical to a recomputed one, so results do not depend on the order of calls.
    """

    def __init__(self, process: GaussianProcess, weights: FloatArray) -> None:
        self._process, self._weights = process, weights
        self._memo: tuple[FloatArray, FloatArray] = np.empty(0), np.empty(0)

    def predict_scores(self, theta: FloatArray) -> FloatArray:
        """Return the mean scores (batch, components) at `theta` (batch, parameters)."""
        memoised_theta, scores_and_gradient = self._memo
        if np.array_equal(theta, memoised_theta):
            return scores_and_gradient[:, 0].copy()
        return self._process.predict_mean(theta, self._weights)

    def project_gradient(self, theta: FloatArray, loadings: FloatArray) -> FloatArray:
        """Return the gradient of `predict_scores(theta) @ loadings`, as (batch, columns, parameters).

        `theta` is (batch, parameters) and `loadings` is (components, columns).
        """
        memoised_theta, scores_and_gradient = self._memo
        if not np.array_equal(theta, memoised_theta):
            scores_and_gradient = self._process.predict_mean_with_gradient(theta, self._weights)
            self._memo = theta.copy(), scores_and_gradient
        projected = scores_and_gradient[:, 1:].reshape(-1, len(loadings)) @ loadings
        return np.asarray(projected.reshape(*theta.shape, -1).mT)


class CurvePredictor:
    """The `Predictor` of `emulator` at `points` (points, inputs). The protocol documents the methods.

    The covariance is D E Eᵀ D + F Fᵀ. E is the process factor, and the diagonal D is the posterior sd of the
    unit-variance process, which alone depends on θ. F is the constant factor, from truncation and interpolation.
    """

    def __init__(self, emulator: CurveEmulator, points: FloatArray) -> None:
        self._emulator, self._process, self._points = emulator, emulator.process, points
        columns, nearest_indices, self._is_kriged = emulator.interpolator.interpolate_columns(points)
        component_count = emulator.components.shape[1]
        self._mean_curve = columns[:, 0].copy()
        self._components = columns[:, 1 : 1 + component_count].T.copy()
        self._truncation_factor = columns[:, 1 + component_count :]
        used_patterns, self._pattern_indices = np.unique(
            emulator.pattern_indices[nearest_indices], return_inverse=True
        )
        self._patterns = emulator.missing_patterns[used_patterns]
        # An imputed value adds nothing to the sum of squares from which the scores' covariance is estimated.
        observed_fraction = 1 - self._patterns.mean(axis=1)[self._pattern_indices]
        self._process_factor = (
            self._components.T @ emulator.score_covariance_factor / np.sqrt(observed_fraction)[:, None]
        )
        self.functional_count = 1 + self._process.parameter_count

    @cached_property
    def _constant_factor(self) -> FloatArray:
        interpolator = self._emulator.interpolator
        interpolation_factor = interpolator.compute_error_factor(
            self._points, self._is_kriged, MAX_ERROR_RANK
        )
        return np.hstack([self._truncation_factor, interpolation_factor])

    @cached_property
    def _missing_run_correction(self) -> MissingRunCorrection:
        return MissingRunCorrection(self._process, self._patterns)

    @property
    def flop_count(self) -> float:
        return float(len(self._process) ** 2 + self._missing_run_correction.flop_count)

    @property
    def has_interpolation_error(self) -> bool:
        return bool(self._is_kriged.any())

    def compute_mean(self, theta: FloatArray) -> FloatArray:
        mean: FloatArray = self._emulator.score_predictor.predict_scores(theta) @ self._components
        mean += self._mean_curve
        return mean

    def compute_gradient(self, theta: FloatArray) -> FloatArray:
        return self._emulator.score_predictor.project_gradient(theta, self._components)

    def bind_projected_gradient(self, projection: FloatArray) -> Callable[[FloatArray], FloatArray]:
        return partial(
            self._emulator.score_predictor.project_gradient, loadings=self._components @ projection.T
        )

    def compute_covariance(self, theta: FloatArray) -> FloatArray:
        unit_sd = self._compute_unit_sd(theta)[0, self._pattern_indices, None]
        return compute_gram(unit_sd * self._process_factor) + compute_gram(self._constant_factor)

    def compute_total_variance(self, theta: FloatArray, weights: FloatArray) -> FloatArray:
        pattern_weights = np.bincount(
            self._pattern_indices, weights * np.sum(self._process_factor**2, axis=1)
        )
        pattern_weights = np.broadcast_to(pattern_weights, (len(theta), len(pattern_weights)))
        total = self._compute_joint_covariance(theta, pattern_weights)[:, 0]
        # ∇ Var f = 2 Cov(f, ∇f).
        total[:, 1:] *= 2
        total[:, 0] += weights @ np.sum(self._constant_factor**2, axis=1)
        return total

    def compute_functional_covariance(self, theta: FloatArray, functional: FloatArray) -> FloatArray:
        # Each missingness pattern is weighted by its points' contribution to the functional.
        pattern_weights = np.ones((len(theta), 1))
        if len(self._patterns) > 1:
            contributions = np.abs(functional) * np.linalg.norm(self._process_factor, axis=1) + 1e-300
            pattern_weights = contributions @ (
                self._pattern_indices[:, None] == np.arange(len(self._patterns))
            )
        prior_variance = np.sum((functional @ self._process_factor) ** 2, axis=1)
        pattern_weights *= (prior_variance / pattern_weights.sum(axis=1))[:, None]
        covariance = self._compute_joint_covariance(theta, pattern_weights)
        covariance[:, 0, 0] += np.sum((functional @ self._constant_factor) ** 2, axis=1)
        return covariance

    def compute_interpolation_error(self, theta: FloatArray, functional: FloatArray) -> FloatArray:
        if not self.has_interpolation_error:
            return np.empty((0, theta.shape[1]))
        interpolator = self._emulator.interpolator
        factor = interpolator.compute_error_factor(self._points, self._is_kriged, _MAX_FUNCTIONAL_ERROR_RANK)
        sd = np.linalg.norm(functional @ factor)
        loadings = interpolator.normalised_column_factor[:, 1 : 1 + len(self._components)].T
        return np.asarray(sd * self._emulator.score_predictor.project_gradient(theta, loadings)[0])

    def select_error_directions(self, typical_theta: FloatArray, noise_sd: float) -> ErrorDirections:
        """Return the leading combinations of the columns of E, and a low-rank approximation of F."""
        max_sd = self._compute_unit_sd(typical_theta).max(axis=0)[self._pattern_indices, None]
        process_directions = _select_leading_directions(
            max_sd * self._process_factor, noise_sd, MAX_ERROR_RANK
        )
        constant_directions = _select_leading_directions(self._constant_factor, noise_sd, MAX_ERROR_RANK // 2)
        return process_directions, self._constant_factor @ constant_directions

    def build_error_factor(self, directions: ErrorDirections) -> ErrorFactor:
        process_directions, constant_factor = directions
        factor = np.hstack([self._process_factor @ process_directions, constant_factor])
        basis, basis_patterns = _build_block_basis(factor, self._pattern_indices)
        loadings = basis.T @ factor

        def expand_core(unit_sd: FloatArray) -> FloatArray:
            expanded = np.tile(loadings, (len(unit_sd), 1, 1))
            expanded[:, :, : process_directions.shape[1]] *= unit_sd[:, basis_patterns, None]
            return expanded

        return ErrorFactor(
            rank=factor.shape[1],
            compute_core=self._compute_unit_sd,
            expand_core=expand_core,
            basis=basis,
            flop_count=self.flop_count,
        )

    def sample_errors(
        self,
        directions: ErrorDirections,
        new_points: FloatArray,
        *,
        theta: FloatArray,
        latents: FloatArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        process_directions, constant_factor = directions
        process_latents, constant_latents = np.hsplit(latents, [process_directions.shape[1]])
        # If the fit inferred the constant part, it is sampled jointly at the fixed and the new points.
        offset = len(self._points) if constant_factor.size else 0
        joint = CurvePredictor(self._emulator, np.vstack([self._points[:offset], new_points]))
        # Both parts are prior draws, conditioned on their latent variables by Matheron's rule.
        process_draws = rng.standard_normal((len(theta), len(process_directions)))
        process_draws += (process_latents - process_draws @ process_directions) @ process_directions.T
        constant_draws = rng.standard_normal((len(theta), joint._constant_factor.shape[1]))
        if offset:
            to_latents = np.linalg.pinv(constant_factor) @ joint._constant_factor[:offset]
            constant_draws += (constant_latents - constant_draws @ to_latents.T) @ np.linalg.pinv(
                to_latents
            ).T
        errors = process_draws @ joint._process_factor[offset:].T
        pattern_indices = joint._pattern_indices[offset:] if len(joint._patterns) > 1 else [0]
        errors *= joint._compute_unit_sd(theta)[:, pattern_indices]
        return np.asarray(errors + constant_draws @ joint._constant_factor[offset:].T)

    def _compute_unit_sd(self, theta: FloatArray) -> FloatArray:
        """Return the posterior sd of the unit-variance process for each missingness pattern: (batch, patterns)."""
        process = self._process

        def compute_variance(chunk: FloatArray) -> FloatArray:
            whitened = process.whiten_rows(process.correlate_parameters(chunk))
            explained = np.einsum("bm,bm->b", whitened, whitened)[:, None]
            correction = self._missing_run_correction.compute_covariance(whitened[:, None])
            return np.asarray(1 - explained + correction[:, :, 0, 0])

        return np.sqrt(np.maximum(apply_in_chunks(compute_variance, len(process), theta), 0) + process.nugget)

    def _compute_joint_covariance(self, theta: FloatArray, pattern_weights: FloatArray) -> FloatArray:
        """Return the covariance of the unit-variance process and its gradient, summed over the patterns.

        `pattern_weights` is (batch, patterns). The result is (batch, 1 + parameters, 1 + parameters).
        """
        process = self._process
        prior = process.compute_joint_prior_covariance()
        prior[0, 0] += process.nugget

        def compute_covariance(chunk: FloatArray, weights: FloatArray) -> FloatArray:
            whitened = process.whiten_rows(process.correlate_with_gradient(chunk))
            complete = (prior - compute_gram(whitened)) * weights.sum(axis=1)[:, None, None]
            correction = self._missing_run_correction.compute_covariance(whitened)
            return np.asarray(complete + np.einsum("bg,bgij->bij", weights, correction))

        return apply_in_chunks(
            compute_covariance, len(process) * (1 + process.parameter_count), theta, pattern_weights
        )


def _build_block_basis(factor: FloatArray, pattern_indices: IntArray) -> tuple[FloatArray, IntArray]:
    """Return orthonormal columns that span `factor` under any scaling of each pattern's rows, and their patterns."""
    block_ranks = np.minimum(np.bincount(pattern_indices), factor.shape[1])
    basis = np.zeros((len(factor), block_ranks.sum()))
    basis_patterns = np.repeat(np.arange(len(block_ranks)), block_ranks)
    for pattern in range(len(block_ranks)):
        rows = pattern_indices == pattern
        basis[np.ix_(rows, basis_patterns == pattern)] = np.linalg.qr(factor[rows])[0]
    return basis, basis_patterns


def _select_leading_directions(factor: FloatArray, noise_sd: float, max_rank: int) -> FloatArray:
    """Return the right singular vectors of `factor` whose variance is not negligible relative to `noise_sd`."""
    eigenvalues, eigenvectors = np.linalg.eigh(factor.T @ factor)
    rank = int(np.sum(eigenvalues > NEGLIGIBLE_VARIANCE_RATIO * noise_sd**2))
    return eigenvectors[:, ::-1][:, : min(rank, max_rank)]
