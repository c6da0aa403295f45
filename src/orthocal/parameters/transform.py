"""Standardised coordinates for θ: the parameter or its logarithm, centred and scaled by its prior."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthocal.utilities.arrays import BoolArray, FloatArray

# The limit of an unbounded parameter's standardised coordinate, whose prior sd is about 0.3.
_MAX_COORDINATE = 1e4
# The limit of a logarithm's distance from its centre, so that the parameter's square is finite.
_MAX_LOG_DISTANCE = 300.0
# The exponential of a slightly larger number overflows.
_MAX_EXPONENT = 700


@dataclass(frozen=True)
class ParameterTransform:
    """The map between standardised and physical coordinates, which are in the user's units."""

    names: tuple[str, ...]
    is_log: BoolArray
    centre: FloatArray
    scale: FloatArray
    support: FloatArray  # (2, parameters), in physical coordinates

    @cached_property
    def bounds(self) -> FloatArray:
        """The support (2, parameters) in standardised coordinates, always finite."""
        limit = np.where(
            self.is_log, np.minimum(_MAX_COORDINATE, _MAX_LOG_DISTANCE / self.scale), _MAX_COORDINATE
        )
        return np.clip(self.to_standardised(self.support), -limit, limit)

    def to_standardised(self, values: FloatArray) -> FloatArray:
        """Convert physical `values` (..., parameters) to standardised coordinates."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray((np.where(self.is_log, np.log(values), values) - self.centre) / self.scale)

    def to_physical(self, points: FloatArray) -> FloatArray:
        """Convert standardised `points` (..., parameters) to physical coordinates, clipped to the support."""
        values = self.centre + self.scale * points
        if self.is_log.any():
            values[..., self.is_log] = np.exp(np.minimum(values[..., self.is_log], _MAX_EXPONENT))
        return np.asarray(np.minimum(np.maximum(values, self.support[0]), self.support[1]))

    def compute_derivative(self, values: FloatArray) -> FloatArray:
        """Return the derivative of each physical coordinate by its standardised one, at physical `values`."""
        return np.asarray(self.scale * np.where(self.is_log, values, 1.0))

    def extrapolate_linearly(
        self,
        function: Callable[[FloatArray], FloatArray],
        points: FloatArray,
        clipped_values: FloatArray,
        steps: FloatArray,
    ) -> FloatArray:
        """Return `function` at `points`, extrapolated linearly beyond the bounds.

        Args:
            function: of standardised points. It is evaluated only within the bounds.
            points: (batch, parameters).
            clipped_values: (batch, ...), `function` at `points` clipped to the bounds.
            steps: (parameters,), the maximum finite-difference steps.
        """
        clipped = np.clip(points, *self.bounds)
        step_counts = (np.abs(points - clipped) / steps).max(axis=1)
        outside = np.flatnonzero(step_counts)
        if not outside.size:
            return clipped_values
        interior = clipped[outside] - (points - clipped)[outside] / step_counts[outside, None]
        values = clipped_values.copy()
        differences = clipped_values[outside] - function(interior)
        values[outside] += differences * step_counts[outside].reshape(-1, *[1] * (values.ndim - 1))
        return values
