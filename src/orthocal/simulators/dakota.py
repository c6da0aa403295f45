"""Dakota's fork interface: how a driver is started, and its parameters and results files.

The conventions are those of ProcessApplicInterface.cpp, ProcessHandleApplicInterface.cpp and WorkdirHelper.cpp
in Dakota's source.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from orthocal.execution.base import OutputParseError, Request, split_outputs
from orthocal.execution.journal.file import compute_run_key
from orthocal.simulators.output_parser import NUMBER, parse_float
from orthocal.simulators.placeholders import convert_whole_number
from orthocal.utilities.arrays import FloatArray

PARAMETERS_FILE = "params.in"
RESULTS_FILE = "results.out"


def get_tokens(results_file: str) -> dict[str, str]:
    """The values of {PARAMETERS} and {RESULTS} in a driver's arguments."""
    return {"PARAMETERS": PARAMETERS_FILE, "RESULTS": results_file}


def get_file_arguments(argv: Sequence[str], results_file: str) -> list[str]:
    """The file names to append to `argv`: none if it has both tokens, as with Dakota's `verbatim`."""
    tokens = get_tokens(results_file)
    return [] if all(f"{{{token}}}" in " ".join(argv) for token in tokens) else list(tokens.values())


def build_environment(run_directory: Path, base: Path, results_file: str) -> dict[str, str]:
    search_path = [str(run_directory), os.curdir, str(base), *os.get_exec_path()]
    return os.environ | {
        "PATH": os.pathsep.join(search_path),
        "DAKOTA_PARAMETERS_FILE": PARAMETERS_FILE,
        "DAKOTA_RESULTS_FILE": results_file,
    }


def is_normal_exit(status: int) -> bool:
    """Dakota reads the results unless the driver was killed by a signal (128 + n here) or returned 255."""
    return 0 <= status <= 128


def _format_label(name: str) -> str:
    return "_".join(name.split())


def _list_function_labels(request: Request) -> list[str]:
    """One function for each output, or for each row of it, numbered as Dakota numbers a field's."""
    rows = [""] if request.row_count == 1 else [f"_{row + 1}" for row in range(request.row_count)]
    return [_format_label(name) + row for name in request.outputs for row in rows]


def get_evaluation_id(request: Request) -> int:
    """Drivers name scratch files after this number, so it must differ between runs and fit a C int."""
    return int(compute_run_key(request)[:7], 16) + 1


def format_parameters(request: Request, with_inputs: bool, evaluation_id: int) -> str:
    """The parameters file. Integers are discrete variables, which have no decimal point and no derivative."""
    variables: dict[str, float | str] = dict(request.theta)
    if with_inputs:
        variables |= {name: convert_whole_number(column.item(0)) for name, column in request.inputs.items()}
    continuous = [name for name, value in variables.items() if isinstance(value, float)]
    functions = _list_function_labels(request)
    lines: list[tuple[object, str]] = [(len(variables), "variables")]
    lines += [(_format_variable(value), _format_label(name)) for name, value in variables.items()]
    lines += [(len(functions), "functions")]
    lines += [(1, f"ASV_{number}:{name}") for number, name in enumerate(functions, 1)]
    lines += [(len(continuous), "derivative_variables")]
    lines += [
        (list(variables).index(name) + 1, f"DVV_{number}:{_format_label(name)}")
        for number, name in enumerate(continuous, 1)
    ]
    lines += [(0, "analysis_components"), (evaluation_id, "eval_id"), (0, "metadata")]
    return "".join(f"{value:>43} {label}\n" for value, label in lines)


def _format_variable(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.15e}" if isinstance(value, float) else f"{value:d}"


def read_results(text: str, request: Request) -> dict[str, FloatArray]:
    """Values in the order asked for, each with an optional label. Gradients and Hessians are ignored."""
    if text.lstrip()[:4].lower() == "fail":
        raise OutputParseError("it says that the run failed")
    values: list[float] = []
    labels: list[str | None] = []
    for token in re.split(r"(?:^|\s)\[", text)[0].split():
        if NUMBER.fullmatch(token):
            values.append(parse_float(token))
            labels.append(None)
        elif labels and labels[-1] is None:
            labels[-1] = token
        else:
            raise OutputParseError(f"it has {token[:40]!r} where a number belongs")
    expected = _list_function_labels(request)
    if len(labels) == len(expected) and set(labels) == set(expected):
        by_label = dict(zip(labels, values, strict=True))
        values = [by_label[name] for name in expected]
    return split_outputs(np.array(values), request)
