"""Selecting the rows to down-weight. Adjacent rows that miss together are a feature, and keep their weight."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from orthocal.noise.outliers import Outliers, find_outliers
from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray

# The probability of down-weighting any row of Gaussian noise. With tails="heavy" it applies to each row instead.
_LEVEL = 0.01
# A cluster is a feature if independent outliers would form fewer than this many clusters of its size.
_MAX_CHANCE_CLUSTER_COUNT = 0.05
# One on each side, along a single input.
_NEIGHBOUR_COUNT = 2


def select_outliers(
    residuals: FloatArray,
    inputs: FloatArray,
    row_indices: IntArray,
    *,
    fitted_count: float,
    is_required: bool,
) -> Outliers:
    """Return the outliers among the measurements in `row_indices`.

    Args:
        residuals: measurements minus the fitted reality, divided by each row's scale factor.
        inputs: (rows, inputs), scaled so that distance means adjacency.
        row_indices: the row of x that each residual belongs to.
        fitted_count: the degrees of freedom that the fit used.
        is_required: whether the user asked for heavy tails.
    """
    level = _LEVEL * len(residuals) if is_required else _LEVEL
    indices, scores = find_outliers(residuals, fitted_count=fitted_count, level=level)
    if len(indices) > 1 and inputs.shape[1]:
        is_isolated = ~_is_in_feature(inputs, indices)
        indices, scores = indices[is_isolated], scores[is_isolated]
    return Outliers(row_indices[indices], scores)


def _is_in_feature(inputs: FloatArray, indices: IntArray) -> BoolArray:
    from scipy.spatial import KDTree

    neighbours = KDTree(inputs, balanced_tree=False).query(inputs[indices], k=_NEIGHBOUR_COUNT + 1)[1]
    rank = np.full(len(inputs), -1)
    rank[indices] = np.arange(len(indices))
    sources, columns = np.nonzero(rank[neighbours] >= 0)
    links = (np.ones(len(sources)), (sources, rank[neighbours[sources, columns]]))
    cluster_count, labels = connected_components(
        sparse.coo_array(links, shape=(len(indices),) * 2), directed=False
    )
    outlier_rate = (cluster_count + 1) / len(inputs)
    return len(inputs) * outlier_rate ** np.bincount(labels)[labels] < _MAX_CHANCE_CLUSTER_COUNT
