"""Turning the sampler's working arrays into a record in the user's units."""

from dataclasses import replace

import numpy as np

from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.specification import BiasKind
from orthocal.posterior.active_bounds import project_onto_bounds
from orthocal.posterior.initialisation import InitialisedPosterior
from orthocal.posterior.node_selection import NEGLIGIBLE_SHIFT
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.target import PosteriorSample
from orthocal.results.bound_values import find_on_bound
from orthocal.results.extrapolation import compute_loss_corners
from orthocal.results.record import (
    PRIOR_PROBABILITIES,
    Numerics,
    OutputRecord,
    Parameter,
    Record,
    ThinnedDraws,
    format_draw_key,
)
from orthocal.sampling.convergence import Diagnostic
from orthocal.sampling.mixture import Mixture
from orthocal.sampling.trace import CHAIN_COUNT
from orthocal.utilities.arrays import FloatArray, IntArray, select_evenly_spaced, sum_squares

# The number of draws whose bias is stored, which bounds the size of a record.
_MAX_THINNED_DRAWS = 4000


def build_record(
    initialised: InitialisedPosterior, sample: PosteriorSample, seed: int, rng: np.random.Generator
) -> Record:
    """Return the record of `sample`, without warnings. `rng` draws the quadrature error that is added to θ."""
    problem = initialised.pilot.problem
    parameter_transform, measure = problem.parameter_space.transform, problem.loss.measure
    unclipped_points = _flatten_draws(sample.trace.points)
    points = _finalise_points(initialised, unclipped_points, _flatten_draws(sample.trace.reality), rng)
    central = _select_central_point(points, initialised.modes)
    theta = np.where(
        points == parameter_transform.bounds[0],
        parameter_transform.support[0],
        parameter_transform.to_physical(points),
    )
    theta = np.where(points == parameter_transform.bounds[1], parameter_transform.support[1], theta)
    draws = {name: theta[:, k].reshape(CHAIN_COUNT, -1) for k, name in enumerate(parameter_transform.names)}
    noise_draws, hyperparameters, diagnostics = _collect_hyperparameters(problem, sample)
    sample, thinned = _thin_draws(sample, unclipped_points)
    count = initialised.node_selection.node_count if initialised.node_selection else 64
    nodes, weights = (
        (problem.measurements.x[:0], np.empty(0)) if measure.is_data else measure.compute_nodes(count)
    )
    return Record(
        model_description=problem.model.description,
        formulas=problem.model.formulas,
        input_space=problem.measurements.input_space,
        x=problem.measurements.x,
        outputs=_build_output_records(initialised, sample, thinned.draw_indices, central),
        parameters=_build_parameters(initialised, points),
        fixed_values=problem.parameter_space.fixed,
        transform=parameter_transform,
        bias_kind=BiasKind(problem.bias.kind),
        kernel=problem.kernel,
        loss_description=problem.loss.description,
        loss_order=problem.loss.order,
        loss_nodes=nodes,
        loss_weights=weights,
        draws=draws | noise_draws,
        hyperparameters=hyperparameters,
        diagnostics=dict(zip(parameter_transform.names, sample.parameter_diagnostics, strict=True))
        | diagnostics,
        thinned_draws=thinned,
        numerics=_build_numerics(initialised, central, unclipped_points),
        seed=seed,
        loss_corners=compute_loss_corners(measure),
    )


def _flatten_draws(array: FloatArray) -> FloatArray:
    """Merge the axes (chain, sweep, draw)."""
    return array.reshape(int(np.prod(array.shape[:3])), *array.shape[3:])


def _finalise_points(
    initialised: InitialisedPosterior,
    unclipped_points: FloatArray,
    reality: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    points = project_onto_bounds(initialised.posterior, unclipped_points, reality)
    if (
        initialised.node_selection
        and _compute_quadrature_shift(initialised, unclipped_points) > NEGLIGIBLE_SHIFT
    ):
        bounds, errors = initialised.posterior.parameter_space.bounds, initialised.node_selection.errors
        moved = np.clip(points + rng.standard_normal((len(points), len(errors))) @ errors, *bounds)
        points = np.where((points == bounds[0]) | (points == bounds[1]), points, moved)
    return points


def _compute_quadrature_shift(initialised: InitialisedPosterior, unclipped_points: FloatArray) -> float:
    """Return the largest quadrature error in any parameter, in posterior sds."""
    error = sum_squares(initialised.node_selection.errors.T) ** 0.5 if initialised.node_selection else 0
    sd = unclipped_points.std(axis=0)
    return float(np.max(error / np.where(sd > 0, sd, np.inf)))


def _select_central_point(points: FloatArray, modes: Mixture) -> FloatArray:
    """The draw nearest the median of the largest mode. The median itself may lie off a curved ridge."""
    mode = modes.compute_component_log_densities(modes.compute_squared_distances(points)).argmax(axis=0)
    points = points[mode == np.bincount(mode).argmax()]
    offsets = points - np.median(points, axis=0)
    return np.asarray(points[sum_squares(np.linalg.qr(offsets)[0]).argmin()])


def _thin_draws(
    sample: PosteriorSample, unclipped_points: FloatArray
) -> tuple[PosteriorSample, ThinnedDraws]:
    """Thin the stored bias draws to `_MAX_THINNED_DRAWS`, which extended chains exceed."""
    thinned_indices, trace = sample.thinned_indices, sample.trace
    chain_count, sweep_count, draws_per_sweep = trace.points.shape[:3]
    sweeps = select_evenly_spaced(sweep_count, _MAX_THINNED_DRAWS // chain_count)
    within_sweep = select_evenly_spaced(
        len(thinned_indices), _MAX_THINNED_DRAWS // (chain_count * len(sweeps))
    )
    names = ("model_error", "tangent_shifts", "residuals", "bias", "directions")
    trace = replace(trace, **{name: getattr(trace, name)[:, sweeps[:, None], within_sweep] for name in names})
    starts = (np.arange(chain_count)[:, None] * sweep_count + sweeps).reshape(-1, 1) * draws_per_sweep
    index = (starts + thinned_indices[within_sweep]).ravel()
    thinned = ThinnedDraws(
        index,
        np.arange(len(index)) // len(within_sweep),
        unclipped_points[index],
        _flatten_draws(trace.model_error),
        _flatten_draws(trace.tangent_shifts),
    )
    return replace(sample, trace=trace), thinned


def _collect_hyperparameters(
    problem: InferenceProblem, sample: PosteriorSample
) -> tuple[dict[str, FloatArray], dict[str, FloatArray], dict[str, Diagnostic]]:
    outputs, columns = problem.measurements.outputs, problem.kernel.columns
    noise_draws, bias_draws, diagnostics = {}, {}, {}
    for (k, quantity, column), diagnostic in sample.hyperparameter_diagnostics.items():
        hyper, qualifiers = sample.hyperparameters[k], [outputs[k].name] if len(outputs) > 1 else []
        if quantity == "noise_sd":
            name = format_draw_key(quantity, qualifiers)
            noise_draws[name] = outputs[k].noise.to_reported_sd(hyper.noise_sd.reshape(CHAIN_COUNT, -1))
        elif quantity == "bias_sd":
            name = format_draw_key(quantity, qualifiers)
            bias_draws[name] = hyper.bias_sd.reshape(CHAIN_COUNT, -1)
        else:
            inputs = [problem.measurements.input_space.names[columns[column]]] if len(columns) > 1 else []
            name = format_draw_key("lengthscale", qualifiers + inputs)
            bias_draws[name] = hyper.lengthscales[:, column].reshape(CHAIN_COUNT, -1)
        diagnostics[name] = diagnostic
    return noise_draws, bias_draws, diagnostics


def _build_parameters(initialised: InitialisedPosterior, points: FloatArray) -> tuple[Parameter, ...]:
    priors = initialised.posterior.parameter_space
    fitted = priors.to_physical(initialised.least_squares_point)
    low, high = find_on_bound(priors.transform, points).mean(axis=1)
    return tuple(
        Parameter(
            name,
            prior.description,
            prior.quantile(PRIOR_PROBABILITIES),
            float(fitted[k]),
            (float(low[k]), float(high[k])),
        )
        for k, (name, prior) in enumerate(priors.marginals.items())
    )


def _build_output_records(
    initialised: InitialisedPosterior, sample: PosteriorSample, thinned: IntArray, central: FloatArray
) -> tuple[OutputRecord, ...]:
    problem, trace = initialised.pilot.problem, sample.trace
    measurements, nodes = problem.measurements, initialised.posterior.evaluator.response.nodes
    model = problem.model.bind_inputs(measurements.points)(
        problem.parameter_space.to_physical(central[None])
    )[0]
    tangent = initialised.pilot.estimate_tangent(central).values
    records, inducing_start, node_start = [], 0, 0
    for k, output in enumerate(initialised.posterior.outputs):
        solver, hyper = output.solver, sample.hyperparameters[k][thinned]
        inducing_slice = slice(inducing_start, inducing_start + len(solver.basis.inducing_indices))
        node_slice = slice(node_start, node_start + solver.node_count)
        inducing_start = inducing_slice.stop
        node_start = node_slice.stop
        node_values, constraints = _flatten_draws(trace.bias), _flatten_draws(trace.directions)
        if nodes:
            rule = nodes.rules[k]
            node_values, constraints = (
                rule.remove_weights(node_values[:, node_slice]),
                rule.apply_weights_transposed(constraints[..., node_slice]),
            )
        draws = solver.export_draws(
            hyper, _flatten_draws(trace.residuals)[:, inducing_slice], node_values, constraints
        )
        fitted = _compute_fitted_values(initialised, k, model[k], tangent[k], hyper)
        weight, noise_prior = float(problem.loss.output_weights[k]), output.hyperprior.noise_prior
        prior_description = noise_prior.description if noise_prior else ""
        records.append(OutputRecord(measurements.outputs[k], weight, *fitted, draws, prior_description))
    return tuple(records)


def _compute_fitted_values(
    initialised: InitialisedPosterior,
    output: int,
    model: FloatArray,
    tangent: FloatArray,
    hyper: Hyperparameters,
) -> tuple[FloatArray, FloatArray]:
    """Return the model and the smoothed residual at each row, with NaN where the output is not measured."""
    measurements, solver = initialised.pilot.problem.measurements, initialised.pilot.solvers[output]
    replicates = measurements.replicates[output]
    medians = Hyperparameters(*(np.median(values, axis=0)[None] for values in vars(hyper).values()))
    bias = tangent.copy()
    bias[replicates.point_indices] += solver.smooth_residuals(
        medians, replicates.mean - (model + tangent)[replicates.point_indices]
    )
    missing_values = np.where(np.isnan(measurements.outputs[output].values), np.nan, 0.0)
    return model[measurements.row_point_indices] + missing_values, bias[
        measurements.row_point_indices
    ] + missing_values


def _build_numerics(
    initialised: InitialisedPosterior, central: FloatArray, unclipped_points: FloatArray
) -> Numerics:
    problem, evaluator = initialised.pilot.problem, initialised.posterior.evaluator
    response, parameter_count = evaluator.response, len(central)
    if response.nodes:
        gradients = response.compute_gradients(central[None], response.nodes(central[None]))[0]
    else:
        evaluation = evaluator.linearise_at(central)
        gradients = np.hstack(
            [
                evaluation.coefficients[0, 0, -parameter_count:],
                *evaluation.projection_residual[0, 0, :, -parameter_count:],
            ]
        )
    return Numerics(
        node_count=response.nodes.rules[0].node_count if response.nodes else 0,
        node_shift=_compute_quadrature_shift(initialised, unclipped_points),
        is_resolved=initialised.pilot.is_resolved,
        has_surrogate=bool(evaluator.surrogates),
        finite_difference_steps=response.finite_differences.steps,
        gradient_error=response.gradient_error,
        gradient_gram=np.nan_to_num(gradients @ gradients.T),
        modes=problem.parameter_space.to_physical(initialised.modes.means),
        is_stochastic=problem.model.is_stochastic,
        failures=replace(problem.model.failures),
    )
