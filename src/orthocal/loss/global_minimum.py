"""The check that θ is the loss's global minimum.

Orthogonality also holds at every local minimum and maximum. So a draw of θ and the bias is accepted only if no
candidate value of θ has a lower loss against the reality that they imply, model + bias.
"""

import numpy as np

from orthocal.bias.likelihood import ModelEvaluation
from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray, sum_squares

# Candidates along a ridge have the same loss as θ, and rounding must not make theirs lower.
_TIE_TOLERANCE = 1e-4
# Squared distances are expanded about the best fit, with a cancellation error in proportion to their size.
_ROUNDING_TOLERANCE = 1e-12


class GlobalMinimumCheck:
    """Compares θ with fixed candidates, the first of which is the best fit.

    Args:
        points: (candidates, parameters), in standardised coordinates.
        node_values: (candidates, nodes), the weighted model at each candidate.
        extra_loss: (candidates,), the part of the loss that is not in the sum of squares.
        rounding_error: the norm of the model's numerical error at the weighted nodes.
    """

    def __init__(
        self, points: FloatArray, node_values: FloatArray, extra_loss: FloatArray, rounding_error: float
    ) -> None:
        self.candidate_points = points
        self._origin = node_values[0]
        self._loadings = -2 * (node_values - self._origin).T
        self._offsets = sum_squares(node_values - self._origin) + extra_loss
        self._extra_loss = extra_loss
        self._rounding_error = rounding_error

    def replace_values(self, node_values: FloatArray) -> GlobalMinimumCheck:
        """Return the check for the same candidates with other `node_values`."""
        return GlobalMinimumCheck(self.candidate_points, node_values, self._extra_loss, self._rounding_error)

    def find_best_candidate(self, reality: FloatArray) -> IntArray:
        """Return the index of the candidate with the lowest loss against each `reality` (..., nodes)."""
        return np.asarray(((reality - self._origin) @ self._loadings + self._offsets).argmin(axis=-1))

    def is_global_minimum(self, evaluation: ModelEvaluation, bias: FloatArray) -> BoolArray:
        """Return whether each θ has the lowest loss against its model plus the weighted `bias` (..., nodes)."""
        reality = (evaluation.node_values - self._origin) + bias
        squared_distance = sum_squares(reality)
        loss = sum_squares(bias)
        min_candidate_loss = (reality @ self._loadings + self._offsets).min(axis=-1) + (
            1 + _ROUNDING_TOLERANCE
        ) * squared_distance
        return np.asarray(
            min_candidate_loss
            >= (1 - _TIE_TOLERANCE) * loss + evaluation.extra_loss - 2 * self._rounding_error * np.sqrt(loss)
        )
