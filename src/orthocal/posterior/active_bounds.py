"""Active bounds: a best fit on a bound, where the loss is not stationary and orthogonality does not hold.

The model is extrapolated linearly past an active bound, θ is sampled there, and each draw is then
projected to the loss's minimiser within the bounds.
"""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from orthocal.bias.factorisation import CovarianceFactor
from orthocal.loss.minimisation import BatchedLevenbergMarquardt, compute_losses
from orthocal.posterior.density import Posterior
from orthocal.posterior.laplace import Gaussians, Linearisation, linearise_posterior
from orthocal.utilities.arrays import BoolArray, FloatArray, find_unique_rows, split_into_batches, sum_squares

# A bound within this many posterior sds of the unbounded optimum is active.
_ACTIVE_DISTANCE_SDS = 2.5
# The prior is extended this many posterior sds past both the bound and that optimum.
_EXTENSION_SDS = 10.0
# A parameter whose sd exceeds this fraction of its prior's width is determined by the prior, not the data.
_MAX_INFORMED_SD = 0.2
# An extension, in prior widths, that effectively removes a bound.
_UNBOUNDED_EXTENSION = 1e6

# Bounds are extended by this many prior widths if an emulator causes more than this fraction of the sd.
_EMULATOR_EXTENSION = 0.1
_MAX_MODEL_ERROR_FRACTION = 0.25

# The model is linearised again if its clipped optimum is this many posterior sds from the linearisation point.
_RELINEARISATION_SDS = 10.0

# The outward directions at the lower and upper bounds.
_OUTWARD = np.array([[-1.0], [1.0]])


def extend_active_bounds(best: Linearisation, factors: Sequence[CovarianceFactor]) -> Linearisation:
    """Return `best` with the limits of its priors extended past the active bounds."""
    priors, gaussian = best.posterior.parameter_space, best.compute_gaussians(factors)
    bounds, mean, precision_factor = priors.bounds, gaussian.mean[0], gaussian.precision_factor[0]
    has_density = priors.has_density_at_bounds()
    is_on_bound = (best.point == bounds) & has_density
    overshoot, sd = _compute_overshoot(gaussian, bounds)
    # Parameters that act only together each have a wide sd, yet together they can make a corner active.
    outward_gradient = (
        _OUTWARD
        * (precision_factor.T @ precision_factor @ (mean - best.point))
        / np.sqrt(sum_squares(precision_factor.T))
    )
    is_on_bound &= _is_gradient_accurate(best, sd)
    # An emulator's error grows with distance from the linearisation point, so it counts twice for a distant bound.
    error_fraction = np.maximum(best.compute_model_error_fraction(factors), 0)
    inflated_sd = np.where(is_on_bound, sd, sd * (1 + error_fraction))
    # Where the emulator's error dominates the data, θ may be on either bound, so both need a probability.
    min_extension = _EMULATOR_EXTENSION * (
        has_density
        & (error_fraction > _MAX_MODEL_ERROR_FRACTION)
        & (sd * (1 - error_fraction) < _MAX_INFORMED_SD)
    )
    is_near = (overshoot > -_ACTIVE_DISTANCE_SDS * sd) & (inflated_sd < _MAX_INFORMED_SD) & has_density
    is_active = is_near | (is_on_bound & (outward_gradient > _ACTIVE_DISTANCE_SDS))
    extension = is_active * (2 * np.maximum(overshoot, 0) + _EXTENSION_SDS * sd)
    if is_on_bound.any():
        # A parameter with a faint effect looks uninformed, though its optimum may be many prior widths away.
        unbounded = best.replace_priors(
            priors.replace_limits(bounds + is_on_bound * _OUTWARD * _UNBOUNDED_EXTENSION)
        )
        overshoot, sd = _compute_overshoot(unbounded.compute_gaussians(factors), bounds)
        extension = np.where(
            is_on_bound & (overshoot > _ACTIVE_DISTANCE_SDS * sd),
            2 * overshoot + _EXTENSION_SDS * sd,
            extension,
        )
    return best.replace_priors(
        priors.replace_limits(bounds + _OUTWARD * np.maximum(extension, min_extension))
    )


def _is_gradient_accurate(best: Linearisation, sd: FloatArray) -> BoolArray:
    """Return False for each parameter whose optimum the error in an emulator's gradient could move far."""
    evaluator, evaluation = best.posterior.evaluator, best.evaluation
    if evaluator.model_error.is_zero:
        return np.ones(len(sd), dtype=bool)
    gradients = evaluator.compute_gradients(best.point[None], evaluation.node_values[0])[0]
    shifts = (
        np.linalg.pinv(evaluation.constraint_directions[0, 0] @ gradients.T)
        @ evaluation.constraint_error_factor[0, 0]
    )
    return np.asarray(np.sqrt(sum_squares(shifts)) < _ACTIVE_DISTANCE_SDS * sd)


def linearise_at_unbounded_mode(best: Linearisation, factors: Sequence[CovarianceFactor]) -> Linearisation:
    """Return the linearisation at the extrapolated model's mode: a fixed point of the clipped linear optimum.

    With many or precise measurements, the linearisation at the bounded fit misses that mode by hundreds of sds.
    """
    posterior, gaussian = best.posterior, best.compute_gaussians(factors)
    mean, whitener, covariance_factor = (
        gaussian.mean[0],
        gaussian.precision_factor[0],
        gaussian.covariance_factor[0],
    )
    if (
        np.linalg.norm(whitener @ (np.clip(mean, *posterior.parameter_space.bounds) - best.point))
        < _RELINEARISATION_SDS
    ):
        return best

    def compute_fixed_point_residual(shift: FloatArray) -> FloatArray:
        linearisation = linearise_posterior(posterior, mean + covariance_factor @ shift)
        return np.asarray(whitener @ (linearisation.compute_gaussians(factors).mean[0] - mean) - shift)

    options = {"fatol": 0.3, "maxiter": 20, "line_search": None, "jac_options": {"alpha": 1.0}}
    with np.errstate(invalid="ignore"):  # SciPy's relative tolerance divides by the start, which is zero
        solution = optimize.root(
            compute_fixed_point_residual, np.zeros(len(mean)), method="broyden1", options=options
        )
    return linearise_posterior(posterior, mean + covariance_factor @ solution.x) if solution.success else best


def _compute_overshoot(gaussian: Gaussians, bounds: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean's signed distance past each bound, and each parameter's sd."""
    return _OUTWARD * (gaussian.mean[0] - bounds), np.sqrt(sum_squares(gaussian.covariance_factor[0]))


def project_onto_bounds(posterior: Posterior, points: FloatArray, reality: FloatArray) -> FloatArray:
    """Replace each of `points` outside the bounds by the bounded best fit to its `reality`, (draws, nodes)."""
    bounds, evaluator = posterior.parameter_space.bounds, posterior.evaluator
    result = np.clip(points, *bounds)
    outside_indices = np.flatnonzero((result != points).any(axis=1))
    if not outside_indices.size or posterior.minimum_check is None:
        return result
    # A rejected proposal repeats the draw, which need not be solved again.
    _, inverse_indices = find_unique_rows(
        np.column_stack([points[outside_indices], reality[outside_indices, 0]])
    )
    unique_indices = outside_indices[np.unique(inverse_indices, return_index=True)[1]]
    solved = result[unique_indices]
    for part in split_into_batches(len(unique_indices), posterior.evaluation_size):
        targets, clipped = reality[unique_indices[part]], solved[part]
        if not evaluator.model_error.is_zero:
            targets = _remove_gradient_component(posterior, points[unique_indices[part]], targets)
        candidates = posterior.minimum_check.candidate_points[
            posterior.minimum_check.find_best_candidate(targets)
        ]
        is_candidate_better = compute_losses(evaluator.evaluate_nodes(candidates) - targets) < compute_losses(
            evaluator.evaluate_nodes(clipped) - targets
        )
        starts = np.where(is_candidate_better[:, None], candidates, clipped)
        solved[part] = BatchedLevenbergMarquardt(
            evaluator.evaluate_nodes, evaluator.compute_gradients, starts, targets, bounds
        ).run_iterations(12)
    result[outside_indices] = solved[inverse_indices]
    return result


def _remove_gradient_component(posterior: Posterior, points: FloatArray, reality: FloatArray) -> FloatArray:
    """Return `reality` minus its bias along the emulator's gradient, which is due to that gradient's error.

    That component would move the draw back inside the bounds, to the best fit of the emulator's mean.
    """
    evaluation = posterior.evaluator.evaluate_points(points)[0]
    components = np.vecdot(evaluation.constraint_directions, (reality - evaluation.node_values)[:, None])
    return np.asarray(reality - (components[:, None] @ evaluation.constraint_directions)[:, 0])
