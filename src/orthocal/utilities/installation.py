"""Distinguishing installed files from the user's project files."""

import os
import site
import sysconfig
from functools import cache
from pathlib import Path


@cache
def _list_installation_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    directories += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return tuple(os.path.join(directory, "") for directory in (*directories, "/proc", "/sys", "/dev", "/etc"))


def is_installed(path: str | Path) -> bool:
    """Return whether `path` belongs to Python, a library or the system, and not to the user's project."""
    name = os.path.abspath(path)
    return name.startswith(_list_installation_directories()) or f"{os.sep}site-packages{os.sep}" in name
