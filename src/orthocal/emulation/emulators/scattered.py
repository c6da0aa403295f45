"""The emulator for runs that are scattered over the inputs and the parameters jointly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthocal.emulation.emulators.cross_validation import CrossValidation
from orthocal.emulation.emulators.predictor import (
    MAX_ERROR_RANK,
    NEGLIGIBLE_VARIANCE_RATIO,
    ErrorDirections,
    ErrorFactor,
)
from orthocal.emulation.gaussian_process.chunks import apply_in_chunks
from orthocal.emulation.gaussian_process.hyperparameters import (
    estimate_variance_scale,
    train_gaussian_process,
)
from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.utilities.arrays import FloatArray, IntArray, select_evenly_spaced, sum_squares
from orthocal.utilities.linear_algebra import (
    compute_covariance_factor,
    compute_gram,
    compute_pivoted_cholesky,
)

# Nyström approximation of the mean error covariance.
# Several times `MAX_ERROR_RANK`, so that the leading eigenvectors are accurate.
_MAX_LANDMARK_COUNT = 256
# The covariance varies slowly with θ, so its mean needs few values.
_MAX_AVERAGED_THETA_COUNT = 12
# Relative to the largest eigenvalue. Smaller ones are rounding error, which the inversion would amplify.
_EIGENVALUE_TOLERANCE = 1e-9

# Sampling of errors at new inputs.
# The multiplications for all representative θ together, which bounds the time of a prediction.
_SAMPLING_FLOP_BUDGET = 3e9
# The multiplications per point that do not depend on the number of runs.
_SAMPLING_FLOP_OVERHEAD = 1e4
# The covariance varies slowly with θ, so more representatives would not change the draws noticeably.
_REPRESENTATIVE_COUNT_BOUNDS = (2, 48)
# Residual variance below this fraction of the mean variance is sampled independently at each point.
_RELATIVE_VARIANCE_TOLERANCE = 1e-3
# A smaller residual variance, relative to the prior's, is rounding error.
_ABSOLUTE_VARIANCE_TOLERANCE = 1e-11

# The prior correlation matrix is cached up to this number of points, where it occupies 32 MB.
_MAX_CACHED_POINT_COUNT = 2000


@dataclass(frozen=True)
class ScatteredEmulator:
    """A Gaussian-process emulator of one output, with a constant mean.

    Attributes:
        process: the Gaussian process over the inputs and parameters.
        prior_mean: the mean of the runs' values.
        weights: (runs,) K⁻¹ (values − prior_mean).
        variance: the prior variance of the process.
        cross_validation: leave-one-out statistics.
    """

    process: GaussianProcess
    prior_mean: float
    weights: FloatArray
    variance: float
    cross_validation: CrossValidation

    @classmethod
    def from_runs(cls, inputs: FloatArray, theta: FloatArray, values: FloatArray) -> ScatteredEmulator:
        """Train an emulator.

        Args:
            inputs: (runs, inputs) in unit coordinates.
            theta: (runs, parameters) in unit coordinates.
            values: (runs,) without NaN.
        """
        prior_mean = float(values.mean())
        centred = (values - prior_mean)[:, None]
        process = train_gaussian_process(np.hstack([inputs, theta]), inputs.shape[1], centred)
        sum_of_squares = float(np.sum((process.inverse_cholesky @ centred) ** 2))
        variance = estimate_variance_scale(process, centred) * sum_of_squares
        residuals, loo_variance = process.compute_loo_residuals(centred)
        return cls(
            process=process,
            prior_mean=prior_mean,
            weights=process.compute_weights(centred)[:, 0],
            variance=variance,
            cross_validation=CrossValidation.from_residuals(
                values[:, None], residuals, variance * loo_variance[:, None]
            ),
        )

    def bind_inputs(self, points: FloatArray) -> ScatteredPredictor:
        """Return the predictor at `points` (points, inputs), in unit coordinates."""
        return ScatteredPredictor(self, points)


class ScatteredPredictor:
    """The `Predictor` of `emulator` at `points` (points, inputs). The protocol documents the methods."""

    def __init__(self, emulator: ScatteredEmulator, points: FloatArray) -> None:
        self._emulator, self._process, self._points = emulator, emulator.process, points
        self._input_correlation = emulator.process.correlate_inputs(points)  # (points, runs)
        self._weights = (self._input_correlation * emulator.weights).T  # (runs, points)
        self.flop_count = float(len(self._process) ** 2 + len(points) ** 2 / 2)
        self.functional_count = len(points)

    def compute_mean(self, theta: FloatArray) -> FloatArray:
        return self._process.predict_mean(theta, self._weights) + self._emulator.prior_mean

    def compute_gradient(self, theta: FloatArray) -> FloatArray:
        return self._process.predict_mean_with_gradient(theta, self._weights)[:, 1:].mT

    def bind_projected_gradient(self, projection: FloatArray) -> Callable[[FloatArray], FloatArray]:
        weights = self._weights @ projection.T
        return lambda theta: self._process.predict_mean_with_gradient(theta, weights)[:, 1:].mT

    def compute_covariance(self, theta: FloatArray) -> FloatArray:
        cross_correlation = self._input_correlation * self._process.correlate_parameters(theta)
        explained = compute_gram(self._process.whiten_rows(cross_correlation))
        prior = self._multiply_by_prior(np.eye(len(self._points)))
        return np.asarray(self._emulator.variance * (prior - explained))

    def compute_total_variance(self, theta: FloatArray, weights: FloatArray) -> FloatArray:
        process, input_correlation = self._process, self._input_correlation * np.sqrt(weights)[:, None]

        def compute_total(chunk: FloatArray) -> FloatArray:
            correlations = process.correlate_with_gradient(chunk)
            whitened = process.whiten_rows(correlations[:, :1] * input_correlation)
            solved = (whitened.reshape(-1, len(process)) @ process.inverse_cholesky).reshape(whitened.shape)
            run_weights = np.einsum("bnm,nm->bm", solved, input_correlation)
            total: FloatArray = -2 * np.einsum("bpm,bm->bp", correlations, run_weights)
            total[:, 0] = weights.sum() * (1 + process.nugget) - np.einsum("bnm,bnm->b", whitened, whitened)
            return total

        return self._emulator.variance * apply_in_chunks(compute_total, input_correlation.size, theta)

    def compute_functional_covariance(self, theta: FloatArray, functional: FloatArray) -> FloatArray:
        process = self._process

        def compute_explained(theta_chunk: FloatArray, functional_chunk: FloatArray) -> FloatArray:
            input_correlation = (functional_chunk @ self._input_correlation)[:, None]
            return compute_gram(
                process.whiten_rows(process.correlate_with_gradient(theta_chunk) * input_correlation)
            )

        prior_variance = np.sum(self._multiply_by_prior(functional) * functional, axis=1)
        prior = prior_variance[:, None, None] * process.compute_joint_prior_covariance()
        explained = apply_in_chunks(
            compute_explained, len(process) * (1 + process.parameter_count), theta, functional
        )
        return np.asarray(self._emulator.variance * (prior - explained))

    @property
    def has_interpolation_error(self) -> bool:
        return False

    def compute_interpolation_error(self, theta: FloatArray, functional: FloatArray) -> FloatArray:
        """Return an empty factor, because this emulator has no grid."""
        return np.empty((0, theta.shape[1]))

    def select_error_directions(self, typical_theta: FloatArray, noise_sd: float) -> ErrorDirections:
        """Return the leading eigenvectors of the mean covariance over `typical_theta`, by the Nyström method."""
        process, points = self._process, self._points
        landmarks = select_evenly_spaced(len(points), _MAX_LANDMARK_COUNT)
        theta = typical_theta[select_evenly_spaced(len(typical_theta), _MAX_AVERAGED_THETA_COUNT)]
        columns = process.correlate_inputs(points, points[landmarks])
        columns[landmarks, np.arange(len(landmarks))] += process.nugget
        for correlation in process.correlate_parameters(theta):
            weights = process.compute_weights((self._input_correlation[landmarks] * correlation).T)
            columns -= self._input_correlation @ (weights * correlation[:, None]) / len(theta)
        # Adding the transpose symmetrises the matrix and doubles its eigenvalues.
        eigenvalues, eigenvectors = np.linalg.eigh(columns[landmarks] + columns[landmarks].T)
        is_retained = eigenvalues > max(_EIGENVALUE_TOLERANCE * eigenvalues[-1], 0)
        factor = columns @ eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained] / 2)
        basis, singular_values, _ = np.linalg.svd(factor, full_matrices=False)
        rank = int(
            np.sum(self._emulator.variance * singular_values**2 > NEGLIGIBLE_VARIANCE_RATIO * noise_sd**2)
        )
        return (basis[:, : min(rank, MAX_ERROR_RANK)].copy(),)

    def build_error_factor(self, directions: ErrorDirections) -> ErrorFactor:
        process, (basis,) = self._process, directions
        prior = self._multiply_by_prior(basis.T) @ basis
        input_correlation = basis.T @ self._input_correlation
        sd, rank = np.sqrt(self._emulator.variance), len(input_correlation)

        def compute_unit_factor(chunk: FloatArray) -> FloatArray:
            whitened = process.whiten_rows(process.correlate_parameters(chunk)[:, None] * input_correlation)
            return compute_covariance_factor(prior - compute_gram(whitened))

        return ErrorFactor(
            rank=rank,
            compute_core=lambda theta: apply_in_chunks(compute_unit_factor, input_correlation.size, theta),
            expand_core=lambda unit_factor: sd * unit_factor,
            basis=basis,
            flop_count=rank * self.flop_count,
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
        """Each θ uses the covariance of its nearest representative, because that is expensive and varies slowly."""
        process, (basis,) = self._process, directions
        representatives, assignments = self._select_representatives(theta, len(new_points))
        input_correlation = process.correlate_inputs(new_points)
        prior_cross_covariance = self._multiply_by_cross_correlation(new_points, basis)
        unit_factors = self.build_error_factor(directions).compute_core(representatives)
        errors = np.empty((len(theta), len(new_points)))
        for index in np.unique(assignments):
            rows, correlation = assignments == index, process.correlate_parameters(representatives[[index]])
            whitened = process.whiten_rows(input_correlation * correlation)
            whitened_basis = process.whiten_rows(basis.T @ self._input_correlation * correlation)
            cross_covariance = prior_cross_covariance - whitened @ whitened_basis.T
            loadings = cross_covariance @ np.linalg.pinv(unit_factors[index]).T
            residuals = self._sample_residuals(
                new_points, np.hstack([whitened, loadings]), int(rows.sum()), rng
            )
            errors[rows] = latents[rows] @ loadings.T + residuals
        return np.asarray(errors * np.sqrt(self._emulator.variance))

    def _select_representatives(self, theta: FloatArray, point_count: int) -> tuple[FloatArray, IntArray]:
        """Return a subset of the rows of `theta`, and the index of the nearest of them to each row."""
        from scipy.spatial import KDTree

        flop_count = point_count * (self.flop_count + _SAMPLING_FLOP_OVERHEAD)
        representative_count = int(np.clip(_SAMPLING_FLOP_BUDGET / flop_count, *_REPRESENTATIVE_COUNT_BOUNDS))
        representatives = theta[select_evenly_spaced(len(theta), representative_count)]
        lengthscales = self._process.parameter_lengthscales
        return representatives, KDTree(representatives / lengthscales).query(theta / lengthscales)[1]

    def _sample_residuals(
        self, points: FloatArray, explained_factor: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> FloatArray:
        """Sample with the prior correlation at `points` minus `explained_factor @ explained_factor.T`."""

        def compute_column(pivot: int) -> FloatArray:
            prior = self._process.correlate_inputs(points, points[[pivot]])[:, 0]
            return np.asarray(prior - explained_factor @ explained_factor[pivot])

        variance = 1 - sum_squares(explained_factor)
        tolerance = max(_RELATIVE_VARIANCE_TOLERANCE * variance.mean(), _ABSOLUTE_VARIANCE_TOLERANCE)
        cholesky = compute_pivoted_cholesky(
            variance, compute_column, tolerance=tolerance, max_rank=MAX_ERROR_RANK
        )
        correlated = rng.standard_normal((draw_count, cholesky.factor.shape[1])) @ cholesky.factor.T
        independent_sd = np.sqrt(cholesky.residual_variance + self._process.nugget)
        return np.asarray(correlated + independent_sd * rng.standard_normal(correlated.shape))

    @cached_property
    def _prior_correlation(self) -> FloatArray:
        return self._process.correlate_inputs(self._points, self._points)

    def _multiply_by_prior(self, rows: FloatArray) -> FloatArray:
        """Return `rows` (any, points) times the prior correlation matrix of the points, including the nugget."""
        if len(self._points) <= _MAX_CACHED_POINT_COUNT:
            product = self._prior_correlation @ rows.T
        else:
            product = self._multiply_by_cross_correlation(self._points, rows.T)
        return np.asarray(product.T + self._process.nugget * rows)

    def _multiply_by_cross_correlation(self, other_points: FloatArray, columns: FloatArray) -> FloatArray:
        """Return the prior correlation of `other_points` with the points, times `columns` (points, any)."""

        def multiply_chunk(chunk: FloatArray) -> FloatArray:
            return self._process.correlate_inputs(chunk, self._points) @ columns

        return apply_in_chunks(multiply_chunk, len(self._points), other_points)
