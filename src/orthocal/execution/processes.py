"""Supervised subprocesses, and their cancellation on a timeout or on Ctrl-C."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from orthocal.execution import operating_system

SUPERVISOR_PATH = Path(__file__).with_name("supervisor.py")
TAIL_BYTES = 2000


class RunCancelledError(Exception):
    """The run was cancelled because the calibration is ending. It is not a simulator failure."""


class CancellationToken:
    """Holds a stop callback for each run in progress in this process."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._stop_callbacks: set[Callable[[], None]] = set()

    def __reduce__(self) -> tuple[type[CancellationToken], tuple[()]]:
        # A run in another process cannot be cancelled, so its token only enforces the timeout.
        return CancellationToken, ()

    def cancel_runs(self) -> None:
        self.is_cancelled = True
        for stop in self._stop_callbacks.copy():
            stop()

    @contextlib.contextmanager
    def register_run(self, stop: Callable[[], None], timeout: float | None) -> Iterator[threading.Event]:
        """Call `stop` on cancellation or after `timeout` seconds. The yielded event is set on a timeout."""
        expired = threading.Event()

        def handle_timeout() -> None:
            expired.set()
            stop()

        timer = threading.Timer(min(timeout or 0, threading.TIMEOUT_MAX), handle_timeout)
        self._stop_callbacks.add(stop)
        try:
            if self.is_cancelled:
                stop()
            elif timeout is not None:
                timer.start()
            yield expired
        finally:
            timer.cancel()
            self._stop_callbacks.discard(stop)


class Process:
    """A program in a new process group, which is killed when the program or this process exits."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        stdin: str,
        stdout: IO[bytes] | int,
        stderr: IO[bytes],
        directory: Path | None = None,
        is_temporary: bool = False,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._relays_stdin = stdin == "-"
        self.supervisor = subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                str(SUPERVISOR_PATH),
                str(directory) if is_temporary else "",
                stdin,
                *argv,
            ],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            cwd=directory,
            env=environment,
            start_new_session=True,
            creationflags=operating_system.get_creation_flags(),
        )

    def stop(self) -> None:
        operating_system.stop_supervisor(self.supervisor, self._relays_stdin)

    def wait(self) -> int:
        """Return the exit status, once the program and its descendants have exited."""
        try:
            return self.supervisor.wait()
        finally:
            # The supervisor has done this already, unless it was itself killed.
            operating_system.kill_process_group(self.supervisor.pid)
            for pipe in filter(None, (self.supervisor.stdin, self.supervisor.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()


def read_log_tail(stream: IO[bytes]) -> str:
    """Return the last `TAIL_BYTES` of `stream`, without terminal control characters."""
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - TAIL_BYTES))
    return remove_control_characters(stream.read(TAIL_BYTES).decode(errors="replace"))


def remove_control_characters(text: str) -> str:
    return "".join(
        character if character.isprintable() or character in "\n\t" else " " for character in text
    ).strip()
