"""Gaussian (squared-exponential) and Matérn kernels, as functions of the squared scaled distance q."""

from typing import NamedTuple

import numpy as np

from orthocal.utilities.arrays import FloatArray, sum_squares

# In order of decreasing smoothness. Training selects one by marginal likelihood.
KERNEL_NAMES = ("gaussian", "matern92", "matern52", "matern32")


class _MaternKernel(NamedTuple):
    """A Matérn correlation of half-integer smoothness ν: P(s) exp(−s), with s = √(2νq).

    Its derivative in q is −ν / (2ν − 2) times the same expression with the polynomial for ν − 1.
    """

    smoothness: float
    coefficients: tuple[float, ...]  # of P for ν, highest power first
    derivative_coefficients: tuple[float, ...]  # of P for ν − 1


_MATERN_KERNELS = {
    "matern32": _MaternKernel(1.5, (1, 1), (0, 1)),
    "matern52": _MaternKernel(2.5, (1 / 3, 1, 1), (1, 1)),
    "matern92": _MaternKernel(4.5, (1 / 105, 2 / 21, 3 / 7, 1, 1), (1 / 15, 2 / 5, 1, 1)),
}

# Performance.
# Arithmetic on numbers near underflow is a hundred times slower, so the decay is clipped at exp(−100).
_MAX_EXPONENT = 100.0
# In more dimensions, one matrix product is several times faster than pairwise differences.
_MAX_CDIST_DIMENSION_COUNT = 3


def compute_correlation(kernel: str, first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the correlation matrix (m, n) between two sets of points.

    Args:
        kernel: one of `KERNEL_NAMES`.
        first: (m, dimensions), already divided by the lengthscales.
        second: (n, dimensions), already divided by the lengthscales.
    """
    exponent, decay = _compute_decay(kernel, first, second)
    if kernel == "gaussian":
        return decay
    return _evaluate_scaled_polynomial(_MATERN_KERNELS[kernel].coefficients, exponent, decay)


def compute_correlation_and_derivative(
    kernel: str, first: FloatArray, second: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return `compute_correlation(kernel, first, second)` and its derivative in q, each (m, n)."""
    exponent, decay = _compute_decay(kernel, first, second)
    if kernel == "gaussian":
        return decay, -0.5 * decay
    smoothness, coefficients, derivative_coefficients = _MATERN_KERNELS[kernel]
    scale = -smoothness / (2 * smoothness - 2)
    scaled_coefficients = tuple(scale * coefficient for coefficient in derivative_coefficients)
    derivative = _evaluate_scaled_polynomial(scaled_coefficients, exponent, decay)
    return _evaluate_scaled_polynomial(coefficients, exponent, decay), derivative


def compute_derivative_variance(kernel: str) -> float:
    """Return the variance of the derivative of a process with this `kernel`, unit variance and unit lengthscale."""
    if kernel == "gaussian":
        return 1.0
    smoothness = _MATERN_KERNELS[kernel].smoothness
    return smoothness / (smoothness - 1)


def _compute_decay(kernel: str, first: FloatArray, second: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return s and exp(−s), where s is q / 2 for the Gaussian kernel and √(2νq) for a Matérn kernel."""
    if kernel == "gaussian":
        exponent = _compute_squared_distances(first, second, scale=0.5, max_value=_MAX_EXPONENT)
    else:
        scale = 2 * _MATERN_KERNELS[kernel].smoothness
        exponent = _compute_squared_distances(first, second, scale=scale, max_value=_MAX_EXPONENT**2)
        np.sqrt(exponent, out=exponent)
    decay = np.negative(exponent)
    return exponent, np.exp(decay, out=decay)


def _compute_squared_distances(
    first: FloatArray, second: FloatArray, *, scale: float, max_value: float
) -> FloatArray:
    """Return `scale` times the pairwise squared distances, clipped at `max_value`."""
    from scipy.spatial.distance import cdist

    if first.shape[1] <= _MAX_CDIST_DIMENSION_COUNT:
        squared: FloatArray = cdist(first * scale**0.5, second * scale**0.5, "sqeuclidean")
    else:
        first, second = first - second[:1], second - second[:1]
        left = np.column_stack([-2 * first, sum_squares(first), np.ones(len(first))])
        squared = (scale * left) @ np.vstack([second.T, np.ones(len(second)), sum_squares(second)])
    return squared.clip(0, max_value, out=squared)


def _evaluate_scaled_polynomial(
    coefficients: tuple[float, ...], x: FloatArray, scale: FloatArray
) -> FloatArray:
    """Return `scale * P(x)` by Horner's rule in place, because temporary arrays would double the time."""
    result = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        result += coefficient
        result *= x
    result += coefficients[-1]
    result *= scale
    return result
