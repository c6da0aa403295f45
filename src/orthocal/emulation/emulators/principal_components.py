"""Principal component analysis of simulated curves."""

from typing import NamedTuple

import numpy as np

from orthocal.emulation.emulators.predictor import MAX_ERROR_RANK
from orthocal.utilities.arrays import FloatArray

# The cost of each prediction grows with the number of components.
MAX_COMPONENT_COUNT = 64
# Components are retained until the remainder is this fraction of the curves' variance: 1e-6 of their sd.
_TRUNCATION_TOLERANCE = 1e-12


class PrincipalComponents(NamedTuple):
    """The approximation `centred ≈ scores @ components.T`."""

    scores: FloatArray  # (runs, components) with unit variance
    components: FloatArray  # (points, components)
    truncation_factor: (
        FloatArray  # (points, rank) a low-rank factor of the remainder's covariance, exact on the diagonal
    )


def compute_principal_components(centred: FloatArray) -> PrincipalComponents:
    """Return the truncated decomposition of `centred` (runs, points), whose columns have zero mean."""
    left_vectors, singular_values, right_vectors = np.linalg.svd(centred, full_matrices=False)
    tail_variance = np.cumsum(singular_values[::-1] ** 2)[::-1]
    rank = int(
        np.clip(np.sum(tail_variance > _TRUNCATION_TOLERANCE * tail_variance[0]), 1, MAX_COMPONENT_COUNT)
    )
    loadings = right_vectors.T * singular_values / np.sqrt(len(centred))
    remainder = loadings[:, rank : rank + MAX_ERROR_RANK // 2]
    row_scale = np.linalg.norm(loadings[:, rank:], axis=1) / np.maximum(
        np.linalg.norm(remainder, axis=1), 1e-300
    )
    return PrincipalComponents(
        scores=left_vectors[:, :rank] * np.sqrt(len(centred)),
        components=loadings[:, :rank].copy(),
        truncation_factor=remainder * row_scale[:, None],
    )
