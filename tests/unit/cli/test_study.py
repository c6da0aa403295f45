import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import orthocal as oc
from orthocal.cli.flags import Flags, open_study
from orthocal.cli.noise import build_noise_argument
from orthocal.cli.study_check import check_study
from orthocal.tables import write_table
from tests.support.table_variants import build_table_variants
from tests.support.text import unwrapped

RNG = np.random.default_rng(2)
X = {"load": np.round(RNG.uniform(1, 4, 14), 3), "heat": np.round(RNG.uniform(0, 1, 14), 3)}
X["metal"] = np.array(["steel", "zinc allié"] * 7)
LOAD = {"load": X["load"]}
SIZE = np.round(2 * X["load"] + 0.3 * X["heat"] + RNG.normal(0, 0.05, 14), 3)
MASS = np.where(np.arange(14) == 3, np.nan, np.round(2 * np.sqrt(X["load"]) + RNG.normal(0, 0.05, 14), 3))
SD = np.linspace(0.04, 0.08, 14)
KEEP = 1.0 * (np.arange(14) != 5)
SLOPES = np.linspace(1, 3, 7)
GRID = np.linspace(1, 4, 6)

MODELS = """
import numpy as np
def line(load, a): return a * load
def slope(load, a): return {"a": load}
def driven(x, a): return a * x["load"] + np.cumsum(x["heat"]) / 50
"""
PROGRAM = "import sys\nprint(*(float(sys.argv[1]) * float(load) for load in sys.argv[2:]))\n"
FUNCTIONS = {}
exec(MODELS, FUNCTIONS)


@pytest.fixture
def study(tmp_path):
    """Create studies outside the working directory, since their paths are relative to the study file."""
    write_table(tmp_path / "data.csv", X | {"size": SIZE, "mass": MASS, "size sd": SD, "keep": KEEP})
    write_table(tmp_path / "nodes.csv", {"load": [1.5, 2.5, 3.5], "w": [1, 2, 1]})
    write_table(tmp_path / "curves.csv", {"a": SLOPES} | {f"{load:g}": SLOPES * load for load in GRID})
    write_table(tmp_path / "design.csv", {"run": np.arange(7), "a": SLOPES})
    runs = {
        "run": np.repeat(np.arange(7), 6),
        "load": np.tile(GRID, 7),
        "size": np.outer(SLOPES, GRID).ravel() / 4,
    }
    write_table(tmp_path / "results.csv", runs)
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "broken.py").write_text("import math\nmath.sqrt(-1)\n")

    def create_study(text, **flags):
        (tmp_path / "study.toml").write_text(text, encoding="utf-8")
        return open_study(tmp_path / "study.toml", Flags(**flags))

    return create_study


def build_toml(
    data="y = 'size'", model="formula = 'a*load'", parameters="a = [1, 3]", rest="", file="data.csv"
):
    return f"seed = 3\ness = 100\n[data]\nfile = '{file}'\n{data}\n[model]\n{model}\n[parameters]\n{parameters}\n{rest}"


def build_arguments(model="a*load", x=LOAD, y=None, params=None, **options):
    return {"model": model, "x": x, "y": y or {"size": SIZE}, "params": params or {"a": (1, 3)}, **options}


ONE_INPUT = "y = 'size'\nx = 'load'"
EQUIVALENTS = {
    "priors and bias": (
        build_toml(
            "y = 'size'\nnoise_sd = 'size sd'\nmeasured = 'keep'",
            "formula = 'a*load + b + c'",
            "a = 'lognorm(0.5, scale=2)'\nb = 'normal(0, 1)'\nc = 0",
            "[bias]\nkind = 'koh'\nkernel = 'matern32'\nlengthscale = 1\nsd = 0.2",
        ),
        build_arguments(
            "a*load + b + c",
            y={"size": np.where(KEEP, SIZE, np.nan)},
            params={"a": stats.lognorm(0.5, scale=2), "b": stats.norm(0, 1), "c": 0},
            bias=oc.Bias("koh", "matern32", 1, 0.2),
            noise_sd=SD,
        ),
    ),
    "function, jacobian and Sobolev": (
        build_toml(
            ONE_INPUT,
            "function = 'models.py:line'\njacobian = 'models.py:slope'",
            rest="[loss]\nover = 'beta(2, 2, loc=1, scale=3)'\norder = 1\nlength = 0.5",
        ),
        build_arguments(
            FUNCTIONS["line"],
            pd.Series(X["load"], name="load"),
            jacobian=FUNCTIONS["slope"],
            loss=oc.Loss(stats.beta(2, 2, loc=1, scale=3), 1, 0.5),
        ),
    ),
    "outputs": (
        build_toml(
            "y = ['size', 'mass']\nx = ['load', 'metal']\nnoise_sd = { size = 0.1, mass = 'relative' }",
            "formula = { size = 'a*load', mass = 'a*sqrt(load)' }",
            rest="[loss]\nover = { load = [1, 4], metal = { levels = ['steel'] } }\nweights = { size = 1, mass = 2 }",
        ),
        build_arguments(
            {"size": "a*load", "mass": "a*sqrt(load)"},
            {"load": X["load"], "metal": X["metal"]},
            {"size": SIZE, "mass": MASS},
            noise_sd={"size": 0.1, "mass": "relative"},
            loss=oc.Loss({"load": (1, 4), "metal": oc.Levels(["steel"])}, weights={"size": 1, "mass": 2}),
        ),
    ),
    "noise": (
        build_toml("y = 'size'\nnoise = { variance = 'signal', tails = 'normal' }"),
        build_arguments(noise=oc.Noise(variance="signal", tails="normal")),
    ),
    "drivers": (
        build_toml(ONE_INPUT + "\ndrivers = 'heat'", "function = 'models.py:driven'"),
        build_arguments(FUNCTIONS["driven"], {"load": X["load"], "heat": X["heat"]}, drivers="heat"),
    ),
    "points": (
        build_toml(rest="[loss]\npoints = 'nodes.csv'\npoint_weights = 'w'"),
        build_arguments(loss=oc.Loss(oc.Points([1.5, 2.5, 3.5], [1, 2, 1]))),
    ),
    "curves": (
        build_toml(ONE_INPUT, "runs = 'curves.csv'\ncurves = true", rest="[loss]\nexpected = true"),
        build_arguments(
            oc.Runs(np.round(GRID, 6), {"a": SLOPES}, np.outer(SLOPES, GRID)), loss=oc.Loss(expected=True)
        ),
    ),
    "runs joined to a design": (
        build_toml(ONE_INPUT, "runs = 'res*.csv'\ndesign = 'design.csv'\nscale = 4"),
        build_arguments(oc.Runs(GRID, {"a": SLOPES}, np.outer(SLOPES, GRID))),
    ),
}


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_a_study_and_the_python_call_give_the_same_draws(study, name):
    text, arguments = EQUIVALENTS[name]
    actual, expected = (
        oc.calibrate(**study(text).build_arguments()),
        oc.calibrate(**arguments, seed=3, ess=100),
    )
    np.testing.assert_equal(actual.draws | actual.hyperparameters, expected.draws | expected.hyperparameters)
    assert "were not used" not in unwrapped(actual)


def test_a_program_on_a_budget_keeps_its_journal_beside_the_study(study, tmp_path):
    command = [sys.executable, "-S", "program.py", "{a}", "{load}"]
    text = build_toml(
        ONE_INPUT, f"command = {command}\nfiles = 'program.py'", rest="[budget]\nruns = 6\nworkers = 1"
    )
    actual = oc.calibrate(**study(text).build_arguments())
    program = oc.Command(command, files="program.py", base=tmp_path)
    expected = oc.calibrate(**build_arguments(program), budget=oc.Budget(6, journal=False), seed=3, ess=100)
    np.testing.assert_equal(actual.draws, expected.draws)
    assert (tmp_path / "orthocal-runs.jsonl").is_file()


def test_a_study_sends_its_function_to_a_dask_scheduler(study):
    from distributed import LocalCluster

    options = {"n_workers": 1, "processes": False, "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(host="127.0.0.1", **options) as cluster:
        budget = f"[budget]\nruns = 6\njournal = false\nscheduler = '{cluster.scheduler_address}'"
        loaded_study = study(build_toml(ONE_INPUT, "function = 'models.py:line'", rest=budget))
        with loaded_study.open_executor() as client:
            actual = oc.calibrate(**loaded_study.build_arguments(), executor=client)
        assert cluster.workers[0].state.executed_count >= 6
    direct = oc.calibrate(**build_arguments(), seed=3, ess=100).estimates()["a"]
    assert abs(actual.estimates()["a"].mean - direct.mean) < 0.5 * direct.sd


def test_several_inputs_and_a_text_column_give_the_same_draws_in_every_form(study, tmp_path):
    def sample_draws(file):
        model = """formula = 'a*load + b*heat*(metal == "steel")'"""
        text = build_toml(
            model=model, parameters="a = [1, 3]\nb = [-1, 1]", rest="[bias]\nkind = 'none'", file=file
        )
        return oc.calibrate(**study(text).build_arguments()).draws

    expected = sample_draws("data.csv")
    rows = [list(row) for row in zip(*(column.tolist() for column in (*X.values(), SIZE)), strict=True)]
    for name, content in build_table_variants([*X, "size"], rows).items():
        (tmp_path / name).write_bytes(content)
        np.testing.assert_equal(sample_draws(name), expected, err_msg=name)


def test_curve_tables_report_every_unused_column(study, tmp_path):
    def read_curves(*texts):
        for number, text in enumerate(texts):
            (tmp_path / f"part-{number}.csv").write_text(text)
        loaded_study = study(build_toml(ONE_INPUT, "runs = 'part-*.csv'\ncurves = true", "a = [1, 3]\nc = 7"))
        return loaded_study.load_runs().match_names(LOAD, ["a"], {"c": 7.0}, ["size"]), loaded_study.notes

    first = '"a","c","0.5","4","end"\n"1","6","0.5","4","9"\n"2","7","1","8","9"\n'
    table, notes = read_curves(first, "a,0.5,4\n3,1.5,12\n")
    assert (table.inputs["load"].tolist(), table.theta["c"].tolist()) == ([0.5, 4], [6, 7, 7])
    assert table.outputs["size"].tolist() == [[0.5, 4], [1, 8], [1.5, 12]]
    assert "'end'" in notes[0]
    with pytest.raises(oc.InputError, match="other headings"):
        read_curves(first, "a,0.5,3\n3,1.5,9\n")
    with pytest.raises(oc.InputError, match="row 3 has 'crashed'"):
        read_curves(first, "a,0.5,4\n3,1.5,12\n2.5,1,crashed\n")


def test_flags_override_a_study_and_start_from_the_working_directory(study, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    Path("mine.py").write_text("def f(load, a): return 7 * a * load")
    arguments = study(
        build_toml(ONE_INPUT), model=["mine.py:f"], param=["a=2:5"], seed=0, bias="koh"
    ).build_arguments()
    assert (arguments["model"](1, 1), arguments["params"], arguments["seed"], arguments["bias"].kind) == (
        7,
        {"a": (2, 5)},
        0,
        "koh",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            build_toml(rest="[bias]\nkernal = 'gaussian'"),
            r"`bias.kernal` is not a setting. Did you mean 'kernel'",
        ),
        (build_toml(rest="[bais]\nkind = 'koh'"), "Did you mean 'bias'"),
        (build_toml(rest="[loss]\nnoise-sd = 1"), r"belongs under \[data\], as 'noise_sd'"),
        (build_toml(rest="[loss]\nseed = 1"), "belongs at the top"),
        (build_toml(rest="[bias]\nkind = 'ko'"), "`bias.kind` is 'ko'.*'koh'"),
        (build_toml(rest="[loss]\norder = 1.5"), "`loss.order` is 1.5"),
        (build_toml(parameters="a = [1, 2, 3]"), r"`parameters.a` is \[1, 2, 3\], and must be \[low, high\]"),
        (build_toml(parameters="a = 'normel(1, 2)'"), "`parameters.a`.*Did you mean 'normal'"),
        (build_toml(parameters="a = 'uniform(1, 3)'"), "give just its bounds"),
        (build_toml(parameters="a = 'normal(1, -2)'"), "outside the values"),
        (build_toml(parameters="a = 'normal(open(1))'"), "plain numbers"),
        (build_toml(rest="[budget]\nworkers = 2"), "`workers`, which does nothing without `runs`"),
        (build_toml(data=""), "`data.y` is missing"),
        (build_toml(model="formula = 'a'\nfunction = 'models.py:line'"), "exactly one of"),
        (build_toml(model="formula = 'a*load'\ntimeout = 3"), "`timeout`, which goes with command"),
        (build_toml(model="function = 'models.py:line'"), "`data.x`"),
        (build_toml(ONE_INPUT, "function = 'models.py:lin'"), "Did you mean 'line'"),
        (build_toml(ONE_INPUT, "function = 'broken.py:f'"), "Importing broken.py failed at line 2"),
        (build_toml(ONE_INPUT, "runs = 'none*.csv'"), "No file matches"),
        (
            build_toml("y = 'size'\nnoise_sd = 'keep'"),
            "data.csv, row 7, noise sd 'keep' must be a number above 0",
        ),
        (build_toml("y = 'size'\nmeasured = 'load'"), "row 2, column 'load' must be 1"),
        (build_toml(rest="[loss]\norder = “1”"), "not valid TOML.*line 11"),
    ],
)
def test_invalid_study_error_names_the_key(study, text, message):
    with pytest.raises(oc.InputError, match=message):
        study(text).build_arguments()


def build_noise_toml(setting):
    formulas = "formula = { size = 'a*load', mass = 'a*sqrt(load)' }"
    return build_toml(f"y = ['size', 'mass']\nnoise = {setting}", formulas)


@pytest.mark.parametrize(
    ("setting", "flags", "expected"),
    [
        ("'iid'", ["iid"], "iid"),
        (
            "{ correlation = 'ar1', tails = 'normal' }",
            ["correlation=ar1, tails=normal"],
            oc.Noise(correlation="ar1", tails="normal"),
        ),
        (
            "{ variance = 'signal', tails = 'heavy' }",
            ["variance=signal", "tails=heavy"],
            oc.Noise(variance="signal", tails="heavy"),
        ),
        (
            "{ size = 'iid', mass = { correlation = 'none', tails = 'heavy' } }",
            ["size=iid", "mass=correlation=none,tails=heavy"],
            {"size": "iid", "mass": oc.Noise(correlation="none", tails="heavy")},
        ),
    ],
)
def test_the_noise_key_and_flag_give_the_python_argument(study, setting, flags, expected):
    assert study(build_noise_toml(setting)).build_arguments()["noise"] == expected
    overridden_study = study(build_noise_toml("{ size = { variance = 'constant' } }"), noise=flags)
    assert overridden_study.build_arguments()["noise"] == expected


def test_an_output_may_have_the_name_of_a_noise_part():
    assert build_noise_argument({"variance": "iid"}, ["variance"]) == {"variance": "iid"}
    assert build_noise_argument({"variance": "signal"}, ["variance"]) == oc.Noise(variance="signal")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("0.1", '`data.noise` is 0.1, and must be "auto", "iid"'),
        ("'relative'", "`data.noise`.* is 'relative'. Give 'auto', 'iid'.*`data.noise_sd`"),
        ("{ corelation = 'ar1' }", "`data.noise`.*'corelation'.*Did you mean 'correlation'"),
        ("{ correlation = 'ar' }", "`data.noise`.*correlation is 'ar'.*'ar1'"),
        ("{ tails = 'iid' }", "`data.noise`.*tails is 'iid'"),
        ("{ siz = 'iid' }", "Did you mean 'size'"),
        ("{ size = 'ar1' }", "`data.noise.size`.* is 'ar1'"),
        ("{ size = { tail = 'heavy' } }", "`data.noise.size.tail`.*Did you mean 'tails'"),
        ("{ size = 'iid', tails = 'heavy' }", "both `tails` and settings by output"),
    ],
)
def test_invalid_noise_error_names_the_key(study, setting, message):
    with pytest.raises(oc.InputError, match=message):
        study(build_noise_toml(setting)).build_arguments()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["iid", "auto"], "needs a name and a value"), (["tails=heavy,tails=normal"], "'tails' twice")],
)
def test_invalid_noise_flag_error_names_the_flag(study, flags, message):
    with pytest.raises(oc.InputError, match=f"--noise .*{message}"):
        study(build_toml(), noise=flags)


def test_check_shows_the_noise_setting_of_each_output(study):
    lines = check_study(study(build_noise_toml("{ mass = { correlation = 'none', tails = 'heavy' } }")))
    settings = [line.partition(", form ")[2] for line in lines if line.startswith("  output")]
    assert settings == ["auto", "correlation=none,tails=heavy"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_study_encoding_is_inferred(tmp_path, encoding):
    (path := tmp_path / "study.TOML").write_text(build_toml("y = 'größe'"), encoding=encoding, newline="\r\n")
    assert open_study(path, Flags()).settings.data.y == ["größe"]


def test_check_accepts_a_model_that_depends_on_row_order(study, tmp_path):
    write_table(tmp_path / "replicates.csv", {"load": [3, 1, 2, 1, 4, 3], "size": [6, 2.5, 4, 2.1, 8.4, 6.2]})
    (tmp_path / "ordered.py").write_text(
        "import numpy as np\ndef f(load, a): return a * load + np.arange(6) / 10\n"
    )
    text = build_toml(
        ONE_INPUT, "function = 'ordered.py:f'", rest="[loss]\nover = 'data'", file="replicates.csv"
    )
    assert any(line.startswith("The model works") for line in check_study(study(text)))
