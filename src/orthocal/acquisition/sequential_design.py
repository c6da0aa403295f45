"""Sequential design on a budget: a space-filling batch, then variance-reducing batches until convergence."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthocal.acquisition.batch_selection import Batch
from orthocal.acquisition.budget import Budget
from orthocal.acquisition.run_collector import RunCollector
from orthocal.emulation.description import describe_failure
from orthocal.emulation.emulators.multi_output import MIN_RUN_COUNT
from orthocal.emulation.runs.table import RunTable
from orthocal.emulation.training import TrainedEmulator
from orthocal.errors import SimulatorError
from orthocal.execution.base import ExternalSimulator
from orthocal.execution.journal.file import compute_digest
from orthocal.execution.journal.verification import RequestSchema
from orthocal.execution.runner import DEFAULT_JOURNAL, OUTAGE_FAILURE_COUNT, Runner
from orthocal.models.function import build_function_call
from orthocal.posterior.initialisation import InitialisedPosterior
from orthocal.problem import Problem
from orthocal.utilities.progress import Progress

# The runs do not depend on the user's seed, so a calibration resumes from its journal even without one.
DESIGN_SEED = 0
# After this many failures in a row, the rest of the budget would fail too.
_MAX_CONSECUTIVE_FAILURES = 16
# If earlier runs leave this much of a prior's tail uncovered, a space-filling batch is added first.
_MAX_UNCOVERED_PROBABILITY = 0.2


@dataclass(frozen=True)
class DesignResult:
    """The final emulator, its posterior, and whether more runs would leave that posterior unchanged."""

    trained: TrainedEmulator
    posterior: InitialisedPosterior
    is_converged: bool


def open_runner(model: Any, problem: Problem, budget: Budget, executor: Any) -> tuple[Runner, str]:
    """Return a runner for `model` (a program, server, function or formula) and the simulator's description."""
    measurements = problem.measurements
    if isinstance(model, ExternalSimulator):
        description = model.describe_simulator()
    else:
        model = build_function_call(
            model, measurements.input_space, measurements.output_names, problem.parameter_space.argument_names
        )
        description = model.description
    journal = None if budget.journal is False else budget.journal or DEFAULT_JOURNAL
    runner = Runner(
        model,
        measurements.output_names,
        executor=executor,
        workers=budget.workers,
        journal=journal,
        timeout=budget.timeout,
        study=_hash_study(problem, budget),
        version=budget.version,
        schema=RequestSchema(
            measurements.input_space.names,
            problem.parameter_space.argument_names,
            problem.parameter_space.fixed,
        ),
        # A Python function's `FunctionCall` restores the types itself.
        convert_inputs=measurements.input_space.restore_dtypes
        if isinstance(model, ExternalSimulator)
        else dict,
    )
    return runner, description


def _hash_study(problem: Problem, budget: Budget) -> str:
    """Hash the settings that determine the design. Journalled runs that precede this study are its initial runs.

    Only JSON values enter the digest: a `repr` would depend on class names and library versions.
    """
    priors, loss, bias = problem.parameter_space, problem.loss, problem.bias
    outputs = problem.measurements.outputs
    arrays = [problem.measurements.x, loss.output_weights, loss.derivative_lengths]
    arrays += [
        array
        for output in outputs
        for array in (output.values, (output.noise.known_sd or np.nan) * output.noise.scale_factors)
    ]
    noise_priors = {name: prior.description for name, prior in problem.noise_priors.items()}
    noise_names = [noise_priors.get(output.name, output.noise.name) for output in outputs]
    return compute_digest(
        [
            [
                problem.parameter_space.argument_names,
                [prior.description for prior in priors.marginals.values()],
                _to_json_value(priors.fixed),
            ],
            [bias.kind, bias.kernel, _to_json_value(bias.lengthscale), _to_json_value(bias.sd)],
            [loss.description, noise_names],
            _to_json_value([budget.runs, budget.batch_size, len(budget.start or ())]),
            [_to_json_value(array) for array in arrays],
        ]
    )


def _to_json_value(numbers: Any) -> Any:
    if isinstance(numbers, Mapping):
        return {name: _to_json_value(value) for name, value in numbers.items()}
    return None if numbers is None else np.asarray(numbers, dtype=float).tolist()


def select_initial_batch(collector: RunCollector, budget: Budget) -> Batch | None:
    """Return the space-filling runs that precede the first emulator, or None if the existing runs suffice."""
    table = collector.build_table()
    batch_size = budget.get_initial_batch_size(collector.selector.dimension)
    if table is not None:
        min_size = budget.batch_size if _leaves_priors_uncovered(table, collector.problem) else 0
        batch_size = max(batch_size - len(table), min_size)
    batch_size = min(batch_size, collector.remaining_count) - int(collector.needs_check)
    return _select_space_filling_batch(collector, batch_size) if batch_size > 0 else None


def _leaves_priors_uncovered(table: RunTable, problem: Problem) -> bool:
    for name, prior in problem.parameter_space.marginals.items():
        low, high = prior.quantile(np.array([_MAX_UNCOVERED_PROBABILITY, 1 - _MAX_UNCOVERED_PROBABILITY]))
        if table.theta[name].min(initial=np.inf) > low or table.theta[name].max(initial=-np.inf) < high:
            return True
    return False


def _select_space_filling_batch(collector: RunCollector, batch_size: int) -> Batch:
    rng = np.random.default_rng([DESIGN_SEED, collector.run_count])
    return collector.selector.select_space_filling_runs(collector.build_table(), batch_size, rng)


def run_sequential_design(collector: RunCollector, budget: Budget, progress: Progress) -> DesignResult:
    """Execute batches through `collector` until `budget` is exhausted or the design converges."""
    _run_initial_design(collector, budget)
    pilot_estimate = None
    consecutive_failures = 0
    has_adaptive_batch = False
    while True:
        progress.set_status(f"Fitting the emulator to {collector.run_count} runs")
        rng = np.random.default_rng([DESIGN_SEED, collector.run_count])
        table = collector.build_table()
        assert table is not None
        batch_size = min(budget.batch_size, collector.remaining_count) or budget.batch_size
        proposal = collector.selector.select_variance_reducing_runs(
            table, batch_size, rng, pilot_estimate=pilot_estimate, update_pilot_estimate=True
        )
        batch, pilot_estimate = proposal.batch, proposal.pilot_estimate
        # Space-filling runs can all miss a narrow feature, so at least one adaptive batch is executed.
        is_converged = not batch.is_needed and (has_adaptive_batch or not collector.remaining_count)
        if is_converged or not collector.remaining_count or consecutive_failures >= _MAX_CONSECUTIVE_FAILURES:
            break
        previous_run_count = collector.run_count
        runs = collector.execute_batch(batch)
        has_adaptive_batch = True
        consecutive_failures = consecutive_failures + len(runs) if all(run.is_all_nan for run in runs) else 0
        if collector.run_count == previous_run_count:
            break
    trained, prepared = proposal.trained, proposal.posterior
    if collector.selector.planning_problem:
        trained = replace(trained, problem=trained.problem.replace_measure(collector.problem.loss.measure))
        prepared = trained.initialise_posterior(pilot_estimate, rng, progress)
    return DesignResult(trained, prepared, is_converged)


def _run_initial_design(collector: RunCollector, budget: Budget) -> None:
    """Execute space-filling batches until enough runs have succeeded to train an emulator."""
    batch = select_initial_batch(collector, budget)
    while True:
        if batch is not None:
            collector.execute_batch(batch)
        table = collector.build_table()
        assert table is not None
        successful_count = table.successful_count
        is_always_failing = not successful_count and len(table) >= OUTAGE_FAILURE_COUNT
        if collector.selector.can_train_emulator(table) or not collector.remaining_count or is_always_failing:
            break
        batch = _select_space_filling_batch(collector, min(budget.batch_size, collector.remaining_count))
    if successful_count < MIN_RUN_COUNT and collector.failures:
        raise SimulatorError(
            f"Only {successful_count} of {len(table)} runs of the simulator worked, which is too few. "
            f"The first to fail was at {describe_failure(collector.failures[0])}\n"
            "Correct the simulator, or narrow params to where it works. It is given all the inputs of a run at once."
        )
