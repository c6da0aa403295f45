"""A Python function as a simulator, isolated so that a crash or a hang fails only one run."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from orthocal.errors import InputError, SimulatorError
from orthocal.execution import output_limits
from orthocal.execution.base import Outcome, Request, Simulator, build_outcome, validate_timeout
from orthocal.execution.fingerprint import hash_function
from orthocal.execution.operating_system import describe_exit
from orthocal.execution.processes import CancellationToken, Process, RunCancelledError, read_log_tail
from orthocal.execution.worker import Function, call_function
from orthocal.utilities.serialization import serialize_with_user_modules

THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class FunctionSimulator(Simulator):
    """Runs `function(inputs, theta)` in worker processes if `is_isolated`, or else in the calling thread."""

    def __init__(self, function: Function, timeout: float | None, *, is_isolated: bool) -> None:
        self.timeout = validate_timeout(timeout)
        self._digest = hash_function(function)
        self._function: Function | None = function
        self._idle_workers: list[Worker] | None = []
        self.is_isolated = is_isolated or self.timeout is not None
        try:
            self._pickled = serialize_with_user_modules(function)
        except Exception as error:
            self._pickled = b""
            self._pickling_error_message = (
                f"The model cannot be sent to another process ({error}), which a timeout or a pool of "
                "processes needs. Create that object inside the function."
            )
            if self.timeout is not None:
                raise InputError(self._pickling_error_message) from error
            # What cannot be pickled, such as a loaded library or an open connection, is seldom thread-safe.
            self.is_isolated = False
            self.default_workers = 1

    def __getstate__(self) -> dict[str, Any]:
        self.validate_picklable()
        # Nothing closes a copy in an executor's process, so it keeps no workers.
        return {**vars(self), "_function": None, "_idle": None}

    def validate_picklable(self) -> None:
        if not self._pickled:
            raise InputError(self._pickling_error_message)

    def enable_isolation(self) -> None:
        self.is_isolated = bool(self._pickled)

    def fingerprint(self) -> str:
        return self._digest

    def evaluate(self, request: Request, cancellation_token: CancellationToken) -> Outcome:
        if not self.is_isolated:
            return call_function(self._function or pickle.loads(self._pickled), request)
        worker = self._pop_idle_worker() or Worker(self._pickled, cancellation_token)
        try:
            return worker.evaluate(request, cancellation_token, self.timeout)
        finally:
            if self._idle_workers is not None and worker.is_alive():
                self._idle_workers.append(worker)
            else:
                worker.close()

    def _pop_idle_worker(self) -> Worker | None:
        with contextlib.suppress(IndexError):
            while self._idle_workers:
                if (worker := self._idle_workers.pop()).is_alive():
                    return worker
                worker.close()
        return None

    def close(self) -> None:
        for worker in self._idle_workers or ():
            worker.process.stop()
        while self._idle_workers:
            self._idle_workers.pop().close()


class Worker:
    """One Python process that has loaded the function and runs it on request."""

    def __init__(self, pickled: bytes, cancellation_token: CancellationToken) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        # Parallel runs already occupy every core, so BLAS threads would oversubscribe them.
        environment = {**dict.fromkeys(THREAD_COUNT_VARIABLES, "1"), **os.environ}
        entry_code = (
            "import sys; sys.path.append(sys.argv[1]); "
            "from orthocal.execution.worker import serve_requests; serve_requests()"
        )
        argv = [sys.executable, "-u", "-P", "-c", entry_code, str(Path(__file__).parents[2])]
        self.process = Process(
            argv, stdin="-", stdout=subprocess.PIPE, stderr=self._log, environment=environment
        )
        try:
            with cancellation_token.register_run(self.process.stop, None):
                self._exchange_message((sys.path, sys.argv, pickled))
        except EOFError, OSError, pickle.UnpicklingError:
            status = self.process.wait()
            reason = read_log_tail(self._log)
            self.close()
            if cancellation_token.is_cancelled:
                raise RunCancelledError from None
            raise SimulatorError(
                f"A worker process {describe_exit(status)} while loading the model. To run the model in "
                f"this process, pass executor=concurrent.futures.ThreadPoolExecutor(1).\n{reason}"
            ) from None

    def _exchange_message(self, message: object) -> Any:
        supervisor = self.process.supervisor
        assert supervisor.stdin is not None
        assert supervisor.stdout is not None
        pickle.dump(message, supervisor.stdin)
        supervisor.stdin.flush()
        return pickle.load(supervisor.stdout)

    def evaluate(
        self, request: Request, cancellation_token: CancellationToken, timeout: float | None
    ) -> Outcome:
        self._log.truncate(0)
        limits = [
            output_limits.SizeLimit("its printed output", self._log.fileno(), output_limits.MAX_LOG_BYTES)
        ]
        try:
            with (
                cancellation_token.register_run(self.process.stop, timeout) as expired,
                output_limits.enforce_size_limits(limits, self.process.stop),
            ):
                outcome: Outcome = self._exchange_message(request)
        except EOFError, OSError, pickle.UnpicklingError:
            status = self.process.wait()
            if expired.is_set():
                return build_outcome(
                    request,
                    None,
                    f"timed out after {timeout:g} s",
                    stderr=read_log_tail(self._log),
                    timed_out_after=timeout,
                )
            cause = output_limits.describe_exceeded_limit(limits) or f"its process {describe_exit(status)}"
            return build_outcome(request, None, cause, stderr=read_log_tail(self._log))
        # A worker that is being stopped must not be reused.
        if expired.is_set() or output_limits.describe_exceeded_limit(limits):
            self.process.stop()
            self.process.wait()
        if outcome.failure and (log_tail := read_log_tail(self._log)):
            return replace(outcome, failure=f"{outcome.failure}\nstderr:\n{log_tail}")
        return outcome

    def is_alive(self) -> bool:
        return self.process.supervisor.poll() is None

    def close(self) -> None:
        self.process.stop()
        self.process.wait()
        self._log.close()
