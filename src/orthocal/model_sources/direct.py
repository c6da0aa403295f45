"""A function or formula that is cheap enough to call directly."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, override

import numpy as np

from orthocal.execution.dispatcher import to_executor
from orthocal.model_sources.base import ModelSource, PreparedModel
from orthocal.models.base import Model
from orthocal.models.direct import DirectModel
from orthocal.models.function import build_transformed_call
from orthocal.models.row_order import resolve_row_order
from orthocal.parameters.space import ParameterSpace
from orthocal.posterior.initialisation import initialise_posterior
from orthocal.posterior.problem import InferenceProblem, build_inference_problem
from orthocal.problem import Problem
from orthocal.results.record import Record
from orthocal.utilities.arrays import FloatArray
from orthocal.utilities.formatting import format_duration
from orthocal.utilities.progress import Progress

# The cost estimate.
# A slower model is timed on one run only.
_SLOW_SECONDS = 1.0
# The range seen on the wiffle-ball, Box-Coutie and ion-channel data, where a local surrogate takes over.
_RUNS_PER_PARAMETER = (200, 1500)
# Model evaluations per effective draw, if no surrogate is used.
_PROPOSALS_PER_DRAW = 4


@dataclass(frozen=True)
class _PreparedFunction(PreparedModel):
    model: DirectModel

    @override
    def complete_record(self, record: Record) -> tuple[Record, Model]:
        self.model.executor = None  # the fit outlives the executor
        return record, self.model


@dataclass(frozen=True)
class DirectSource(ModelSource):
    """Calls `function`, which may also be a formula, wherever inference needs it."""

    function: Any
    problem: Problem
    x: Any  # as the user gave it, since the model may depend on the order of its rows
    jacobian: Callable[..., Any] | None = None
    executor: Any = None

    @override
    def prepare_model(self, seed: int, rng: np.random.Generator, progress: Progress) -> PreparedModel:
        problem, model = self.attach_model()
        return _PreparedFunction(initialise_posterior(problem, rng, progress), model)

    def attach_model(self) -> tuple[InferenceProblem, DirectModel]:
        """Return the problem with its model, after a few calls that validate it and show how it can be called."""
        problem = resolve_row_order(self.function, self.x, self.problem)
        priors, model = problem.parameter_space, self._wrap_function(problem)
        # The first candidate is just off the centre, where symmetry often makes a model singular.
        first = priors.transform_unit_cube(0.5 + 0.02 * np.sin(np.arange(1, len(priors.names) + 1))[None])
        candidates = priors.to_physical(
            np.vstack([first, priors.sample_latin_hypercube(100, np.random.default_rng(0))])
        )
        theta = model.probe_function(
            candidates, [replicates.point_indices for replicates in problem.measurements.replicates]
        )
        if problem.needs_unmeasured_inputs:
            remedy = "Use Loss(over='data'), or narrow Loss(over=...) to where it works."
            purpose = f"over {problem.loss.measure.description}"
            model.require_pointwise(problem.compute_loss_nodes(16), theta, purpose, remedy)
        return build_inference_problem(problem, model), model

    def _wrap_function(self, problem: Problem) -> DirectModel:
        measurements, priors = problem.measurements, problem.parameter_space
        names = [*priors.names, *priors.fixed]
        call = build_transformed_call(self.function, measurements, names)
        return DirectModel(
            call, priors.names, priors.fixed, measurements.points, self.jacobian, to_executor(self.executor)
        )

    @override
    def describe_cost(self, ess: int) -> list[str]:
        parameter_count = len(self.problem.parameter_space.names)
        # One run comes first, since probing a model that takes minutes would cost a dozen.
        seconds, has_succeeded = _time_runs(self.problem, self._wrap_function(self.problem), 1)
        if not has_succeeded or seconds < _SLOW_SECONDS:
            problem, model = self.attach_model()
            batch_size = max(1, 50_000 // len(problem.measurements.points)) if model.is_batched else 3
            seconds, _ = _time_runs(problem, model, batch_size)
        # A constrained bias needs the gradient at each θ, by finite differences.
        runs_per_proposal = 1 + parameter_count if self.problem.bias.is_constrained else 1
        run_count = _PROPOSALS_PER_DRAW * ess * runs_per_proposal
        return list(_describe_cost(seconds, parameter_count, run_count))


def _time_runs(problem: Problem, model: Model, run_count: int) -> tuple[float, bool]:
    """Return the seconds per run near the priors' medians, and whether any value was finite."""
    evaluate, theta = (
        model.bind_inputs(problem.measurements.points),
        _sample_central_parameters(problem.parameter_space, run_count),
    )
    start = time.perf_counter()
    values = evaluate(theta)
    return (time.perf_counter() - start) / run_count, bool(np.isfinite(values).any())


def _sample_central_parameters(priors: ParameterSpace, draw_count: int) -> FloatArray:
    return priors.to_physical(
        priors.transform_unit_cube(
            np.random.default_rng(0).uniform(0.4, 0.6, (draw_count, len(priors.names)))
        )
    )


def _describe_cost(seconds: float, parameter_count: int, direct_run_count: int) -> Iterator[str]:
    min_runs, max_runs = (parameter_count * runs for runs in _RUNS_PER_PARAMETER)
    yield f"The model works, and takes {format_duration(seconds)} a run."
    if direct_run_count * seconds < 2:
        yield "Cost: the model's runs add under 2 s to the sampler's own work."
        return
    yield (
        f"Cost: usually {min_runs:,} to {max_runs:,} runs "
        f"({format_duration(min_runs * seconds)} to {format_duration(max_runs * seconds)}), "
        f"and {format_duration(max(max_runs, direct_run_count) * seconds)} or more "
        "if no local surrogate proves accurate."
    )
    if max_runs * seconds > 600:
        yield "With runs = 150 under [budget], an emulator of the model would be calibrated in its place."
