"""Finding the posterior's modes, and a Gaussian approximation at each."""

import numpy as np

from orthocal.posterior.active_bounds import extend_active_bounds, linearise_at_unbounded_mode
from orthocal.posterior.density import Posterior
from orthocal.posterior.laplace import (
    HyperparameterFit,
    Linearisation,
    compute_log_posterior,
    find_mode,
    fit_hyperparameters,
    linearise_posterior,
)
from orthocal.posterior.pilot.base import Pilot, PosteriorModes
from orthocal.posterior.search import SearchResult
from orthocal.utilities.arrays import FloatArray

# Each mode costs a Gauss-Newton search and a component of the proposal.
MAX_MODE_COUNT = 12
# A mode this far below the best in log density holds negligible mass.
_MAX_LOG_DENSITY_DEFICIT = 25.0

# The best mode is refined, at most this often, while new hyperparameters move it by this many posterior sds.
_MAX_REFINEMENTS = 3
_MIN_MODE_SHIFT = 3.0


def find_modes(posterior: Posterior, pilot: Pilot, search: SearchResult) -> PosteriorModes:
    """Find the modes of `posterior` from the minima in `search` and the `pilot`'s hyperparameters."""
    best, fit = _find_best_mode(posterior, pilot, search)
    return PosteriorModes(best, fit, _approximate_modes(best, fit, pilot, search))


def _find_best_mode(
    posterior: Posterior, pilot: Pilot, search: SearchResult
) -> tuple[Linearisation, HyperparameterFit]:
    factors = [
        output.compute_factor(mode[None])
        for output, mode in zip(posterior.outputs, pilot.fit.modes, strict=True)
    ]
    best = find_mode(linearise_posterior(posterior, search.minima[0]), factors)
    if posterior.evaluator.response.nodes:
        best = linearise_at_unbounded_mode(extend_active_bounds(best, factors), factors)
    best = best.narrow_at_active_limits(factors)
    fit = fit_hyperparameters(best, [mode[None] for mode in pilot.fit.modes])
    if posterior.evaluator.response.nodes and not best.posterior.parameter_space.is_extended:
        return _refine_mode(best, fit)
    return best, fit


def _refine_mode(best: Linearisation, fit: HyperparameterFit) -> tuple[Linearisation, HyperparameterFit]:
    """Where the constraint changes the hyperparameters much, θ's mode moves with them."""
    for _ in range(_MAX_REFINEMENTS):
        gaussian = best.compute_gaussians(fit.factors)
        step = np.clip(gaussian.mean[0], *best.posterior.parameter_space.limits) - best.point
        distance = np.linalg.norm(gaussian.precision_factor[0] @ step)
        if distance < _MIN_MODE_SHIFT:
            break
        moved = find_mode(best, fit.factors)
        if moved is best:
            break
        moved = moved.narrow_at_active_limits(fit.factors)
        best, fit = moved, fit_hyperparameters(moved, [mode[None] for mode in fit.modes])
    return best, fit


def _approximate_modes(
    best: Linearisation, fit: HyperparameterFit, pilot: Pilot, search: SearchResult
) -> list[tuple[FloatArray, FloatArray]]:
    """Return the mean and covariance factor of each mode that may hold mass, the best first."""
    posterior = best.posterior
    modes = [_compute_mode_gaussian(best, fit)]
    other_minima = search.minima[1:MAX_MODE_COUNT]
    if posterior.evaluator.response.nodes:
        # Only a minimum that the bias's uncertainty could make the global one counts.
        excess_norms = np.sqrt(search.losses[1:MAX_MODE_COUNT]) - np.sqrt(search.losses[0])
        other_minima = (
            other_minima[excess_norms < 8 * _compute_bias_sd(posterior, fit, pilot)]
            if len(other_minima)
            else other_minima
        )
    if not len(other_minima):
        return modes
    log_densities = compute_log_posterior(posterior, fit.factors, np.vstack([best.point, other_minima]))
    for point in other_minima[log_densities[1:] > log_densities[0] - _MAX_LOG_DENSITY_DEFICIT]:
        if all(np.linalg.norm(np.linalg.solve(factor, point - centre)) > 1 for centre, factor in modes):
            linearisation = find_mode(linearise_posterior(posterior, point), fit.factors)
            linearisation = linearisation.narrow_at_active_limits(fit.factors)
            modes.append(_compute_mode_gaussian(linearisation, fit))
    return modes


def _compute_mode_gaussian(
    linearisation: Linearisation, fit: HyperparameterFit
) -> tuple[FloatArray, FloatArray]:
    gaussian, priors = linearisation.compute_gaussians(fit.factors), linearisation.posterior.parameter_space
    unbounded_mean = np.clip(gaussian.mean[0], *priors.limits)
    is_outside_bounds = (np.clip(unbounded_mean, *priors.bounds) != unbounded_mean).any()
    return unbounded_mean if is_outside_bounds else linearisation.point, gaussian.covariance_factor[0]


def _compute_bias_sd(posterior: Posterior, fit: HyperparameterFit, pilot: Pilot) -> float:
    """Return the square root of the bias's posterior variance, summed over the weighted nodes."""
    if not posterior.evaluator.model_error.is_zero:
        return np.inf
    scale = pilot.noise_sd[0] if posterior.likelihood.is_scale_marginalised else 1.0
    return float(
        scale
        * np.sqrt(
            sum((factor.node_rows[..., factor.whitener.shape[-1] :] ** 2).sum() for factor in fit.factors)
        )
    )
