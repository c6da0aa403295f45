"""The local minima of a sum of squares within bounds, from many starts at once."""

from collections.abc import Callable

import numpy as np

from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray, sum_squares

Function = Callable[[FloatArray], FloatArray]  # (batch, parameters) to (batch, terms)
# Points and their function values to (batch, parameters, terms).
Gradients = Callable[[FloatArray, FloatArray], FloatArray]

# Damping, relative to a Gauss-Newton matrix with unit diagonal.
_INITIAL_DAMPING = 1e-2
# Each step tries these multiples of the damping in one batch of model calls.
_DAMPING_TRIALS = np.array([0.02, 1.0])
# The factors on the better trial's damping after an accepted step, and on the damping after a rejected one.
_DAMPING_DECREASE = 0.5
_DAMPING_INCREASE = 300
# Smaller damping is lost to rounding, and with larger damping the steps are negligible.
_MIN_DAMPING = 1e-14
_MAX_DAMPING = 1e6

# Convergence, as a relative decrease of the loss: enough to start a sampler, and close to rounding.
_DEFAULT_TOLERANCE = 1e-7
_PRECISE_TOLERANCE = 1e-13

# Two starts have reached the same minimum within this standardised distance and this ratio of losses.
_DUPLICATE_DISTANCE = 1e-3
_DUPLICATE_LOSS_RATIO = 1.1


def compute_losses(residuals: FloatArray) -> FloatArray:
    """Return the sums of squares of `residuals` (..., terms), with infinity where the model failed."""
    with np.errstate(over="ignore", invalid="ignore"):
        losses = sum_squares(residuals)
    return np.where(np.isnan(losses), np.inf, losses)


def select_start_points(points: FloatArray, losses: FloatArray, count: int) -> IntArray:
    """Return the indices of up to `count` starts among `points` (points, parameters), from different basins.

    Points with a lower loss than their nearest neighbours come first, then the others in order of loss.
    """
    squared_norms = sum_squares(points)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * points @ points.T
    neighbour_count = min(points.shape[1] + 2, len(points) - 1)
    nearest = np.argpartition(squared_distances, neighbour_count, axis=1)[:, : neighbour_count + 1]
    order = np.lexsort((losses, losses > losses[nearest].min(axis=1)))
    return order[np.isfinite(losses[order])][:count]


class BatchedLevenbergMarquardt:
    """Levenberg-Marquardt on a batch of starts, each minimising the distance of `function` to its target.

    SciPy's solvers take one start at a time, and spend longer in Python than a whole small fit may take.

    Args:
        function: maps points to the terms of the sum of squares.
        gradients: its derivatives.
        starts: (batch, parameters).
        targets: broadcasts to (batch, terms).
        bounds: (2, parameters).
        tolerance: the relative decrease of the loss below which a start has converged.
    """

    def __init__(
        self,
        function: Function,
        gradients: Gradients,
        starts: FloatArray,
        targets: FloatArray,
        bounds: FloatArray,
        *,
        tolerance: float = _DEFAULT_TOLERANCE,
    ) -> None:
        self._function = function
        self._gradients = gradients
        self._bounds = bounds
        self._tolerance = tolerance
        self.points = starts.copy()
        self._values = function(starts)
        self._targets = np.broadcast_to(targets, self._values.shape)
        self.losses = compute_losses(self._values - self._targets)
        self.loss_decreases = np.full(len(starts), np.inf)
        self.is_active = np.isfinite(self.losses)
        self._damping = np.full(len(starts), _INITIAL_DAMPING)

    def run_iteration(self) -> None:
        """Update every start that has not converged."""
        active_indices = np.flatnonzero(self.is_active)
        points, values, targets = (
            self.points[active_indices],
            self._values[active_indices],
            self._targets[active_indices],
        )
        gradients = self._gradients(points, values)
        trials, predicted_decrease = _compute_trial_points(
            points, values - targets, gradients, self._damping[active_indices], self._bounds
        )
        trial_values = self._function(trials.reshape(-1, points.shape[1])).reshape(*trials.shape[:2], -1)
        losses = compute_losses(trial_values - targets[:, None])
        best = np.arange(len(active_indices)), losses.argmin(axis=1)
        is_accepted = losses[best] < self.losses[active_indices]
        accepted_indices = active_indices[is_accepted]
        self.loss_decreases[accepted_indices] = self.losses[accepted_indices] - losses[best][is_accepted]
        self.points[accepted_indices], self._values[accepted_indices] = (
            trials[best][is_accepted],
            trial_values[best][is_accepted],
        )
        self.losses[accepted_indices] = losses[best][is_accepted]
        factors = np.where(is_accepted, _DAMPING_DECREASE * _DAMPING_TRIALS[best[1]], _DAMPING_INCREASE)
        damping = np.maximum(self._damping[active_indices] * factors, _MIN_DAMPING)
        self._damping[active_indices] = damping
        is_improving = (
            np.minimum(predicted_decrease, self.loss_decreases[active_indices])
            > self._tolerance * self.losses[active_indices]
        )
        self.is_active[active_indices] = is_improving & (damping < _MAX_DAMPING)

    def run_iterations(self, max_iterations: int) -> FloatArray:
        """Iterate until convergence or `max_iterations`, and return the points (batch, parameters)."""
        for _ in range(max_iterations):
            if self.is_active.any():
                self.run_iteration()
        return self.points


def find_local_minima(
    function: Function,
    gradients: Gradients,
    starts: FloatArray,
    target: FloatArray,
    bounds: FloatArray,
    *,
    max_iterations: int = 200,
    is_thorough: bool = False,
) -> tuple[FloatArray, FloatArray]:
    """Return the distinct local minima of the distance to `target`, and their losses, in ascending order.

    The arguments are those of `BatchedLevenbergMarquardt`. Unless `is_thorough`, minima are only as precise as
    the start of a sampler needs, and slow starts with high losses are abandoned.
    """
    tolerance = _PRECISE_TOLERANCE if is_thorough else _DEFAULT_TOLERANCE
    optimiser = BatchedLevenbergMarquardt(function, gradients, starts, target, bounds, tolerance=tolerance)
    is_distinct = optimiser.is_active.copy()
    for iteration in range(max_iterations):
        if not optimiser.is_active.any():
            break
        optimiser.run_iteration()
        is_distinct &= ~_is_duplicate(optimiser.points, optimiser.losses)
        optimiser.is_active &= is_distinct
        if iteration >= 3 and not is_thorough:
            # Stop the starts that, at their present rate, cannot reach twice the lowest loss.
            optimiser.is_active &= (
                optimiser.loss_decreases * max_iterations > optimiser.losses - 2 * optimiser.losses.min()
            )
    order = np.flatnonzero(is_distinct)[np.argsort(optimiser.losses[is_distinct], kind="stable")]
    return optimiser.points[order], optimiser.losses[order]


def _compute_trial_points(
    points: FloatArray, values: FloatArray, gradients: FloatArray, damping: FloatArray, bounds: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return a point for each trial damping, and the decrease in loss that an undamped step predicts."""
    gradients = np.nan_to_num(gradients, posinf=0, neginf=0)
    with np.errstate(over="ignore", invalid="ignore"):
        scale = np.sqrt(sum_squares(gradients))
        scale[scale == 0] = 1
        gradients = gradients / scale[..., None]
    descent = -(gradients @ values[..., None])[..., 0]
    is_free = ~(((points <= bounds[0]) & (descent < 0)) | ((points >= bounds[1]) & (descent > 0)))
    gradients *= is_free[..., None]
    curvature, eigenvectors = np.linalg.eigh(gradients @ gradients.mT)
    curvature = np.maximum(curvature, 0)[:, None]
    components = (descent * is_free)[:, None] @ eigenvectors
    steps = (components / (curvature + (damping[:, None] * _DAMPING_TRIALS)[..., None])) @ eigenvectors.mT
    trials = np.clip(points[:, None] + steps / scale[:, None], bounds[0], bounds[1])
    return trials, (components**2 / (curvature + 1e-13)).sum(axis=(1, 2))


def _is_duplicate(points: FloatArray, losses: FloatArray) -> BoolArray:
    """Return whether a better start has reached the same point, with a similar loss."""
    rank = np.argsort(np.argsort(losses, kind="stable"))
    is_near = np.abs(points[:, None] - points).max(axis=-1) < _DUPLICATE_DISTANCE
    return np.asarray(
        (is_near & (rank[:, None] > rank) & (losses[:, None] <= _DUPLICATE_LOSS_RATIO * losses)).any(axis=1)
    )
