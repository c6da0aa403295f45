"""The working directory of one run of a Command: which files belong in it, and writing them."""

import contextlib
import csv
import errno
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from orthocal.errors import InputError
from orthocal.execution.base import Request
from orthocal.execution.journal.file import compute_run_key

PathLike = str | os.PathLike[str]

JSON_FILE = "orthocal.json"
INPUTS_FILE = "orthocal.csv"
STDOUT_FILE = "orthocal.out"
STDERR_FILE = "orthocal.err"
TEMPLATE_SUFFIXES = (".template", ".tmpl", ".tpl")
# With less free space than this, an output may have been truncated without the program noticing.
MIN_FREE_BYTES = 1 << 16


def make_list(paths: Any) -> list[Any]:
    if paths is None:
        return []
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def is_inside_directory(path: PathLike) -> bool:
    """Whether `path` is relative and stays below the directory that it starts from."""
    # On Windows, \data and C:data have an anchor although they are not absolute.
    return not Path(path).anchor and ".." not in Path(path).parts


def validate_run_path(argument: str, path: PathLike) -> str:
    if not is_inside_directory(path) or not Path(path).parts:
        raise InputError(
            f"{argument} must name a file inside the run's own directory, or parallel runs would share it; "
            f"got {str(path)!r}."
        )
    return os.path.normpath(path)


def resolve_templates(
    template: PathLike | Sequence[PathLike] | Mapping[str, PathLike] | None, base: Path
) -> dict[str, Path]:
    """Map each name to write in the run directory to the path of its template."""
    if not isinstance(template, Mapping):
        paths = map(Path, make_list(template))
        template = {path.stem if path.suffix in TEMPLATE_SUFFIXES else path.name: path for path in paths}
    for path in template.values():
        if not os.path.exists(base / path):
            raise InputError(f"template: there is no {base / path}. Check the path.")
    return {validate_run_path("template", name): base / path for name, path in template.items()}


def resolve_files(patterns: Sequence[PathLike], base: Path, flatten: bool) -> dict[str, Path]:
    """Map each name in the run directory to the file or directory to copy there.

    With `flatten`, the rules are those of Dakota's `copy_files`: every match is copied to the top level,
    and the first of two with one name is used.
    """
    sources: dict[str, Path] = {}
    for pattern in patterns:
        for path in _expand_pattern(os.fspath(pattern), base):
            name = os.path.normpath(path)
            if flatten or not is_inside_directory(path):
                name = os.path.basename(name)
            if sources.setdefault(name, base / path) != base / path and not flatten:
                raise InputError(
                    f"files: {sources[name]} and {base / path} would both be copied to {name!r}. Rename one."
                )
    return sources


def _expand_pattern(pattern: str, base: Path) -> list[str]:
    if os.path.exists(base / pattern):
        matches = [pattern]
    else:
        matches = sorted(glob.glob(pattern, root_dir=base, include_hidden=True))
    if not matches:
        raise InputError(f"files: there is no {base / pattern}. Check the path.")
    directories = [*matches, os.path.dirname(pattern)] if os.path.basename(pattern) == "*" else matches
    if any(base.resolve().is_relative_to((base / path).resolve()) for path in directories):
        raise InputError(
            f"files: {pattern!r} covers the whole working directory, including the journal and results. "
            "Name the files that the program needs."
        )
    return matches


@contextlib.contextmanager
def create_run_directory(request: Request, keep: Path | None) -> Iterator[Path]:
    """A new directory, which is created in `keep` and retained, or else is temporary."""
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        yield Path(tempfile.mkdtemp(prefix=f"run-{compute_run_key(request)[:8]}-", dir=keep))
    else:
        with tempfile.TemporaryDirectory(prefix="orthocal-run-", ignore_cleanup_errors=True) as directory:
            yield Path(directory)


def copy_files(directory: Path, sources: Mapping[str, Path]) -> None:
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, directory / name, dirs_exist_ok=True)
        else:
            shutil.copy(source, directory / name)


def write_filled_template(path: Path, text: str, template: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="surrogateescape"))
    if os.access(template, os.X_OK):
        path.chmod(0o700)


def write_request_files(directory: Path, request: Request, per_input: bool) -> None:
    """Write the files that the placeholders {inputs} and {json} name."""
    values = request.get_values()
    with open(directory / INPUTS_FILE, "w", newline="", encoding="utf-8") as file:
        rows = zip(*(values[name] for name in request.inputs), strict=True)
        csv.writer(file, lineterminator="\n").writerows([list(request.inputs), *rows])
    if per_input:
        values |= {name: values[name][0] for name in request.inputs}
    (directory / JSON_FILE).write_text(json.dumps(values) + "\n")


def check_free_space(directory: Path) -> None:
    if shutil.disk_usage(directory).free < MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory))
