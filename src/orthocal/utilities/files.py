"""Atomic file writes: a crash leaves either the old file or the new one, and concurrent writers take turns."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orthocal.errors import InputError

_LOCK_NAME = ".orthocal.lock"
# A lock is held only to compare and rename files, so one that lasts this long belongs to a killed process.
_STALE_LOCK_SECONDS = 60.0
_POLL_SECONDS = 0.02


@contextmanager
def replace_atomically(
    path: str | os.PathLike[str], before_replace: Callable[[], None] | None = None
) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds.

    Args:
        path: the destination.
        before_replace: called just before the rename, under the same directory lock. It may raise to leave an
            existing file in place, or move that file away.
    """
    with stage_file(path) as staged_path:
        yield staged_path
        if before_replace is None:
            commit_file(staged_path, path)
        else:
            with lock_directory(Path(path).resolve().parent):
                before_replace()
                commit_file(staged_path, path)


@contextmanager
def stage_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file with the name of `path`, on its file system, and delete it on exit.

    An `OSError` in the block becomes an `InputError` that names `path`.
    """
    target = Path(path).resolve()  # so that a symbolic link keeps pointing at the result
    staged_path = target.parent / f".{uuid.uuid4().hex}.partial" / Path(path).name
    try:
        validate_file_path(path)
        staged_path.parent.mkdir(parents=True)
        staged_path.touch()
        yield staged_path
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    except InputError as error:  # a writer that was given `staged_path` names it in its message
        error.args = (str(error).replace(str(staged_path), str(path)),)
        raise
    finally:
        shutil.rmtree(staged_path.parent, ignore_errors=True)


def validate_file_path(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` if `path` exists and is not a regular file."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"Cannot write {path}: it is a directory or a device. Give a file's name.")


def commit_file(staged_path: Path, path: str | os.PathLike[str]) -> None:
    """Flush `staged_path` to disk and rename it to `path`, keeping the permissions of an existing file."""
    target = Path(path).resolve()
    with staged_path.open("rb+") as staged_file:
        os.fsync(staged_file.fileno())
    with suppress(FileNotFoundError):
        shutil.copymode(target, staged_path)
    staged_path.replace(target)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other threads and processes that lock `directory`. The lock is not reentrant.

    It uses exclusive creation, because `flock` is unavailable on Windows and on some cluster file systems.
    """
    lock_path = directory / _LOCK_NAME
    _acquire_lock(lock_path)
    try:
        yield
    finally:
        lock_path.unlink(missing_ok=True)


def _acquire_lock(lock_path: Path) -> None:
    # The age is measured on this process's clock, since a file server's may differ.
    holder_mtime, first_seen = None, 0.0
    while True:
        with suppress(FileExistsError):
            return lock_path.touch(exist_ok=False)
        with suppress(FileNotFoundError):
            if (mtime := lock_path.lstat().st_mtime_ns) != holder_mtime:
                holder_mtime, first_seen = mtime, time.monotonic()
            elif time.monotonic() - first_seen > _STALE_LOCK_SECONDS:
                lock_path.unlink()
        time.sleep(_POLL_SECONDS)
