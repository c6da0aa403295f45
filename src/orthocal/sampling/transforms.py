"""Bijections from the target's coordinates to coordinates in which a mixture fits it better."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from math import comb

import numpy as np
from scipy.special import ndtr, ndtri

from orthocal.utilities.arrays import FloatArray, IntArray, sum_squares

# Keeps the normal quantile of a point on a limit finite.
_MIN_PROBABILITY = 1e-15

# Polynomial shear.
# Only this many leading coordinates enter nonlinearly, since the term count grows exponentially with them.
_MAX_NONLINEAR_COORDINATES = 3
# A ridge such as a hyperbola needs a high degree before the residual is as narrow as the posterior.
_MAX_DEGREE = 14
# Fewer points per coefficient would overfit.
_MIN_POINTS_PER_TERM = 6
# Smaller relative singular values are rounding error.
_RANK_TOLERANCE = 1e-13
# Keeps the information criterion finite where a polynomial fits exactly.
_MIN_RESIDUAL_VARIANCE = 1e-28


class Transform(ABC):
    """A bijection. `points` and `transformed` are (points, dimension) throughout."""

    @abstractmethod
    def apply_forward(self, points: FloatArray) -> FloatArray:
        """Map `points` from the target's coordinates to the mixture's."""

    @abstractmethod
    def apply_inverse(self, transformed: FloatArray) -> FloatArray:
        """Map `transformed` from the mixture's coordinates to the target's."""

    @abstractmethod
    def add_log_jacobian(self, log_density: FloatArray, transformed: FloatArray) -> FloatArray:
        """Convert `log_density` (points,) of `transformed` to that of the points in the target's coordinates.

        This adds the log of the absolute Jacobian determinant of `apply_forward`.
        """


@dataclass(frozen=True)
class IdentityTransform(Transform):
    """Leaves the coordinates unchanged."""

    def apply_forward(self, points: FloatArray) -> FloatArray:
        return points

    def apply_inverse(self, transformed: FloatArray) -> FloatArray:
        return transformed

    def add_log_jacobian(self, log_density: FloatArray, transformed: FloatArray) -> FloatArray:
        return log_density


@dataclass(frozen=True)
class ProbitTransform(Transform):
    """Maps the uniform distribution between `limits` (2, dimension) to the standard normal."""

    limits: FloatArray

    def apply_forward(self, points: FloatArray) -> FloatArray:
        probabilities = (points - self.limits[0]) / (self.limits[1] - self.limits[0])
        return np.asarray(ndtri(np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)))

    def apply_inverse(self, transformed: FloatArray) -> FloatArray:
        points = self.limits[0] + np.ptp(self.limits, axis=0) * ndtr(transformed)
        return np.asarray(np.clip(points, *self.limits))

    def add_log_jacobian(self, log_density: FloatArray, transformed: FloatArray) -> FloatArray:
        constant = np.log(np.sqrt(2 * np.pi) / np.ptp(self.limits, axis=0)).sum()
        return np.asarray(log_density + 0.5 * sum_squares(transformed) + constant)


@dataclass(frozen=True)
class _PolynomialRegression:
    """The regression of one coordinate on the transformed coordinates before it."""

    exponents: IntArray  # (terms, preceding coordinates)
    coefficients: FloatArray  # (terms,)
    residual_sd: float

    def predict_mean(self, transformed: FloatArray) -> FloatArray:
        return np.asarray(_evaluate_monomials(transformed, self.exponents) @ self.coefficients)


@dataclass(frozen=True)
class PolynomialShear(Transform):
    """A triangular map that straightens a thin, curved ridge, which would need thousands of mixture components.

    On principal axes, widest first, each coordinate is replaced by its standardised residual from a polynomial in
    the preceding transformed ones. The Jacobian determinant is constant, so densities are exact for any fit.
    """

    centre: FloatArray
    whitening_matrix: FloatArray  # (points − centre) @ whitening_matrix has unit variances
    regressions: tuple[_PolynomialRegression, ...]

    def apply_forward(self, points: FloatArray) -> FloatArray:
        transformed = (points - self.centre) @ self.whitening_matrix
        for axis, regression in enumerate(self.regressions):
            residuals = transformed[:, axis] - regression.predict_mean(transformed)
            transformed[:, axis] = residuals / regression.residual_sd
        return np.asarray(transformed)

    def apply_inverse(self, transformed: FloatArray) -> FloatArray:
        whitened = [
            transformed[:, axis] * regression.residual_sd + regression.predict_mean(transformed)
            for axis, regression in enumerate(self.regressions)
        ]
        return np.asarray(self.centre + np.linalg.solve(self.whitening_matrix.T, np.array(whitened)).T)

    def add_log_jacobian(self, log_density: FloatArray, transformed: FloatArray) -> FloatArray:
        log_sd_sum = sum(np.log(regression.residual_sd) for regression in self.regressions)
        return log_density + float(np.linalg.slogdet(self.whitening_matrix)[1] - log_sd_sum)


def fit_polynomial_shear(points: FloatArray) -> PolynomialShear | None:
    """Fit a shear to `points` (points, dimension). Return None if they do not span every direction."""
    centre = points.mean(axis=0)
    _, singular_values, principal_axes = np.linalg.svd(points - centre, full_matrices=False)
    if not singular_values[-1] > _RANK_TOLERANCE * singular_values[0]:
        return None
    whitening_matrix = principal_axes.T / singular_values * len(points) ** 0.5
    transformed = (points - centre) @ whitening_matrix
    regressions = []
    for axis in range(points.shape[1]):
        candidates = _list_exponent_sets(axis, max_term_count=len(points) // _MIN_POINTS_PER_TERM)
        fits = [_fit_polynomial(transformed, axis, exponents) for exponents in candidates]
        _, regression, residuals = min(fits, key=lambda fit: fit[0])
        transformed[:, axis] = residuals / regression.residual_sd
        regressions.append(regression)
    return PolynomialShear(centre, whitening_matrix, tuple(regressions))


def _list_exponent_sets(predictor_count: int, max_term_count: int) -> list[IntArray]:
    """List a constant, and polynomials of each degree in the leading predictors that are linear in the rest."""
    exponent_sets = [np.zeros((1, 0), dtype=int)]
    for nonlinear_count in range(1, min(predictor_count, _MAX_NONLINEAR_COORDINATES) + 1):
        linear_terms = np.eye(predictor_count, dtype=int)[nonlinear_count:]
        for degree in range(2, _MAX_DEGREE + 1):
            if comb(nonlinear_count + degree, degree) > max_term_count:
                break
            grid = product(range(degree + 1), repeat=nonlinear_count)
            exponents = np.array([row for row in grid if sum(row) <= degree])
            padded = np.pad(exponents, ((0, 0), (0, predictor_count - nonlinear_count)))
            exponent_sets.append(np.vstack([padded, linear_terms]))
    return exponent_sets


def _fit_polynomial(
    points: FloatArray, axis: int, exponents: IntArray
) -> tuple[float, _PolynomialRegression, FloatArray]:
    """Return the information criterion, the regression of column `axis`, and its residuals."""
    design = _evaluate_monomials(points, exponents)
    coefficients = np.linalg.lstsq(design, points[:, axis], rcond=_RANK_TOLERANCE)[0]
    residuals = points[:, axis] - design @ coefficients
    # The BIC with its penalty doubled, since an unnecessary high degree distorts the tails.
    penalty = 2 * len(exponents) * np.log(len(points))
    criterion = len(points) * np.log(residuals.var() + _MIN_RESIDUAL_VARIANCE) + penalty
    return float(criterion), _PolynomialRegression(exponents, coefficients, float(residuals.std())), residuals


def _evaluate_monomials(points: FloatArray, exponents: IntArray) -> FloatArray:
    monomials = np.ones((len(points), len(exponents)))
    for column, powers in zip(points.T, exponents.T, strict=False):
        # Clipping at 8 sds keeps distant draws finite, and does not change the Jacobian determinant.
        monomials *= np.vander(np.clip(column / 2, -4, 4), powers.max() + 1, increasing=True)[:, powers]
    return monomials
