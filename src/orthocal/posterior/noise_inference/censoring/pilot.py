"""The pilot fit of measurements that include censored rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from orthocal.bias.factorisation import Hyperparameters
from orthocal.data.measurements import Output
from orthocal.loss.minimisation import find_local_minima
from orthocal.noise.censoring import Censoring
from orthocal.posterior.noise_inference.censoring.linear_model import (
    LinearOutput,
    LinearPosterior,
    ParameterMessage,
    linearise_output,
)
from orthocal.posterior.noise_inference.censoring.propagation import Sites
from orthocal.posterior.noise_inference.censoring.sd_correction import get_user_prior
from orthocal.posterior.noise_inference.output_fit import split_by_output
from orthocal.posterior.noise_inference.row_sample import RowSample
from orthocal.posterior.pilot.base import Pilot
from orthocal.posterior.pilot.inducing_points import run_pilot
from orthocal.posterior.problem import InferenceProblem, build_inference_problem
from orthocal.posterior.search import SearchResult, WeightedResiduals
from orthocal.utilities.arrays import FloatArray

_MAX_ROUNDS = 12
# The rounds end when θ moves by less than this many posterior sds, and each noise sd by less than this in its log.
_MAX_PARAMETER_STEP = 0.1
_MAX_LOG_SD_STEP = 0.02


def run_censored_pilot(
    problem: InferenceProblem,
    search: SearchResult,
    samples: Sequence[RowSample],
    estimates: Sequence[Hyperparameters] = (),
) -> tuple[Pilot, SearchResult]:
    """Alternate between the pilot fit and the pseudo-observations. Without censored rows this is `run_pilot`."""
    pilot = run_pilot(problem, search, estimates)
    for _ in range(_MAX_ROUNDS if problem.measurements.has_censored_rows else 0):
        previous, problem = pilot, _fit_pseudo_observations(pilot, search, samples)
        search = _refine_search(problem, search)
        pilot = run_pilot(problem, search, previous.hyperparameters)
        if _has_converged(previous, pilot):
            break
    return pilot, search


def _has_converged(previous: Pilot, pilot: Pilot) -> bool:
    old, new = (fit.linearisation.compute_gaussians(fit.fit.factors) for fit in (previous, pilot))
    step = np.linalg.norm(new.precision_factor[0] @ (new.mean[0] - old.mean[0]))
    sd_step = np.abs(np.log(pilot.noise_sd / previous.noise_sd)).max()
    return bool(step < _MAX_PARAMETER_STEP and sd_step < _MAX_LOG_SD_STEP)


def _refine_search(problem: InferenceProblem, search: SearchResult) -> SearchResult:
    """The sites hold near the current θ only, so a global search could find a θ that contradicts the limits."""
    residuals = WeightedResiduals(problem, len(problem.measurements.x))
    minima, losses = find_local_minima(
        residuals,
        partial(search.differencing.compute_gradients, residuals),
        search.minima,
        np.zeros(1),
        problem.parameter_space.bounds,
        max_iterations=30,
    )
    return replace(search, minima=minima, losses=losses)


def _fit_pseudo_observations(
    pilot: Pilot, search: SearchResult, samples: Sequence[RowSample]
) -> InferenceProblem:
    """Return the pilot's problem with each output's sites refitted, given the others' information on θ."""
    problem, gradients = pilot.problem, _compute_gradients(pilot, search)
    outputs, noise_priors = list(problem.measurements.outputs), dict(problem.noise_priors)
    models = [
        linearise_output(fit, gradients[:, fit.output_index]) for fit in split_by_output(pilot, samples)
    ]
    precision = pilot.linearisation.prior_sqrt_precision**2
    prior = ParameterMessage(np.diag(precision), precision * pilot.linearisation.prior_offset)
    messages = [
        _compute_message(output, model, noise_sd, prior)
        for output, model, noise_sd in zip(outputs, models, pilot.noise_sd, strict=True)
    ]
    for index, output in enumerate(problem.measurements.outputs):
        if output.noise.censoring is None:
            continue
        others = sum(messages[:index] + messages[index + 1 :], prior)
        user_prior, is_sd_known = get_user_prior(noise_priors.get(output.name)), bool(output.noise.known_sd)
        sites = _build_sites(output, output.noise.censoring, models[index], others, pilot.noise_sd[index])
        sites = sites.iterate_to_convergence(estimates_noise_sd=not (is_sd_known or user_prior))
        if not is_sd_known:
            sites, correction = sites.correct_for_unknown_sd(has_sd_prior=user_prior is not None)
            noise_priors[output.name] = correction.apply_to_prior(user_prior)
        values = output.values.copy()
        values[sites.model.row_indices] = sites.values
        outputs[index] = replace(
            output, values=values, noise=replace(output.noise, censoring=sites.censoring)
        )
        messages[index] = sites.posterior.compute_message()
    measurements = problem.measurements.replace_outputs(outputs)
    return build_inference_problem(
        replace(problem, measurements=measurements, noise_priors=noise_priors), problem.model
    )


def _compute_message(
    output: Output, model: LinearOutput, noise_sd: float, prior: ParameterMessage
) -> ParameterMessage:
    covariance = output.noise.build_covariance(model.row_indices)
    return LinearPosterior(
        model, output.values[model.row_indices], covariance, noise_sd, prior
    ).compute_message()


def _build_sites(
    output: Output, censoring: Censoring, model: LinearOutput, prior: ParameterMessage, noise_sd: float
) -> Sites:
    order = np.argsort(model.row_indices)
    indices = order[np.searchsorted(model.row_indices, censoring.row_indices, sorter=order)]
    return Sites(model, output.noise, prior, noise_sd, output.values[model.row_indices], censoring, indices)


def _compute_gradients(pilot: Pilot, search: SearchResult) -> FloatArray:
    """Return the model's gradient (parameters, outputs, distinct inputs) at the pilot's θ."""
    problem, point = pilot.problem, pilot.point[None]
    evaluate = problem.model.bind_inputs(problem.measurements.points)

    def evaluate_flat(points: FloatArray) -> FloatArray:
        return evaluate(problem.parameter_space.to_physical(points)).reshape(len(points), -1)

    gradients = search.differencing.compute_gradients(evaluate_flat, point, evaluate_flat(point))[0]
    shape = len(gradients), len(problem.measurements.outputs), -1
    return np.nan_to_num(gradients, posinf=0, neginf=0).reshape(shape)
