"""The `orthocal` command."""

import io
import os
import sys
from collections.abc import Sequence

from orthocal.cli.console import (
    EXIT_BROKEN_PIPE,
    EXIT_INTERRUPTED,
    EXIT_INVALID_INPUT,
    EXIT_UNRELIABLE_RESULT,
    print_to_stderr,
)
from orthocal.errors import InputError, SimulatorError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # Windows' code pages have no θ
    try:
        return _run_command(arguments)
    except KeyboardInterrupt:
        return _report_error("interrupted.", EXIT_INTERRUPTED)
    except SimulatorError as error:
        return _report_error(error, EXIT_UNRELIABLE_RESULT)
    except InputError as error:
        return _report_error(error, EXIT_INVALID_INPUT)
    except BrokenPipeError:  # as after `| head`; Python would raise again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE


def _run_command(arguments: Sequence[str] | None) -> int:
    from cyclopts import CycloptsError

    from orthocal.cli.commands import build_application

    try:
        command, bound_arguments, _ = build_application().parse_args(
            arguments, exit_on_error=False, print_error=False
        )
    except CycloptsError as error:
        raise InputError(f"{error} See `orthocal --help`.") from None
    return command(*bound_arguments.args, **bound_arguments.kwargs) or 0


def _report_error(message: object, status: int) -> int:
    print_to_stderr(f"orthocal: {message}")
    return status
