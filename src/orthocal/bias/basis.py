"""Compression of many measurements to a few inducing points.

A smooth bias is interpolated from its values at the inducing points, with weights that do not depend on the
hyperparameters. Regressing the residuals on those weights turns n measurements into one pseudo-measurement at
each inducing point, with correlated noise, and a projection residual that is noise alone.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import linalg

from orthocal.bias.kernels import Correlation, Kernel, Sites
from orthocal.noise.covariance import NoiseCovariance
from orthocal.utilities.arrays import FloatArray, IntArray, select_evenly_spaced, split_into_batches
from orthocal.utilities.linear_algebra import compute_pivoted_cholesky

# Selection of inducing points.
# Limits the cost of each pivot, whatever the number of measurements.
_MAX_CANDIDATE_COUNT = 4000
# The fraction of a pseudo-measurement's noise variance that the unresolved bias may add.
_MAX_UNRESOLVED_FRACTION = 0.05
# A smaller residual variance is rounding error.
_PIVOT_TOLERANCE = 1e-12

# Interpolation.
# Keeps the correlation matrix of close inducing points positive definite.
_JITTER = 1e-14


@dataclass(frozen=True)
class Basis:
    """The linear map from values at the points to coefficients and a projection residual.

    Attributes:
        inducing_indices: (coefficients,), into the points.
        point_covariance: of the noise at the points, divided by the noise variance.
        interpolation_weights: (points, coefficients), or None if every point is an inducing point.
        noise_covariance: (coefficients, coefficients), of the pseudo-measurements, divided by the noise variance.
        lengthscales: of the interpolating kernel; empty if there is none.
    """

    inducing_indices: IntArray
    point_covariance: NoiseCovariance
    interpolation_weights: FloatArray | None
    noise_covariance: FloatArray
    lengthscales: FloatArray

    # Whether the model's gradients lie in the basis by construction.
    spans_gradients: ClassVar[bool] = False

    @classmethod
    def from_all_points(cls, covariance: NoiseCovariance) -> Basis:
        """Return the exact basis, in which every point is an inducing point."""
        return cls(np.arange(len(covariance.precision)), covariance, None, covariance.to_dense(), np.empty(0))

    @classmethod
    def from_no_points(cls, covariance: NoiseCovariance) -> Basis:
        """Return the empty basis of a model without bias: all values are projection residual."""
        return cls(
            np.arange(0), covariance, np.empty((len(covariance.precision), 0)), np.empty((0, 0)), np.empty(0)
        )

    @classmethod
    def from_inducing_points(
        cls,
        kernel: Kernel,
        lengthscales: FloatArray,
        points: FloatArray,
        covariance: NoiseCovariance,
        inducing_indices: IntArray,
    ) -> Basis:
        """Return the basis that interpolates from `points[inducing_indices]` by kriging with `lengthscales`."""
        inducing_sites = Sites.from_points(points[inducing_indices])
        cholesky_factor = linalg.cholesky(
            Correlation(kernel, inducing_sites)(lengthscales[None])[0]
            + _JITTER * np.eye(len(inducing_indices))
        )
        weights = np.empty((len(points), len(inducing_indices)))
        for batch in split_into_batches(len(points), len(inducing_indices), limit=100_000):
            cross = Correlation(kernel, Sites.from_points(points[batch]), inducing_sites)(lengthscales[None])[
                0
            ]
            weights[batch] = linalg.cho_solve((cholesky_factor, False), cross.T, check_finite=False).T
        return cls(
            inducing_indices,
            covariance,
            weights,
            np.linalg.inv(covariance.compute_information(weights)),
            lengthscales,
        )

    @property
    def precision(self) -> FloatArray:
        """One over the noise variance at each point."""
        return self.point_covariance.precision

    def project_values(self, values: FloatArray) -> FloatArray:
        """Return the weighted least-squares coefficients of `values` (..., points), (..., coefficients)."""
        if self.interpolation_weights is None:
            return values
        return np.asarray(
            self.point_covariance.apply_inverse(values) @ self.interpolation_weights @ self.noise_covariance
        )

    def interpolate_coefficients(self, coefficients: FloatArray) -> FloatArray:
        """Return the values (..., points) that `coefficients` (..., coefficients) represent."""
        if self.interpolation_weights is None:
            return coefficients
        return np.asarray(coefficients @ self.interpolation_weights.T)

    def compute_projection_residual(self, values: FloatArray, coefficients: FloatArray) -> FloatArray:
        """Return `values` minus their interpolated `coefficients`, whitened. It is empty for the exact basis."""
        if self.interpolation_weights is None:
            return values[..., :0]
        return self.point_covariance.whiten_values(values - self.interpolate_coefficients(coefficients))


def select_inducing_points(
    kernel: Kernel,
    lengthscales: FloatArray,
    points: FloatArray,
    signal_to_noise: float,
    *,
    min_count: int,
    max_count: int,
) -> tuple[IntArray, bool]:
    """Select inducing points by pivoted Cholesky, until the unresolved bias is small against the noise.

    Args:
        kernel: the bias's kernel.
        lengthscales: (inputs of the bias,).
        points: (points, inputs).
        signal_to_noise: the bias's variance times the total precision of the measurements.
        min_count: the minimum number to select, unless fewer resolve the bias to rounding.
        max_count: the maximum number to select.

    Returns:
        The sorted indices into `points`, and whether they resolve the bias.
    """
    extreme_indices = np.concatenate([points.argmin(axis=0), points.argmax(axis=0)])
    candidates = np.union1d(select_evenly_spaced(len(points), _MAX_CANDIDATE_COUNT), extreme_indices)
    sites = Sites.from_points(points[candidates])
    cholesky = compute_pivoted_cholesky(
        np.ones(len(sites)),
        lambda pivot: Correlation(kernel, sites[pivot : pivot + 1], sites)(lengthscales[None])[0, 0],
        tolerance=_PIVOT_TOLERANCE,
        max_rank=max_count,
        is_sufficient=lambda rank, residual: (
            rank >= min_count and signal_to_noise * residual.mean() < _MAX_UNRESOLVED_FRACTION * rank
        ),
    )
    return np.sort(candidates[cholesky.pivots]), cholesky.is_converged
