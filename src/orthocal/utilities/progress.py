"""A terminal status line that appears once an operation has run for `_DELAY_SECONDS`."""

import sys
import threading
from types import TracebackType
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.status import Status

_DELAY_SECONDS = 1.0


class Progress:
    """Shows the current status beside a spinner, inside a `with` block. Outside one it is silent."""

    def __init__(self) -> None:
        self._text = "Starting"
        self._status: Status | None = None
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        if sys.stderr is not None and sys.stderr.isatty():
            self._timer = threading.Timer(_DELAY_SECONDS, self._start_spinner)
            self._timer.daemon = True
            self._timer.start()
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if self._status:
            self._status.stop()

    def set_status(self, text: str) -> None:
        """Set the text beside the spinner."""
        self._text = text

    def _start_spinner(self) -> None:
        from rich.console import Console
        from rich.status import Status

        self._status = Status(self, console=Console(file=sys.stderr, markup=False), refresh_per_second=8)
        self._status.start()

    def __rich__(self) -> str:
        return self._text
