"""Parsing the `argv` of a Command, and finding its executable."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from orthocal.errors import InputError
from orthocal.execution.operating_system import split_command_line
from orthocal.simulators.run_directory import PathLike, make_list

SHELL_OPERATORS = ("|", "<", ">", ">>", "2>", "2>&1", "&&", ";")


def parse_argv(argv: PathLike | Sequence[PathLike | float]) -> list[str]:
    try:
        if isinstance(argv, str) and not os.path.isfile(argv):
            arguments = split_command_line(argv)
            if operators := [argument for argument in arguments if argument in SHELL_OPERATORS]:
                raise ValueError(f"no shell runs it, so {operators[0]} cannot work; use stdin=, or a script")
        else:
            arguments = [str(argument) for argument in make_list(argv)]
        if not arguments or not arguments[0] or any("\0" in argument for argument in arguments):
            raise ValueError("it is empty, or has a null character")
    except (ValueError, TypeError) as error:
        raise InputError(
            f"argv must be a program and its arguments, like ['./model', '{{g}}']: {error}."
        ) from None
    return arguments


def find_executable(name: str, base: Path, prefer_base: bool) -> str:
    """The absolute path of `name`. A bare name is looked up on PATH and in `base`, first if `prefer_base`."""
    local_path = str(base / name)
    candidates = [local_path] if os.path.dirname(name) else [name, local_path]
    for candidate in reversed(candidates) if prefer_base else candidates:
        if path := shutil.which(candidate):
            return os.path.abspath(path)
    if os.path.isfile(local_path):
        raise InputError(
            f"{local_path} is not executable. Use chmod +x, or put its interpreter first in argv."
        )
    raise InputError(f"The program {name!r} is neither in {base} nor on the PATH. Check its name.")
