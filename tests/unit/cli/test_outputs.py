"""No command loses a file without --overwrite, even when several run at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import orthocal as oc
from orthocal.cli import main, outputs
from orthocal.utilities import files

X = np.linspace(1, 2, 8)
Y = 2 * X + np.cos(9 * X) / 20
FIT_COMMAND = [
    "fit",
    "data.csv",
    "--y",
    "y",
    "--model",
    "a*x",
    "--param",
    "a=1:3",
    "--bias",
    "none",
    "--ess",
    "50",
]


@pytest.fixture(scope="module")
def fits():
    return [oc.calibrate("a*x", X, Y, {"a": (1, 3)}, bias="none", ess=50, seed=seed) for seed in range(4)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("data.csv", np.column_stack([X, Y]), delimiter=",", header="x,y", comments="")


@pytest.fixture
def seed_reports(monkeypatch):
    """Make each report just its fit's seed: drawing is slow, and these tests concern only where it is written."""
    monkeypatch.setattr(oc.Fit, "report", lambda fit, path: path.write_text(str(fit.record.seed)))


def read_reports():
    return {path.name: path.read_text() for path in Path().glob("*.html")}


def run_concurrently(function, arguments):
    """Return each call's exception or None."""
    with ThreadPoolExecutor(len(arguments)) as executor:
        return [future.exception() for future in [executor.submit(function, item) for item in arguments]]


def synchronise_calls(monkeypatch, owner, name, thread_count):
    """Make `thread_count` threads wait for each other after each call of `owner.name`."""
    barrier, function = threading.Barrier(thread_count, timeout=60), getattr(owner, name)

    def call_and_wait(*arguments):
        result = function(*arguments)
        barrier.wait()
        return result

    monkeypatch.setattr(owner, name, call_and_wait)


def test_concurrent_fits_are_all_kept_beside_their_own_reports(fits, seed_reports, monkeypatch):
    synchronise_calls(monkeypatch, oc.Fit, "save", len(fits))
    synchronise_calls(monkeypatch, oc.Fit, "report", len(fits))
    assert not any(run_concurrently(lambda fit: outputs.write_results(fit, Path(), overwrite=False), fits))
    seeds = {f"{path.stem}.html": str(oc.load(path).record.seed) for path in Path().glob("*.nc")}
    assert sorted(seeds.values()) == ["0", "1", "2", "3"]
    assert read_reports() == seeds
    assert not list(Path().glob(".*"))


def test_only_one_of_several_concurrent_saves_succeeds(fits, monkeypatch):
    synchronise_calls(monkeypatch, Path, "write_bytes", len(fits))
    errors = run_concurrently(lambda fit: fit.save("fit.nc"), fits)
    assert errors.pop(oc.load("fit.nc").record.seed) is None
    assert all(isinstance(error, oc.InputError) and "overwrite=True" in str(error) for error in errors)


@pytest.mark.parametrize("has_same_fit", [False, True])
def test_fit_keeps_an_unrelated_or_edited_report(has_same_fit, seed_reports):
    command = [*FIT_COMMAND, "--seed", "7", "--out", "."]
    if has_same_fit:
        main(command)
    Path("fit.html").write_text("edited")
    for _ in range(2):
        assert main(command) == 0
        assert read_reports() == {"fit.html": "7", "fit-1.html": "edited"}
        assert list(Path().glob("*.nc")) == [Path("fit.nc")]


def test_report_keeps_a_different_file_unless_overwritten(fits, seed_reports):
    fits[1].save("fit.nc")
    for flags in ([], ["--overwrite"]):
        Path("fit.html").write_text(f"edited {len(flags)}")
        assert main(["report", "fit.nc", *flags]) == 0
        assert read_reports() == {"fit.html": "1", "fit-1.html": "edited 0"}


def test_an_interrupted_report_leaves_both_fits(fits, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    fits[0].save("fit.nc")
    monkeypatch.setattr(oc.Fit, "report", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        outputs.write_results(fits[1], Path(), overwrite=False)
    assert [oc.load(name).record.seed for name in ("fit-1.nc", "fit.nc")] == [0, 1]


@pytest.mark.parametrize(
    "command",
    [
        ["init", "data.csv", "--out", "out.toml"],
        ["predict", "fit.nc", "--out", "out.csv"],
        ["design", "--param", "a=1:3", "--out", "out.csv"],
    ],
    ids=lambda command: command[0],
)
def test_a_file_created_while_a_command_runs_is_not_replaced(command, fits, monkeypatch, capsys):
    fits[0].save("fit.nc")
    output_path, stage_file = Path(command[-1]), files.stage_file

    def create_and_stage(path):
        output_path.write_text("concurrent")
        return stage_file(path)

    monkeypatch.setattr(files, "stage_file", create_and_stage)
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert output_path.read_text() == "concurrent"
    assert main([*command, "--overwrite"]) == 0
    assert output_path.read_text() != "concurrent"


def test_errors_name_the_destination_and_not_the_temporary_file(capsys):
    assert main(["design", "--param", "a=1:3", "--out", "runs.xlsx"]) == 2
    assert "Cannot write runs.xlsx:" in capsys.readouterr().err


def test_a_directory_named_fit_nc_is_refused_before_fitting(capsys):
    Path("fit.nc").mkdir()
    assert main([*FIT_COMMAND, "--out", "."]) == 2
    assert capsys.readouterr().out == ""


def test_the_lock_of_a_killed_process_expires(fits, monkeypatch):
    monkeypatch.setattr(files, "_STALE_LOCK_SECONDS", 0.05)
    Path(".orthocal.lock").touch()
    fits[0].save("fit.nc")
    assert sorted(path.name for path in Path().iterdir()) == ["data.csv", "fit.nc"]
