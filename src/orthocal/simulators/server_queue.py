"""Timeouts for a server that cannot cancel an evaluation.

Such a server goes on computing after the client's timeout, and later requests may be queued behind that work.
Time in the queue must not count against them. So a timed-out request stays connected, and the timeout of a
later one starts only when the server is known to have a free worker: when it has responded to the timed-out
request, or to any request sent after that timeout.
"""

import threading
import time
from collections.abc import Callable

from orthocal.errors import SimulatorError
from orthocal.execution.operating_system import POLL_SECONDS
from orthocal.execution.processes import CancellationToken, RunCancelledError
from orthocal.simulators.http_client import HttpRequest

# A server that sends no response for this many timeouts, and at least this long, is reported as blocked.
MAX_BLOCKED_TIMEOUTS = 10
MIN_BLOCKED_SECONDS = 600.0


class ServerQueue:
    """The client's view of one server's queue, shared by the threads that send requests to it."""

    def __init__(self, url: str, is_shared: bool = True) -> None:
        self._url, self._is_shared = url, is_shared
        self._lock = threading.Lock()
        self._expiry_times: dict[HttpRequest, float] = {}
        self._active_requests: set[HttpRequest] = set()
        # The start time of the newest request that has received a response.
        self._answered_start_time = float("-inf")

    def __reduce__(self) -> tuple[Callable[..., ServerQueue], tuple[str, bool]]:
        # An executor's process gets a new copy for each run, which cannot inform the next run of a timeout.
        return ServerQueue, (self._url, False)

    def wait_for_response(
        self, request: HttpRequest, timeout: float | None, cancellation_token: CancellationToken
    ) -> None:
        """Return when `request` has finished, or raise TimeoutError after `timeout` seconds of evaluation."""
        with self._lock:
            self._active_requests.add(request)
        try:
            self._poll_request(request, timeout, cancellation_token)
            with self._lock:
                self._answered_start_time = max(self._answered_start_time, request.start_time)
        finally:
            with self._lock:
                self._active_requests.remove(request)

    def _poll_request(
        self, request: HttpRequest, timeout: float | None, cancellation_token: CancellationToken
    ) -> None:
        timer_start = request.start_time
        while not request.finished.wait(POLL_SECONDS):
            if cancellation_token.is_cancelled:
                request.abort()
                raise RunCancelledError
            if timeout is None:
                continue
            if self._may_be_queued(request):
                timer_start = time.perf_counter()
                self._check_blocked_time(request, timeout)
            elif time.perf_counter() - timer_start > timeout:
                self._record_timeout(request, timeout)
                raise TimeoutError

    def _may_be_queued(self, request: HttpRequest) -> bool:
        with self._lock:
            self._expiry_times = {
                expired: seconds
                for expired, seconds in self._expiry_times.items()
                if not expired.finished.is_set()
            }
            expiry_times = [
                seconds for seconds in self._expiry_times.values() if seconds <= request.start_time
            ]
            if not expiry_times:
                return False
            if max(expiry_times) > self._answered_start_time:
                return True
            # The server responds but has lost a worker, so this request may be queued behind an active one.
            return any(other.start_time < request.start_time for other in self._active_requests)

    def _record_timeout(self, request: HttpRequest, timeout: float) -> None:
        with self._lock:
            self._expiry_times[request] = time.perf_counter()
        if not self._is_shared:
            # Occupying the executor's worker is the only way to delay the next request.
            request.finished.wait(min(_get_blocked_limit(timeout), threading.TIMEOUT_MAX))
            request.abort()

    def _check_blocked_time(self, request: HttpRequest, timeout: float) -> None:
        if time.perf_counter() - request.start_time > (limit := _get_blocked_limit(timeout)):
            request.abort()
            raise SimulatorError(
                f"The server at {self._url} has not responded for {limit:g} s since a run exceeded "
                f"timeout={timeout:g}, and is probably still computing that run. Restart the server and give "
                "the same command again to resume from the journal."
            )


def _get_blocked_limit(timeout: float) -> float:
    return max(MAX_BLOCKED_TIMEOUTS * timeout, MIN_BLOCKED_SECONDS)
