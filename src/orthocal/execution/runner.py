"""Parallel batches of simulator runs, journalled so that no finished run is lost or repeated."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np

from orthocal.errors import InputError, SimulatorError
from orthocal.execution.base import Inputs, Outcome, Request, Simulator, count_rows, validate_version
from orthocal.execution.dispatcher import Dispatcher
from orthocal.execution.journal.file import (
    Journal,
    combine_keys,
    compute_digest,
    compute_inputs_key,
    compute_run_key,
)
from orthocal.execution.journal.status import JournalStatus
from orthocal.execution.journal.store import RunStore
from orthocal.execution.journal.verification import RequestSchema
from orthocal.execution.operating_system import POLL_SECONDS
from orthocal.execution.processes import RunCancelledError
from orthocal.execution.python_function import FunctionSimulator
from orthocal.execution.run_guard import RunGuard, SharedFileError
from orthocal.execution.worker import Function
from orthocal.utilities.arrays import FloatArray

DEFAULT_JOURNAL = "orthocal-runs.jsonl"
# A batch with this many failures and no success indicates an outage (a licence or a library), not a bad θ.
OUTAGE_FAILURE_COUNT = 3
PROBE_KEY = "probe"


class _StaleRunsError(Exception):
    """Deferred verification found that runs already served belong to another version of the simulator."""


@dataclass(frozen=True)
class Run:
    """One θ at some inputs. `failure` says why any output is NaN; `reused` runs came from the journal."""

    inputs: Inputs
    theta: dict[str, float]
    outputs: dict[str, FloatArray]
    failure: str | None = None
    seconds: float = 0.0
    reused: bool = False

    @property
    def is_all_nan(self) -> bool:
        return all(np.isnan(values).all() for values in self.outputs.values())


class Runner:
    """Runs a simulator in parallel and journals each run as it ends. Use it in a `with` block.

    `simulator` is a Command, a UMBridge or a function `(inputs, theta) -> outputs`, which `timeout` limits.
    `study` labels the runs made here, so that `list_earlier_runs` can exclude them. Journalled runs are
    served only after one that matches `schema` has been reproduced, or under an unchanged `version`.
    `convert_inputs` is applied to what the simulator receives, and not to what is journalled.
    """

    def __init__(
        self,
        simulator: Simulator | Function,
        outputs: Sequence[str] = ("y",),
        executor: Any = None,
        workers: int | None = None,
        journal: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        *,
        study: str | None = None,
        version: str | None = None,
        schema: RequestSchema | None = None,
        convert_inputs: Callable[[Inputs], Inputs] = dict,
    ) -> None:
        if isinstance(simulator, Simulator):
            self._simulator = simulator.copy_for_calibration(timeout)
        else:
            self._simulator = FunctionSimulator(simulator, timeout, is_isolated=executor is None)
        self._outputs = tuple(outputs)
        self._study = study
        self._convert_inputs = convert_inputs
        version = _resolve_version(self._simulator.version, version)
        self._dispatcher = Dispatcher(self._simulator, executor, workers)
        self.per_input = self._simulator.per_input
        self.workers = self._dispatcher.workers
        self.start_count = 0
        fingerprint = compute_digest([self._simulator.fingerprint(), self._outputs])
        self._guard = RunGuard(self._simulator, watches_opened_files=version is None)
        self._lock = threading.Lock()
        self._is_verification_deferred = False
        opened_journal = None if journal is None else Journal(journal, fingerprint, self._outputs)
        self._store = RunStore(opened_journal, version, study, schema, self._repeat_request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._dispatcher.close()
        self._store.close()

    @property
    def journal_status(self) -> JournalStatus | None:
        """None without a journal, or before it is verified."""
        return self._store.status

    def call_with_deferred_verification[T](self, action: Callable[[], T]) -> T:
        """Call `action`, serving it unverified runs until the repeat can run alongside its first new batch.

        If those runs prove stale, the result is discarded and `action` is called again.
        """
        if self.workers == 1 or self._store.get_probe_request() is None:
            return action()
        self._is_verification_deferred = True
        try:
            result = action()
            if self._store.verify_runs():
                return result
        except _StaleRunsError:
            pass
        except InputError, SimulatorError:
            # Stale runs may have caused the error.
            if self._dispatcher.cancellation_token.is_cancelled or self._store.verify_runs():
                raise
        finally:
            self._is_verification_deferred = False
        return action()

    def count_starts(self, inputs: Inputs) -> int:
        """Return the number of simulator starts for one θ at `inputs`."""
        return count_rows(inputs) if self.per_input else 1

    def takes_inputs(self, parameters: Sequence[str], inputs: Sequence[str]) -> bool:
        """Return False if the simulator never receives the inputs, and so covers only the measured rows."""
        return self._simulator.takes_inputs(parameters, inputs)

    def run(
        self,
        inputs: Inputs,
        thetas: Iterable[Mapping[str, float]],
        on_finish: Callable[[Run], object] | None = None,
    ) -> list[Run]:
        """Return one run at `inputs` for each of `thetas`, in order. `on_finish` receives each as it ends."""
        return self.run_requests([(inputs, theta) for theta in thetas], on_finish)

    def run_requests(
        self,
        points: Iterable[tuple[Inputs, Mapping[str, float]]],
        on_finish: Callable[[Run], object] | None = None,
    ) -> list[Run]:
        """Return one run for each (inputs, θ) in `points`, in order. `on_finish` receives each as it ends."""
        full_requests = [self._build_request(inputs, theta) for inputs, theta in points]
        parts = [
            [(compute_run_key(part), part) for part in self._split_request(request)]
            for request in full_requests
        ]
        requests = {key: part for group in parts for key, part in group}
        for request in {
            (part.row_count, *part.inputs, *part.theta): part for part in requests.values()
        }.values():
            self._simulator.validate_request(request)
        self._verify_unless_deferred()
        missing_requests = {
            key: request for key, request in requests.items() if self._find_outcome(key) is None
        }
        pending_keys = [{key for key, _ in group if key in missing_requests} for group in parts]
        indices_by_key: dict[str, list[int]] = {}
        runs: dict[int, Run] = {}

        def finish_run(index: int) -> None:
            keys = [key for key, _ in parts[index]]
            runs[index] = self._build_run(
                full_requests[index], keys, reused=not any(key in missing_requests for key in keys)
            )
            if on_finish:
                on_finish(runs[index])

        def handle_arrival(key: str) -> None:
            for index in indices_by_key[key]:
                pending_keys[index].remove(key)
                if not pending_keys[index]:
                    finish_run(index)

        for index, keys in enumerate(pending_keys):
            for key in keys:
                indices_by_key.setdefault(key, []).append(index)
            if not keys:
                finish_run(index)
        if missing_requests:
            self._run_batch(missing_requests, list(requests), handle_arrival)
        return [runs[index] for index in range(len(full_requests))]

    def list_finished_runs(self, inputs: Inputs | None = None) -> list[Run]:
        """Return the finished runs, including failures, at `inputs` (any if None), sorted by θ."""
        self._verify_unless_deferred()
        return self._collect_runs(self._store.entries, inputs)

    def list_earlier_runs(self, inputs: Inputs | None = None) -> list[Run]:
        """Return the finished runs that precede this study's first, which are the same on every resume."""
        self._verify_unless_deferred()
        journalled = self._store.initial_entries
        first_line = min(
            (entry.line for entry in journalled.values() if entry.study == self._study), default=np.inf
        )
        return self._collect_runs(
            [key for key, entry in journalled.items() if entry.line < first_line], inputs
        )

    def _collect_runs(self, keys: Iterable[str], inputs: Inputs | None) -> list[Run]:
        requests_by_key = {key: self._store.entries[key].request for key in keys if self._find_outcome(key)}
        sorted_keys = sorted(requests_by_key, key=lambda key: (list(requests_by_key[key].theta.items()), key))
        if inputs is None:
            return [self._build_run(requests_by_key[key], [key], reused=True) for key in sorted_keys]
        runs = []
        input_keys = [
            compute_inputs_key(part.inputs) for part in self._split_request(self._build_request(inputs, {}))
        ]
        for theta in dict.fromkeys(tuple(requests_by_key[key].theta.items()) for key in sorted_keys):
            request = self._build_request(inputs, dict(theta))
            parts = [combine_keys(input_key, request.theta) for input_key in input_keys]
            if all(key in requests_by_key for key in parts):
                runs.append(self._build_run(request, parts, reused=True))
        return runs

    def _build_request(self, inputs: Inputs, theta: Mapping[str, float]) -> Request:
        columns = {name: np.asarray(column) for name, column in inputs.items()}
        columns = {
            name: value if value.dtype.kind in "biuf" else value.astype(str)
            for name, value in columns.items()
        }
        return Request(
            columns, {name: _convert_scalar(value) for name, value in theta.items()}, self._outputs
        )

    def _split_request(self, request: Request) -> list[Request]:
        if not self.per_input:
            return [request]
        rows = (
            {name: value[row : row + 1] for name, value in request.inputs.items()}
            for row in range(request.row_count)
        )
        return [replace(request, inputs=row) for row in rows]

    def _build_run(self, request: Request, keys: list[str], *, reused: bool) -> Run:
        outcomes = [self._store.entries[key].outcome for key in keys]
        outputs = {name: np.concatenate([part.outputs[name] for part in outcomes]) for name in self._outputs}
        failed_rows = [row for row, outcome in enumerate(outcomes) if outcome.failure]
        failure = outcomes[failed_rows[0]].failure if failed_rows else None
        if failed_rows and self.per_input and request.inputs:
            location = ", ".join(
                f"{name} = {column[failed_rows[0]]}" for name, column in request.inputs.items()
            )
            if len(failed_rows) > 1:
                location += f" (and {len(failed_rows) - 1} more)"
            failure = f"at {location}: {failure}"
        seconds = sum(outcome.seconds for outcome in outcomes)
        return Run(request.inputs, dict(request.theta), outputs, failure, seconds, reused)

    def _find_outcome(self, key: str) -> Outcome | None:
        if (entry := self._store.entries.get(key)) is None:
            return None
        previous_timeout = entry.outcome.timed_out_after
        is_timeout_extended = previous_timeout is not None and previous_timeout < (
            self._simulator.timeout or np.inf
        )
        return None if is_timeout_extended else entry.outcome

    def _verify_unless_deferred(self) -> None:
        if not self._is_verification_deferred:
            self._store.verify_runs()

    def _require_valid_runs(self) -> None:
        if not self._store.verify_runs():
            raise _StaleRunsError

    def _run_batch(
        self, missing_requests: dict[str, Request], keys: list[str], on_arrival: Callable[[str], None]
    ) -> None:
        """Run `missing_requests`, a subset of the batch `keys`, and complete any deferred verification."""
        # Without an idle worker the probe saves no time, and stale runs would misdirect the batch.
        probe = self._store.get_probe_request() if len(missing_requests) % self.workers else None
        if probe is None:
            self._require_valid_runs()
        requests = {PROBE_KEY: probe} if probe else {}
        for key, request in missing_requests.items():
            if outcome := self._store.find_repeat(key):
                self._store.add_run(key, request, outcome)
                on_arrival(key)
            else:
                requests[key] = request

        def handle_outcome(key: str, outcome: Outcome) -> None:
            if key == PROBE_KEY:
                self._store.add_probe_outcome(outcome)
            else:
                on_arrival(key)

        try:
            self._execute_requests(requests, handle_outcome)
        finally:
            self._void_outage(keys)
        self._require_valid_runs()

    def _repeat_request(self, request: Request) -> Outcome:
        try:
            self._simulator.validate_request(request)
        except InputError as error:  # The journalled request was made for another configuration.
            return Outcome(request.build_nan_outputs(), f"is refused: {error}")
        outcomes: dict[str, Outcome] = {}
        self._execute_requests({PROBE_KEY: request}, outcomes.__setitem__)
        return outcomes[PROBE_KEY]

    def _execute_requests(
        self, requests: Mapping[str, Request], on_outcome: Callable[[str, Outcome], None]
    ) -> None:
        arrivals: queue.SimpleQueue[tuple[str, Outcome | BaseException]] = queue.SimpleQueue()

        def receive_result(key: str, result: Outcome | BaseException) -> None:
            # This is the executor's thread, which Ctrl-C does not interrupt halfway through a record.
            try:
                if isinstance(result, Outcome):
                    result = self._record_outcome(key, requests[key], result)
                arrivals.put((key, result))
            except Exception as error:
                arrivals.put((key, error))
                self._dispatcher.cancel_runs()

        try:
            for key, request in requests.items():
                self.start_count += 1
                converted = replace(request, inputs=self._convert_inputs(request.inputs))
                self._dispatcher.submit_request(converted, partial(receive_result, key))
            for _ in requests:
                key, result = _wait_for_item(arrivals)
                if isinstance(result, RunCancelledError):
                    raise SimulatorError("The runs were stopped before this batch was finished.")
                if isinstance(result, BaseException):
                    raise result
                on_outcome(key, result)
        except BaseException:
            self._dispatcher.cancel_runs()
            raise

    def _record_outcome(self, key: str, request: Request, outcome: Outcome) -> Outcome:
        with self._lock:
            try:
                outcome = self._guard.validate_outcome(key, outcome)
            except SharedFileError as error:
                self._store.void_runs(error.run_keys)
                raise
            if key != PROBE_KEY:
                self._store.add_run(key, request, outcome)
        return outcome

    def _void_outage(self, keys: list[str]) -> None:
        """Void a batch in which every run failed, so that the next calibration retries it."""
        with self._lock:
            entries = self._store.entries
            finished_keys = [key for key in keys if key in entries]
            if not finished_keys or any(entries[key].outcome.has_values for key in finished_keys):
                return
            if len(finished_keys) >= OUTAGE_FAILURE_COUNT or not any(
                entry.outcome.has_values for entry in entries.values()
            ):
                self._store.void_runs(finished_keys)


def _resolve_version(simulator_version: object, budget_version: object) -> str | None:
    versions = {validate_version(simulator_version), validate_version(budget_version)} - {None}
    if len(versions) > 1:
        raise InputError(
            f"The model has version={simulator_version!r}, but the budget has version={budget_version!r}. "
            "Give only one."
        )
    return next(iter(versions), None)


def _convert_scalar(value: float) -> float:
    """Return a built-in number. Integers stay integers, since a simulator may use them as counts."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return int(value) if isinstance(value, Integral) else float(value)


def _wait_for_item[T](items: queue.SimpleQueue[T]) -> T:
    # On Windows, Ctrl-C does not interrupt a wait that has no timeout.
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=POLL_SECONDS)
