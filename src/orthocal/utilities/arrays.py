"""Array types, and the few array operations that many modules share."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool]
# A column of inputs holds numbers, Booleans or text.
type ColumnArray = NDArray[np.generic]


def find_unique_rows(points: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the distinct rows in sorted order, and each row's index among them.

    `np.unique(axis=0)` gives the same, ten times slower.
    """
    if points.shape[1] == 0:
        return points[:1], np.zeros(len(points), dtype=np.intp)
    order = np.lexsort(points.T[::-1])
    sorted_points = points[order]
    is_new = np.ones(len(points), dtype=bool)
    is_new[1:] = (sorted_points[1:] != sorted_points[:-1]).any(axis=1)
    inverse = np.empty(len(points), dtype=np.intp)
    inverse[order] = np.cumsum(is_new) - 1
    return sorted_points[is_new], inverse


def split_into_batches(count: int, item_size: int, limit: int = 400_000) -> list[slice]:
    """Split `count` items into slices of about `limit` numbers, which bounds memory and suits the cache."""
    step = max(1, limit // max(1, item_size))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def select_evenly_spaced(count: int, max_count: int) -> IntArray:
    """Return at most `max_count` evenly spaced indices in `range(count)`, including both ends."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.intp)


def sum_squares(vectors: FloatArray) -> FloatArray:
    """Return the sum of squares along the last axis."""
    return np.asarray(np.vecdot(vectors, vectors))


def compute_qr_factor(matrices: FloatArray) -> FloatArray:
    """Return the R of each matrix's QR: a factor of its Gram matrix that does not square the condition number."""
    return np.asarray(np.linalg.qr(matrices, mode="r"))


def sample_latin_ranks(count: int, dimension: int, rng: np.random.Generator) -> IntArray:
    """Return the cells of a Latin hypercube, (count, dimension): each column is a permutation of `range(count)`."""
    return rng.permuted(np.tile(np.arange(count), (dimension, 1)), axis=1).T
