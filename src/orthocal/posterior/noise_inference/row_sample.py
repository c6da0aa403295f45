"""The rows on which candidates for the noise are compared, and the model's gradient there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthocal.data.measurements import Output
from orthocal.noise.autocorrelation import Series, build_series
from orthocal.posterior.noise_inference.evidence import build_gradient_basis
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.search import SearchResult
from orthocal.utilities.arrays import FloatArray, IntArray, select_evenly_spaced

# This many rows determine a correlation of 0.8 to about 0.02. Half are evenly spaced, to show a rough bias and slow
# drift, and half are in contiguous blocks, to show the correlation between neighbours.
_MAX_SAMPLE_SIZE = 2000
_BLOCK_COUNT = 8


@dataclass(frozen=True)
class RowSample:
    """The rows of one output on which candidates are compared.

    Attributes:
        series: of all the output's measured rows.
        row_indices: a subset of them, in the same order.
        gradient_basis: (rank, subset), orthonormal rows that span the model's gradient.
    """

    series: Series
    row_indices: IntArray
    gradient_basis: FloatArray


def sample_rows(problem: InferenceProblem, search: SearchResult) -> list[RowSample]:
    """Return each output's sample, with the gradient at the best minimum in `search`."""
    measurements, space = problem.measurements, problem.measurements.input_space
    columns = [
        (index, name in space.labels) for index, name in enumerate(space.names) if name not in space.drivers
    ]
    series = [
        build_series(
            measurements.x,
            output.measured_rows,
            numeric_columns=[index for index, is_categorical in columns if not is_categorical],
            categorical_columns=[index for index, is_categorical in columns if is_categorical],
        )
        for output in measurements.outputs
    ]
    return linearise_samples(problem, search, series)


def linearise_samples(
    problem: InferenceProblem, search: SearchResult, series: Sequence[Series]
) -> list[RowSample]:
    """Return the samples of these `series`, with the gradient at the best minimum in `search`."""
    subsets = list(map(_select_subset, series))
    gradients = _compute_gradients(problem, search, subsets)
    return list(map(RowSample, series, subsets, map(build_gradient_basis, gradients), strict=True))


def _select_subset(series: Series) -> IntArray:
    count, block_size = len(series.row_indices), _MAX_SAMPLE_SIZE // (2 * _BLOCK_COUNT)
    if count <= _MAX_SAMPLE_SIZE:
        return series.row_indices
    starts = ((np.arange(_BLOCK_COUNT) + 0.5) * (count - block_size) / _BLOCK_COUNT).astype(np.intp)
    blocks = starts[:, None] + np.arange(block_size)
    return series.row_indices[np.union1d(blocks, select_evenly_spaced(count, _MAX_SAMPLE_SIZE // 2))]


def _compute_gradients(
    problem: InferenceProblem, search: SearchResult, subsets: Sequence[IntArray]
) -> list[FloatArray]:
    """Return each output's gradient (parameters, subset) at the least-squares θ."""
    measurements, point = problem.measurements, search.minima[:1]
    point_indices = [measurements.row_point_indices[rows] for rows in subsets]
    evaluate = problem.model.bind_inputs(measurements.points)

    def evaluate_subsets(points: FloatArray) -> FloatArray:
        # One θ at a time, since only a few of a long series' values are kept.
        values = (evaluate(problem.parameter_space.to_physical(row[None]))[0] for row in points)
        return np.array(
            [np.concatenate(list(map(np.take, value, point_indices, strict=True))) for value in values]
        )

    gradients = search.differencing.compute_gradients(evaluate_subsets, point, evaluate_subsets(point))[0]
    return np.hsplit(np.nan_to_num(gradients, posinf=0, neginf=0), np.cumsum(list(map(len, subsets)))[:-1])


def select_window(series: Series) -> IntArray:
    """Return as many contiguous rows as a sample has, from the middle of `series`."""
    start = max(len(series.row_indices) - _MAX_SAMPLE_SIZE, 0) // 2
    return series.row_indices[start : start + _MAX_SAMPLE_SIZE]


def mask_other_rows(output: Output, row_indices: IntArray) -> Output:
    """Return `output` as if it had been measured only in `row_indices`."""
    values = np.full(len(output.values), np.nan)
    values[row_indices] = output.values[row_indices]
    return replace(output, values=values)
