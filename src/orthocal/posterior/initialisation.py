"""Preparing a posterior for sampling: solvers, quadrature nodes, modes, surrogates and the global-minimum check."""

from dataclasses import dataclass, replace

import numpy as np

from orthocal.loss.global_minimum import GlobalMinimumCheck
from orthocal.models.finite_differences import MIN_RELATIVE_ERROR, select_finite_differences
from orthocal.posterior.density import Posterior
from orthocal.posterior.hyperparameter_proposals import (
    LinearisedHyperparameterSample,
    adapt_hyperparameters,
    build_mode_mixture,
)
from orthocal.posterior.node_selection import NodeSelection, select_initial_nodes, select_nodes
from orthocal.posterior.noise_inference.driver import run_pilot_with_noise
from orthocal.posterior.pilot.base import Pilot, PosteriorModes
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.response import MAX_SUM_OF_SQUARES
from orthocal.posterior.search import SearchResult, search_least_squares, search_loss_minima
from orthocal.posterior.surrogate_selection import attach_surrogates
from orthocal.sampling.mixture import Mixture
from orthocal.utilities.arrays import FloatArray, sum_squares
from orthocal.utilities.progress import Progress

# Each refinement of the solvers repeats the node selection and the search for modes.
_MAX_REFINEMENTS = 3


@dataclass(frozen=True)
class InitialisedPosterior:
    """The posterior, its initial proposals, and the intermediate results that the record needs."""

    pilot: Pilot
    posterior: Posterior
    hyperparameter_sample: LinearisedHyperparameterSample
    modes: Mixture
    least_squares_point: FloatArray
    node_selection: NodeSelection | None


@dataclass(frozen=True)
class _Approximation:
    """The posterior's modes for one choice of solvers and quadrature nodes."""

    pilot: Pilot
    search: SearchResult
    node_selection: NodeSelection | None
    modes: PosteriorModes


def initialise_posterior(
    problem: InferenceProblem, rng: np.random.Generator, progress: Progress
) -> InitialisedPosterior:
    """Return the posterior of `problem` with initial proposals, reporting each stage to `progress`."""
    progress.set_status("Searching for the best fit")
    least_squares = search_least_squares(problem, rng)
    progress.set_status("Estimating the bias")
    pilot, least_squares = run_pilot_with_noise(problem, least_squares, rng)
    approximation = _approximate_posterior(pilot, least_squares, rng, progress)
    del pilot  # the approximation may hold a refined one, and interpolation weights are large
    for _ in range(_MAX_REFINEMENTS if approximation.node_selection else 0):
        refined_pilot = approximation.pilot.refine_solvers(least_squares, approximation.modes)
        if refined_pilot is None:
            break
        approximation = _approximate_posterior(refined_pilot, least_squares, rng, progress)
    best, fit, search = approximation.modes.best, approximation.modes.fit, approximation.search
    posterior = best.posterior
    hyperparameter_sample = adapt_hyperparameters(best, fit, rng)
    modes = build_mode_mixture(hyperparameter_sample, approximation.modes.gaussians)
    if _may_gain_from_surrogate(problem, posterior):
        bounded_point = search.minima[0] if posterior.parameter_space.is_extended else best.point
        posterior = attach_surrogates(posterior, fit.factors, modes, bounded_point, rng)
    if approximation.node_selection:
        posterior = replace(posterior, minimum_check=_build_minimum_check(posterior, search, modes, rng))
    return InitialisedPosterior(
        approximation.pilot,
        posterior,
        hyperparameter_sample,
        modes,
        least_squares.minima[0],
        approximation.node_selection,
    )


def _approximate_posterior(
    pilot: Pilot, search: SearchResult, rng: np.random.Generator, progress: Progress
) -> _Approximation:
    node_selection = None
    if pilot.problem.bias.is_constrained:
        progress.set_status("Finding the minima of the loss")
        search, node_selection = _select_constraint_nodes(pilot, search)
    nodes = node_selection.nodes if node_selection else None
    progress.set_status("Approximating the posterior")
    pilot, modes = pilot.approximate_posterior(search, nodes, rng)
    return _Approximation(pilot, search, node_selection, modes)


def _select_constraint_nodes(pilot: Pilot, least_squares: SearchResult) -> tuple[SearchResult, NodeSelection]:
    initial = select_initial_nodes(pilot, least_squares.differencing)
    nodes = initial.nodes
    search = search_loss_minima(
        nodes,
        nodes(pilot.point[None])[0] + pilot.estimate_bias(pilot.point).evaluate_at(nodes.rules),
        least_squares,
    )
    point, differencing = search.minima[0], search.differencing
    if nodes.has_jacobian:
        differencing = replace(differencing, relative_error=np.full(len(point), MIN_RELATIVE_ERROR))
    elif pilot.problem.loss.order:  # differences in x amplify the model's rounding
        differencing = select_finite_differences(nodes, point, differencing.bounds)
    return replace(search, differencing=differencing), select_nodes(pilot, initial, point, differencing)


def _may_gain_from_surrogate(problem: InferenceProblem, posterior: Posterior) -> bool:
    """Decide by array sizes, not timings, so that a seed always gives the same draws."""
    response = posterior.evaluator.response
    is_cheap = (
        problem.model.is_batched and len(problem.parameter_space.names) == 1 and response.memory_size < 600
    )
    return not problem.model.is_smooth and not (is_cheap and response.gradient_error.max() < 1e-4)


def _build_minimum_check(
    posterior: Posterior, search: SearchResult, modes: Mixture, rng: np.random.Generator
) -> GlobalMinimumCheck:
    """The candidates are the local minima, draws around each mode, and the best space-filling points."""
    evaluator, transform = posterior.evaluator, posterior.parameter_space.transform
    nodes, differencing = evaluator.response.nodes, evaluator.response.finite_differences
    assert nodes is not None
    has_many_nodes = len(nodes.points) > 20_000
    mode_draws = modes.inflate_scale(1.5).sample_points(
        (8 if has_many_nodes else 24) * min(len(modes.weights), 4), rng
    )
    points = np.clip(
        np.vstack([search.minima, mode_draws, search.design_points[: 16 if has_many_nodes else None]]),
        *transform.bounds,
    )
    values, extra_loss = evaluator.evaluate_nodes(points), nodes.compute_residual_loss(points)
    extra_loss = (
        extra_loss
        + evaluator.model_error.compute_moments(transform.to_physical(points), values).compute_loss_bounds(
            len(points)
        )[1]
    )
    with np.errstate(over="ignore", invalid="ignore"):
        is_finite = sum_squares(values) + extra_loss < MAX_SUM_OF_SQUARES
    gradients = np.nan_to_num(evaluator.compute_gradients(points[:1], values[:1])[0])
    numerical_noise = float(
        (np.sqrt(sum_squares(gradients)) * differencing.relative_error * differencing.steps).max()
    )
    return GlobalMinimumCheck(points[is_finite], values[is_finite], extra_loss[is_finite], numerical_noise)
