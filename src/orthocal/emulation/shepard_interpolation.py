"""Inverse-distance (Shepard) interpolation of an expensive, slowly varying function of θ."""

from collections.abc import Callable

from orthocal.emulation.gaussian_process.chunks import apply_in_chunks
from orthocal.utilities.arrays import FloatArray

# This many multiplications per θ take about as long as the rest of the likelihood.
MAX_EXACT_FLOP_COUNT = 1e6


def interpolate_if_expensive(
    function: Callable[[FloatArray], FloatArray],
    flop_count: float,
    anchors: FloatArray,
    lengthscales: FloatArray,
) -> Callable[[FloatArray], FloatArray]:
    """Return `function`, or its Shepard interpolant if `flop_count` exceeds `MAX_EXACT_FLOP_COUNT`.

    The emulator's variance is expensive only if there are many runs, and it is then small and nearly uniform.
    The weights are positive and sum to one, so interpolated covariance matrices are positive semidefinite.

    Args:
        function: maps θ (batch, parameters) to (batch, ...).
        flop_count: the multiplications per θ in `function`.
        anchors: (anchors, parameters) the points at which the interpolant is exact.
        lengthscales: (parameters,) the unit of distance along each parameter.
    """
    from scipy.spatial.distance import cdist

    if flop_count <= MAX_EXACT_FLOP_COUNT:
        return function
    anchor_values, scaled_anchors = function(anchors), anchors / lengthscales
    flat_values = anchor_values.reshape(len(anchors), -1)

    def interpolate_chunk(theta: FloatArray) -> FloatArray:
        squared_distances = cdist(theta / lengthscales, scaled_anchors, "sqeuclidean") + 1e-30
        # Proportional to distance⁻⁸. Two squarings are faster than a general power.
        weights = (squared_distances.min(axis=1, keepdims=True) / squared_distances) ** 2
        weights *= weights
        values: FloatArray = (weights / weights.sum(axis=1, keepdims=True)) @ flat_values
        return values.reshape(len(theta), *anchor_values.shape[1:])

    return lambda theta: apply_in_chunks(interpolate_chunk, len(anchors), theta)
