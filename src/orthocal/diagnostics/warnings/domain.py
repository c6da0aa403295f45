"""The warning that much of the loss's domain lies far from any measurement."""

from collections.abc import Iterator
from math import gamma, pi

import numpy as np

from orthocal.results.record import FitWarning, Record
from orthocal.utilities.arrays import BoolArray, FloatArray, select_evenly_spaced, sum_squares
from orthocal.utilities.formatting import format_list, format_percent

# The fraction of the domain's mass that may lie far from the data without a warning.
_MAX_FAR_FRACTION = 0.2
# Distances as fractions of an input's extent. Beyond the last measurement, data constrain the bias from one side only.
_MAX_INTERPOLATION_DISTANCE = 0.175
_MAX_EXTRAPOLATION_DISTANCE = 0.075
# Subsample sizes, which bound the size of the distance matrix.
_MAX_NODES = 1000
_MAX_POINTS = 1000


def find_domain_warnings(record: Record) -> Iterator[FitWarning]:
    """Yield a warning if much of the domain is far from the data. Only an orthogonal fit's θ depends on it."""
    if not record.bias_kind.is_constrained or not len(record.loss_nodes):
        return
    node_indices = select_evenly_spaced(len(record.loss_nodes), _MAX_NODES)
    nodes, weights = (
        record.loss_nodes[node_indices],
        record.loss_weights[node_indices] / record.loss_weights[node_indices].sum(),
    )
    is_categorical = [name in record.input_space.labels for name in record.input_space.names]
    far_fractions = {
        output.name: float(
            weights
            @ _is_far_from_data(nodes, weights, record.x[output.measured.measured_rows], is_categorical)
        )
        for output in record.outputs
    }
    if names := [name for name, fraction in far_fractions.items() if fraction > _MAX_FAR_FRACTION]:
        percentage = format_percent(round(max(far_fractions.values()) * 20) / 20)
        yield FitWarning(
            "far-from-data",
            f"About {percentage} of the domain that defines the best fit lies "
            f"far from any measurement of {format_list(names)}. Reality there is extrapolated from the bias's "
            "prior, and the estimates depend on it. Measure there, or narrow the domain (over) to where there are "
            "data; over='data' always does.",
        )


def _is_far_from_data(
    nodes: FloatArray, weights: FloatArray, points: FloatArray, is_categorical: list[bool]
) -> BoolArray:
    """Whether each node is far from the measured points in some one input, or in all together."""
    mean = weights @ nodes
    # The half-width of a uniform distribution with μ's sd: a normal's outermost nodes would overstate it.
    half_width = np.sqrt(3 * weights @ (nodes - mean) ** 2)
    low = np.minimum(points.min(axis=0), np.maximum(mean - half_width, nodes.min(axis=0)))
    extent = np.maximum(points.max(axis=0), np.minimum(mean + half_width, nodes.max(axis=0))) - low
    is_far = np.zeros(len(nodes), dtype=bool)
    continuous = []
    for k in range(len(extent)):
        if is_categorical[k]:
            is_far |= ~np.isin(nodes[:, k], points[:, k])
        elif np.ptp(nodes[:, k]) or extent[k] > 1e-12 * abs(mean[k]):
            is_far |= _is_far_along_input(nodes[:, k], np.sort(points[:, k]), extent[k])
            if len(np.unique(nodes[:, k])) > 2:
                continuous.append(k)
    if len(continuous) > 1:
        sample = points[np.random.default_rng(0).permutation(len(points))[:_MAX_POINTS]]
        is_far |= _is_in_empty_region(
            *((locations - low)[:, continuous] / extent[continuous] for locations in (nodes, sample))
        )
    return is_far


def _is_far_along_input(values: FloatArray, measured: FloatArray, extent: float) -> BoolArray:
    after = np.searchsorted(measured, values)
    neighbours = measured[np.clip([after - 1, after], 0, len(measured) - 1)]
    is_beyond = (values < measured[0]) | (values > measured[-1])
    limit = extent * np.where(is_beyond, _MAX_EXTRAPOLATION_DISTANCE, _MAX_INTERPOLATION_DISTANCE)
    return np.asarray(np.abs(neighbours - values).min(axis=0) > limit)


def _is_in_empty_region(nodes: FloatArray, points: FloatArray) -> BoolArray:
    """Return whether each node, in the unit cube, is further from `points` than uniform sampling explains.

    Inputs that were varied together leave the corners of their box empty, though each covers its own range.
    """
    point_count, input_count = points.shape
    unit_ball_volume = pi ** (input_count / 2) / gamma(input_count / 2 + 1)
    # A ball of this radius would hold three scattered points, if the cube's faces cut none of it off.
    radius = (3 / (point_count * unit_ball_volume)) ** (1 / input_count)
    nearest = (sum_squares(points) - 2 * nodes @ points.T).min(axis=1) + sum_squares(nodes)
    return np.asarray(nearest > max(1.4 * radius, _MAX_INTERPOLATION_DISTANCE * np.sqrt(input_count)) ** 2)
