"""A changed simulator never gets its old runs, and an unchanged one repeats at most one."""

import itertools
import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import orthocal as oc
from orthocal.execution.fingerprint import hash_function
from orthocal.execution.journal.status import describe_journal_status
from orthocal.execution.journal.verification import RequestSchema
from orthocal.execution.runner import Runner
from tests.support.paths import TESTS_DIRECTORY

INPUTS = {"x": np.array([0.5, 1.0, 2.0])}
FIXTURE_DIRECTORY = TESTS_DIRECTORY / "journals"
GLOBAL_SETTINGS = {"gain": 1}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_thetas(slopes):
    return [{"slope": float(slope)} for slope in slopes]


def run_slopes(simulator, slopes=(1, 2, 3), inputs=INPUTS, journal="journal", **options):
    """Return the outputs by run, the number of simulator starts, and the journal's status."""
    with (
        ThreadPoolExecutor(1) as pool,
        Runner(simulator, executor=pool, journal=journal, **options) as runner,
    ):
        runs = runner.run(inputs, build_thetas(slopes))
        return np.array([run.outputs["y"] for run in runs]), runner.start_count, runner.journal_status


def build_function(read_gain):
    return lambda inputs, theta: read_gain() * theta["slope"] * inputs["x"]


def assert_change_is_detected(simulator, set_gain, inputs=INPUTS):
    # After a change, two repeats rule out randomness, and the first of them also serves as a run.
    for gain, expected_start_count in [(2, 3), (2, 1), (30, 4), (2, 1), (30, 1)]:
        set_gain(gain)
        outputs, start_count, _ = run_slopes(simulator, inputs=inputs)
        assert_allclose(outputs, gain * np.outer([1, 2, 3], inputs.get("x", 1)))
        assert start_count == expected_start_count


def write_file(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("script", "path", "content"),
    [
        ('gain=$(cat "$(dirname "$0")/gain.txt")', "gain.txt", "{}"),
        ('. "$(dirname "$0")/settings.env"', "settings.env", "gain={}"),
        ('gain=$(cat "$2"/gain)', "case/gain", "{}"),
    ],
    ids=["data file beside the script", "sourced settings", "directory in argv"],
)
def test_a_change_to_a_file_that_a_program_reads_is_detected(script, path, content, tmp_path):
    write_file("model.sh", f'{script}\nawk "BEGIN {{ print $gain * $1 }}"\n')
    command = oc.Command(["sh", "model.sh", "{slope}", tmp_path / "case"])
    assert_change_is_detected(command, lambda gain: write_file(path, content.format(gain)), inputs={})


def test_an_edit_to_a_module_run_with_python_m_is_detected(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = oc.Command([sys.executable, "-BS", "-m", "solver", "{slope}"])
    source = "import sys; print({} * float(sys.argv[1]))"
    assert_change_is_detected(command, lambda gain: write_file("solver.py", source.format(gain)), inputs={})


def test_a_changed_environment_variable_is_detected(monkeypatch):
    command = oc.Command(["awk", 'BEGIN { print ENVIRON["GAIN"] * ARGV[1] }', "{slope}"])
    assert_change_is_detected(command, lambda gain: monkeypatch.setenv("GAIN", str(gain)), inputs={})


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_a_changed_shared_library_is_detected(tmp_path):
    for gain in (2, 30):
        write_file("gain.c", f"int get_gain(void) {{ return {gain}; }}")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", f"{gain}.so", "gain.c"], check=True)
    write_file(
        "main.c",
        "#include <stdio.h>\n#include <stdlib.h>\nint get_gain(void);\n"
        'int main(int count, char **argv) { printf("%g\\n", get_gain() * atof(argv[1])); }',
    )
    library = shutil.copy("2.so", tmp_path / "libgain.so")
    subprocess.run(["cc", "-o", "main", "main.c", library], check=True)
    command = oc.Command("./main {slope}")
    assert_change_is_detected(command, lambda gain: shutil.copy(f"{gain}.so", library), inputs={})


def read_in_thread():
    with ThreadPoolExecutor(1) as pool:
        return float(pool.submit(Path("gain").read_text).result())


def write_hdf5(gain):
    with h5py.File("gain.h5", "w") as file:
        file["gain"] = gain


def read_hdf5():
    with h5py.File("gain.h5") as file:
        return file["gain"][()]


def set_file_count(count):
    for index in range(30):
        Path(f"{index}.part").touch() if index < count else Path(f"{index}.part").unlink(missing_ok=True)


FUNCTION_DEPENDENCIES = {
    "file read by a thread": (read_in_thread, lambda gain: write_file("gain", str(gain))),
    "memmap": (
        lambda: np.memmap("gain", float, "r+")[0],
        lambda gain: np.array([gain], float).tofile("gain"),
    ),
    "h5py": (read_hdf5, write_hdf5),
    "new file that matches a glob": (lambda: len(list(Path().glob("*.part"))), set_file_count),
    "global": (lambda: GLOBAL_SETTINGS["gain"], lambda gain: GLOBAL_SETTINGS.update(gain=gain)),
}


@pytest.mark.parametrize("dependency", FUNCTION_DEPENDENCIES)
def test_a_change_to_a_dependency_of_a_function_is_detected(dependency):
    read_gain, set_gain = FUNCTION_DEPENDENCIES[dependency]
    assert_change_is_detected(build_function(read_gain), set_gain)


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 3), st.sets(st.integers(1, 5), min_size=1)), max_size=7))
def test_any_history_of_closure_values_gives_correct_runs_and_repeats_at_most_one(history):
    finished_slopes = {}
    Path("journal").unlink(missing_ok=True)
    for gain, slopes in history:
        outputs, start_count, _ = run_slopes(build_function(lambda gain=gain: gain), sorted(slopes))
        assert_array_equal(outputs, gain * np.outer(sorted(slopes), INPUTS["x"]))
        if gain in finished_slopes:
            assert start_count <= 1 + len(slopes - finished_slopes[gain])
        finished_slopes.setdefault(gain, set()).update(slopes)


def test_a_run_with_zero_outputs_is_not_used_for_verification():
    run_slopes(build_function(lambda: 1), [0, 1])
    assert_array_equal(run_slopes(build_function(lambda: 2), [1])[0], [2 * INPUTS["x"]])


@pytest.mark.parametrize(
    ("offset", "change", "is_reused"),
    [(0, 1e-9, True), (0, 1e-4, False), (1e6, 1e-2, False), (1e6, 1e-9, True)],
)
def test_only_differences_in_the_last_digits_are_tolerated(offset, change, is_reused):
    for error in (0, change):
        status = run_slopes(lambda inputs, theta, e=error: offset + e + theta["slope"] * inputs["x"])[2]
    assert (status.accepted_count, status.set_aside_count) == ((3, 0) if is_reused else (0, 3))


def test_a_random_simulator_keeps_its_runs_unless_it_changes():
    rng = np.random.default_rng(1)

    def run_with_gain(gain, **options):
        return run_slopes(build_function(lambda: gain + rng.normal(0, 0.01, 3)), **options)

    original = run_with_gain(1)[0]
    outputs, start_count, status = run_with_gain(1)
    assert_array_equal(outputs, original)
    assert start_count == 4
    assert "not deterministic" in describe_journal_status(status)[0]
    assert_allclose(run_with_gain(2)[0], 2 * original, rtol=0.1)
    assert_array_equal(run_with_gain(1, version="1")[0], original)
    assert run_with_gain(1, version="1")[1] == 0


def test_a_version_is_verified_once_and_then_trusted():
    model = build_function(lambda: 1)
    start_counts = [
        run_slopes(model, version=version)[1] for version in (None, "a", "a", None, "a", "b", "a")
    ]
    assert start_counts == [3, 1, 0, 1, 0, 3, 0]
    with pytest.raises(oc.InputError, match="Give only one"):
        Runner(oc.Command("echo {slope}", version="a"), version="b")
    with pytest.raises(oc.InputError, match="version must be"):
        oc.Budget(10, version=["a"])


def test_an_outage_during_verification_loses_no_run():
    run_slopes(build_function(lambda: 1))
    with pytest.raises(oc.SimulatorError, match=r"cannot be verified(.|\n)*ZeroDivisionError"):
        run_slopes(build_function(lambda: 1 / 0))
    gains = itertools.chain([np.nan], itertools.repeat(1))
    assert run_slopes(build_function(lambda: next(gains)))[1] == 2


def test_a_fixed_value_is_verified_with_its_current_type():
    for steps, expected in [(200.0, 5), (200, 3)]:
        schema = RequestSchema((), ("steps",), {"steps": steps})
        with (
            ThreadPoolExecutor(1) as pool,
            Runner(
                lambda _, theta: len(str(theta["steps"])), executor=pool, journal="j", schema=schema
            ) as runner,
        ):
            assert runner.run({}, [{"steps": steps}])[0].outputs["y"] == [expected]


def test_an_edit_to_a_data_file_stops_the_calibration_and_spoils_no_run():
    model = build_function(lambda: float(Path("gain").read_text()))

    def set_gain(gain):
        write_file("gain", str(gain))
        os.utime("gain", (gain, gain))

    set_gain(1)
    with ThreadPoolExecutor(1) as pool, Runner(model, executor=pool, journal="journal") as runner:
        runner.run(INPUTS, build_thetas([1, 2]))
        set_gain(20)
        with pytest.raises(oc.SimulatorError, match="changed during the calibration"):
            runner.run(INPUTS, build_thetas([3]))
    set_gain(1)
    outputs, start_count, _ = run_slopes(model)
    assert_array_equal(outputs, np.outer([1, 2, 3], INPUTS["x"]))
    assert start_count == 2


def resume_on_two_workers(read_gain):
    """Return the outputs for the journalled slopes 1 to 3 and the new slope 4, and the number of starts."""
    with (
        ThreadPoolExecutor(2) as pool,
        Runner(build_function(read_gain), executor=pool, journal="journal") as runner,
    ):
        runs = runner.call_with_deferred_verification(
            lambda: [run for slopes in ([1, 2, 3], [4]) for run in runner.run(INPUTS, build_thetas(slopes))]
        )
        return np.array([run.outputs["y"] for run in runs]), runner.start_count


@pytest.mark.parametrize(("gain", "expected_start_count"), [(1, 2), (2, 5)])
def test_the_repeat_runs_alongside_the_first_new_batch(gain, expected_start_count):
    run_slopes(build_function(lambda: 1))
    barrier, call_indices = threading.Barrier(2, timeout=30), itertools.count()

    def read_gain():
        if next(call_indices) < 2:
            barrier.wait()
        return gain

    outputs, start_count = resume_on_two_workers(read_gain)
    assert_array_equal(outputs, gain * np.outer([1, 2, 3, 4], INPUTS["x"]))
    assert start_count == expected_start_count
    for resumed_gain, slopes in [(gain, [1, 2, 3, 4]), (1, [1, 2, 3])]:
        assert run_slopes(build_function(lambda gain=resumed_gain: gain), slopes)[1] == 1


@pytest.mark.parametrize(("interrupted_gain", "resumed_gain"), [(1, 1), (2, 1), (2, 2)])
def test_a_run_that_finished_before_an_interrupted_repeat_is_verified_separately(
    interrupted_gain, resumed_gain
):
    run_slopes(build_function(lambda: 1))

    def interrupt(run):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr("orthocal.execution.journal.store.RunStore.add_probe_outcome", lambda *_: None)
        runner = Runner(build_function(lambda: interrupted_gain), executor=pool, journal="journal")
        with pytest.raises(KeyboardInterrupt), runner:
            runner.call_with_deferred_verification(lambda: runner.run(INPUTS, build_thetas([4]), interrupt))
    outputs, _, status = run_slopes(build_function(lambda: resumed_gain), [1, 2, 3, 4])
    assert_array_equal(outputs, resumed_gain * np.outer([1, 2, 3, 4], INPUTS["x"]))
    assert status.accepted_count == 3 * (resumed_gain == 1) + (resumed_gain == interrupted_gain)
    assert run_slopes(build_function(lambda: resumed_gain), [1, 2, 3, 4])[1] == 1


@pytest.mark.parametrize("model_kind", ["program", "function"])
def test_runs_journalled_by_0_3_0_are_reused_only_while_the_simulator_is_unchanged(
    model_kind, tmp_path, monkeypatch
):
    calibrate_fall = runpy.run_path(str(FIXTURE_DIRECTORY / "fall.py"))["calibrate_fall"]
    journal = Path(shutil.copy(FIXTURE_DIRECTORY / f"{model_kind}.jsonl", tmp_path))
    original_records = journal.read_text().splitlines()[1:]
    monkeypatch.setenv("FALL_LOG", str(tmp_path / "log"))

    def calibrate_with_factor(factor):
        monkeypatch.setenv("FALL_FACTOR", str(factor))
        write_file("log", "")
        fit = calibrate_fall(model_kind, workers=2 if model_kind == "program" else 1)
        return fit, " ".join(str(fit).split()), len(Path("log").read_text().split())

    changed_fit, summary, _ = calibrate_with_factor(2.2)
    assert "8 journalled run(s) were set aside" in summary
    fit, summary, start_count = calibrate_with_factor(2)
    assert start_count == 1
    assert "8 run(s) were verified" in summary
    assert changed_fit.draws["g"].mean() == pytest.approx(1.1 * fit.draws["g"].mean(), rel=0.01)
    fit.save("fit.nc")
    assert oc.load("fit.nc").record.emulation.journal_status == fit.record.emulation.journal_status
    header, *records = journal.read_text().splitlines()
    assert json.loads(header)["version"] == 2
    assert records[: len(original_records)] == original_records


def test_a_format_2_journal_resumes_each_of_its_run_groups():
    fixture = runpy.run_path(str(FIXTURE_DIRECTORY / "format_2.py"))
    original = Path(shutil.copy(FIXTURE_DIRECTORY / "format-2.jsonl", "journal")).read_bytes()
    # A matching version is trusted. Without one, a single run is repeated for verification.
    for gain, version, expected_start_count in [(3, "b", 0), (2, None, 1), (3, None, 1)]:
        runs, start_count = fixture["run_line"]("journal", gain, version)
        assert start_count == expected_start_count
        assert all(run.reused for run in runs)
        assert_array_equal([run.outputs["y"] for run in runs[:2]], gain * np.outer([1, 2], [0.5, 1, 2]))
        assert runs[2].failure == "gave no finite number for 3 of 3 values"
    assert Path("journal").read_bytes().startswith(original)


SCRIPT = """
import functools
class Solver:
    def __call__(self, x, g):
        return 101 * x
@functools.cache
def compute(x, g=102):
    return f"{x} # 103"
models, priors = [Solver(), functools.partial(compute, g=1), lambda x, g: 104 * x], (0, 90)
"""


def hash_models(source):
    path = Path(f"script{len(os.listdir())}.py")
    path.write_text(source)
    return [hash_function(model) for model in runpy.run_path(str(path))["models"]]


@pytest.mark.parametrize(("constant", "model_index"), [("101", 0), ("102", 1), ("103", 1), ("104", 2)])
def test_an_edit_changes_only_the_digest_of_its_function(constant, model_index):
    before, after = hash_models(SCRIPT), hash_models(SCRIPT.replace(constant, "7"))
    assert [index for index in range(3) if before[index] != after[index]] == [model_index]


def test_priors_comments_and_line_numbers_do_not_change_a_digest():
    edited = "# A comment\n" + SCRIPT.replace("(0, 90)", "(1, 2)").replace(":\n", ":  # note\n\n")
    assert hash_models(edited) == hash_models(SCRIPT)


def test_a_function_digest_is_the_same_in_every_python_version():
    """The expected digests were computed under Python 3.11."""
    assert hash_models(SCRIPT) == [
        "3dd6b1570c16b36c886ed8ea463e0232",
        "287a90d0ee3f3f0c23323d338d4a3073",
        "1c8141f3cd392ed389197fac9a2da951",
    ]
