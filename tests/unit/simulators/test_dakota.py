"""Dakota's conventions for drivers. `benchmarks/protocols.py` runs the same driver under Dakota itself."""

from pathlib import Path

import numpy as np
import pytest

from orthocal.cli.flags import Flags, open_study
from orthocal.cli.models import build_model
from orthocal.execution.base import Request
from orthocal.execution.processes import CancellationToken
from orthocal.simulators import dakota
from orthocal.simulators.command import Command
from tests.support.paths import TESTS_DIRECTORY
from tests.support.simulators import script

CASE_DIRECTORY = TESTS_DIRECTORY / "programs" / "dakota_case"
REQUEST = Request({}, {"slope": 1.5, "cells": 200}, ("y",))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_driver(argv, **options):
    command = Command(argv, dakota=True, **options)
    command.validate_request(REQUEST)
    return command.evaluate(REQUEST, CancellationToken())


@pytest.mark.parametrize("argv", ["driver", "./driver", "driver {PARAMETERS} {RESULTS}"])
def test_a_driver_that_relies_on_every_convention_runs_unchanged(argv):
    outcome = run_driver(argv, files="templatedir/*", base=CASE_DIRECTORY)
    assert (outcome.failure, outcome.outputs["y"]) == (None, [300.25])


def test_integers_are_discrete_variables():
    inputs = {"x": np.array([0.5]), "count": np.array([30.0]), "is_open": np.array([True])}
    text = dakota.format_parameters(Request(inputs, {"cells": 200, "slope": 2.0}, ("y",)), True, 1)
    values = {label: value for value, label in map(str.split, text.splitlines())}
    assert [values[name] for name in ("cells", "count", "is_open")] == ["200", "30", "1"]
    assert [values[name] for name in ("slope", "x")] == ["2.000000000000000e+00", "5.000000000000000e-01"]
    assert [values[name] for name in ("derivative_variables", "DVV_1:slope", "DVV_2:x")] == ["2", "2", "3"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-v", "-v params.in results.out"),
        ("--in={PARAMETERS}", "--in=params.in params.in results.out"),
        ("-o {RESULTS} -i {PARAMETERS}", "-o results.out -i params.in"),
    ],
)
def test_file_names_replace_the_tokens_or_are_appended(tmp_path, arguments, expected):
    program = script("driver", f'echo "$@" > "{tmp_path}/arguments"; echo 1 > results.out')
    assert run_driver(f"{program} {arguments}").failure is None
    assert Path("arguments").read_text().strip() == expected


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ('echo 1 > "$2"; exit 3', None),
        ('echo 1 > "$2"; exit 255', "exited with status 255"),
        ('echo 1 > "$2"; kill -9 $$', "was killed by SIGKILL"),
        ('echo FAIL > "$2"; exit 1', "exited with status 1"),
        ("exit 1", "exited with status 1"),
    ],
)
def test_results_decide_unless_the_driver_ended_abnormally(text, failure):
    assert run_driver(script("driver", text)).failure == failure


def test_drivers_in_the_run_and_start_directories_take_precedence_over_path():
    script("true", 'echo 1 > "$2"')
    assert run_driver("true").outputs["y"] == [1]
    Path("case").mkdir()
    script("case/true", 'echo 2 > "$2"')
    assert run_driver("true", files="case/true").outputs["y"] == [2]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [([], 200), (["cells=300"], 300), (["cells=300.0"], 300.0), (["cells=3e2"], 300.0)],
)
def test_a_study_keeps_fixed_integers_and_takes_a_version_flag(parameters, expected):
    Path("study.toml").write_text(
        '[data]\ny = "y"\n[model]\ncommand = "true"\ndakota = true\n[parameters]\nslope = [1, 2]\ncells = 200'
    )
    settings = open_study(Path("study.toml"), Flags(param=parameters, model_version="v2")).settings
    assert repr(settings.parameters["cells"]) == repr(expected)
    assert build_model(settings.model, Path()).version == "v2"
