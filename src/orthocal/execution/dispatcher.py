"""Submission of runs to local workers, an executor or a Dask cluster, with retries after a worker dies."""

import os
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

from orthocal.errors import InputError, SimulatorError
from orthocal.execution.base import Outcome, Request, Simulator, build_outcome
from orthocal.execution.dask_executor import DaskExecutor
from orthocal.execution.processes import CancellationToken, RunCancelledError
from orthocal.execution.python_function import FunctionSimulator

ResultCallback = Callable[[Outcome | BaseException], None]


def to_executor(executor: Any) -> Executor | None:
    """Return the user's executor or Dask client as a `concurrent.futures.Executor`, or None."""
    if hasattr(executor, "get_executor"):
        return DaskExecutor(executor)
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(
            f"executor must be a concurrent.futures.Executor or a Dask client; got {executor!r}. For a "
            "number of local processes, use oc.Budget(runs, workers=...)."
        )
    return cast(Executor | None, executor)


def _evaluate_request(
    simulator: Simulator, request: Request, cancellation_token: CancellationToken, *, isolate: bool
) -> Outcome:
    if cancellation_token.is_cancelled:
        raise RunCancelledError
    if isolate and isinstance(simulator, FunctionSimulator):
        simulator.enable_isolation()
    start_time = time.perf_counter()
    outcome = simulator.evaluate(request, cancellation_token)
    if cancellation_token.is_cancelled and outcome.failure:
        raise RunCancelledError
    return replace(outcome, seconds=time.perf_counter() - start_time)


class Dispatcher:
    """Submits runs and passes each result to a callback, on the thread that completes its future.

    A local run is a subprocess or an HTTP request, so one thread waits for each.
    """

    def __init__(self, simulator: Simulator, executor: Any, workers: int | None) -> None:
        if workers is not None and (
            isinstance(workers, bool) or not isinstance(workers, Integral) or workers < 1
        ):
            raise InputError(f"workers must be a whole number of at least 1; got {workers!r}.")
        self._simulator = simulator
        self.workers = int(workers or simulator.default_workers or os.process_cpu_count() or 1)
        self._executor = to_executor(executor)
        if hasattr(executor, "nthreads"):
            self.workers = sum(executor.nthreads().values()) or self.workers
        else:
            self.workers = getattr(executor, "_max_workers", self.workers)
        if isinstance(simulator, FunctionSimulator) and not isinstance(executor, ThreadPoolExecutor | None):
            simulator.validate_picklable()
        self._local_pool = ThreadPoolExecutor(self.workers, thread_name_prefix="orthocal-run")
        self._pending_futures: set[Future[Outcome]] = set()
        self.cancellation_token = CancellationToken()

    def submit_request(self, request: Request, on_result: ResultCallback, *, is_retry: bool = False) -> None:
        executor = self._executor or self._local_pool
        try:
            future = executor.submit(
                _evaluate_request, self._simulator, request, self.cancellation_token, isolate=is_retry
            )
        except Exception as error:
            self._handle_error(request, on_result, error, is_retry=is_retry)
            return
        self._pending_futures.add(future)
        future.add_done_callback(
            lambda _: self._handle_completion(future, request, on_result, is_retry=is_retry)
        )

    def _handle_completion(
        self, future: Future[Outcome], request: Request, on_result: ResultCallback, *, is_retry: bool
    ) -> None:
        self._pending_futures.discard(future)
        error = CancelledError() if future.cancelled() else future.exception()
        if error is None:
            on_result(future.result())
        else:
            self._handle_error(request, on_result, error, is_retry=is_retry)

    def _handle_error(
        self, request: Request, on_result: ResultCallback, error: BaseException, *, is_retry: bool
    ) -> None:
        """Report `error`, or retry in an isolated process, since a worker's death also fails its other runs."""
        worker_died = type(error).__name__ == "KilledWorker"
        if self.cancellation_token.is_cancelled:
            on_result(RunCancelledError())
        elif isinstance(error, BrokenProcessPool):
            # A broken process pool never recovers. It was local, so local workers can replace it.
            self._executor = None
            self.submit_request(request, on_result, is_retry=True)
        elif worker_died and not is_retry:
            self.submit_request(request, on_result, is_retry=True)
        elif worker_died:
            on_result(build_outcome(request, None, "its Dask worker died each time that it was tried"))
        elif isinstance(error, InputError | SimulatorError) or not isinstance(error, Exception):
            on_result(error)
        else:
            summary = "The executor broke" if isinstance(error, BrokenExecutor) else "A run could not be made"
            simulator_error = SimulatorError(
                f"{summary} ({type(error).__name__}: {error}). Fix the cause and give the same command "
                "again: journalled runs are not repeated."
            )
            simulator_error.__cause__ = error
            on_result(simulator_error)

    def cancel_runs(self) -> None:
        """Cancel the queued runs, and stop those in progress in this process."""
        self.cancellation_token.cancel_runs()
        for future in self._pending_futures.copy():
            future.cancel()

    def close(self) -> None:
        self.cancel_runs()
        self._local_pool.shutdown()
        self._simulator.close()
