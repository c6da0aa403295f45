"""Parameter values on a bound. The minimiser can leave them a rounding error away from it."""

import numpy as np

from orthocal.parameters.transform import ParameterTransform
from orthocal.results.record import Record
from orthocal.utilities.arrays import BoolArray, FloatArray
from orthocal.utilities.formatting import format_input_value, format_to_precision

# In working coordinates, where each prior is about one unit wide.
_BOUND_TOLERANCE = 1e-10


def find_on_bound(coordinates: ParameterTransform, points: FloatArray) -> BoolArray:
    """Return whether `points`, in working coordinates, are on the lower and the upper bound: (2, *shape)."""
    return np.array([np.abs(points - bound) <= _BOUND_TOLERANCE for bound in coordinates.bounds])


def snap_to_bounds(coordinates: ParameterTransform, theta: FloatArray) -> FloatArray:
    """Return `theta` with each value that is within rounding error of a bound set to that bound."""
    is_lower, is_upper = find_on_bound(coordinates, coordinates.to_standardised(theta))
    return np.where(is_lower, coordinates.support[0], np.where(is_upper, coordinates.support[1], theta))


def format_parameter_value(record: Record, index: int, value: float, spread: float) -> str:
    """Round a value of parameter `index` to the precision of `spread`, unless it is negligible or a bound."""
    coordinates = record.transform
    prior_width = float(coordinates.compute_derivative(np.full(len(record.parameter_names), value))[index])
    if value in coordinates.support[:, index]:
        return format_input_value(value, 1e-3 * min(prior_width, abs(value)))
    if any(record.parameters[index].bound_probabilities) and spread <= _BOUND_TOLERANCE * prior_width:
        return format_input_value(value, prior_width)
    return format_to_precision(value, spread)
