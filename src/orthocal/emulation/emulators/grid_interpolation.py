"""Interpolation from the runs' grid to other inputs: by splines on a fine grid, otherwise by kriging."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from orthocal.emulation.gaussian_process.hyperparameters import (
    estimate_variance_scale,
    train_gaussian_process,
)
from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.utilities.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_qr_factor,
    select_evenly_spaced,
    sum_squares,
)
from orthocal.utilities.linear_algebra import compute_pivoted_cholesky

# In unit coordinates. Grids and measurements are often stored with six significant digits.
_GRID_TOLERANCE = 2e-6

# Splines.
# With this many knots the spline's error is neglected: the simulator chose them to resolve its curve.
_MIN_SPLINE_KNOT_COUNT = 150
# Points lie on one grid line if their other unit coordinates agree to this many decimals.
_LINE_DECIMALS = 5

# Kriging.
# Bounds the O(points³) factorisation.
_MAX_KRIGING_POINT_COUNT = 4000
# A smaller residual variance, relative to the prior's, is rounding error.
_VARIANCE_TOLERANCE = 1e-11


def find_nearest_grid_points(grid: FloatArray, points: FloatArray) -> tuple[IntArray, BoolArray]:
    """Return, for each of `points` (points, inputs), the nearest row of `grid` and whether the two coincide."""
    from scipy.spatial import KDTree

    if not grid.shape[1]:
        return np.zeros(len(points), dtype=int), np.ones(len(points), dtype=bool)
    distances, indices = KDTree(grid).query(points)
    return indices, distances <= _GRID_TOLERANCE


class Interpolation(NamedTuple):
    """The result of `GridInterpolator.interpolate_columns`."""

    values: FloatArray  # (points, columns)
    nearest_indices: IntArray  # (points,) the nearest row of the grid
    is_kriged: BoolArray  # (points,) whether the values have an interpolation error


class _KrigingModel(NamedTuple):
    process: GaussianProcess
    weights: FloatArray  # (grid points, columns)
    column_factor: FloatArray  # (any, columns) a factor of the process covariance between columns


class GridInterpolator:
    """Interpolates basis functions that are tabulated on a grid.

    Args:
        grid: (grid points, inputs) in unit coordinates.
        columns: (grid points, columns), scaled so that their sum with random signs resembles a simulated curve.
    """

    def __init__(self, grid: FloatArray, columns: FloatArray) -> None:
        self._grid, self._columns = grid, columns

    def interpolate_columns(self, points: FloatArray) -> Interpolation:
        """Return the columns at `points` (points, inputs)."""
        nearest_indices, is_on_grid = find_nearest_grid_points(self._grid, points)
        values, off_grid_points = self._columns[nearest_indices], points[~is_on_grid]
        if is_on_grid.all():
            return Interpolation(values, nearest_indices, ~is_on_grid)
        if (spline_values := _interpolate_by_splines(self._grid, self._columns, off_grid_points)) is not None:
            values[~is_on_grid] = spline_values
            return Interpolation(values, nearest_indices, np.zeros(len(points), dtype=bool))
        process, weights, _ = self._kriging_model
        values[~is_on_grid] = process.predict_mean(off_grid_points, weights) + self._columns.mean(axis=0)
        return Interpolation(values, nearest_indices, ~is_on_grid)

    def compute_error_factor(self, points: FloatArray, is_kriged: BoolArray, max_rank: int) -> FloatArray:
        """Return a factor (points, rank) of the covariance of a curve's interpolation error.

        Args:
            points: (points, inputs).
            is_kriged: (points,) from `interpolate_columns`. The other rows of the factor are zero.
            max_rank: the maximum number of columns.
        """
        if not is_kriged.any():
            return np.empty((len(points), 0))
        process, _, column_factor = self._kriging_model
        kriged_points = points[is_kriged]
        whitened = process.whiten_rows(process.correlate_parameters(kriged_points))

        def compute_column(pivot: int) -> FloatArray:
            prior = process.correlate_parameters(kriged_points, kriged_points[[pivot]])[:, 0]
            return np.asarray(prior - whitened @ whitened[pivot])

        unit_factor = compute_pivoted_cholesky(
            1 - sum_squares(whitened), compute_column, tolerance=_VARIANCE_TOLERANCE, max_rank=max_rank
        ).factor
        factor = np.zeros((len(points), unit_factor.shape[1]))
        factor[is_kriged] = np.linalg.norm(column_factor) * unit_factor
        return factor

    @property
    def normalised_column_factor(self) -> FloatArray:
        """A factor (any, columns) of the error covariance between columns, scaled to unit trace."""
        factor = self._kriging_model.column_factor
        return np.asarray(factor / (np.linalg.norm(factor) or 1))

    @cached_property
    def _kriging_model(self) -> _KrigingModel:
        rows = select_evenly_spaced(len(self._grid), _MAX_KRIGING_POINT_COUNT)
        centred = (self._columns - self._columns.mean(axis=0))[rows]
        # The kernel needs only one factor, so the grid's coordinates take the role of the parameters.
        process = train_gaussian_process(self._grid[rows], 0, centred)
        scale = np.sqrt(estimate_variance_scale(process, centred))
        column_factor = scale * compute_qr_factor(process.inverse_cholesky @ centred)
        return _KrigingModel(process, process.compute_weights(centred), column_factor)


def _interpolate_by_splines(grid: FloatArray, columns: FloatArray, points: FloatArray) -> FloatArray | None:
    """Return cubic splines along the grid's finest input, or None unless every point is on a fine grid line."""
    from scipy.interpolate import CubicSpline

    axis = int(np.argmax([len(np.unique(column)) for column in grid.T]))
    other_coordinates = np.delete(np.vstack([grid, points]), axis, axis=1).round(_LINE_DECIMALS)
    line_indices = np.unique(other_coordinates, axis=0, return_inverse=True)[1].ravel()
    grid_lines, point_lines = line_indices[: len(grid)], line_indices[len(grid) :]
    values = np.empty((len(points), columns.shape[1]))
    for line in np.unique(point_lines):
        rows = np.flatnonzero(grid_lines == line)
        knots, knot_indices = np.unique(grid[rows, axis], return_index=True)
        if len(knots) < _MIN_SPLINE_KNOT_COUNT:
            return None
        targets = points[point_lines == line, axis]
        if np.abs(targets - targets.clip(knots[0], knots[-1])).max() > np.diff(knots).max():
            return None
        values[point_lines == line] = CubicSpline(knots, columns[rows[knot_indices]])(targets)
    return values
