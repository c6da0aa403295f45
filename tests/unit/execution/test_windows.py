"""The Windows branches of `operating_system`, run here with the POSIX-only names removed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from orthocal.execution import operating_system, processes
from orthocal.simulators.command import Command
from orthocal.simulators.command_line import parse_argv
from tests.support.simulators import is_process_alive, run_once, script

POSIX_NAMES = {
    "os": ["killpg", "wait", "setsid", "getpgid", "sched_getaffinity"],
    "signal": ["SIGKILL"],
}
SUPERVISOR_LAUNCHER = f"""
import os, runpy, signal, sys
sys.path.append({str(processes.SUPERVISOR_PATH.parent)!r})
import operating_system
operating_system.PLATFORM = "win32"
for module, names in {POSIX_NAMES!r}.items():
    for name in names:
        vars(sys.modules[module]).pop(name, None)
runpy.run_path({str(processes.SUPERVISOR_PATH)!r}, run_name="__main__")
"""


@pytest.fixture(autouse=True)
def simulate_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(operating_system, "PLATFORM", "win32")
    monkeypatch.setattr(os, "process_cpu_count", os.cpu_count)  # its definition on Windows
    for module in (os, signal):
        for name in POSIX_NAMES[module.__name__]:
            monkeypatch.delattr(module, name, raising=False)
    Path("supervisor.py").write_text(SUPERVISOR_LAUNCHER)
    monkeypatch.setattr(processes, "SUPERVISOR_PATH", tmp_path / "supervisor.py")
    script("taskkill", 'kill -9 "$4"')
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    class WindowsPopen(subprocess.Popen):
        def __init__(self, *args, creationflags, **kwargs):
            assert creationflags == 0x200  # CREATE_NEW_PROCESS_GROUP, which POSIX refuses
            super().__init__(*args, **kwargs)

        def terminate(self):
            raise AssertionError("TerminateProcess would leave the supervisor's program running")

    monkeypatch.setattr(subprocess, "Popen", WindowsPopen)


def test_quoted_paths_lose_their_quotes_and_keep_their_backslashes():
    text = r'"C:\Program Files\solver.exe" --mesh="D:\my runs\a.msh" \\host\O' + "'Brien #1 {g}"
    expected = [r"C:\Program Files\solver.exe", r"--mesh=D:\my runs\a.msh", r"\\host\O'Brien", "#1", "{g}"]
    assert parse_argv(text) == expected


def test_a_program_runs_and_reports_its_exit_status():
    assert run_once(Command(["echo", "{slope}"]), inputs={}).outputs["y"] == [2]
    command = Command([script("model", "exit 137"), "{slope}"])
    assert run_once(command, inputs={}).failure == "exited with status 137"


def test_partial_output_is_read_after_a_timeout(tmp_path):
    program = script("model", f'echo 1; echo 2; echo $$ > "{tmp_path}/pid"; exec sleep 60')
    run = run_once(Command([program, "{slope}", "{x}"], timeout=1))
    assert run.failure == "timed out after 1 s"
    assert_array_equal(run.outputs["y"], [1, 2, np.nan, np.nan])
    assert not is_process_alive(Path("pid").read_text())


def test_a_supervisor_that_relays_stdin_can_be_stopped():
    with open("log", "wb") as log:
        process = processes.Process(["sleep", "60"], stdin="-", stdout=log, stderr=log)
        process.stop()
        assert process.wait() == 128 + signal.SIGTERM
        process.stop()
    assert Path("log").read_text() == ""


def test_a_crash_code_above_the_signed_range_is_passed_on():
    access_violation = 0xC0000005
    encoded = operating_system.encode_exit_status(access_violation)
    assert encoded % 2**32 == access_violation
    # POSIX keeps the low byte. An argument out of range would raise OverflowError, and exit with status 1.
    assert (
        os.waitstatus_to_exitcode(os.system(f'"{sys.executable}" -Sc "import os; os._exit({encoded})"')) == 5
    )
    assert operating_system.describe_exit(access_violation) == "exited with status 0xC0000005"
