import errno
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from orthocal.errors import InputError, SimulatorError
from orthocal.execution.journal.file import Journal, compute_run_key
from orthocal.execution.runner import Runner
from orthocal.simulators.command import Command
from tests.support.paths import TESTS_DIRECTORY
from tests.support.simulators import X, is_process_alive, logged, loopback_client, run_once, slopes, wait_for


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_process_options():
    """Options that run a function in this process, which avoids starting workers."""
    with ThreadPoolExecutor(1) as executor:
        yield {"executor": executor, "journal": "journal", "version": "1"}


def compute_line(inputs, theta):
    return {"y": theta["slope"] * inputs["x"] if theta["slope"] >= 0 else np.nan}


def build_unreliable_model():
    """A closure, which reaches a worker without this module."""

    def model(inputs, theta):
        print("noise on standard output")
        if theta["slope"] == -1:
            os.write(2, b"fatal error")
            os.kill(os.getpid(), signal.SIGKILL)
        if theta["slope"] == -2:
            sum(range(10**12))  # never releases the GIL
        if theta["slope"] == -3:
            raise ValueError("too stiff")
        return {"y": "garbage" if theta["slope"] == -4 else theta["slope"] * inputs["x"]}

    return model


def assert_lines(runs):
    for run in runs:
        assert_array_equal(run.outputs["y"], run.theta["slope"] * X["x"])


def test_a_function_may_die_hang_raise_or_return_garbage():
    initial_children = set(psutil.Process().children())
    reported_runs = []
    with Runner(build_unreliable_model(), workers=2, timeout=1.5) as runner:
        runs = runner.run(X, slopes(-2, -1, -3, -4, 1, 2), reported_runs.append)
    for run, expected_message in zip(
        runs, ["timed out after 1.5 s", "fatal error", "ValueError: too stiff", "real"], strict=False
    ):
        assert expected_message in run.failure
    assert_lines(runs[4:])
    assert sorted(map(id, reported_runs)) == sorted(map(id, runs))
    assert set(psutil.Process().children()) <= initial_children


def test_a_function_that_prints_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr("orthocal.execution.output_limits.MAX_LOG_BYTES", 10_000)

    def print_forever(inputs, theta):
        while True:
            print("iteration" * 1000)
            time.sleep(0.01)

    assert "limit of 0.01 MB on its printed output" in run_once(print_forever, timeout=60).failure


def test_runs_overlap_on_local_workers(tmp_path):
    def wait_for_other_run(inputs, theta):
        (tmp_path / f"{theta['slope']}.here").touch()
        while len(list(tmp_path.glob("*.here"))) < 2:
            time.sleep(0.01)
        return os.getpid()

    with Runner(wait_for_other_run, workers=2, timeout=60) as runner:
        assert len({run.outputs["y"][0] for run in runner.run({}, slopes(1, 2))} - {os.getpid()}) == 2


@pytest.mark.parametrize("by_program", [False, True])
def test_parallel_runs_that_share_a_scratch_file_are_refused_and_not_kept(by_program):
    def model(inputs, theta):
        if by_program:
            subprocess.run(["sh", "-c", f"sleep 0.05; echo {theta['slope']} > out"], check=True)
        else:
            Path("out").write_text(str(theta["slope"]))
        wait_for_other_thread()
        return float(Path("out").read_text()) * inputs["x"]

    def wait_for_other_thread():
        Path(f"{threading.get_ident()}.here").touch()
        while len(list(Path().glob("*.here"))) < 2:
            time.sleep(0.01)

    with (
        ThreadPoolExecutor(2) as pool,
        Runner(model, executor=pool, journal="journal") as runner,
        pytest.raises(SimulatorError, match="all use the file"),
    ):
        runner.run(X, slopes(1, 2))
    with ThreadPoolExecutor(1) as pool, Runner(model, executor=pool, journal="journal") as runner:
        assert_lines(runner.run(X, slopes(1, 2)))
        assert runner.start_count == 2


def test_a_function_that_cannot_be_pickled_runs_in_process():
    lock = threading.Lock()

    def model(inputs, theta):
        with lock:
            return compute_line(inputs, theta)

    assert_lines([run_once(model)])
    with pytest.raises(InputError, match="cannot be sent to another process"):
        run_once(model, timeout=1)


def test_a_worker_does_not_outlive_a_killed_calibration(tmp_path):
    code = """
import os, pathlib
from orthocal.execution.runner import Runner
def hang(inputs, theta):
    pathlib.Path("log").write_text(f"pid {os.getpid()}")
    sum(range(10**12))
Runner(hang).run({}, [{"a": 1}])
"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        wait_for(lambda: logged(tmp_path / "log", "pid"))
        parent.kill()
    wait_for(lambda: not is_process_alive(logged(tmp_path / "log", "pid")[0]))


def test_local_workers_take_over_from_a_broken_process_pool():
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
        Runner(build_unreliable_model(), executor=pool) as runner,
    ):
        runs = runner.run(X, slopes(1, -1, 2)) + runner.run(X, slopes(3))
    assert "SIGKILL" in runs.pop(1).failure
    assert_lines(runs)


def test_on_dask_a_run_that_kills_its_worker_costs_no_other():
    with loopback_client(threads=2, allowed_failures=0) as client:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = [
            connection.laddr.ip
            for process in processes
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert set(listening) == {"127.0.0.1"}
        with Runner(build_unreliable_model(), executor=client, journal="journal") as runner:
            runs = runner.run(X, slopes(1, 2, -1, 3))
            assert len(runner.list_finished_runs(X)) == 4
        assert run_once(Command(["echo", "{slope}"]), inputs={}, executor=client).outputs["y"] == [2]
    assert "fatal error" in runs.pop(2).failure
    assert_lines(runs)


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1.5}, {"executor": 4}, {"timeout": "1"}])
def test_invalid_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Runner(compute_line, **options)


def test_the_journal_serves_exactly_what_was_run(in_process_options):
    with Runner(compute_line, **in_process_options) as runner:
        initial_runs = runner.run(X, slopes(np.pi, -1))
    with Runner(compute_line, **in_process_options) as runner:
        resumed_runs = runner.run(X, slopes(np.pi, -1, np.nextafter(np.pi, 4)))
        assert not runner.run({"x": X["x"][::-1]}, slopes(np.pi))[0].reused
    assert [run.reused for run in resumed_runs] == [True, True, False]
    assert_array_equal(resumed_runs[0].outputs["y"], initial_runs[0].outputs["y"])
    assert resumed_runs[1].failure == initial_runs[1].failure == "gave no finite number for 4 of 4 values"


def test_earlier_runs_are_the_same_on_every_resume(in_process_options):
    for study, slope, expected in [
        ("a", 1, []),
        ("b", 2, [1]),
        ("b", 3, [1]),
        ("a", 4, []),
        ("c", 5, [1, 2, 3, 4]),
    ]:
        with Runner(compute_line, study=study, **in_process_options) as runner:
            assert [run.theta for run in runner.list_earlier_runs(X)] == slopes(*expected)
            runner.run(X, slopes(slope))


def test_a_journal_cut_at_any_byte_loses_only_the_torn_record(in_process_options):
    with Runner(compute_line, **in_process_options) as runner:
        runner.run(X, slopes(1, 2))
    content = Path("journal").read_bytes()
    record_end_offsets = [i for i, byte in enumerate(content) if byte == 10][3:]
    for byte_count in [*range(0, len(content), 61), *record_end_offsets]:
        Path("journal").write_bytes(content[:byte_count])
        for expected in (sum(end > byte_count for end in record_end_offsets), 0):
            with Runner(compute_line, **in_process_options) as runner:
                assert_lines(runner.run(X, slopes(1, 2)))
                assert runner.start_count == expected


def test_a_journal_that_cannot_grow_stops_the_runs_and_then_resumes():
    code = """
import resource, sys
from orthocal.simulators.command import Command
from orthocal.execution.runner import Runner
resource.setrlimit(resource.RLIMIT_FSIZE, (1200, 1200))
with Runner(Command(["echo", "{slope}"]), workers=1, journal="journal") as runner:
    runner.run({}, [{"slope": slope} for slope in range(6)], lambda run: print(run.theta))
"""
    completed = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True)
    assert "SimulatorError: The journal" in completed.stderr
    with Runner(Command(["echo", "{slope}"]), journal="journal") as runner:
        assert [run.outputs["y"][0] for run in runner.run({}, slopes(*range(6)))] == list(range(6))
        assert (
            0 < runner.start_count - 1 == 6 - len(completed.stdout.splitlines()) < 6
        )  # one run verifies the rest


def test_the_run_that_finds_the_disk_full_is_saved_in_the_reserve(in_process_options, monkeypatch):
    write = Journal._write_bytes

    def fail_first_write(journal, content):
        monkeypatch.setattr(Journal, "_write_bytes", write)
        write(journal, content[:20])
        raise OSError(errno.ENOSPC, "No space left on device")

    with Runner(compute_line, **in_process_options) as runner:
        monkeypatch.setattr(Journal, "_write_bytes", fail_first_write)
        with pytest.raises(SimulatorError, match="No space left"):
            runner.run(X, slopes(2))
    assert run_once(compute_line, **in_process_options).reused


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n", "not a journal"),
        (json.dumps({"format": "orthocal-journal", "version": 3}), "version 3"),
    ],
)
def test_another_file_is_refused_and_untouched(in_process_options, content, message):
    Path("journal").write_text(content)
    with pytest.raises(InputError, match=message):
        Runner(compute_line, **in_process_options)
    assert Path("journal").read_text() == content


def test_a_version_1_journal_is_read():
    Path("journal").write_bytes((TESTS_DIRECTORY / "programs" / "journal-1.jsonl").read_bytes())
    journal = Journal("journal", "any fingerprint", ["y"])
    journal.close()
    (group,) = journal.list_groups()
    ((key, entry),) = group.entries.items()
    assert key == compute_run_key(entry.request)
    assert entry.request.get_values() == {"slope": 2.0, "x": [1.0, 2.0]}
    assert_array_equal(entry.outcome.outputs["y"], [2, np.nan])


def test_a_batch_in_which_everything_failed_is_tried_again_next_time(in_process_options):
    def compute_if_licensed(inputs, theta):
        return compute_line(inputs, theta) if os.path.exists("licence") else 1 / 0

    assert "ZeroDivisionError" in run_once(compute_if_licensed, **in_process_options).failure
    Path("licence").touch()
    assert_lines([run_once(compute_if_licensed, **in_process_options)])


def test_a_run_that_timed_out_is_tried_again_with_a_longer_timeout(tmp_path):
    marker = tmp_path / "finish"

    def run_with_timeout(timeout):
        command = Command(
            ["sh", "-c", 'test "$0" = 0 || test -e "$1" || exec sleep 60; echo 1', "{slope}", marker],
            timeout=timeout,
        )
        # With a version, no verification run has to finish within the short timeout.
        with Runner(command, journal="journal", version="1") as runner:
            return runner.run({}, slopes(2 if timeout else 0, 0))

    run_with_timeout(None)
    assert run_with_timeout(0.1)[0].failure
    assert run_with_timeout(0.1)[0].reused
    marker.mkdir()
    assert run_with_timeout(60)[0].failure is None


def test_integer_parameters_keep_their_type_and_precision(in_process_options):
    received = []
    theta = {"steps": np.int64(200), "seed": 2**60 + 1, "slope": np.float64(2)}
    with Runner(lambda inputs, theta: received.append(theta) or 1.0, **in_process_options) as runner:
        runner.run({}, [theta, theta | {"seed": 2**60}])
    assert [type(value) for value in received[0].values()] == [int, int, float]
    assert [values["seed"] for values in received] == [2**60 + 1, 2**60]


def test_waiting_for_runs_never_blocks_without_a_timeout(in_process_options, monkeypatch):
    """On Windows, Ctrl-C cannot interrupt `get()` without a timeout."""
    has_timed_out = threading.Event()

    class TimeoutOnlyQueue(queue.SimpleQueue):
        def get(self, *, timeout):
            try:
                return super().get(timeout=timeout)
            finally:
                has_timed_out.set()

    monkeypatch.setattr(
        "orthocal.execution.runner.queue", SimpleNamespace(SimpleQueue=TimeoutOnlyQueue, Empty=queue.Empty)
    )
    assert run_once(lambda inputs, theta: has_timed_out.wait(30), **in_process_options).outputs["y"].all()
