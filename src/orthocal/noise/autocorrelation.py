"""The autocorrelated part of the noise, and the order of the rows along which it runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orthocal.utilities.arrays import FloatArray, IntArray, find_unique_rows

# Experiments lie this many times their total length apart, so no admissible correlation links them.
_EXPERIMENT_SEPARATION = 4


@dataclass(frozen=True)
class Autocorrelation:
    """An Ornstein-Uhlenbeck (continuous AR(1)) part of the noise.

    Attributes:
        fraction: of the noise variance; the rest is independent.
        length: the distance in `positions` over which its correlation falls by a factor of e.
        positions: each row's position along the series, in units of the mean spacing of the rows.
        probability: the posterior probability that the noise has such a part.
    """

    fraction: float
    length: float
    positions: FloatArray
    probability: float = 1.0

    @property
    def neighbour_correlation(self) -> float:
        """The correlation of the whole noise between rows at the mean spacing."""
        return float(self.fraction * np.exp(-1 / self.length))


@dataclass(frozen=True)
class Series:
    """The order in which one output's noise may be correlated.

    Attributes:
        positions: as in `Autocorrelation`; zero where the output was not measured.
        row_indices: the measured rows, in increasing position.
        length: the row count of the longest experiment.
    """

    positions: FloatArray
    row_indices: IntArray
    length: int


def build_series(
    x: FloatArray,
    row_indices: IntArray,
    *,
    numeric_columns: Sequence[int],
    categorical_columns: Sequence[int],
) -> Series:
    """Order the measured rows along a lone numeric input whose values are distinct, and otherwise as given.

    Args:
        x: (rows, inputs).
        row_indices: the measured rows.
        numeric_columns: the numeric inputs other than drivers.
        categorical_columns: the text inputs. Each combination of their labels is a separate experiment.
    """
    inputs = x[row_indices]
    experiments = find_unique_rows(inputs[:, list(categorical_columns)])[1]
    varying = [column for column in numeric_columns if np.ptp(inputs[:, column]) > 0]
    coordinates = row_indices.astype(float)
    if len(varying) == 1 and len(find_unique_rows(inputs[:, [*categorical_columns, *varying]])[0]) == len(
        inputs
    ):
        coordinates = inputs[:, varying[0]]
    order = np.lexsort((coordinates, experiments))
    steps, is_within = np.diff(coordinates[order]), np.diff(experiments[order]) == 0
    mean_spacing = steps[is_within].mean() if is_within.any() else 1.0
    steps = np.where(is_within, steps / mean_spacing, _EXPERIMENT_SEPARATION * len(inputs))
    positions = np.zeros(len(x))
    positions[row_indices[order[1:]]] = np.cumsum(steps)
    return Series(positions, row_indices[order], int(np.bincount(experiments).max()))
