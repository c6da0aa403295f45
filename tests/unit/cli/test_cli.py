import csv
import io
import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import orthocal as oc
from orthocal.cli import main
from orthocal.tables import read_table, write_table
from tests.support.table_variants import build_table_variants

HEIGHT = np.repeat(np.linspace(0.5, 4, 8), 2)
TIME = np.round(np.sqrt(2 * HEIGHT / 9.8) + 0.02 * HEIGHT + np.random.default_rng(0).normal(0, 0.02, 16), 4)
FORMULA = "sqrt(2*height_m/g)"
FLAGS = ["--y", "time_s", "--model", FORMULA, "--param", "g=6:14", "--seed", "1", "--ess", "200"]
FIT = ["fit", "drops.csv", *FLAGS]
FUNCTION = "import numpy as np\ndef fall(h, g):\n    print('noisy')\n    return np.sqrt(2 * h / g)\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("drops.csv", {"height_m": HEIGHT, "time_s": TIME})


@pytest.fixture
def run_cli(capsys):
    def run_cli(*arguments, status=0):
        actual = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert actual == status, captured.err
        return captured

    return run_cli


def calibrate_in_python(**options):
    return oc.calibrate(
        FORMULA, {"height_m": HEIGHT}, {"time_s": TIME}, {"g": (6, 14)}, seed=1, ess=200, **options
    )


@pytest.fixture(scope="module")
def fit():
    return calibrate_in_python()


def parse_columns(text):
    return {name: list(values) for name, *values in zip(*csv.reader(io.StringIO(text)), strict=True)}


def test_fit_prints_the_summary_and_writes_nothing(run_cli, fit):
    assert run_cli(*FIT).out == f"{fit}\n"
    assert [path.name for path in Path().iterdir()] == ["drops.csv"]


def test_model_output_does_not_mix_with_json(run_cli, fit):
    Path("model.py").write_text(FUNCTION)
    flags = [flag.replace(FORMULA, "model.py:fall") for flag in FIT]
    result = json.loads(run_cli(*flags, "--json").out)
    assert result["parameters"] == {"g": pytest.approx(vars(fit.estimates()["g"]), rel=1e-6)}
    assert (result["converged"], result["seed"], result["measured"]) == (True, 1, {"time_s": 16})
    assert [warning["code"] for warning in result["warnings"]] == [warning.code for warning in fit.warnings]


def test_flags_are_equivalent_to_python_arguments(run_cli):
    flags = [
        "--bias",
        "orthogonal",
        "--over",
        "height_m=0.2:5",
        "--noise-sd",
        "0.02",
        "--order",
        "1",
        "--json",
    ]
    expected = calibrate_in_python(loss=oc.Loss((0.2, 5), order=1), noise_sd=0.02)
    assert json.loads(run_cli(*FIT, *flags).out)["parameters"]["g"] == vars(expected.estimates()["g"])


def test_the_wiffle_ball_gives_the_same_draws_in_every_form(run_cli, data):
    clean = data / "wiffle_ball" / "ball.csv"
    result = json.loads(run_cli("fit", clean, *FLAGS[:-2], "--json").out)
    # Two slow drops are down-weighted, which raises g from 8.35.
    assert 8.35 < result["parameters"]["g"]["median"] < 8.7
    expected = run_cli("fit", clean, *FLAGS, "--json").out
    rows = np.loadtxt(clean, delimiter=",", skiprows=1).tolist()
    for name, content in build_table_variants(["height_m", "time_s"], rows).items():
        Path(name).write_bytes(content)
        assert run_cli("fit", name, *FLAGS, "--json").out == expected, name


def test_an_empty_measurement_is_counted(run_cli):
    write_table("drops.csv", {"height_m": HEIGHT, "time_s": np.where(HEIGHT == 1, np.nan, TIME)})
    result = json.loads(run_cli(*FIT, "--json").out)
    assert (result["rows"], result["measured"]) == (16, {"time_s": 14})


def test_out_keeps_an_earlier_result_without_overwrite(run_cli, fit):
    def read_bias_kinds():
        return {path.name: oc.load(path).record.bias_kind for path in Path("results").glob("*.nc")}

    run_cli(*FIT, "--out", "results")
    np.testing.assert_array_equal(oc.load("results/fit.nc").draws["g"], fit.draws["g"])
    page = Path("results/fit.html").read_text()
    assert "kept as results/fit-1.nc" in run_cli(*FIT, "--bias", "none", "--out", "results").err
    assert Path("results/fit-1.html").read_text() == page != Path("results/fit.html").read_text()
    run_cli(*FIT, "--bias", "koh", "--out", "results", "--overwrite")
    assert read_bias_kinds() == {"fit.nc": "koh", "fit-1.nc": "orthogonal"}


def test_commands_on_saved_fits_match_the_python_api(run_cli, fit):
    fit.save("results/fit.nc")
    (other := calibrate_in_python(bias="none")).save("none.nc")
    assert run_cli("summary", "results").out == f"{fit}\n"
    ranking = oc.compare({"results": fit, "none.nc": other})
    assert run_cli("compare", "results", "none.nc").out == f"{ranking}\n"
    assert json.loads(run_cli("compare", "results", "none.nc", "--json").out)["best"] == ranking.best
    run_cli("report", "none.nc")
    assert Path("none.html").read_text() == other.report("direct.html").read_text()


def test_predict_matches_the_python_api(run_cli, fit):
    fit.save("fit.nc")
    band = fit.predict([1, 2, 3], "measurement")
    low, high = band.interval(0.9)
    expected = {"height_m": [1, 2, 3], "time_s_mean": band.mean, "time_s_sd": band.sd}
    expected |= {"time_s_low": low, "time_s_high": high}
    Path("new.csv").write_text("Planned drops\nHeight (m);note\n1,0;a\n2,0;b\n3,0;c\n")
    for input_arguments in (["--at", "height_m=1,2,3"], ["--at", "height_m=1:3:3"], ["new.csv"]):
        actual = parse_columns(
            run_cli("predict", "fit.nc", *input_arguments, "--what", "measurement", "--level", 0.9).out
        )
        assert list(actual) == list(expected)
        np.testing.assert_allclose(np.array(list(actual.values()), float), list(expected.values()), rtol=1e-9)
    run_cli("predict", "fit.nc", "--out", "all.csv")
    np.testing.assert_allclose(
        read_table("all.csv", ["time_s_mean"]).columns["time_s_mean"], fit.predict().mean
    )
    assert "exists" in run_cli("predict", "fit.nc", "--out", "drops.csv", status=2).err
    assert "Did you mean 'height_m'" in run_cli("predict", "fit.nc", "--at", "height=1", status=2).err
    assert "LOW:HIGH:COUNT" in run_cli("predict", "fit.nc", "--at", "height_m=1:2", status=2).err


def test_a_python_model_is_named_again_to_predict_elsewhere(run_cli):
    Path("model.py").write_text(FUNCTION)
    fit = oc.calibrate(lambda x, g: np.sqrt(2 * x / g), HEIGHT, TIME, {"g": (6, 14)}, seed=1, ess=200)
    fit.save("fit.nc")
    assert "--model FILE.py:FUNCTION" in run_cli("predict", "fit.nc", "--at", "x=1.23", status=2).err
    actual = json.loads(
        run_cli("predict", "fit.nc", "--at", "x=1.23", "--model", "model.py:fall", "--json").out
    )
    assert actual["y_mean"] == pytest.approx(fit.predict([1.23]).mean)


def test_predicted_text_stays_text_in_a_spreadsheet(run_cli):
    x = {"height_m": HEIGHT, "=ball": ["=1+1", "@golf"] * 8}
    oc.calibrate(FORMULA, x, {"-t": TIME}, {"g": (6, 14)}, bias="none", seed=1, ess=200).save("fit.nc")
    actual = parse_columns(run_cli("predict", "fit.nc").out)
    assert list(actual)[:3] == ["height_m", "'=ball", "'-t_mean"]
    assert set(actual["'=ball"]) == {"'=1+1", "'@golf"}


def test_init_writes_a_study_that_runs_and_never_replaces_one(run_cli):
    Path("odd.csv").write_text('Höhe [m];Ball;"Zeit ""t"""\n' + "".join(
        f"{height};golf;{time}\n".replace(".", ",") for height, time in zip(HEIGHT, TIME, strict=True)
    ), encoding="cp1252")  # fmt: skip
    run_cli("init", "odd.csv", "--out", "studies/first.toml")
    checked = run_cli("check", "studies/first.toml").out
    assert "input Höhe [m]: 0.5 to 4" in checked
    assert "Cost:" in checked
    result = json.loads(run_cli("fit", "studies/first.toml", "--bias", "none", "--ess", 200, "--json").out)
    assert result["parameters"]["b"]["mean"] == pytest.approx(np.polyfit(HEIGHT, TIME, 1)[0], abs=0.003)
    assert Path("studies/results/fit.html").is_file()
    assert "exists" in run_cli("init", "odd.csv", "--out", "studies/first.toml", status=2).err


def test_check_runs_a_slow_model_once_and_advises_a_budget(run_cli):
    Path("slow.py").write_text(
        "import time\ndef f(x, g):\n    print('ran')\n    time.sleep(1)\n    return x / g\n"
    )
    checked = run_cli(
        "check", "drops.csv", *FLAGS[:2], "--model", "slow.py:f", "--x", "height_m", "--param", "g=6:14"
    )
    assert checked.err == "ran\n"
    assert "[budget]" in checked.out


def test_design_and_fit_exchange_runs_through_tables(run_cli, fit):
    def write_runs(plan, name):
        g = np.repeat(np.array(plan["g"], float), 8)
        height = np.tile(np.unique(HEIGHT), len(plan["g"]))
        write_table(name, {"g": g, "height_m": height, "time_s": np.sqrt(2 * height / g)})

    first = parse_columns(run_cli("design", "--param", "g=6:14", "--size", 6, "--seed", 1).out)
    assert sorted((np.array(first["g"], float) - 6) // (8 / 3)) == [0, 0, 1, 1, 2, 2]
    write_runs(first, "runs-1.csv")
    study = ["drops.csv", "--x", "height_m", *FLAGS[:2], *FLAGS[4:], "--runs", "runs-*.csv"]
    run_cli("design", *study, "--size", 2, "--out", "next.csv")
    second = parse_columns(Path("next.csv").read_text())
    assert len({*first["g"], *second["g"]}) == 8
    write_runs(second, "runs-2.csv")
    emulated, direct = (
        json.loads(run_cli("fit", *study, "--json").out)["parameters"]["g"],
        fit.estimates()["g"],
    )
    assert abs(emulated["mean"] - direct.mean) < 0.5 * direct.sd


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "drops.csv"], "needs --y COLUMN and --model FORMULA and --param"),
        (["fit", "absent.csv", *FLAGS], "absent.csv cannot be read"),
        ([*FIT, "--y", "time"], "no column 'time'. Did you mean 'time_s'"),
        ([*FIT, "--param", "k"], "needs a name and a value"),
        ([*FIT, "--param", "g=1:2"], "twice"),
        ([*FIT, "--bias", "ko"], "koh"),
        ([*FIT, "--sead", "1"], "--sead"),
        ([*FIT, "--over", "height_m=5:0"], "reversed"),
        ([*FIT, "--noise-sd", "-1"], "positive"),
        ([*FIT, "--out", "drops.csv/results"], "Cannot write in"),
        ([*FIT, "--out", "fit.nc"], "Give a directory"),
        (["fit", "drops.csv", "--y", "time_s", "--model", "height/g", "--param", "g=6:14"], "'height_m'"),
        (["fit", "drops.csv", "--y", "time_s", "--model", "g*open(1)", "--param", "g=6:14"], "'open'"),
        (
            ["fit", "drops.csv", "--y", "time_s", "--model", "my.py", "--param", "g=6:14"],
            "model.py:fall_time",
        ),
        (["predict", "drops.csv"], "not a saved fit"),
        (["compare", "fit.nc"], "two or more"),
        (["design"], "Name a study"),
        (["calibrate"], "calibrate"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(run_cli, arguments, message):
    captured = run_cli(*arguments, status=2)
    assert message in captured.err
    assert captured.out == ""


def test_a_model_that_always_fails_exits_with_3(run_cli):
    flags = [flag.replace(FORMULA, "log(-height_m*g)") for flag in FIT]
    assert "failed at all" in run_cli(*flags, status=3).err


def test_a_fit_that_did_not_converge_is_printed_and_exits_with_3(run_cli, fit):
    unconverged = replace(fit.record.diagnostics["g"], rhat=np.inf)
    oc.Fit(replace(fit.record, diagnostics=fit.record.diagnostics | {"g": unconverged}), fit.model).save(
        "fit.nc"
    )
    result = json.loads(run_cli("summary", "fit.nc", "--json", status=3).out)
    assert (result["converged"], result["parameters"]["g"]["rhat"]) == (False, None)


def test_ctrl_c_ends_cleanly():
    Path("slow.py").write_text(
        "import time\ndef f(x, g):\n    open('started', 'w').close()\n    time.sleep(99)\n"
    )
    flags = [flag.replace(FORMULA, "slow.py:f") for flag in FIT]
    command = [sys.executable, "-m", "orthocal", *flags, "--x", "height_m", "--out", "results"]
    # A shell's background job ignores SIGINT, and would pass that on.
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as process:
        while process.poll() is None and not Path("started").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1] == "orthocal: interrupted.\n"
    assert process.returncode == 130
    assert not Path("results").exists()


def test_help_imports_nothing_heavy():
    script = "import sys; from orthocal.cli import main; main(['fit', '--help']); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "--noise-sd" in words
    assert not {"numpy", "scipy", "pandas", "matplotlib", "pydantic"} & set(words)
