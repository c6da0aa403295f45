"""Normalisation of named columns to the unit coordinates in which emulators are trained."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orthocal.errors import InputError
from orthocal.utilities.arrays import BoolArray, FloatArray

Columns = Mapping[str, FloatArray]

# Choice of a logarithmic scale.
# Over a smaller ratio of maximum to minimum, the two scales are too similar for the choice to matter.
_MIN_LOG_SCALE_RATIO = 20
# The logarithms must be clearly more uniform than the values, so that a random linear design stays linear.
_MAX_NONUNIFORMITY_RATIO = 0.6

# Degenerate values.
# A logarithmic axis clips values at this fraction of its minimum, so that zero has a finite coordinate.
_LOG_FLOOR_FRACTION = 1e-6
# A constant column permits no extrapolation beyond rounding error.
_CONSTANT_AXIS_MARGIN = 1e-9


@dataclass(frozen=True)
class Axis:
    """The normalisation of one input or parameter.

    Attributes:
        name: the column's name.
        low: the minimum over the runs, which has unit coordinate 0.
        high: the maximum over the runs, which has unit coordinate 1.
        is_logarithmic: whether the unit coordinate is linear in the value's logarithm.
        levels: the categories of a text column, which is one-hot encoded. Empty for a numeric column.
    """

    name: str
    low: float = 0.0
    high: float = 0.0
    is_logarithmic: bool = False
    levels: tuple[str, ...] = ()

    @classmethod
    def from_values(cls, name: str, values: FloatArray) -> Axis:
        """Return the axis called `name` that covers `values` (runs,), logarithmic if they are log-spaced."""
        unique_values = np.unique(values)
        if is_text(values):
            return cls(name, levels=tuple(map(str, unique_values)))
        return cls(name, float(unique_values[0]), float(unique_values[-1]), _is_log_spaced(unique_values))

    def to_unit(self, values: FloatArray) -> FloatArray:
        """Return the unit coordinates of `values` (rows,): (rows, 1), or (rows, levels) for a text column."""
        if self.levels:
            return self._encode_one_hot(values)
        if self.is_logarithmic:
            return np.log(self._clip_to_positive(values) / self.low)[:, None] / self._width
        return np.asarray((np.asarray(values, dtype=float)[:, None] - self.low) / self._width)

    def to_physical(self, coordinates: FloatArray) -> FloatArray:
        """Return the physical values at the unit `coordinates` of a numeric axis, in the same shape."""
        offsets = coordinates * self._width
        return self.low * np.exp(offsets) if self.is_logarithmic else self.low + offsets

    def compute_unit_derivative(self, values: FloatArray) -> FloatArray:
        """Return the derivative of the unit coordinate at each of the physical `values` (rows,)."""
        scale = self._clip_to_positive(values) if self.is_logarithmic else np.ones(len(values))
        return 1 / (self._width * scale)

    def compute_bounds(self, margin: float) -> tuple[float, float]:
        """Return the physical range of the runs, extended on each side by `margin` in unit coordinates."""
        if self.high > self.low:
            limits = np.array([-margin, margin + 1])
        else:
            limits = np.array([-_CONSTANT_AXIS_MARGIN, _CONSTANT_AXIS_MARGIN])
        low, high = self.to_physical(limits)
        return float(low), float(high)

    def is_out_of_bounds(self, values: FloatArray, margin: float) -> BoolArray:
        """Return a mask of the `values` (rows,) that lie outside `compute_bounds(margin)`."""
        if self.levels:
            return np.zeros(len(values), dtype=bool)
        low, high = self.compute_bounds(margin)
        return (values < low) | (values > high)

    @property
    def _width(self) -> float:
        if self.is_logarithmic:
            return float(np.log(self.high / self.low))
        return self.high - self.low or abs(self.low) or 1.0

    def _clip_to_positive(self, values: FloatArray) -> FloatArray:
        return np.maximum(values, _LOG_FLOOR_FRACTION * self.low)

    def _encode_one_hot(self, values: FloatArray) -> FloatArray:
        indicators = np.asarray(values, dtype=str)[:, None] == np.array(self.levels)
        is_known = indicators.any(axis=1)
        if not is_known.all():
            raise InputError(
                f"No run has {self.name} = {str(values[is_known.argmin()])!r}; the runs have "
                f"{', '.join(map(repr, self.levels))}. Check the spelling, or add runs at that level."
            )
        # Two different levels are then a unit distance apart, like the ends of a numeric axis.
        return np.asarray(indicators / np.sqrt(2))


def is_text(values: FloatArray) -> bool:
    """Return whether `values` has a string or object dtype."""
    return np.asarray(values).dtype.kind in "OUST"


def build_axes(columns: Columns) -> tuple[Axis, ...]:
    """Return one axis for each of the named `columns`, in order."""
    return tuple(Axis.from_values(name, values) for name, values in columns.items())


def to_unit_coordinates(axes: tuple[Axis, ...], columns: Columns, row_count: int = 1) -> FloatArray:
    """Return the unit coordinates of a table, as (rows, coordinates).

    Args:
        axes: the columns to normalise, in order.
        columns: physical values (rows,) by name.
        row_count: the number of rows in the result if `axes` is empty.
    """
    return (
        np.hstack([axis.to_unit(columns[axis.name]) for axis in axes]) if axes else np.empty((row_count, 0))
    )


def _is_log_spaced(sorted_values: FloatArray) -> bool:
    if not sorted_values[-1] > _MIN_LOG_SCALE_RATIO * float(sorted_values[0]) > 0:
        return False
    threshold = _MAX_NONUNIFORMITY_RATIO * _compute_nonuniformity(sorted_values)
    return _compute_nonuniformity(np.log(sorted_values)) < threshold


def _compute_nonuniformity(sorted_values: FloatArray) -> float:
    """Return the mean absolute deviation from equal spacing, as a fraction of the range."""
    normalised = (sorted_values - sorted_values[0]) / np.ptp(sorted_values)
    return float(np.abs(normalised - np.linspace(0, 1, len(sorted_values))).mean())
