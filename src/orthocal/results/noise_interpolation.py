"""The relative size of the measurement noise at the inputs of a prediction."""

import numpy as np

from orthocal.data.measurements import Output
from orthocal.results.record import Record
from orthocal.results.row_matching import find_nearest_rows
from orthocal.utilities.arrays import FloatArray, find_unique_rows


def interpolate_scale_factors(
    record: Record, output: Output, points: FloatArray | None, scale_factors: FloatArray
) -> FloatArray:
    """Return the `scale_factors` of the measured input nearest each point, as the root mean square over replicates.

    Without `points`, the result is for every row of `record.x`, and each measured row keeps its own factor.
    """
    if points is None:
        interpolated = interpolate_scale_factors(record, output, record.x, scale_factors)
        return np.where(np.isnan(output.values), interpolated, scale_factors)
    measured_factors = scale_factors[output.measured_rows]
    if not np.ptp(measured_factors):
        return np.full(len(points), measured_factors[0])
    inputs, group = find_unique_rows(record.x[output.measured_rows])
    pooled = np.sqrt(np.bincount(group, measured_factors**2) / np.bincount(group))
    return np.asarray(pooled[find_nearest_rows(record, inputs, points)])
