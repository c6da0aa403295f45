"""Calls a Python simulator and records its file accesses. `serve_requests` is a worker's main loop."""

import faulthandler
import os
import pickle
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from orthocal.execution.base import (
    Outcome,
    OutputParseError,
    Request,
    build_outcome,
    convert_to_floats,
    select_outputs,
)
from orthocal.execution.file_tracking import FileAccessLog
from orthocal.execution.processes import TAIL_BYTES, remove_control_characters
from orthocal.utilities.arrays import FloatArray

Function = Callable[[dict[str, Any], dict[str, float]], Any]

_current_access_log: ContextVar[FileAccessLog | None] = ContextVar("access_log", default=None)


def call_function(function: Function, request: Request) -> Outcome:
    """Return the outcome of `function` for `request`. An exception in `function` is a failed run."""
    _install_audit_hook()
    access_log = FileAccessLog()
    token = _current_access_log.set(access_log)
    outputs = cause = None
    try:
        result = function(
            {name: column.copy() for name, column in request.inputs.items()}, dict(request.theta)
        )
        outputs = _convert_outputs(result, request)
    except OutputParseError as error:
        cause = f"returned something unusable: {error}"
    except (Exception, SystemExit) as error:
        _current_access_log.set(
            None
        )  # Formatting a traceback reads source files, which the run itself did not.
        traceback_text = "".join(traceback.format_tb(error.__traceback__)[1:])[-TAIL_BYTES:]
        cause = remove_control_characters(
            f"raised {type(error).__name__}: {str(error)[:TAIL_BYTES]}\n{traceback_text}"
        )
    finally:
        _current_access_log.reset(token)
    return replace(
        build_outcome(request, outputs, cause, files=access_log.list_input_files()),
        scratch=access_log.get_scratch_usage(),
    )


def _convert_outputs(result: Any, request: Request) -> dict[str, FloatArray]:
    selected = select_outputs(result if isinstance(result, Mapping) else {"": result}, request)
    outputs = {name: convert_to_floats(values, name) for name, values in selected.items()}
    for name, values in outputs.items():
        if len(values) != request.row_count and np.ndim(selected[name]) > 0:
            raise OutputParseError(f"{name!r} has {len(values)} values for {request.row_count} inputs")
    return {name: np.broadcast_to(values, request.row_count) for name, values in outputs.items()}


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so it is added once and does nothing outside a run."""
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "subprocess.Popen", "os.system"):
        return
    if (access_log := _current_access_log.get()) is None:
        return
    token = _current_access_log.set(None)
    try:
        if event == "open":
            # Bytecode caches are rewritten without any change to the model.
            if not isinstance(arguments[0], int) and "__pycache__" not in os.fsdecode(arguments[0]):
                access_log.record_open(os.fsdecode(arguments[0]), arguments[2])
        elif event == "subprocess.Popen":
            _record_command(access_log, arguments[1], arguments[2])
        elif arguments[0]:
            _record_command(access_log, [arguments[0]], None)
    except OSError, TypeError, ValueError:
        pass  # An error here would surface inside the user's own call.
    finally:
        _current_access_log.reset(token)


def _record_command(access_log: FileAccessLog, argv: Any, directory: Any) -> None:
    arguments = [os.fsdecode(argument) for argument in ([argv] if isinstance(argv, str | bytes) else argv)]
    arguments += [part for argument in arguments for part in re.findall(r"[\w./+-]+", argument)]
    paths = [
        Path(os.fsdecode(directory or "."), argument)
        for argument in (*arguments, shutil.which(arguments[0]) or "")
    ]
    access_log.record_subprocess(paths)


def serve_requests() -> None:
    """Answer pickled requests from standard input, after loading the function that comes first."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # The function's standard streams must not share the pipes that carry the pickled messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    sys.path[:], sys.argv[:], pickled = pickle.load(requests)
    function = pickle.loads(pickled)
    reply = None
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        reply = call_function(function, pickle.load(requests))
