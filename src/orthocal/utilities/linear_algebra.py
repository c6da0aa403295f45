"""Matrix factorisations that the bias and the emulators share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orthocal.utilities.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class PivotedCholesky:
    """A low-rank approximation `factor @ factor.T` of a covariance matrix.

    Attributes:
        factor: (size, rank).
        pivots: (rank,) the row index that each column of `factor` reproduces exactly.
        residual_variance: (size,) the diagonal that the approximation omits.
        is_converged: False if `max_rank` was reached before a stopping criterion.
    """

    factor: FloatArray
    pivots: IntArray
    residual_variance: FloatArray
    is_converged: bool


def compute_pivoted_cholesky(
    variance: FloatArray,
    get_column: Callable[[int], FloatArray],
    *,
    tolerance: float,
    max_rank: int,
    is_sufficient: Callable[[int, FloatArray], bool] | None = None,
) -> PivotedCholesky:
    """Factorise a covariance matrix greedily, evaluating only the pivot columns.

    Args:
        variance: the matrix's diagonal.
        get_column: returns the matrix's column at an index.
        tolerance: stop when no residual variance exceeds this.
        max_rank: the maximum number of columns.
        is_sufficient: a further stopping criterion, called with the rank and the residual variances.
    """
    residual = np.maximum(variance, 0)
    factor = np.zeros((len(residual), min(len(residual), max_rank)), order="F")
    pivots = np.zeros(factor.shape[1], dtype=np.intp)
    for rank in range(factor.shape[1]):
        pivot = pivots[rank] = int(residual.argmax())
        if residual[pivot] <= tolerance or (is_sufficient and is_sufficient(rank, residual)):
            return PivotedCholesky(factor[:, :rank], pivots[:rank], residual, is_converged=True)
        column = get_column(pivot) - factor[:, :rank] @ factor[pivot, :rank]
        factor[:, rank] = column / np.sqrt(residual[pivot])
        residual = np.maximum(residual - factor[:, rank] ** 2, 0)
        residual[pivot] = 0
    return PivotedCholesky(factor, pivots, residual, is_converged=False)


def compute_covariance_factor(covariance: FloatArray) -> FloatArray:
    """Return U with `U @ U.T == covariance`, for one matrix or a stack, even if rounding made it indefinite."""
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        return np.asarray(
            (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[..., None, :]) @ eigenvectors.mT
        )


def compute_gram(rows: FloatArray) -> FloatArray:
    """Return the inner products of `rows` (..., count, size), as (..., count, count)."""
    return rows @ rows.mT
