"""Shared helpers for the tests of slow simulators."""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from orthocal.execution.runner import Runner
from tests.support.paths import TESTS_DIRECTORY

X = {"x": np.array([0.5, 1.0, 2.0, 1 / 3])}


def slopes(*values):
    return [{"slope": value} for value in values]


def run_once(simulator, slope=2.0, inputs=X, **options):
    with Runner(simulator, **options) as runner:
        return runner.run(inputs, slopes(slope))[0]


def script(name, text):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)
    return f"./{name}"


def compile_line(directory, *flags):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    source = TESTS_DIRECTORY / "programs" / "line.c"
    subprocess.run(["cc", *flags, "-o", directory / "line", source], check=True)
    return directory / "line"


def logged(log, prefix):
    lines = log.read_text().splitlines() if log.exists() else []
    return [float(line.split()[1]) for line in lines if line.startswith(prefix)]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_process_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def serve_umbridge(gain_file, worker_count):
    """Start the real UM-Bridge server on the loopback interface, and yield its URL."""
    argv = [
        sys.executable,
        TESTS_DIRECTORY / "programs" / "umbridge_server.py",
        gain_file,
        str(worker_count),
    ]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@contextmanager
def loopback_client(threads, **scheduler):
    """A real Dask scheduler and one worker process, which listen on this machine only.

    The scheduler's settings go in as arguments. Leaving a `dask.config.set` block in which `distributed` was first
    imported deletes that package's defaults for the rest of the process.
    """
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0", **scheduler}
    with (
        LocalCluster(n_workers=1, threads_per_worker=threads, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client
