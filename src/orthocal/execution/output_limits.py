"""Stopping a program whose output files grow beyond a size limit."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_RESULT_BYTES = 100_000_000
# A log is never parsed, so this limit only protects the disk. Solvers do write logs of several hundred MB.
MAX_LOG_BYTES = 1_000_000_000
CHECK_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class SizeLimit:
    """The limit on one file, given by path or file descriptor. `label` names the file in a failure message."""

    label: str
    file: Path | int
    max_bytes: int

    def is_exceeded(self) -> bool:
        try:
            return os.stat(self.file).st_size > self.max_bytes
        except OSError:
            return False  # The program has not created the file yet.


def describe_exceeded_limit(limits: Sequence[SizeLimit]) -> str | None:
    """The failure message for the first exceeded limit, or None if none is exceeded."""
    for limit in limits:
        if limit.is_exceeded():
            return f"exceeded the limit of {limit.max_bytes / 1e6:,g} MB on {limit.label}"
    return None


@contextlib.contextmanager
def enforce_size_limits(limits: Sequence[SizeLimit], stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` if a file exceeds its limit while the block runs."""
    finished = threading.Event()

    def monitor_sizes() -> None:
        while not finished.wait(CHECK_INTERVAL_SECONDS):
            if describe_exceeded_limit(limits):
                stop()
                return

    monitor = threading.Thread(target=monitor_sizes, name="orthocal-size-limits", daemon=True)
    monitor.start()
    try:
        yield
    finally:
        finished.set()
        monitor.join()
