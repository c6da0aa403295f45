"""A slow simulator, calibrated through an emulator of runs that orthocal selects within a budget."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np

from orthocal.acquisition.budget import Budget
from orthocal.acquisition.run_collector import RunCollector
from orthocal.acquisition.sequential_design import (
    DesignResult,
    open_runner,
    run_sequential_design,
    select_initial_batch,
)
from orthocal.emulation.record import BudgetUsage
from orthocal.errors import SimulatorError
from orthocal.model_sources.base import ModelSource, PreparedModel
from orthocal.model_sources.emulator import PreparedEmulator, RunHistory
from orthocal.problem import Problem
from orthocal.utilities.formatting import format_duration
from orthocal.utilities.progress import Progress


@dataclass(frozen=True)
class BudgetSource(ModelSource):
    """Runs `simulator` (a program, server, function or formula) in a sequential design."""

    simulator: Any
    problem: Problem
    budget: Budget
    executor: Any = None

    @override
    def prepare_model(self, seed: int, rng: np.random.Generator, progress: Progress) -> PreparedModel:
        runner, description = open_runner(self.simulator, self.problem, self.budget, self.executor)

        def run_design() -> tuple[RunCollector, DesignResult]:
            collector = RunCollector(runner, self.problem, self.budget, progress)
            return collector, run_sequential_design(collector, self.budget, progress)

        with runner:
            collector, result = runner.call_with_deferred_verification(run_design)
        usage = BudgetUsage(self.budget.runs, collector.run_count, result.is_converged)
        history = RunHistory(description, collector.failures, usage, runner.journal_status)
        return PreparedEmulator.from_posterior(result.posterior, result.trained, history)

    @override
    def describe_cost(self, ess: int) -> list[str]:
        """Make the calibration's first run, which the journal keeps for it."""
        runner, _ = open_runner(self.simulator, self.problem, self.budget, self.executor)
        with runner:
            collector = RunCollector(runner, self.problem, self.budget, Progress())
            if (batch := select_initial_batch(collector, self.budget)) is None:
                return [
                    f"The {len(collector.build_table() or ()):,} runs made so far are enough to start from."
                ]
            (run,) = runner.run_requests([collector.build_requests(batch)[batch.central_index]])
        if run.is_all_nan:
            raise SimulatorError(f"The simulator failed at {run.theta}: {run.failure}")
        concurrency = min(runner.workers, self.budget.batch_size)
        duration = format_duration(run.seconds * -(-collector.remaining_count // concurrency))
        return [
            f"One run took {run.seconds:.3g} s. The {collector.remaining_count:,} runs left in the budget, "
            f"{concurrency} at a time, would take at most about {duration}."
        ]
