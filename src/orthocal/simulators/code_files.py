"""The code files of a Command, which must not be edited during a calibration."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from orthocal.utilities.installation import is_installed

SCRIPT_SUFFIXES = frozenset(
    {
        ".py",
        ".sh",
        ".bash",
        ".csh",
        ".m",
        ".jl",
        ".r",
        ".pl",
        ".rb",
        ".js",
        ".lua",
        ".tcl",
        ".awk",
        ".ps1",
        ".bat",
    }
)
CODE_SUFFIXES = SCRIPT_SUFFIXES | {".jar", ".so", ".dll", ".dylib", ".exe"}
MAX_SCRIPT_BYTES = 1 << 20
IMPORT_PATTERN = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*|.*)", re.MULTILINE)


def is_code_file(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    if path.suffix.lower() in CODE_SUFFIXES:
        return True
    # Some file systems mark every file as executable, so the magic bytes are checked too.
    return os.access(path, os.X_OK) and _read_magic_bytes(path).startswith(
        (b"#!", b"\x7fELF", b"\xcf\xfa", b"\xca\xfe")
    )


def _read_magic_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError:
        return b""


def list_files(path: Path) -> list[Path]:
    """Return the files below the directory `path`, or `[path]` if it is not a directory."""
    if not path.is_dir():
        return [path]
    paths = (
        Path(directory, name) for directory, _, names in os.walk(path, followlinks=True) for name in names
    )
    return sorted(file for file in paths if "__pycache__" not in file.parts and file.is_file())


def find_code_dependencies(programs: Iterable[Path]) -> list[Path]:
    """Return `programs` and, recursively, the scripts, modules and executables that they reference."""
    paths = list(dict.fromkeys(programs))
    # The script that calls `calibrate` holds the priors, and editing those must not discard any run.
    seen = {*map(os.path.realpath, paths), os.path.realpath(sys.argv[0] if sys.argv else "")}
    for program in paths:
        for dependency in _find_referenced_files(program):
            if os.path.realpath(dependency) not in seen and not is_installed(dependency):
                seen.add(os.path.realpath(dependency))
                paths.append(dependency)
    return paths


def _find_referenced_files(script: Path) -> Iterator[Path]:
    is_script = script.suffix.lower() in SCRIPT_SUFFIXES or _read_magic_bytes(script).startswith(b"#!")
    if not is_script or script.stat().st_size > MAX_SCRIPT_BYTES:
        return
    text = re.sub(r"(?m)^[ \t]*[#%].*", "", script.read_text(errors="replace"))
    directory = script.resolve().parent
    tokens = re.findall(r"[\w./+-]+", text) + re.findall(r"""["']([^"'\n\0]+)["']""", text)
    for token in dict.fromkeys(tokens):
        # The second form finds "$(dirname "$0")/solver"; the third, a MATLAB function in a file of its own.
        candidates = [directory / token, directory / token.lstrip("/")]
        candidates += [directory / f"{token}.m"] if script.suffix == ".m" else []
        yield from filter(is_code_file, candidates)
    for package, names in IMPORT_PATTERN.findall(text):
        for name in [package.lstrip("."), *re.findall(r"[\w.]+", names)]:
            module = directory / name.partition(".")[0]
            if module != directory and os.path.isdir(module):
                yield from filter(is_code_file, list_files(module))
            elif module != directory:
                yield from filter(is_code_file, sorted(directory.glob(f"{module.name}.*")))
