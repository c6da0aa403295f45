"""Missing values in curves: each grid point is predicted from exactly the runs that have a value there.

A missingness pattern is the set of runs that are missing at a grid point. Removing those runs is a low-rank
update of the factorisation for all runs, so no pattern needs its own factorisation.
"""

import numpy as np

from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray, compute_qr_factor

# Leave-one-out validation needs at least two other runs.
_MIN_COMPLETE_RUN_COUNT = 3


def find_missing_patterns(is_missing: BoolArray) -> tuple[BoolArray, IntArray]:
    """Return the unique columns of `is_missing` (runs, points) as (patterns, runs), and each point's index in them."""
    packed = np.packbits(is_missing, axis=0).T
    _, first_indices, pattern_indices = np.unique(packed, axis=0, return_index=True, return_inverse=True)
    return is_missing[:, first_indices].T, pattern_indices.ravel()


def find_complete_block(values: FloatArray) -> tuple[IntArray, IntArray]:
    """Return the row and column indices of a submatrix of `values` (runs, points) that contains no NaN.

    Columns are added in order of completeness. The block maximises (row count)² × (total sd of its columns).
    """
    is_missing = np.isnan(values)
    order = np.argsort(is_missing.sum(axis=0), kind="stable")
    is_complete = ~np.logical_or.accumulate(is_missing[:, order], axis=1)
    row_counts = is_complete.sum(axis=0)
    total_variance = np.cumsum(np.nanvar(values, axis=0)[order])
    scores = row_counts**2.0 * np.sqrt(total_variance + 1e-300) * (row_counts >= _MIN_COMPLETE_RUN_COUNT)
    last_index = len(scores) - 1 - int(np.argmax(scores[::-1]))
    return np.flatnonzero(is_complete[:, last_index]), np.sort(order[: last_index + 1])


def impute_missing_values(
    process: GaussianProcess, centred: FloatArray, patterns: BoolArray, pattern_indices: IntArray
) -> FloatArray:
    """Return `centred` with each NaN replaced by its posterior mean, which changes no other prediction.

    Args:
        process: the Gaussian process over all runs.
        centred: (runs, points) the values minus their mean curve.
        patterns: (patterns, runs) from `find_missing_patterns`.
        pattern_indices: (points,) from `find_missing_patterns`.
    """
    from scipy.linalg import solve_triangular

    imputed: FloatArray = np.nan_to_num(centred)
    whitened = process.inverse_cholesky @ imputed
    for index, is_missing in enumerate(patterns):
        if is_missing.any():
            columns = pattern_indices == index
            q_factor, r_factor = np.linalg.qr(process.inverse_cholesky[:, is_missing])
            imputed[np.ix_(is_missing, columns)] = -solve_triangular(
                r_factor, q_factor.T @ whitened[:, columns]
            )
    return imputed


class MissingRunCorrection:
    """The increase in the posterior covariance of `process` for each of the missingness `patterns` (patterns, runs).

    Attributes:
        flop_count: the multiplications per row in `compute_covariance`.
    """

    def __init__(self, process: GaussianProcess, patterns: BoolArray) -> None:
        self._process = process
        self._pattern_count = len(patterns)
        self._updates = [
            (index, is_missing, np.linalg.inv(compute_qr_factor(process.inverse_cholesky[:, is_missing])))
            for index, is_missing in enumerate(patterns)
            if is_missing.any()
        ]
        update_size = sum(inverse.size for _, _, inverse in self._updates)
        self.flop_count = update_size + len(process) ** 2 if self._updates else 0

    def compute_covariance(self, whitened: FloatArray) -> FloatArray:
        """Return the increase (batch, patterns, k, k), given `whitened` cross-correlations (batch, k, runs)."""
        batch_size, row_count, run_count = whitened.shape
        covariance = np.zeros((batch_size, self._pattern_count, row_count, row_count))
        if self._updates:
            kriging_weights = whitened.reshape(-1, run_count) @ self._process.inverse_cholesky
            for index, is_missing, inverse in self._updates:
                factor = (kriging_weights[:, is_missing] @ inverse).reshape(batch_size, row_count, -1)
                covariance[:, index] = factor @ factor.mT
        return covariance
