"""Binning of a series that is measured much more densely than its bias varies.

Within a narrow bin the bias is linear. A line's least-squares values at the two Gauss points of the bin's
inputs have independent noise, so two pseudo-measurements represent the whole bin.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.kernels import SMOOTHNESS, Kernel, Sites
from orthocal.utilities.arrays import FloatArray, find_unique_rows

# Upper limits of the bin width: this many bins span the series, and a bin spans this fraction of a lengthscale.
_MIN_BIN_COUNT = 500
_MAX_RELATIVE_WIDTH = 0.2
# With fewer points in each bin, two pseudo-measurements save too little.
_MIN_POINTS_PER_BIN = 6
# The shift in the noise variance, in its posterior sds, that the unresolved bias may cause.
_NOISE_VARIANCE_TOLERANCE = 0.03
# A line leaves about this times (width / lengthscale)^(2 + smoothness) of a Matérn process's variance.
_UNRESOLVED_VARIANCE_COEFFICIENT = 0.05
# Added to each bin's input variance. A bin with one input then has two coincident points of half the precision.
_JITTER = 1e-16


@dataclass(frozen=True)
class Bins:
    """The pseudo-measurements of one output. At a `width` of zero they are the measurements themselves."""

    width: float
    measured_points: FloatArray
    measured_precision: FloatArray
    points: FloatArray
    weights: sparse.csr_array  # (measured, points): linear interpolation within each bin

    @classmethod
    def from_width(cls, kernel: Kernel, points: FloatArray, precision: FloatArray, width: float) -> Bins:
        """Return bins of equal `width`, separate for each combination of the categorical inputs."""
        if not width:
            return cls(0.0, points, precision, points, sparse.eye_array(len(points), format="csr"))
        series_column = kernel.series_column
        positions = (points[:, series_column] - points[:, series_column].min()) / width
        categories = points[:, [column for column in kernel.columns if column != series_column]]
        bin_indices = find_unique_rows(np.column_stack([categories, np.floor(positions)]))[1]
        bin_precision = np.bincount(bin_indices, precision)
        centre = np.bincount(bin_indices, precision * positions) / bin_precision
        deviations = positions - centre[bin_indices]
        variance, third_moment = (
            np.bincount(bin_indices, precision * deviations**2 * factor) / bin_precision
            for factor in (1, deviations)
        )
        variance = variance + _JITTER
        shift = third_moment / variance / 2
        low, high = shift - np.sqrt(shift**2 + variance), shift + np.sqrt(shift**2 + variance)
        fraction = np.where(
            variance[bin_indices] > 2 * _JITTER,
            (deviations - low[bin_indices]) / (high - low)[bin_indices],
            0.5,
        )
        entries = (
            np.column_stack([1 - fraction, fraction]).ravel(),
            (2 * bin_indices[:, None] + [0, 1]).ravel(),
        )
        gauss_points = np.empty((len(bin_precision), 2, points.shape[1]))
        gauss_points[bin_indices, 0] = gauss_points[bin_indices, 1] = points
        gauss_points[..., series_column] = (
            points[:, series_column].min() + width * (centre + np.array([low, high])).T
        )
        weights = sparse.csr_array((*entries, 2 * np.arange(len(points) + 1)))
        return cls(width, points, precision, gauss_points.reshape(-1, points.shape[1]), weights)

    @cached_property
    def precision(self) -> FloatArray:
        """The precision of each pseudo-measurement."""
        return np.asarray(self.measured_precision @ self.weights)

    def reduce_values(self, values: FloatArray) -> FloatArray:
        """Return the pseudo-measurements (..., points) of `values` (..., measured)."""
        return np.asarray((values * self.measured_precision) @ self.weights / self.precision)

    def expand_values(self, reduced: FloatArray) -> FloatArray:
        """Return the linear interpolant (..., measured) of `reduced` (..., points)."""
        return np.asarray(reduced @ self.weights.T)

    def transfer_functionals(self, sites: Sites, functionals: FloatArray) -> tuple[Sites, FloatArray]:
        """Return equivalent sites and `functionals` (count, sites), on `points` if `sites` are the measured points."""
        if sites.equal_points(self.measured_points):
            return Sites.from_points(self.points), functionals @ self.weights
        return sites, functionals


def compute_max_bin_width(
    kernel: Kernel, points: FloatArray, precision: FloatArray, hyperparameters: Hyperparameters
) -> float:
    """Return the width within which the bias is effectively linear, or zero if such bins would save little."""
    power = 2 + SMOOTHNESS[kernel.family]
    ratio = float(hyperparameters.bias_sd[0] / hyperparameters.noise_sd[0])
    tolerance = _NOISE_VARIANCE_TOLERANCE * np.sqrt(2 * len(points))
    relative_width = (tolerance / (_UNRESOLVED_VARIANCE_COEFFICIENT * ratio**2 * precision.sum())) ** (
        1 / power
    )
    lengthscale = hyperparameters.lengthscales[0, kernel.columns.index(kernel.series_column)]
    extent = np.ptp(points[:, kernel.series_column])
    width = min(lengthscale * min(relative_width, _MAX_RELATIVE_WIDTH), extent / _MIN_BIN_COUNT)
    return validate_bin_width(kernel, points, width)


def validate_bin_width(kernel: Kernel, points: FloatArray, width: float) -> float:
    """Return `width`, or zero if its bins would hold too few of `points` on average."""
    positions = np.sort(points[:, kernel.series_column])
    bin_count = np.count_nonzero(np.diff(np.floor((positions - positions[0]) / width))) + 1
    return float(width) if bin_count * _MIN_POINTS_PER_BIN < len(points) else 0.0
