import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from orthocal.errors import InputError, SimulatorError
from orthocal.execution import output_limits
from orthocal.execution.runner import Runner
from orthocal.simulators.command import Command
from tests.support.simulators import (
    X,
    compile_line,
    is_process_alive,
    logged,
    run_once,
    script,
    slopes,
    wait_for,
)

PYTHON = [sys.executable, "-S"]


@pytest.fixture(scope="module")
def line_program(tmp_path_factory):
    return compile_line(tmp_path_factory.mktemp("a directory with spaces"))


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LINE_LOG", str(tmp_path / "log"))
    return tmp_path / "log"


def test_arguments_in_and_a_table_out_lose_no_digit(line_program):
    with Runner(Command([line_program, "{slope}", "{x}"])) as runner:
        runs = runner.run(X, slopes(np.pi, 1e-9, 3))
    for run, slope in zip(runs, (np.pi, 1e-9, 3), strict=True):
        assert run.failure is None
        assert_array_equal(run.outputs["y"], slope * X["x"])


def test_per_input_starts_once_for_each_distinct_row(line_program, log):
    inputs = {"x": np.array([1.0, 2.0, 1.0])}
    run = run_once(Command([line_program, "{slope}", "{x}"], per_input=True), inputs=inputs)
    assert_array_equal(run.outputs["y"], [2, 4, 2])
    assert len(logged(log, "start")) == 2


def test_template_in_and_a_file_out(line_program):
    Path("deck.txt.template").write_text("{slope:12.4e} {rows}\n{x}\n")
    Path("line.out").write_text("from a run by hand")
    run = run_once(
        Command([line_program, "deck", "deck.txt"], template="deck.txt.template", output="line.out")
    )
    assert_array_equal(run.outputs["y"], 2 * X["x"])
    assert Path("line.out").read_text() == "from a run by hand"


def test_a_template_keeps_its_bytes_and_can_be_standard_input():
    Path("deck").write_bytes(b'\xb5m {"a": {slope}} ${HOME} {{slope}} { x }\r\n')
    command = Command([script("echo", "cat > seen; echo 1")], template="deck", stdin="deck", keep="runs")
    assert run_once(command, 2.5, {}).failure is None
    (seen,) = Path("runs").glob("*/seen")
    assert seen.read_bytes() == b'\xb5m {"a": 2.5} ${HOME} {slope} { x }\r\n'


@pytest.mark.parametrize(("source", "arguments"), [("sys.stdin", []), ("open(sys.argv[1])", ["{json}"])])
def test_json_in_and_out_with_several_outputs(source, arguments):
    Path("model.py").write_text(
        f"import json, sys\nv = json.load({source})\n"
        "print(json.dumps({'down': [-x for x in v['x']], 'up': [v['slope'] * x for x in v['x']]}))"
    )
    run = run_once(Command([*PYTHON, "model.py", *arguments]), outputs=["up", "down"])
    assert_array_equal([run.outputs["up"], run.outputs["down"]], [2 * X["x"], -X["x"]])


def test_inputs_as_a_table():
    program = script("model", """awk -F, -v s="$1" 'NR > 1 { print s * $1 + $2 }' "$2" """)
    inputs = {"a": np.array([1.0, 2.0]), "b": np.array([10.0, 20.0])}
    assert_array_equal(
        run_once(Command([program, "{slope}", "{inputs}"]), inputs=inputs).outputs["y"], [12, 24]
    )


def test_text_reaches_the_program_as_one_argument_and_never_a_shell(tmp_path):
    label = f"a b; touch {tmp_path}/x $(touch {tmp_path}/x) {{slope}}"
    command = Command([script("count", 'echo "${#2}"'), "{slope}", "{kind}"], per_input=True)
    assert run_once(command, inputs={"kind": np.array([label])}).outputs["y"] == [len(label)]
    assert not (tmp_path / "x").exists()


def test_each_run_has_its_own_copies_in_a_folder_that_is_then_removed(log):
    Path("case").mkdir()
    Path("case/offset").write_text("1\n")
    Path("case/result").write_text("99\n")
    text = 'pwd >> "$LINE_LOG"; echo "$1" >> case/offset; [ "$1" = 3 ] || wc -l < case/offset > case/result'
    with Runner(Command([script("model", text), "{slope}"], files=["case"], output="case/result")) as runner:
        runs = runner.run({}, slopes(1, 2, 3))
    assert_array_equal([run.outputs["y"][0] for run in runs], [2, 2, np.nan])
    assert "case/result cannot be used: it was not written" in runs[2].failure
    folders = set(log.read_text().splitlines())
    assert len(folders) == 3
    assert not any(map(os.path.exists, folders))


def test_a_dakota_driver_works_unchanged(line_program):
    with Runner(Command([line_program, "dakota"], dakota=True, per_input=True)) as runner:
        good, bad = runner.run(X, slopes(2, -1))
    assert_allclose(good.outputs["y"], 2 * X["x"], rtol=1e-14)
    assert "says that the run failed" in bad.failure


def test_failures_say_why_and_spoil_no_other_run(line_program):
    with Runner(Command([line_program, "{slope}", "{x}"])) as runner:
        crashed, garbled, refused, good = runner.run(X, slopes(-1, -3, -5, 2))
    assert crashed.failure == "was killed by SIGKILL; stderr:\nmesh is tangled"
    assert_array_equal(crashed.outputs["y"], [-0.5, -1, np.nan, np.nan])
    assert "licence 12 of 40" in garbled.failure
    assert "\x1b" not in garbled.failure
    assert refused.failure == "exited with status 3"
    assert np.isnan([garbled.outputs["y"], refused.outputs["y"]]).all()
    assert good.failure is None


@pytest.mark.parametrize(("slope", "timeout"), [(-2, 1), (-4, None)])
def test_nothing_outlives_a_run_that_hangs_or_ends(line_program, log, slope, timeout):
    run = run_once(Command([line_program, "{slope}", "{x}"], timeout=timeout), slope)
    assert run.failure == (timeout and "timed out after 1 s; stderr:\nwaiting for a licence")
    assert logged(log, "pid")
    assert not any(map(is_process_alive, logged(log, "pid")))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_nothing_outlives_a_killed_calibration_and_it_resumes(line_program, log, tmp_path, blow):
    Path("scratch").mkdir()
    code = f"""
import signal, numpy as np
from orthocal.simulators.command import Command
from orthocal.execution.runner import Runner
signal.signal(signal.SIGINT, signal.default_int_handler)
with Runner(Command([{str(line_program)!r}, "{{slope}}", "{{x}}"]), workers=1, journal="journal") as runner:
    runner.run({{"x": np.array({X["x"].tolist()})}}, {slopes(1, -1, 2, -2, 3)})
"""
    environment = {**os.environ, "TMPDIR": str(tmp_path / "scratch")}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.DEVNULL) as parent:
        wait_for(lambda: len(logged(log, "pid")) == 3)
        family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        parent.send_signal(blow)
    wait_for(lambda: not any(map(is_process_alive, family)))
    assert not list(Path("scratch").iterdir())
    with Runner(Command([line_program, "{slope}", "{x}"]), journal="journal") as runner:
        assert [run.theta for run in runner.list_finished_runs(X)] == slopes(-1, 1, 2)
        runner.run(X, slopes(1, -1, 2, 3))
    assert logged(log, "start") == [1, -1, 2, -2, 1, 3]  # 1 is repeated to verify the journal


def test_a_driver_can_wait_for_a_job_that_it_detached():
    text = "(sleep 0.1 & echo $! > job); while kill -0 $(cat job) 2>/dev/null; do sleep 0.05; done; echo $1"
    assert run_once(Command([script("model", text), "{slope}"], timeout=30), inputs={}).outputs["y"] == [2]


def test_a_program_that_ignores_sigterm_is_killed_with_its_children(log):
    text = 'trap "" TERM; sleep 600 & echo "pid $!" >> "$LINE_LOG"; wait'
    assert (
        "timed out" in run_once(Command([script("model", text), "{slope}"], timeout=0.5), inputs={}).failure
    )
    assert not any(map(is_process_alive, logged(log, "pid")))


@pytest.mark.parametrize(
    ("redirection", "output", "expected"),
    [
        ("", None, "1 MB on standard output"),
        ("> result", "result", "1 MB on result"),
        ("", "result", "3 MB on standard output"),
        (">&2", None, "3 MB on standard error"),
    ],
)
def test_endless_output_is_stopped_while_the_program_runs(monkeypatch, redirection, output, expected):
    monkeypatch.setattr(output_limits, "MAX_RESULT_BYTES", 10**6)
    monkeypatch.setattr(output_limits, "MAX_LOG_BYTES", 3 * 10**6)
    program = script("model", f"while :; do printf '%100000s\\n' 1; sleep 0.001; done {redirection}")
    run = run_once(Command([program, "{slope}"], output=output, timeout=30), inputs={})
    assert run.failure.startswith(f"exceeded the limit of {expected}")


def test_a_log_may_be_larger_than_the_result_limit(monkeypatch):
    monkeypatch.setattr(output_limits, "MAX_RESULT_BYTES", 1000)
    program = script("model", "printf '%5000s' log; sleep 0.1; echo $1 > result")
    assert run_once(Command([program, "{slope}"], output="result"), inputs={}).outputs["y"] == [2]


def test_wildcards_in_files_keep_their_directory_and_match_new_files():
    Path("loads").mkdir()
    Path("loads/a.dat").touch()
    command = Command([script("model", "ls loads | wc -l"), "{slope}"], files="loads/*.dat", version="1")
    assert run_once(command, inputs={}, journal="journal").outputs["y"] == [1]
    Path("loads/b.dat").touch()
    assert run_once(command, inputs={}, journal="journal").outputs["y"] == [2]


def test_a_killed_supervisor_takes_its_program_along(log):
    program = script("model", 'echo "pid $$" >> "$LINE_LOG"; kill -9 $PPID; exec sleep 60')
    assert run_once(Command([program, "{slope}"]), inputs={}).failure == "was killed by SIGKILL"
    wait_for(lambda: not is_process_alive(logged(log, "pid")[0]))


@pytest.mark.parametrize("part", ["driver", "solver", "helper.py", "deck", "mesh/size", "table.dat"])
def test_a_change_to_any_part_of_a_command_is_never_served_old_runs(part):
    Path("mesh").mkdir()
    for name in ("mesh/size", "table.dat"):
        Path(name).write_text("1\n")
    Path("deck").write_text("{slope} 1\n")
    Path("helper.py").write_text("print(1)\n")
    Path("model.py").write_text("import helper\n")
    script("solver", "echo 1")
    directory = '"$(dirname "$0")"'
    script(
        "driver",
        f'echo 1; {directory}/solver; "{sys.executable}" -BS {directory}/model.py; cat deck mesh/size "$1"',
    )

    def run_command():
        command = Command(["./driver", "table.dat"], template="deck", files="mesh")
        return run_once(command, inputs={"x": np.arange(7.0)}, journal="journal")

    assert run_command().outputs["y"].sum() == 8
    assert run_command().reused
    Path(part).write_text(Path(part).read_text().replace("1", "5", 1))
    assert run_command().outputs["y"].sum() == 12


def test_a_recompiled_program_runs_again_but_a_touched_one_does_not(tmp_path):
    def is_run_reused():
        return run_once(Command("./line {slope} {x}"), journal="journal").reused

    compile_line(tmp_path)
    assert not is_run_reused()
    Path("line").touch()
    assert is_run_reused()
    compile_line(tmp_path, "-s")
    assert not is_run_reused()


def test_a_log_named_in_the_arguments_is_no_part_of_the_simulator(log):
    argv = [script("model", 'echo "start $1" >> "$2"; echo "$1"'), "{slope}", log]
    for slope in (1, 2, 3, 1, 2, 3):
        run_once(Command(argv, version="1"), slope, {}, journal="journal")
    assert logged(log, "start") == [1, 2, 3]


def test_editing_a_script_that_the_program_calls_stops_the_calibration():
    script("solver", "echo 1")
    with Runner(Command([script("model", '"$(dirname "$0")"/solver'), "{slope}"])) as runner:
        assert runner.run({}, slopes(1))[0].outputs["y"] == [1]
        script("solver", "echo 22")
        with pytest.raises(SimulatorError, match="solver changed during the calibration"):
            runner.run({}, slopes(2))


def test_editing_the_program_during_a_calibration_stops_it():
    with Runner(Command([script("model", "echo 1"), "{slope}"])) as runner:
        runner.run({}, slopes(1))
        script("model", "echo 22")
        with pytest.raises(SimulatorError, match="changed during the calibration"):
            runner.run({}, slopes(2))


@pytest.mark.parametrize(
    ("argv", "options", "message"),
    [
        ([], {}, "argv must be"),
        ("cat {slope} > out", {}, "no shell"),
        (["no-such-program"], {}, "neither in"),
        (["./plain"], {}, "not executable"),
        (["cat", "{slop}"], {}, "Did you mean 'slope'"),
        (["cat", "{slope:q}"], {}, "format"),
        (["cat"], {"template": "plain"}, "never told 'slope'"),
        (["cat", "{slope}"], {"per_input": True}, "never told 'x'"),
        (["cat"], {"template": "absent"}, "there is no"),
        (["cat"], {"output": "../shared.csv"}, "inside the run's own directory"),
        (["cat"], {"stdin": "absent"}, "has no file"),
        (["cat"], {"files": "."}, "whole working directory"),
        (["cat"], {"files": "*"}, "whole working directory"),
        (["cat"], {"files": "*.absent"}, "there is no"),
        (["cat"], {"timeout": 0}, "positive number"),
    ],
)
def test_a_bad_set_up_is_refused_before_any_run(argv, options, message):
    Path("plain").write_text("text")
    with pytest.raises(InputError, match=message):
        run_once(Command(argv, **options))
