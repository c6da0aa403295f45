"""A zero-mean, unit-variance Gaussian process conditioned on the runs.

The kernel is separable: a product of one factor in the inputs and one in the parameters. At fixed inputs the
first factor is constant, so predictions at thousands of θ are cheap.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthocal.emulation.gaussian_process.chunks import apply_in_chunks
from orthocal.emulation.gaussian_process.kernels import (
    compute_correlation,
    compute_correlation_and_derivative,
    compute_derivative_variance,
)
from orthocal.utilities.arrays import FloatArray

# Up to this number of weight columns, gradients are faster from moments than from each run's derivative.
_MAX_MOMENT_COLUMN_COUNT = 64


@dataclass(frozen=True)
class GaussianProcess:
    """The design and hyperparameters of a Gaussian process. K = L Lᵀ is the runs' correlation plus the nugget.

    Attributes:
        training_points: (runs, inputs + parameters) in unit coordinates.
        input_count: the number of leading columns of `training_points` that are inputs.
        kernel: one of `KERNEL_NAMES`.
        lengthscales: (inputs + parameters,).
        nugget: the variance of the simulator's numerical noise, relative to the process variance.
    """

    training_points: FloatArray
    input_count: int
    kernel: str
    lengthscales: FloatArray
    nugget: float

    def __len__(self) -> int:
        return len(self.training_points)

    @property
    def parameter_count(self) -> int:
        return int(self.training_points.shape[1]) - self.input_count

    @property
    def parameter_lengthscales(self) -> FloatArray:
        return self.lengthscales[self.input_count :]

    @cached_property
    def _scaled_inputs(self) -> FloatArray:
        return np.ascontiguousarray(
            self.training_points[:, : self.input_count] / self.lengthscales[: self.input_count]
        )

    @cached_property
    def _scaled_parameters(self) -> FloatArray:
        return np.ascontiguousarray(self.training_points[:, self.input_count :] / self.parameter_lengthscales)

    @cached_property
    def inverse_cholesky(self) -> FloatArray:
        """L⁻¹, (runs, runs). K⁻¹ is never formed, because its condition number is the square of this one's."""
        from scipy.linalg import cholesky, lapack

        correlation = self.correlate_parameters(self.training_points[:, self.input_count :])
        if self.input_count:
            correlation *= self.correlate_inputs(self.training_points[:, : self.input_count])
        correlation[np.diag_indices_from(correlation)] += self.nugget
        cholesky_factor = cholesky(correlation.T, lower=True, overwrite_a=True, check_finite=False)
        inverse: FloatArray = lapack.dtrtri(cholesky_factor, lower=1, overwrite_c=1)[0]
        return inverse

    def whiten_rows(self, rows: FloatArray) -> FloatArray:
        """Return L⁻¹ applied along the last axis of `rows` (..., runs)."""
        from scipy.linalg.blas import dtrmm

        if not rows.size:
            return rows
        whitened: FloatArray = dtrmm(1.0, self.inverse_cholesky, rows.reshape(-1, len(self)).T, lower=1)
        return whitened.T.reshape(rows.shape)

    def compute_weights(self, values: FloatArray) -> FloatArray:
        """Return the kriging weights K⁻¹ `values`, for `values` (runs, columns)."""
        return np.asarray(self.inverse_cholesky.T @ (self.inverse_cholesky @ values))

    def compute_loo_residuals(self, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the leave-one-out residuals of `values` (runs, columns), and their variances (runs,)."""
        variance = 1 / np.einsum("ij,ij->j", self.inverse_cholesky, self.inverse_cholesky)
        return self.compute_weights(values) * variance[:, None], variance

    def correlate_inputs(self, points: FloatArray, other_points: FloatArray | None = None) -> FloatArray:
        """Return the kernel's input factor (m, n) between `points` (m, inputs) and `other_points` (n, inputs).

        `other_points` defaults to the runs' inputs.
        """
        lengthscales = self.lengthscales[: self.input_count]
        second = self._scaled_inputs if other_points is None else other_points / lengthscales
        return compute_correlation(self.kernel, points / lengthscales, second)

    def correlate_parameters(self, theta: FloatArray, other_theta: FloatArray | None = None) -> FloatArray:
        """Return the kernel's parameter factor (m, n) between `theta` (m, parameters) and `other_theta`.

        `other_theta` is (n, parameters), and defaults to the runs' parameters.
        """
        lengthscales = self.parameter_lengthscales
        second = self._scaled_parameters if other_theta is None else other_theta / lengthscales
        return compute_correlation(self.kernel, theta / lengthscales, second)

    def correlate_with_gradient(self, theta: FloatArray) -> FloatArray:
        """Return `correlate_parameters(theta)` followed by its gradient in θ: (batch, 1 + parameters, runs)."""
        lengthscales = self.parameter_lengthscales
        scaled_theta, scaled_runs = theta / lengthscales, self._scaled_parameters
        correlation, derivative = compute_correlation_and_derivative(self.kernel, scaled_theta, scaled_runs)
        result = np.empty((len(theta), 1 + len(lengthscales), len(self)))
        result[:, 0] = correlation
        scale = 2 / lengthscales
        np.subtract((scaled_theta * scale)[:, :, None], (scaled_runs * scale).T.copy(), out=result[:, 1:])
        result[:, 1:] *= derivative[:, None]
        return result

    def predict_mean(self, theta: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the posterior mean (batch, columns) at `theta` (batch, parameters), for `weights` (runs, columns)."""
        return apply_in_chunks(lambda chunk: self.correlate_parameters(chunk) @ weights, len(self), theta)

    def predict_mean_with_gradient(self, theta: FloatArray, weights: FloatArray) -> FloatArray:
        """Return `predict_mean(theta, weights)` followed by its gradient in θ: (batch, 1 + parameters, columns).

        The mean is bit-identical to that of `predict_mean`, because it uses the same chunks and matrix product.
        """
        lengthscales, scaled_runs = self.parameter_lengthscales, self._scaled_parameters

        def predict_from_derivatives(chunk: FloatArray) -> FloatArray:
            scaled = chunk / lengthscales
            correlation, derivative = compute_correlation_and_derivative(self.kernel, scaled, scaled_runs)
            result = np.empty((len(chunk), 1 + len(lengthscales), weights.shape[1]))
            result[:, 0] = correlation @ weights
            for index, lengthscale in enumerate(lengthscales):
                differences = np.subtract.outer(scaled[:, index], scaled_runs[:, index].copy())
                differences *= derivative
                result[:, 1 + index] = differences @ weights * (2 / lengthscale)
            return result

        if weights.shape[1] > min(len(self) // 2, _MAX_MOMENT_COLUMN_COUNT):
            return apply_in_chunks(predict_from_derivatives, len(self), theta)
        moments = np.hstack([weights, (scaled_runs[:, :, None] * weights[:, None]).reshape(len(self), -1)])

        def predict_from_moments(chunk: FloatArray) -> FloatArray:
            scaled = chunk / lengthscales
            correlation, derivative = compute_correlation_and_derivative(self.kernel, scaled, scaled_runs)
            sums = (derivative @ moments).reshape(len(chunk), 1 + len(lengthscales), -1)
            sums[:, 1:] = (scaled[:, :, None] * sums[:, :1] - sums[:, 1:]) * (2 / lengthscales)[:, None]
            sums[:, 0] = correlation @ weights
            return np.asarray(sums)

        return apply_in_chunks(predict_from_moments, len(self), theta)

    def compute_joint_prior_covariance(self) -> FloatArray:
        """Return the prior covariance of the process and its gradient in θ: (1 + parameters, 1 + parameters)."""
        return np.diag([1.0, *(compute_derivative_variance(self.kernel) / self.parameter_lengthscales**2)])
