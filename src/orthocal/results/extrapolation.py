"""Locates prediction inputs relative to the measured inputs and to the loss's domain."""

from dataclasses import dataclass

import numpy as np

from orthocal.loss.measure import Measure
from orthocal.results.record import OutputRecord, Record
from orthocal.results.row_matching import find_equal_rows
from orthocal.utilities.arrays import BoolArray, FloatArray, find_unique_rows
from orthocal.utilities.formatting import format_list

# A relative difference up to this size is rounding error, as between 0.3 and 0.1 + 0.2.
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Projection:
    """Points projected onto the bounding box of a set of inputs.

    Attributes:
        points: the nearest point of the box to each point.
        excess: (points, inputs): the distance to the box in each input, as a fraction of that input's
            range. It is infinite at another value of a constant input.
    """

    points: FloatArray
    excess: FloatArray

    @property
    def is_outside(self) -> BoolArray:
        """Whether each point is outside the box."""
        return np.asarray(self.excess.any(axis=1))


def compute_loss_corners(measure: Measure) -> FloatArray | None:
    """Return the lower and the upper corner of each cell of `measure`, or None if it has no cells."""
    limits = [[(marginal.low, marginal.high) for marginal in cell] for cell in measure.cells]
    return np.vstack([np.transpose(cell) for cell in limits]) if limits else None


def project_onto_domain(record: Record, output: OutputRecord, points: FloatArray) -> Projection:
    """The domain contains the output's measured inputs and the region that the loss averages over."""
    corners = [] if record.loss_corners is None else [record.loss_corners]
    inputs = np.vstack([record.x[output.measured.measured_rows], record.loss_nodes, *corners])
    return _project_onto_box(record, inputs, points)


def describe_extrapolation(record: Record, output: OutputRecord, points: FloatArray) -> str:
    """Return a sentence that names each input that is beyond the output's measurements, or ""."""
    projection = _project_onto_box(record, record.x[output.measured.measured_rows], points)
    clauses = []
    for column in np.flatnonzero(projection.excess.any(axis=0)):
        row = projection.excess[:, column].argmax()
        value, limit = points[row, column], projection.points[row, column]
        relation = "up to" if value > limit else "down to"
        relation = "only at" if np.isinf(projection.excess[row, column]) else relation
        clauses.append(
            f"{record.input_space.names[column]} = {value:.10g} (measured {relation} {limit:.10g})"
        )
    if not clauses:
        return ""
    return (
        f"This is an extrapolation at {projection.is_outside.sum():,} of {len(points):,} rows, as far as "
        f"{format_list(clauses, 4)}. The measurements cannot show the model's error there."
    )


def _project_onto_box(record: Record, inputs: FloatArray, points: FloatArray) -> Projection:
    low, high = _compute_box_limits(record, inputs, points)
    projected = np.clip(points, low, high)
    has_no_range = [
        name in record.input_space.labels or name == record.input_space.row_index
        for name in record.input_space.names
    ]
    projected[:, has_no_range] = points[:, has_no_range]
    distance, ranges = np.abs(points - projected), np.ptp(inputs, axis=0)
    is_beyond = distance > _ROUNDING_TOLERANCE * np.where(ranges > 0, ranges, np.abs(projected))
    with np.errstate(divide="ignore", invalid="ignore"):
        return Projection(projected, np.where(is_beyond, distance / ranges, 0))


def _compute_box_limits(
    record: Record, inputs: FloatArray, points: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """As in the default loss, each combination of labels and two-valued inputs has its own box."""
    low, high = inputs.min(axis=0), inputs.max(axis=0)
    is_two_valued = ((inputs == low) | (inputs == high)).all(axis=0)
    is_discrete = [
        name in record.input_space.labels
        or (is_two_valued[column] and name not in record.input_space.drivers)
        for column, name in enumerate(record.input_space.names)
    ]
    combinations, group = find_unique_rows(inputs[:, is_discrete])
    lows, highs = np.tile(high, (len(combinations), 1)), np.tile(low, (len(combinations), 1))
    np.minimum.at(lows, group, inputs)
    np.maximum.at(highs, group, inputs)
    # An unmeasured combination has index -1, which selects the box of all inputs.
    index = find_equal_rows(combinations, points[:, is_discrete])
    return np.vstack([lows, low])[index], np.vstack([highs, high])[index]
