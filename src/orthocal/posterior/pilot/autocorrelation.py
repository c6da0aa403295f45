"""Tests for structure in values that should be independent noise, which reveals an unresolved bias."""

import numpy as np

from orthocal.utilities.arrays import FloatArray

# The test statistic is about standard normal under independence, so a false positive is negligible.
_SIGNIFICANCE_SDS = 4
_BLOCK_SIZE = 4


def has_positive_correlation(values: FloatArray, neighbour_values: FloatArray, noise_floor: float) -> bool:
    """Return whether `values` correlate significantly with `neighbour_values`, by more than `noise_floor`."""
    products = values * neighbour_values
    is_significant = products.sum() > _SIGNIFICANCE_SDS * np.sqrt(products @ products)
    return bool(products.mean() > noise_floor**2 and is_significant)


def has_serial_correlation(values: FloatArray, noise_floor: float, min_block_count: int) -> bool:
    """Return whether consecutive `values` correlate, or their block means do: a faint ripple shows only there."""
    while not has_positive_correlation(values[:-1], values[1:], noise_floor):
        block_count = len(values) // _BLOCK_SIZE
        if block_count < min_block_count:
            return False
        values = values[: block_count * _BLOCK_SIZE].reshape(-1, _BLOCK_SIZE).mean(axis=1)
    return True
