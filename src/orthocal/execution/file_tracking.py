"""File digests and a log of one run's file accesses, for detecting edits and shared scratch files."""

import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from orthocal.utilities.installation import is_installed


class FileSignature(NamedTuple):
    """File metadata that changes whenever the content does, and is faster to read."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def read_signature(path: str | Path) -> FileSignature | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return FileSignature(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class FileDigestCache:
    """SHA-256 of files, each read again only after it changes. None for a file that cannot be read."""

    def __init__(self) -> None:
        self._digests: dict[tuple[str, FileSignature | None], str] = {}

    def __call__(self, path: str | Path) -> str | None:
        key = (str(path), read_signature(path))
        if key not in self._digests:
            try:
                with open(path, "rb") as file:
                    self._digests[key] = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError:
                return None
        return self._digests[key]


class ScratchFileUsage(NamedTuple):
    """The files that a run wrote and read back, and the run's start and end in nanoseconds."""

    files: frozenset[str] = frozenset()
    start_ns: int = 0
    end_ns: int = 0

    def find_shared_files(self, other: ScratchFileUsage) -> frozenset[str]:
        return (
            self.files & other.files
            if self.start_ns < other.end_ns and other.start_ns < self.end_ns
            else frozenset()
        )


class FileAccessLog:
    """Distinguishes a run's input files from those that it writes, such as logs and scratch files."""

    def __init__(self) -> None:
        self._start_ns = time.time_ns()
        self._has_started_subprocess = False
        self._signatures_at_open: dict[str, FileSignature | None] = {}
        self._written: set[str] = set()
        self._truncated: set[str] = set()
        self._scratch: set[str] = set()

    def record_open(self, path: str | Path, flags: int = os.O_RDONLY) -> None:
        """Record that the run opens `path` with the `os.open` flags `flags`."""
        name = os.path.abspath(path)
        if is_installed(name):
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._written.add(name)
            if flags & os.O_TRUNC:
                self._truncated.add(name)
        elif os.path.isfile(name):
            signature = read_signature(name)
            self._signatures_at_open.setdefault(name, signature)
            is_subprocess_output = (
                self._has_started_subprocess
                and name not in self._written
                and self._is_modified_during_run(signature)
            )
            if name in self._truncated or is_subprocess_output:
                self._scratch.add(name)

    def record_subprocess(self, argument_paths: Iterable[Path]) -> None:
        """Record a subprocess, which may read `argument_paths` and any file that the run has truncated."""
        self._has_started_subprocess = False
        for path in argument_paths:
            self.record_open(path)
        self._scratch |= self._truncated
        self._has_started_subprocess = True

    def get_scratch_usage(self) -> ScratchFileUsage:
        return ScratchFileUsage(frozenset(self._scratch), self._start_ns, time.time_ns())

    def list_input_files(self) -> list[str]:
        """Return the paths that were read, and not modified during the run."""
        return [
            name
            for name, signature in self._signatures_at_open.items()
            if name not in self._written
            and signature is not None
            and signature == read_signature(name)
            and not self._is_modified_during_run(signature)
        ]

    def _is_modified_during_run(self, signature: FileSignature | None) -> bool:
        return signature is not None and self._start_ns <= signature.mtime_ns <= time.time_ns()
