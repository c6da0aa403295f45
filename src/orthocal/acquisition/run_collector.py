"""Execution, counting and tabulation of the runs of one calibration on a budget."""

from collections.abc import Iterable, Sequence

import numpy as np

from orthocal.acquisition.batch_selection import Batch, BatchSelector
from orthocal.acquisition.budget import Budget
from orthocal.acquisition.grids import (
    build_planning_problem,
    require_consistent_runs,
    require_valid_outputs,
    select_check_points,
    select_grid,
)
from orthocal.emulation.axes import Columns
from orthocal.emulation.emulators.multi_output import MAX_RUN_COUNT, MIN_RUN_COUNT
from orthocal.emulation.record import FailedRun
from orthocal.emulation.runs.matching import match_runs
from orthocal.emulation.runs.table import RunTable, concatenate_columns
from orthocal.emulation.training import require_distinct_drivers, require_few_inputs
from orthocal.errors import InputError
from orthocal.execution.runner import Run, Runner
from orthocal.problem import Problem
from orthocal.utilities.arrays import FloatArray, find_unique_rows
from orthocal.utilities.progress import Progress

_RunKey = tuple[tuple[object, ...], ...]


class RunCollector:
    """Accumulates runs, beginning with `budget.start` and the journalled runs of earlier calibrations."""

    def __init__(self, runner: Runner, problem: Problem, budget: Budget, progress: Progress) -> None:
        self._runner, self._budget, self._progress = runner, budget, progress
        self.problem, self._input_space = problem, problem.measurements.input_space
        self.per_input = runner.per_input and bool(self._input_space.names)
        self._start = (
            None
            if budget.start is None
            else match_runs(budget.start, problem).add_fixed_parameters(problem.parameter_space.fixed)
        )
        self._grid: FloatArray | None = None
        self.selector = self._set_up_rows() if self.per_input else self._set_up_curves()
        if len(self._start or ()) + budget.runs > MAX_RUN_COUNT:
            raise InputError(
                f"The budget and its `start` come to {len(self._start or ()) + budget.runs:,} runs, and the "
                f"emulator takes at most {MAX_RUN_COUNT:,}. Use fewer."
            )
        self._inputs = None if self._grid is None else self._input_space.decode_columns(self._grid)
        self._runs = self._select_usable_runs(runner.list_earlier_runs(self._inputs))
        self._check_count = 0
        self._check_points = select_check_points(problem.measurements, self._grid, self._start is not None)
        self._check_known_runs()

    def _set_up_rows(self) -> BatchSelector:
        if self._input_space.drivers:
            raise InputError("A model with drivers needs all the rows at once. Use per_input=False.")
        self.problem = self.problem.replace_measure(self.problem.loss.measure)
        self._start = None if self._start is None else self._start.to_scattered()
        require_few_inputs(self.problem, len(self._start or ()) + self._budget.runs)
        return BatchSelector(self.problem, per_input=True)

    def _set_up_curves(self) -> BatchSelector:
        planning_problem = None
        problem, space, start = self.problem, self._input_space, self._start
        require_distinct_drivers(problem)
        if start is not None and not start.has_curves:
            raise InputError(
                "The simulator gives a curve for each θ, so the budget's `start` must be curves on one grid too."
            )
        self._start = None if start is None else start.sort_grid()
        if space.drivers or not space.names:
            self._grid = problem.measurements.points
        elif not self._runner.takes_inputs(problem.parameter_space.argument_names, space.names):
            self._grid = problem.measurements.x
        elif self._start is not None:
            self._grid = space.encode_inputs(self._start.inputs, "The grid of the budget's start")
        else:
            self.problem, self._grid = select_grid(problem)
            planning_problem = build_planning_problem(self.problem)
        if self._start is not None and space.names:
            grid_points, start_points = (
                find_unique_rows(self._grid)[0],
                space.encode_inputs(self._start.inputs, "The budget's start"),
            )
            tolerance = 1e-5 * np.ptp(grid_points, axis=0)
            if (
                grid_points.shape != start_points.shape
                or (np.abs(grid_points - start_points) > tolerance).any()
            ):
                raise InputError(
                    "The simulator answers for the measured rows, so the curves in the budget's `start` must be "
                    "at exactly those inputs."
                )
        return BatchSelector(self.problem, per_input=False, planning_problem=planning_problem)

    @property
    def run_count(self) -> int:
        return len(self._runs) + self._check_count

    @property
    def remaining_count(self) -> int:
        return max(self._budget.runs - self.run_count, 0)

    @property
    def needs_check(self) -> bool:
        """Whether one run must test that the simulator's values do not depend on the other rows."""
        return self._check_points is not None and not self._check_count and self._budget.runs > MIN_RUN_COUNT

    @property
    def failures(self) -> tuple[FailedRun, ...]:
        names = self.problem.parameter_space.names
        return tuple(
            FailedRun({name: run.theta[name] for name in names}, reason)
            for run in self._runs.values()
            if (reason := run.failure or self._describe_domain_failure(run))
        )

    def _describe_domain_failure(self, run: Run) -> str:
        """Return a sentence if the transform of an output of `run` has no finite value, or ""."""
        for name, transform in self.problem.measurements.transforms.items():
            if not np.isfinite(transform.apply_to(run.outputs[name])).any():
                return f"No value of {name} is {transform.domain_description}, as transform='{transform}' requires."
        return ""

    def build_table(self) -> RunTable | None:
        """Return all runs so far, including failed ones, or None if there are none."""
        runs = list(self._runs.values())
        if not runs:
            return self._start
        theta = {
            name: np.array([run.theta[name] for run in runs], dtype=float)
            for name in self.problem.parameter_space.argument_names
        }
        if self._inputs is None:
            table = RunTable(
                concatenate_columns(*(run.inputs for run in runs)),
                theta,
                concatenate_columns(*(run.outputs for run in runs)),
            )
        else:
            curves = {name: np.array([run.outputs[name] for run in runs]) for name in runs[0].outputs}
            table = RunTable(self._inputs, theta, curves).sort_grid()
        # The journal keeps the simulator's own values, so its runs serve every transform.
        table = table.apply_transforms(self.problem.measurements.transforms)
        return table if self._start is None else table.concatenate_with(self._start)

    def build_requests(self, batch: Batch) -> list[tuple[Columns, dict[str, float]]]:
        """Return the inputs and parameters of each run in `batch`, by name."""
        return [
            (
                self._input_space.decode_columns(point[None]) if self._inputs is None else self._inputs,
                self.problem.parameter_space.get_model_arguments(theta),
            )
            for point, theta in zip(batch.points, batch.theta, strict=True)
        ]

    def execute_batch(self, batch: Batch) -> list[Run]:
        """Execute `batch` and return its runs, unless the journal holds other unused runs, which replace it.

        That happens when a resumed calibration selects different runs, as it may on another machine.
        """
        requests = self.build_requests(batch)
        keys = {self._build_key(inputs, theta) for inputs, theta in requests}
        journalled = self._select_usable_runs(self._runner.list_finished_runs(self._inputs))
        unrequested_runs = {
            key: run for key, run in journalled.items() if key not in self._runs and key not in keys
        }
        if unrequested_runs and not keys <= journalled.keys():
            self._runs |= unrequested_runs
            self._check_known_runs()
            return list(unrequested_runs.values())
        runs = (
            self._execute_with_check(requests, batch.central_index)
            if self.needs_check
            else self._execute_requests(requests)
        )
        self._runs |= {self._build_key(run.inputs, run.theta): run for run in runs}
        return runs

    def _execute_requests(self, requests: Sequence[tuple[Columns, dict[str, float]]]) -> list[Run]:
        finished: list[Run] = []

        def report_progress(run: Run | None = None) -> None:
            finished.extend([run] if run else [])
            finished_count = self.run_count + len(finished)
            self._progress.set_status(
                f"Running the simulator: {finished_count} of at most {self._budget.runs} runs done"
            )

        report_progress()
        runs = self._runner.run_requests(requests, report_progress)
        require_valid_outputs(runs)
        return runs

    @property
    def _check_inputs(self) -> Columns:
        assert self._check_points is not None
        return self._input_space.decode_columns(self._check_points)

    def _execute_with_check(
        self, requests: list[tuple[Columns, dict[str, float]]], central_index: int
    ) -> list[Run]:
        check_run, *runs = self._execute_requests(
            [(self._check_inputs, requests[central_index][1]), *requests]
        )
        self._verify_check_run(check_run, runs[central_index], runs)
        return runs

    def _check_known_runs(self) -> None:
        """Check journalled runs, which their calibration may have rejected. The check run is usually journalled too."""
        if self.needs_check and self._runs:
            checked = (
                self._select_usable_runs(self._runner.list_finished_runs(self._check_inputs)).keys()
                & self._runs.keys()
            )
            run = (
                self._runs[min(checked)]
                if checked
                else min(self._runs.values(), key=lambda run: run.is_all_nan)
            )
            self._verify_check_run(
                self._execute_requests([(self._check_inputs, run.theta)])[0], run, self._runs.values()
            )

    def _verify_check_run(self, check_run: Run, grid_run: Run, runs: Iterable[Run]) -> None:
        assert self._grid is not None
        assert self._check_points is not None
        measurements = self.problem.measurements
        require_consistent_runs(measurements, self._grid, self._check_points, check_run, grid_run, runs)
        self._check_count = 1

    def _build_key(self, inputs: Columns, theta: dict[str, float]) -> _RunKey:
        input_values = tuple(column[0].item() for column in inputs.values()) if self._inputs is None else ()
        return input_values, tuple(theta[name] for name in self.problem.parameter_space.argument_names)

    def _select_usable_runs(self, runs: Sequence[Run]) -> dict[_RunKey, Run]:
        """Return the `runs` with this problem's names and fixed values that are not far outside the priors."""
        priors = self.problem.parameter_space
        transform = priors.transform
        low, high = transform.bounds + np.array([[-1], [1]])

        def is_usable(run: Run) -> bool:
            if (
                set(run.theta) != set(self.problem.parameter_space.argument_names)
                or tuple(run.inputs) != self._input_space.names
            ):
                return False
            point = transform.to_standardised(np.array([run.theta[name] for name in priors.names]))
            has_fixed_values = all(run.theta[name] == value for name, value in priors.fixed.items())
            return has_fixed_values and bool(((point >= low) & (point <= high)).all())

        return {self._build_key(run.inputs, run.theta): run for run in runs if is_usable(run)}
