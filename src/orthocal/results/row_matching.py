"""Matches the rows of a prediction to the measured rows."""

from dataclasses import dataclass

import numpy as np

from orthocal.results.record import Record
from orthocal.utilities.arrays import FloatArray, IntArray, find_unique_rows

# In a nearest-neighbour search over inputs of unit range, the distance between two adjacent label codes.
_LABEL_DISTANCE = 1e3


@dataclass(frozen=True)
class RowMatch:
    """How to evaluate a fit at `points`.

    Attributes:
        points: the encoded inputs of the prediction.
        rows: for each point, the index of the equal row of `record.x`, or -1.
        new_driver_start: the index of the first point whose drivers differ from the measured series.
        history_count: the number of leading rows of `record.x` that a driven model runs before `points`.
    """

    points: FloatArray
    rows: IntArray
    new_driver_start: int
    history_count: int = 0

    @property
    def has_new_drivers(self) -> bool:
        """Whether any point is outside the measured series of a driven model."""
        return self.new_driver_start < len(self.points)

    @property
    def known_points(self) -> FloatArray:
        """The points at which the measurements inform the bias."""
        return self.points[: self.new_driver_start]


def match_rows(record: Record, points: FloatArray) -> RowMatch:
    """A driven model has state, so its rows match only where they share the measured history."""
    if np.array_equal(points, record.x):
        return RowMatch(points, np.arange(len(points)), len(points))
    rows = find_equal_rows(record.x, points)
    if not record.input_space.drivers:
        return RowMatch(points, rows, len(points))
    start, has_time_column = 0, _has_time_column(record)
    # With labels the model may run each label's rows separately, so the last row does not end one history.
    if has_time_column and not record.input_space.labels and _continues_series(record.x, points, rows[0]):
        start = int(rows[0])
    shared_count = _count_shared_rows(record.x[start:], points)
    if shared_count < len(points) and has_time_column and (rows >= 0).all():
        return RowMatch(points, rows, len(points))
    rows = np.where(np.arange(len(points)) < shared_count, start + np.arange(len(points)), -1)
    return RowMatch(points, rows, shared_count, start)


def find_equal_rows(table: FloatArray, points: FloatArray) -> IntArray:
    """Return the index of a row of `table` that equals each point, or -1."""
    distinct, inverse = find_unique_rows(np.vstack([table, points]))
    row_indices = np.full(len(distinct), -1)
    row_indices[inverse[: len(table)]] = np.arange(len(table))
    return np.asarray(row_indices[inverse[len(table) :]])


def find_nearest_rows(record: Record, table: FloatArray, points: FloatArray) -> IntArray:
    """Return the index of the row of `table` nearest to each point, with each input scaled by its range."""
    from scipy.spatial import KDTree

    ranges = np.ptp(table, axis=0)
    if not ranges.any():
        return np.zeros(len(points), dtype=np.intp)
    is_label = np.array([name in record.input_space.labels for name in record.input_space.names])
    weights = np.where(is_label, _LABEL_DISTANCE, 1 / np.where(ranges > 0, ranges, np.inf))
    return np.asarray(KDTree(table * weights).query(points * weights)[1])


def _has_time_column(record: Record) -> bool:
    """Without a numeric input that varies and is no driver, only its position identifies a row."""
    space = record.input_space
    return any(
        name not in space.drivers and name not in space.labels and np.ptp(column) > 0
        for name, column in zip(space.names, record.x.T, strict=True)
    )


def _continues_series(series: FloatArray, points: FloatArray, start: int) -> bool:
    return start >= 0 and np.array_equal(series[start:], points[: len(series) - start])


def _count_shared_rows(series: FloatArray, points: FloatArray) -> int:
    length = min(len(series), len(points))
    return int(np.logical_and.accumulate((series[:length] == points[:length]).all(axis=1)).sum())
