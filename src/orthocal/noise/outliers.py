"""Finding the rows that miss a fit by more than Gaussian noise explains."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from orthocal.utilities.arrays import FloatArray, IntArray

# More rows than this are a second population rather than outliers.
_MAX_OUTLIER_FRACTION = 0.2
# No sample size makes a smaller residual significant, so the rest need no p-value.
_MIN_SCORE = 3
# Loggers write overflow as 9.9e37. This bounds the score where the other residuals are exactly zero.
_MAX_SCORE = 1e60


@dataclass(frozen=True)
class Outliers:
    """Rows whose noise sd is multiplied by `inflation`, the size of their residual in noise sds."""

    row_indices: IntArray
    inflation: FloatArray

    @classmethod
    def create_empty(cls) -> Outliers:
        """Return the value for an output without outliers."""
        return cls(np.empty(0, dtype=np.intp), np.empty(0))


def find_outliers(residuals: FloatArray, *, fitted_count: float, level: float) -> tuple[IntArray, FloatArray]:
    """Apply Rosner's test, which compares each large residual with all smaller ones so that none masks another.

    Args:
        residuals: of equal variance, if there are no outliers.
        fitted_count: the degrees of freedom that the fit used.
        level: the probability of any detection in Gaussian residuals.

    Returns:
        The indices of the outliers, largest first, and their sizes in sds of the other residuals.
    """
    squares, count = residuals**2, len(residuals)
    max_count = max(1, int(_MAX_OUTLIER_FRACTION * count))
    partition = np.argpartition(-squares, max_count)
    largest = partition[:max_count][np.argsort(-squares[partition[:max_count]])]
    smaller_counts = count - 1 - np.arange(max_count)
    smaller_sums = squares[partition[max_count:]].sum() + np.append(
        np.cumsum(squares[largest[:0:-1]])[::-1], 0
    )
    variances = np.maximum(smaller_sums, _MAX_SCORE**-2 * squares.sum() + 1e-300) / smaller_counts
    scores = np.sqrt(squares[largest] / variances)
    candidates = np.flatnonzero(scores > _MIN_SCORE)
    degrees_of_freedom = np.maximum(smaller_counts[candidates] - fitted_count, 1)
    p_values = 2 * stdtr(degrees_of_freedom, -scores[candidates]) * (smaller_counts[candidates] + 1)
    significant = candidates[p_values < level]
    if not significant.size:
        return largest[:0], scores[:0]
    outliers = largest[: significant[-1] + 1]
    return outliers, np.sqrt(squares[outliers] / variances[significant[-1]])
