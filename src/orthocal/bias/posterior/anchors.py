"""Selects the inputs from which the bias is interpolated when a prediction has too many rows to draw jointly."""

import numpy as np

from orthocal.bias.basis import select_inducing_points
from orthocal.bias.kernels import Kernel
from orthocal.utilities.arrays import FloatArray

_MIN_ANCHOR_COUNT = 32


def select_anchor_points(
    kernel: Kernel,
    lengthscales: FloatArray,
    candidates: FloatArray,
    inducing_points: FloatArray,
    *,
    signal_to_noise: float,
    max_count: int,
) -> FloatArray:
    """Return the rows of `candidates` that resolve the bias.

    The limit `max_count` applies separately inside and outside the bounding box of `inducing_points`.
    Distant candidates are nearly uncorrelated, so they would use up a shared limit and leave the measured region
    unresolved. Its band would then depend on which other rows are predicted.
    """
    indices, is_resolved = select_inducing_points(
        kernel, lengthscales, candidates, signal_to_noise, min_count=_MIN_ANCHOR_COUNT, max_count=max_count
    )
    if is_resolved or not len(inducing_points):
        return np.asarray(candidates[indices])
    is_inside = (
        (candidates >= inducing_points.min(axis=0)) & (candidates <= inducing_points.max(axis=0))
    ).all(axis=1)
    outside_anchors = candidates[indices[~is_inside[indices]]]
    if not len(outside_anchors):
        return np.asarray(candidates[indices])
    inside = candidates[is_inside]
    indices, _ = select_inducing_points(
        kernel, lengthscales, inside, signal_to_noise, min_count=_MIN_ANCHOR_COUNT, max_count=max_count
    )
    return np.vstack([inside[indices], outside_anchors])
