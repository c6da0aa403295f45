"""Finite differences in θ, with steps sized to the measured roughness of the model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray, sum_squares

VectorFunction = Callable[[FloatArray], FloatArray]  # (batch, parameters) to (batch, values)

_CANDIDATE_STEPS = 10.0 ** -np.arange(1, 14)
# Directions are found from a Gram matrix, whose precision is the square root of machine epsilon.
MIN_RELATIVE_ERROR = 1e-7


@dataclass(frozen=True)
class FiniteDifferences:
    """A step for each parameter, and the relative accuracy of the gradients that it gives."""

    steps: FloatArray
    is_central: bool
    relative_error: FloatArray
    bounds: FloatArray

    def compute_gradients(
        self, function: VectorFunction, points: FloatArray, values: FloatArray
    ) -> FloatArray:
        """Return gradients (batch, parameters, values), given `values = function(points)`, staying within bounds."""
        steps = np.broadcast_to(self.steps, points.shape)
        forward, backward = _compute_stencil(points, steps, self.bounds, is_central=self.is_central)
        base_values = _evaluate_perturbed(function, points, backward) if self.is_central else values[:, None]
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(
                (_evaluate_perturbed(function, points, forward) - base_values)
                / (forward - backward)[..., None]
            )


def differentiate_along(
    function: VectorFunction,
    points: FloatArray,
    directions: FloatArray,
    steps: FloatArray,
    bounds: FloatArray,
) -> FloatArray:
    """Return the derivative of `function` at each of `points` along its nonzero row of `directions`.

    It is a central difference of at most `steps` on each side, whose centre is moved to keep it within `bounds`.
    """
    step_counts = (np.abs(directions) / steps).max(axis=1)
    offsets = directions / step_counts[:, None]
    centres = np.clip(points, bounds[0] + np.abs(offsets), bounds[1] - np.abs(offsets))
    differences = function(centres + offsets) - function(centres - offsets)
    return np.asarray(differences * step_counts[:, None, None] / 2)


def _compute_stencil(
    points: FloatArray, steps: FloatArray, bounds: FloatArray, *, is_central: bool
) -> tuple[FloatArray, FloatArray]:
    if is_central:
        return np.minimum(points + steps, bounds[1]), np.maximum(points - steps, bounds[0])
    return np.where(points + steps <= bounds[1], points + steps, points - steps), points


def _evaluate_perturbed(function: VectorFunction, points: FloatArray, coordinates: FloatArray) -> FloatArray:
    """Evaluate `function` with each coordinate of each point replaced in turn by that in `coordinates`."""
    parameter_count = points.shape[1]
    perturbed = np.where(np.eye(parameter_count, dtype=bool), coordinates[:, None], points[:, None])
    return function(perturbed.reshape(-1, parameter_count)).reshape(len(points), parameter_count, -1)


def select_finite_differences(
    function: VectorFunction, point: FloatArray, bounds: FloatArray
) -> FiniteDifferences:
    """Return, for each parameter, the step at which consecutive step sizes agree best at `point`.

    Large steps have truncation error, and small ones rounding or solver error. Forward differences cost half as
    much as central ones, and are used when they resolve every direction of the gradient.
    """
    points = np.tile(point, (len(_CANDIDATE_STEPS), 1))
    steps = np.broadcast_to(_CANDIDATE_STEPS[:, None], points.shape)
    value = function(point[None])
    for is_central in (False, True):
        slopes = FiniteDifferences(steps, is_central, steps, bounds).compute_gradients(
            function, points, value
        )
        step_indices, relative_error = _select_step_indices(slopes)
        gradients = np.nan_to_num(slopes[step_indices, np.arange(len(point))], posinf=0, neginf=0)
        if relative_error.max() < min(1e-5, 1e-3 * _compute_min_singular_value(gradients)):
            break
    return FiniteDifferences(
        _CANDIDATE_STEPS[step_indices] / 10**0.5,
        is_central,
        np.maximum(2 * relative_error, MIN_RELATIVE_ERROR),
        bounds,
    )


def _select_step_indices(slopes: FloatArray) -> tuple[IntArray, FloatArray]:
    with np.errstate(all="ignore"):
        relative_change = np.sqrt(sum_squares(np.diff(slopes, axis=0)) / sum_squares(slopes[:-1]))
    has_effect = np.nan_to_num(slopes).any(axis=(0, 2))
    # A step too small to change a rounded output gives a slope of zero, which agrees with nothing.
    relative_change = np.where(
        has_effect, np.nan_to_num(relative_change, nan=1e9, posinf=1e9), 1e-16 / _CANDIDATE_STEPS[:-1, None]
    )
    # A model that is linear here need not be elsewhere, so the smaller of two equally accurate steps is chosen.
    step_indices = (relative_change + 1e-3 * _CANDIDATE_STEPS[:-1, None]).argmin(axis=0)
    return step_indices, relative_change[step_indices, np.arange(len(step_indices))]


def _compute_min_singular_value(gradients: FloatArray) -> float:
    norms = np.sqrt(sum_squares(gradients))
    unit_gradients = gradients[norms > 0] / norms[norms > 0, None]
    return float(np.sqrt(max(np.linalg.eigvalsh(unit_gradients @ unit_gradients.T).min(initial=1.0), 0)))


def orthonormalise_gradients(
    gradients: FloatArray, relative_error: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Return the matrices that orthonormalise `gradients` (batch, parameters, nodes), and a mask of zero rows.

    A direction smaller than the gradients' `relative_error` is differencing noise, not a constraint, so its row
    is zero.
    """
    norms = np.sqrt(sum_squares(gradients))
    if not gradients.shape[1]:
        return np.empty((len(gradients), 0, 0)), norms > 0
    scale = np.divide(1, norms * relative_error, out=np.zeros_like(norms), where=norms > 1e-150)
    if gradients.shape[1] == 1:
        is_rank_deficient = (scale == 0) | (relative_error >= 1)
        return (scale * relative_error * ~is_rank_deficient)[..., None], is_rank_deficient
    scaled = gradients * scale[..., None]
    eigenvalues, eigenvectors = np.linalg.eigh(scaled @ scaled.mT)
    is_rank_deficient = eigenvalues <= 1
    return eigenvectors.mT * (~is_rank_deficient / np.sqrt(np.maximum(eigenvalues, 1)))[..., None] * scale[
        :, None
    ], is_rank_deficient
