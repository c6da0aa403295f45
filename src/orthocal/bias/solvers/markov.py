"""Exact covariances of a series, in time and memory proportional to its length.

Along one input a Matérn process is Markov: given its value and derivatives at a point (the state), earlier and
later values are independent. So once the sites are sorted and divided into blocks, their covariance, its
Cholesky factor and that factor's inverse each need only the diagonal blocks and a state passed between
blocks. This is a Kalman filter that processes a block at a time, which suits NumPy.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from orthocal.bias.kernels import SMOOTHNESS, Correlation, Kernel, Sites
from orthocal.utilities.arrays import FloatArray, IntArray, find_unique_rows, split_into_batches

# Larger blocks cost more correlations, and smaller ones more steps in Python.
_BLOCK_SIZE = 32
# The state has a value and derivatives for each combination of the categorical inputs.
_MAX_SERIES_COUNT = 12

# Close sites make the covariance numerically singular, so its diagonal grows in proportion to this.
_JITTER = 1e-14
# The factor on the jitter after each failed factorisation.
_JITTER_GROWTH = 100


def is_markov(kernel: Kernel, points: FloatArray) -> bool:
    """Return whether the bias is a Matérn process in one numeric input, over few enough series."""
    categorical_columns = [
        column
        for column, is_categorical in zip(kernel.columns, kernel.is_categorical, strict=True)
        if is_categorical
    ]
    if kernel.family == "gaussian" or len(kernel.columns) != len(categorical_columns) + 1:
        return False
    return len(find_unique_rows(points[:, categorical_columns])[0]) <= _MAX_SERIES_COUNT


@dataclass(frozen=True)
class StateSpaceOperator:
    """A matrix that is lower triangular once the sites are sorted. The first axis of each matrix indexes the blocks.

    In each block, for its input u and state x:

        output = output_matrix @ x + feedthrough_matrix @ u
        next state = transition_matrix @ x + input_matrix @ u
    """

    order: IntArray  # the indices that sort the sites
    feedthrough_matrix: FloatArray
    output_matrix: FloatArray
    transition_matrix: FloatArray
    input_matrix: FloatArray

    def __call__(self, vectors: FloatArray, *, transposed: bool = False) -> FloatArray:
        """Multiply each row of `vectors` (count, sites) by the matrix or its transpose."""
        system = self._transpose_blocks() if transposed else self
        site_count = len(self.order)
        padded_count = system.feedthrough_matrix[..., 0].size
        step = -1 if transposed else 1
        # With the sites on the slow axis, each block of inputs is contiguous in memory.
        inputs = vectors.T[np.resize(self.order, padded_count)]
        inputs[site_count:] = 0
        inputs = inputs.reshape(*system.feedthrough_matrix.shape[:2], len(vectors))
        outputs = system.feedthrough_matrix @ inputs
        increments = system.input_matrix @ inputs
        states = _propagate_states(system.transition_matrix[::step], increments[::step])[::step]
        outputs += np.matmul(system.output_matrix, states, out=inputs)
        result = inputs.reshape(padded_count, -1)[:site_count]
        result[self.order] = outputs.reshape(padded_count, -1)[:site_count]
        return np.asarray(result.T)

    def _transpose_blocks(self) -> StateSpaceOperator:
        """Return the adjoint system, which is the matrix's transpose if its blocks are traversed in reverse."""
        return StateSpaceOperator(
            self.order,
            self.feedthrough_matrix.mT,
            self.input_matrix.mT,
            self.transition_matrix.mT,
            self.output_matrix.mT,
        )

    def compute_inverse(self) -> StateSpaceOperator:
        """Return the inverse matrix, which is also a state-space recursion."""
        feedthrough_matrix = np.array(
            [lapack.dtrtri(block, lower=True)[0] for block in self.feedthrough_matrix]
        )
        output_matrix = -feedthrough_matrix @ self.output_matrix
        return StateSpaceOperator(
            self.order,
            feedthrough_matrix,
            output_matrix,
            self.transition_matrix + self.input_matrix @ output_matrix,
            self.input_matrix @ feedthrough_matrix,
        )

    def compute_log_determinant(self) -> float:
        """Return the log determinant of the matrix."""
        return float(np.log(np.einsum("bii->bi", self.feedthrough_matrix).ravel()[: len(self.order)]).sum())

    def sum_column_squares(self) -> FloatArray:
        """Return the sum of squares of each column, (sites,)."""
        is_site = (np.arange(self.feedthrough_matrix[..., 0].size) < len(self.order)).reshape(
            len(self.feedthrough_matrix), -1, 1
        )
        squares = ((self.feedthrough_matrix * is_site) ** 2).sum(axis=1)
        output_matrix = self.output_matrix * is_site
        gramian = np.zeros(self.transition_matrix.shape[1:])
        for block in reversed(range(len(squares))):
            squares[block] += ((gramian @ self.input_matrix[block]) * self.input_matrix[block]).sum(axis=0)
            gramian = (
                output_matrix[block].T @ output_matrix[block]
                + self.transition_matrix[block].T @ gramian @ self.transition_matrix[block]
            )
        return np.asarray(squares.ravel()[np.argsort(self.order)])


def _propagate_states(transition_matrix: FloatArray, increments: FloatArray) -> FloatArray:
    """Return the state on entering each block, by a prefix scan that merges adjacent blocks in pairs."""
    states = np.zeros(increments.shape)
    paired_count = len(increments) // 2 * 2
    if paired_count == 0:
        return states
    first, second = slice(0, paired_count, 2), slice(1, paired_count, 2)
    merged_transitions = np.concatenate(
        [transition_matrix[second] @ transition_matrix[first], transition_matrix[paired_count:]]
    )
    merged_increments = np.concatenate(
        [transition_matrix[second] @ increments[first] + increments[second], increments[paired_count:]]
    )
    states[::2] = _propagate_states(merged_transitions, merged_increments)
    states[second] = transition_matrix[first] @ states[first] + increments[first]
    return states


class MarkovCorrelation:
    """The correlation matrix of any number of `sites`, for one vector of `lengthscales`."""

    def __init__(self, kernel: Kernel, sites: Sites, lengthscales: FloatArray) -> None:
        series_column = kernel.series_column
        order = np.argsort(sites.points[:, series_column], kind="stable")
        # The last block is filled with copies of the last site. Nothing earlier depends on them.
        blocks = np.pad(order, (0, -len(order) % _BLOCK_SIZE), mode="edge").reshape(-1, _BLOCK_SIZE)
        edges = sites.points[np.append(blocks[:, 0], order[-1]), series_column]
        states = _build_state_sites(kernel, sites, series_column, edges)
        state_correlation = Correlation(kernel, states[:1])(lengthscales[None])[0, 0]
        whitener = np.linalg.inv(
            np.linalg.cholesky(
                state_correlation * (1 + 1e-15 * len(state_correlation) * np.eye(len(state_correlation)))
            )
        )

        def compute_blocks(left: Sites, right: Sites | None = None) -> FloatArray:
            result = np.empty((len(left), left.points.shape[1], (right or left).points.shape[1]))
            for batch in split_into_batches(len(left), result[0].size, limit=60_000):
                result[batch] = Correlation(kernel, left[batch], right and right[batch])(lengthscales[None])[
                    0
                ]
            return result

        block_sites, entry_states, exit_states = sites[blocks], states[:-1], states[1:]
        # Half of each diagonal block, so that the whole matrix is this plus its transpose.
        self._half = StateSpaceOperator(
            order,
            compute_blocks(block_sites) / 2,
            compute_blocks(block_sites, entry_states) @ whitener.T,
            whitener @ compute_blocks(exit_states, entry_states) @ whitener.T,
            whitener @ compute_blocks(exit_states, block_sites),
        )

    def __call__(self, vectors: FloatArray) -> FloatArray:
        """Multiply each row of `vectors` (count, sites) by the matrix."""
        result = self._half(vectors)
        result += self._half(vectors, transposed=True)
        return result

    def compute_cholesky(self, noise_variance: FloatArray) -> StateSpaceOperator:
        """Return the Cholesky factor of the matrix with `noise_variance` (sites,) added to its diagonal."""
        half = self._half
        noise_variance = np.pad(
            noise_variance[half.order], (0, -len(noise_variance) % _BLOCK_SIZE), constant_values=1
        ).reshape(-1, _BLOCK_SIZE)
        jitter = _JITTER
        while True:
            factor = self._factorise_blocks(
                noise_variance + jitter * np.einsum("bii->bi", half.feedthrough_matrix)
            )
            if factor is not None:
                return factor
            jitter *= _JITTER_GROWTH

    def _factorise_blocks(self, noise_variance: FloatArray) -> StateSpaceOperator | None:
        """Return the Cholesky factor, or None if a block is not numerically positive definite."""
        half = self._half
        feedthrough_matrix, input_matrix = 2 * half.feedthrough_matrix, half.input_matrix.copy()
        np.einsum("bii->bi", feedthrough_matrix)[:] += noise_variance
        state_covariance = np.zeros(
            half.transition_matrix.shape[1:]
        )  # the covariance of the state's mean, given the past
        for block, block_output, block_transition, block_input in zip(
            feedthrough_matrix, half.output_matrix, half.transition_matrix, input_matrix, strict=True
        ):
            state_output_covariance = state_covariance.dot(block_output.T)
            block -= block_output.dot(state_output_covariance)
            if lapack.dpotrf(block.T, overwrite_a=True, clean=True)[1]:
                return None
            block_input -= block_transition.dot(state_output_covariance)
            lapack.dtrtrs(block.T, block_input.T, trans=True, overwrite_b=True)
            state_covariance = block_transition.dot(state_covariance).dot(
                block_transition.T
            ) + block_input.dot(block_input.T)
        return replace(half, feedthrough_matrix=feedthrough_matrix, input_matrix=input_matrix)


def _build_state_sites(kernel: Kernel, sites: Sites, series_column: int, edges: FloatArray) -> Sites:
    """Return the sites (edges, state) of each series' value and derivatives at `edges`."""
    categorical_columns = [column for column in kernel.columns if column != series_column]
    categories = find_unique_rows(sites.points[:, categorical_columns])[0]
    state_size = int(SMOOTHNESS[kernel.family]) + 1
    points = np.zeros((len(edges), len(categories) * state_size, sites.points.shape[1]))
    points[..., categorical_columns], points[..., series_column] = (
        categories.repeat(state_size, axis=0),
        edges[:, None],
    )
    orders = np.zeros(points.shape, dtype=np.int8)
    orders[..., series_column] = np.tile(np.arange(state_size), len(categories))
    return Sites(points, orders)
