"""The method's parts, for people who study or extend it: r_θ, the losses, and the log posterior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg

from orthocal.bias.hyperpriors import HyperPrior
from orthocal.bias.kernels import Correlation, Kernel, Sites
from orthocal.bias.specification import Bias
from orthocal.data.inputs import get_named_columns, read_inputs
from orthocal.data.measurements import read_measurements
from orthocal.errors import InputError
from orthocal.loss.definition import build_loss_definition
from orthocal.loss.minimisation import compute_losses, find_local_minima, select_start_points
from orthocal.loss.specification import Loss
from orthocal.model_sources.direct import DirectSource
from orthocal.models.finite_differences import orthonormalise_gradients, select_finite_differences
from orthocal.noise.specification import Noise
from orthocal.parameters.space import parse_params
from orthocal.posterior.initialisation import initialise_posterior
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.response import NodeResponse
from orthocal.problem import Problem, build_problem
from orthocal.results.record import format_draw_key
from orthocal.utilities.arrays import FloatArray, find_unique_rows, split_into_batches
from orthocal.utilities.progress import Progress

__all__ = ["LogPosterior", "LossFunction", "constrained_covariance"]

_MAX_NODE_COUNT = 100_000

# The search for minima screens many points with one model call each, and optimises from the best few.
_SCREENED_POINT_COUNT = 400
_START_COUNT = 24

# Walkers start within this fraction of the approximate posterior's scale, so that they are near the mode.
_START_SCALE = 0.3


def constrained_covariance(
    model: Any, x: Any, theta: Mapping[str, float], bias: Bias, loss: Loss | None = None, nodes: int = 128
) -> FloatArray:
    """Return σ² r_θ between every two rows of `x`: the bias's prior covariance, for a model with one output.

    `bias` must give `sd` and `lengthscale`. With the kind "koh" the result is the base covariance.
    `nodes` is the size of the loss's quadrature.
    """
    # Finite-difference steps are relative to a prior's width, so θ is given a prior.
    params = {
        name: (value - (abs(value) or 1) / 2, value + (abs(value) or 1) / 2) for name, value in theta.items()
    }
    problem = _build_inference_problem(
        model, x, np.zeros(len(read_inputs(x)[1])), params, bias=bias, loss=loss or Loss()
    )
    covariance = _build_base_covariance(problem)
    sites = Sites.from_points(problem.measurements.x)
    if not bias.is_constrained:
        return covariance(sites, sites)
    response = _build_node_response(problem, nodes)
    point = np.zeros((1, len(theta)))
    differencing = select_finite_differences(response, point[0], problem.parameter_space.bounds)
    gradients = response.compute_gradients(differencing, point, response(point))
    transform, is_rank_deficient = orthonormalise_gradients(gradients, differencing.relative_error)
    rule = response.rules[0]
    constraints = rule.apply_weights_transposed((transform @ gradients)[~is_rank_deficient])
    cross = constraints @ covariance(rule.sites, sites)
    constraint_covariance = constraints @ covariance(rule.sites, rule.sites) @ constraints.T
    if not bias.has_tangent:
        return np.asarray(covariance(sites, sites) - cross.T @ np.linalg.solve(constraint_covariance, cross))
    evaluate = problem.model.bind_inputs(problem.measurements.x)

    def evaluate_model(points: FloatArray) -> FloatArray:
        return evaluate(problem.parameter_space.to_physical(points))[:, 0]

    tangents = (transform @ differencing.compute_gradients(evaluate_model, point, evaluate_model(point)))[
        ~is_rank_deficient
    ]
    mixed = tangents.T @ cross
    return np.asarray(
        covariance(sites, sites) - mixed - mixed.T + tangents.T @ constraint_covariance @ tangents
    )


class LossFunction:
    """The distance between a known reality and the model, as a function of the parameters.

    Args:
        model, x, params: as for `calibrate`. The default μ is the box that `x` spans.
        reality: a function of x, or its values at `x` if the loss needs it nowhere else.
        loss: a `Loss`; or a `Bias` with `sd` and `lengthscale`, for the squared norm of the difference at `x`
            in that kernel's reproducing-kernel Hilbert space, which is what Kennedy and O'Hagan's θ minimises.
        nodes: the size of the quadrature.
    """

    def __init__(
        self,
        model: Any,
        x: Any,
        reality: Any,
        params: Mapping[str, Any],
        loss: Loss | Bias | None = None,
        nodes: int = 128,
    ) -> None:
        y = reality(x) if callable(reality) else reality
        bias, loss = (loss, Loss(over="data")) if isinstance(loss, Bias) else (None, loss or Loss())
        problem = _build_inference_problem(model, x, y, params, bias=bias or Bias(), loss=loss)
        self._parameter_space = problem.parameter_space
        self._response = _build_node_response(problem, nodes)
        if bias:
            self._response = _apply_kernel_norm(problem, self._response)
        self._reality = self._response.apply_rules(
            _evaluate_reality(problem, reality, self._response.points)[None]
        )[0]

    def __call__(self, **theta: Any) -> FloatArray:
        """Return the loss at the parameter values in `theta`, which broadcast against each other."""
        if set(theta) != set(self._parameter_space.names):
            raise InputError(
                f"Give a value or an array for each of {', '.join(self._parameter_space.names)}, by name."
            )
        values = np.stack(
            np.broadcast_arrays(*(theta[name] for name in self._parameter_space.names)), axis=-1
        )
        transform = self._parameter_space.transform
        if ((values < transform.support[0]) | (values > transform.support[1])).any():
            raise InputError("A value lies outside its range in params. Widen the range.")
        points = transform.to_standardised(values.reshape(-1, len(theta)))
        return compute_losses(self._response(points) - self._reality).reshape(values.shape[:-1])

    def minima(self) -> list[dict[str, float]]:
        """Return the local minima that a multistart search finds within the priors' support, best first."""
        transform = self._parameter_space.transform
        candidates = self._parameter_space.sample_latin_hypercube(
            _SCREENED_POINT_COUNT, np.random.default_rng(0)
        )
        starts = candidates[
            select_start_points(
                candidates, compute_losses(self._response(candidates) - self._reality), _START_COUNT
            )
        ]
        gradients = partial(
            self._response.compute_gradients,
            select_finite_differences(self._response, starts[0], transform.bounds),
        )
        points, _ = find_local_minima(
            self._response, gradients, starts, self._reality, transform.bounds, is_thorough=True
        )
        return [
            dict(zip(transform.names, row, strict=True)) for row in transform.to_physical(points).tolist()
        ]

    def minimiser(self) -> dict[str, float]:
        """Return θ_N, the global minimiser."""
        return self.minima()[0]


class LogPosterior:
    """The log density of Theorem 3's posterior, up to a constant, for another sampler to use.

    It takes `calibrate`'s arguments for a function or formula. It lacks the two corrections that need a draw of
    the bias: θ is not restricted to the loss's global minimum, and a bound is an ordinary edge of the prior.
    As in `calibrate`, the form of the noise is selected in the pilot fit and then held fixed.

    Attributes:
        names: the columns of a point: the parameters, then the logarithm of each hyperparameter that is
            neither given nor integrated out.
    """

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any,
        params: Mapping[str, Any],
        *,
        bias: str | Bias = "orthogonal",
        loss: Loss | None = None,
        noise_sd: Any = None,
        noise: str | Noise | Mapping[str, str | Noise] | None = None,
        transform: str | Mapping[str, str | None] | None = None,
        drivers: str | Sequence[str] | None = None,
        jacobian: Callable[..., Any] | None = None,
    ) -> None:
        arguments = build_problem(
            x,
            y,
            params,
            bias=bias,
            loss=loss,
            noise_sd=noise_sd,
            noise=noise,
            transform=transform,
            drivers=drivers,
        )
        for noise_prior in arguments.noise_priors.values():
            if (noise_prior.low, noise_prior.high) != (0, np.inf):
                raise InputError(
                    f"noise_sd is {noise_prior.description}, which is bounded, but LogPosterior's column "
                    "'log noise_sd' is not. Give a prior on all positive numbers, such as a log-normal."
                )
        problem = DirectSource(model, arguments, x, jacobian).attach_model()[0]
        measurements, parameter_space = problem.measurements, problem.parameter_space
        self._initialised = initialise_posterior(problem, np.random.default_rng(0), Progress())
        problem = self._initialised.pilot.problem  # censored rows make the noise sd a coordinate
        self._posterior = replace(self._initialised.posterior, parameter_space=parameter_space)
        self._column_offsets = np.cumsum(
            [len(parameter_space.names), *(prior.dimension for prior in problem.hyperpriors)]
        )
        self.names = [*parameter_space.names]
        for output, prior in zip(measurements.output_names, problem.hyperpriors, strict=True):
            output_labels = [output] if len(measurements.outputs) > 1 else []
            self.names += _list_hyperparameter_names(problem, prior, output_labels)

    def __call__(self, points: FloatArray) -> FloatArray:
        """Return the log density at `points` (..., names): −∞ where the prior is zero or the model fails."""
        points = np.asarray(points, dtype=float)
        if points.shape[-1:] != (len(self.names),):
            raise InputError(
                f"The points have shape {points.shape}. Give one column for each of {self.names}."
            )
        rows = points.reshape(-1, len(self.names))
        batches = split_into_batches(len(rows), sum(output.factor_size for output in self._posterior.outputs))
        return np.concatenate([self._compute_log_density(rows[batch]) for batch in batches]).reshape(
            points.shape[:-1]
        )

    def _compute_log_density(self, points: FloatArray) -> FloatArray:
        posterior, transform = self._posterior, self._posterior.parameter_space.transform
        theta, *hyperparameter_coordinates = np.split(points, self._column_offsets[:-1], axis=1)
        evaluation, log_density = posterior.evaluate_parameters(transform.to_standardised(theta))
        factors = [
            output.compute_factor(output_coordinates)
            for output, output_coordinates in zip(posterior.outputs, hyperparameter_coordinates, strict=True)
        ]
        log_density += posterior.compute_log_likelihood(
            factors, evaluation.map_arrays(lambda array: array[:, None])
        )[:, 0]
        for output, output_coordinates in zip(posterior.outputs, hyperparameter_coordinates, strict=True):
            log_density += output.hyperprior.compute_log_density(output_coordinates)
        with np.errstate(invalid="ignore", divide="ignore"):
            log_density -= np.log(transform.compute_derivative(theta)).sum(axis=1)
        return np.where(np.isfinite(log_density), log_density, -np.inf)

    def start(self, count: int, seed: int | None = None) -> FloatArray:
        """Return distinct points (count, names) near the best mode, as initial states for walkers."""
        rng = np.random.default_rng(seed)
        modes = self._initialised.modes
        transform = self._posterior.parameter_space.transform
        steps = _START_SCALE * rng.standard_normal((count, len(transform.names))) @ modes.scale_factors[0].T
        centre = np.clip(modes.means[0], *transform.bounds)
        reflected = (
            np.where(np.clip(centre + steps, *transform.bounds) == centre + steps, steps, -steps) + centre
        )
        hyperparameter_coordinates = [
            proposal.inflate_scale(_START_SCALE).sample_points(count, rng)
            for proposal in self._initialised.hyperparameter_sample.proposals
            if proposal
        ]
        return np.hstack([transform.to_physical(reflected), *hyperparameter_coordinates])


def _list_hyperparameter_names(
    problem: InferenceProblem, prior: HyperPrior, output_labels: list[str]
) -> list[str]:
    names = []
    if prior.infers_noise:
        names.append(format_draw_key("noise_sd", output_labels))
    if prior.infers_bias_sd:
        names.append(format_draw_key("bias_to_noise", output_labels))
    columns = problem.kernel.columns
    for index in prior.inferred_lengthscale_indices:
        input_labels = [problem.measurements.input_space.names[columns[index]]] if len(columns) > 1 else []
        names.append(format_draw_key("lengthscale", output_labels + input_labels))
    return [f"log {name}" for name in names]


def _build_inference_problem(
    model: Any, x: Any, y: Any, params: Mapping[str, Any], *, bias: Bias, loss: Loss
) -> InferenceProblem:
    measurements = read_measurements(x, y, noise_sd=1.0)
    problem = Problem(measurements, parse_params(params), bias, build_loss_definition(loss, measurements))
    return DirectSource(model, problem, x).attach_model()[0]


def _build_node_response(problem: InferenceProblem, node_count: int) -> NodeResponse:
    if not isinstance(node_count, int) or not 1 <= node_count <= _MAX_NODE_COUNT:
        raise InputError(f"nodes is {node_count!r}. Give an integer from 1 to {_MAX_NODE_COUNT:,}.")
    rules = problem.loss.build_rules(problem.measurements, node_count)
    return NodeResponse(problem.model, problem.parameter_space.transform, problem.measurements, rules)


def _build_base_covariance(
    problem: InferenceProblem, output_index: int = 0
) -> Callable[[Sites, Sites], FloatArray]:
    prior: HyperPrior = problem.hyperpriors[output_index]
    kernel: Kernel = problem.kernel
    if prior.dimension:
        raise InputError("There are no data to infer the bias from. Give Bias(..., lengthscale=..., sd=...).")
    return lambda left, right: (
        prior.bias_sd**2 * Correlation(kernel, left, right)(prior.lengthscales[None])[0]
    )


def _apply_kernel_norm(problem: InferenceProblem, response: NodeResponse) -> NodeResponse:
    """Return `response` with weights that make its sum of squares the squared RKHS norm."""
    rules = []
    for index, rule in enumerate(response.rules):
        try:
            cholesky_factor = np.linalg.cholesky(
                _build_base_covariance(problem, index)(rule.sites, rule.sites)
            )
        except np.linalg.LinAlgError:
            raise InputError(
                "The kernel's matrix at x is numerically singular. Use fewer rows or a shorter lengthscale."
            ) from None
        rules.append(
            replace(
                rule,
                weight_factor=linalg.solve_triangular(
                    cholesky_factor, np.eye(len(cholesky_factor)), lower=True
                ),
            )
        )
    return NodeResponse(problem.model, problem.parameter_space.transform, problem.measurements, rules)


def _evaluate_reality(problem: InferenceProblem, reality: Any, points: FloatArray) -> FloatArray:
    """Return `reality` at `points`, (outputs, points)."""
    measurements, space = problem.measurements, problem.measurements.input_space
    if callable(reality):
        values = reality(space.to_user_container(space.decode_columns(points)))
        columns = get_named_columns(values) or {measurements.output_names[0]: values}
        return np.array([columns[name] for name in measurements.output_names], dtype=float)
    unique_points, indices = find_unique_rows(np.vstack([measurements.points, points]))
    if len(unique_points) > len(measurements.points):
        raise InputError(
            "This loss needs reality between the rows of x. Give it as a function, or use over='data'."
        )
    values = np.full((len(measurements.outputs), len(unique_points)), np.nan)
    for row, replicates in zip(values, measurements.replicates, strict=True):
        row[indices[replicates.point_indices]] = replicates.mean
    return values[:, indices[len(unique_points) :]]
