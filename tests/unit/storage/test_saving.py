import json
import pickle
import signal
import subprocess
import sys
from functools import cache

import h5py
import numpy as np
import pytest
from scipy import stats

import orthocal as oc
from orthocal.results.stored_model import ModelNeededError
from orthocal.storage.schema import FORMAT_VERSION
from tests.support.paths import TESTS_DIRECTORY
from tests.support.saved_fits import assert_predicts_alike, assert_same, compute_reported_values
from tests.support.text import unwrapped

RNG = np.random.default_rng(4)
X = np.linspace(0.2, 3, 12)
NOISE = RNG.normal(0, 0.05, (2, 12))
Y = 2 * X + 0.3 * np.sin(2 * X) + NOISE[0]
DENSE_X = np.linspace(0.2, 3, 3000)
BALLS = {"height": X, "ball": np.array(["golf", "légère"] * 6)}
DRIVEN_SERIES = {"time": X, "voltage": np.cos(5 * X)}
SLOPES = np.linspace(1, 3, 8)


def line(x, a):
    return a * x


def evaluate_unbatched(x, a):
    return float(a) * float(x)


def two_outputs(x, a, b):
    return {"length/time": a * x["height"] + b * (x["ball"] == "golf"), "chain": a * np.sqrt(x["height"])}


def evaluate_driven(x, a):
    return a * np.cumsum(1 + x["voltage"]) / 4


def build_case(model=line, x=X, y=Y, params=None, **options):
    return {"model": model, "x": x, "y": y, "params": params or {"a": (1, 3)}, **options}


CASES = {
    "formula": build_case(
        "a*x + b", params={"a": stats.norm(2, 1), "b": 0.1}, loss=oc.Loss(stats.beta(2, 2, scale=3))
    ),
    "function": build_case(),
    "koh": build_case(bias=oc.Bias("koh", "matern32", lengthscale=1.0), noise_sd=0.05 + 0.01 * X),
    "none": build_case(evaluate_unbatched, bias="none", noise_sd="relative"),
    "sobolev": build_case(bias=oc.Bias(kernel="gaussian", sd=0.3), loss=oc.Loss((0, 3), order=2)),
    "points": build_case(loss=oc.Loss(oc.Points([0.5, 1.5, 2.5], [1, 2, 1]))),
    "on a bound": build_case(params={"a": (1, 1.97)}),
    "outputs and text": build_case(
        two_outputs,
        BALLS,
        {"length/time": Y, "chain": np.where(X < 0.5, np.nan, 2 * np.sqrt(X) + NOISE[1])},
        {"a": (1, 3), "b": (-1, 1)},
    ),
    "drivers": build_case(
        evaluate_driven, DRIVEN_SERIES, evaluate_driven(DRIVEN_SERIES, 2) + NOISE[0], drivers="voltage"
    ),
    "no inputs": build_case(lambda a: {"u": a, "v": a**2}, None, {"u": [2.1], "v": [3.9]}, noise_sd=0.1),
    "many rows": build_case(
        lambda x, a: x**a,
        DENSE_X,
        DENSE_X**2 + 0.1 * np.sin(DENSE_X) + RNG.normal(0, 0.1, 3000),
        loss=oc.Loss("data"),
    ),
    "long series": build_case(
        x=DENSE_X[::5],
        y=2 * DENSE_X[::5] + np.cumsum(RNG.normal(0, 0.02, 600)),
        bias=oc.Bias(lengthscale=0.01),
        noise="iid",  # the state-space solver requires independent noise
    ),
    "curves": build_case(oc.Runs(X, {"a": SLOPES}, np.outer(SLOPES, X))),
}


@cache
def fit_case(name):
    return oc.calibrate(**CASES[name], ess=200, seed=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


@pytest.fixture
def saved(path):
    fit_case("function").save(path)
    return path


@pytest.mark.parametrize("name", CASES)
def test_a_fit_survives_whole_without_its_model(name, path):
    fit = fit_case(name)
    fit.save(path)
    loaded = oc.load(path)
    assert_same(fit.record, loaded.record)
    assert str(loaded) == str(fit)
    assert_predicts_alike(fit, loaded, whats=["model", "measurement"])
    np.testing.assert_allclose(loaded.loo().corrected.elpd, fit.loo().corrected.elpd, rtol=1e-5)


@pytest.mark.parametrize("name", ["formula", "curves"])
def test_a_formula_or_an_emulator_predicts_anywhere(name, path):
    fit_case(name).save(path)
    assert_predicts_alike(fit_case(name), oc.load(path), [0.33, 2.9])


def test_a_function_is_needed_only_at_new_inputs(saved):
    fit, loaded = fit_case("function"), oc.load(saved)
    assert_predicts_alike(fit, loaded, X[[7, 2, 2]])
    with pytest.raises(ModelNeededError, match=r"line at inputs that were not measured.*model=function"):
        loaded.predict([0.33])
    with pytest.raises(ModelNeededError):
        loaded.sensitivity()
    assert_predicts_alike(fit, oc.load(saved, model=line), [0.33, 2.9])


@pytest.mark.parametrize("name", ["none", "many rows"])
def test_stored_draws_serve_any_number_of_draws_at_any_measured_rows(name, path):
    fit, x = fit_case(name), CASES[name]["x"][[5, 1]]
    fit.save(path)
    found, expected = oc.load(path).predict(x, "model", draws=77), fit.predict(x, "model")
    assert len(found.draws) == 77
    assert (np.abs(found.mean - expected.mean) < 0.5 * expected.sd).all()
    exact = np.array([[CASES[name]["model"](value, a) for value in x] for a in found.parameters["a"]])
    assert (np.abs(found.draws - exact) < 1e-3 * expected.sd).all()


def test_a_loaded_fit_reports_and_is_saved_again_as_before(saved):
    oc.load(saved).save(again := saved.with_name("again.nc"))
    pages = [
        fit.report(saved.with_suffix(".html")).read_text() for fit in (fit_case("function"), oc.load(again))
    ]
    assert pages[0] == pages[1]


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("function", lambda x, a: 1.01 * a * x, "not the model"),
        ("function", lambda x, b: b * x, "does not take"),
        ("formula", "a*x^2 + b", "holds its own formula"),
    ],
)
def test_another_model_is_refused(name, model, message, path):
    fit_case(name).save(path)
    with pytest.raises(oc.InputError, match=message):
        oc.load(path, model)


def test_many_rows_make_a_small_file(path):
    fit = fit_case("many rows")
    fit.save(path)
    assert path.stat().st_size < fit.predict(what="model").draws.nbytes / 3


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_opens_the_file_as_it_is(path):
    import arviz

    fit = fit_case("outputs and text")
    fit.save(path)
    opened = arviz.from_netcdf(str(path))
    np.testing.assert_array_equal(opened.posterior["a"].transpose("chain", "draw"), fit.draws["a"])
    np.testing.assert_array_equal(opened.observed_data["length∕time"], Y)
    np.testing.assert_array_equal(opened.constant_data["ball"], BALLS["ball"])
    table = arviz.summary(opened, round_to="none")
    assert table.loc["b", "mean"] == pytest.approx(fit.estimates()["b"].mean)
    assert table.loc["b", "ess_bulk"] == pytest.approx(fit.estimates()["b"].ess, rel=0.05)
    about = opened.posterior.attrs
    assert (about["seed"], about["inference_library_version"]) == (1, oc.__version__)
    assert json.loads(about["settings"])["bias"] == "orthogonal"
    assert json.loads(about["versions"])["numpy"] == np.__version__
    np.testing.assert_array_equal(fit.to_arviz().posterior["a"], fit.draws["a"])


def test_only_the_same_result_is_replaced_unasked(saved):
    oc.calibrate(**CASES["function"], ess=200, seed=1).save(saved)
    notes = saved.with_name("notes.txt")
    notes.write_text("mine")
    for taken in (saved, notes):
        before = taken.read_bytes()
        with pytest.raises(oc.InputError, match="overwrite=True"):
            fit_case("koh").save(taken)
        assert taken.read_bytes() == before
    fit_case("koh").save(saved, overwrite=True)
    assert oc.load(saved).record.bias_kind == "koh"


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_write_that_stops_halfway_leaves_the_earlier_file(saved, is_killed):
    """The kernel's limit on a file's size kills the process in mid-write, or else acts as a full disk."""
    before = saved.read_bytes()
    script = f"""
import resource, signal, orthocal as oc
fit = oc.load({str(saved)!r})
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if is_killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) // 2},) * 2)
fit.save({str(saved)!r}, overwrite=True)
"""
    run = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True, timeout=120)
    assert saved.read_bytes() == before
    if is_killed:
        assert run.returncode == -signal.SIGXFSZ
    else:
        assert "InputError: Cannot write" in run.stderr
        assert list(saved.parent.iterdir()) == [saved]


def test_damage_is_reported_or_harmless(saved):
    content, record = saved.read_bytes(), fit_case("function").record
    rng, refused = np.random.default_rng(0), 0
    for place in [*rng.integers(len(content), size=30), *rng.integers(20_000, size=30)]:
        saved.write_bytes(content[:place] + bytes([content[place] ^ 0xFF]) + content[place + 1 :])
        try:
            assert_same(record, oc.load(saved).record)
        except oc.InputError as error:
            refused += "damaged" in str(error)
    assert refused > 15
    for length in (0, 5, 1000, len(content) - 1):
        saved.write_bytes(content[:length])
        with pytest.raises(oc.InputError, match="damaged"):
            oc.load(saved)


def test_newer_and_foreign_files_are_named(saved):
    with h5py.File(saved, "r+") as file:
        file["orthocal"].attrs["format_version"] = 99
    with pytest.raises(oc.InputError, match=r"newer format \(version 99\).*upgrade"):
        oc.load(saved)
    fit_case("function").to_arviz().to_netcdf(saved, engine="h5netcdf")
    with pytest.raises(oc.InputError, match="not a fit saved by orthocal"):
        oc.load(saved)
    saved.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(oc.InputError, match="not a saved fit"):
        oc.load(saved)
    with pytest.raises(oc.InputError, match="No such file"):
        oc.load(saved.with_name("absent.nc"))


FIRST_VERSION_BY_FIXTURE = {
    "function": 1,
    "formula": 1,
    "curves": 1,
    "scattered": 1,
    "noise": 5,
    "censored": 5,
}


@pytest.mark.parametrize(
    ("name", "version"),
    [
        (name, version)
        for name, first_version in FIRST_VERSION_BY_FIXTURE.items()
        for version in range(first_version, FORMAT_VERSION + 1)
    ],
)
def test_files_of_every_format_open_whole(name, version):
    fixture_directory = TESTS_DIRECTORY / "saved" / f"version-{version}"
    if version == FORMAT_VERSION and not fixture_directory.exists():
        pytest.skip("Write this version's files with `python -m tests.saved.make` before releasing it.")
    fit, expected = (
        oc.load(fixture_directory / f"{name}.nc"),
        json.loads((fixture_directory / "answers.json").read_text())[name],
    )
    with h5py.File(fixture_directory / f"{name}.nc") as file:
        np.testing.assert_array_equal(fit.draws["a"], file["posterior/a"])
        np.testing.assert_array_equal(
            fit.record.x[:, 0], file["constant_data"][fit.record.input_space.names[0]]
        )
    found = compute_reported_values(fit)
    assert found["estimates"] == {key: pytest.approx(each) for key, each in expected["estimates"].items()}
    assert found["warnings"] == expected["warnings"]
    # Later releases may pick other draws for these, so they agree only to the draws' own error.
    for output in fit.record.outputs:
        mean, sd = np.array(found["reality"][output.name])
        expected_mean, expected_sd = np.array(expected["reality"][output.name])
        rows = output.measured.measured_rows
        assert (np.abs(mean - expected_mean) < 0.3 * expected_sd)[rows].all()
        np.testing.assert_allclose(sd[rows], expected_sd[rows], rtol=0.25)
        # An unmeasured row can be an extrapolation, whose band is wider than releases before 0.4.0 gave.
        assert (sd > 0.75 * expected_sd).all()
        assert (np.abs(mean - expected_mean) < 2 * sd).all()
    assert found["elpd"] == pytest.approx(expected["elpd"], abs=2)
    assert f"(seed {fit.record.seed})" in unwrapped(fit)
