"""`transform`: a fit equals that of the transformed model and data, and reports in the user's units."""

import json

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import orthocal as oc

X = np.linspace(0.2, 4, 24)
Y = 50 * np.exp(-0.7 * X + 0.15 * np.sin(2 * X) + 0.08 * np.random.default_rng(0).standard_normal(len(X)))
PARAMS = {"a": (20, 90), "k": (0.3, 1.2)}
OPTIONS = {"seed": 1, "ess": 200, "noise": "iid"}


def decay(x, a, k):
    return a * np.exp(-k * x)


@pytest.fixture(scope="module")
def log_fit():
    return oc.calibrate(decay, X, Y, PARAMS, transform="log", **OPTIONS)


@pytest.fixture(scope="module")
def manual_fit():
    return oc.calibrate(lambda x, a, k: np.log(decay(x, a, k)), X, np.log(Y), PARAMS, **OPTIONS)


def test_draws_equal_those_of_a_manual_transform(log_fit, manual_fit):
    for name, expected in manual_fit.draws.items():
        assert_array_equal(log_fit.draws[name], expected)


@pytest.mark.parametrize("what", ["model", "reality", "measurement"])
def test_predictions_are_back_transformed_draws(log_fit, manual_fit, what):
    band, expected = log_fit.predict([1, 2.5], what), np.exp(manual_fit.predict([1, 2.5], what).draws)
    assert_allclose(band.draws, expected)
    assert_allclose([band.mean, band.sd], [expected.mean(axis=0), expected.std(axis=0)])


def test_bias_is_reality_minus_model_in_user_units(log_fit):
    reality, model, bias = (log_fit.predict(X, what) for what in ("reality", "model", "bias"))
    assert_allclose(bias.draws, reality.draws - model.draws, atol=1e-12)
    assert_allclose(bias.mean, reality.mean - model.mean, atol=1e-10)


def test_leave_one_out_includes_the_jacobian(log_fit, manual_fit):
    actual, manual = log_fit.loo(), manual_fit.loo()
    assert_array_equal(actual.measured, Y)
    for name in ("model", "corrected"):
        predictions, expected = getattr(actual, name), getattr(manual, name)
        assert_allclose(predictions.log_density, expected.log_density - np.log(Y))
        assert_allclose(predictions.elpd, expected.elpd - np.log(Y).sum())
        assert_allclose([predictions.low, predictions.high], np.exp([expected.low, expected.high]))
        lognormal = stats.lognorm(expected.sd, scale=np.exp(expected.mean))
        assert_allclose([predictions.mean, predictions.sd], [lognormal.mean(), lognormal.std()])
        assert_allclose(predictions.mean_absolute_error["y"], np.abs(lognormal.median() - Y).mean())


def test_compare_prefers_the_scale_of_the_noise():
    y = decay(X, 50, 0.9) * np.exp(0.2 * np.random.default_rng(1).standard_normal(len(X)))
    fits = {
        transform: oc.calibrate(decay, X, y, PARAMS, transform=transform, bias="none", **OPTIONS)
        for transform in ("none", "sqrt", "log")
    }
    ranking = oc.compare(fits)
    assert list(ranking) == ["log", "sqrt", "none"]
    true_elpd = stats.lognorm(0.2, scale=decay(X, 50, 0.9)).logpdf(y).sum()
    assert ranking["log"].elpd == pytest.approx(true_elpd, abs=5)


def test_square_root_accepts_zero_counts_and_a_jacobian():
    x = np.linspace(0, 6, 25)
    counts = np.random.default_rng(0).poisson(2 * x)
    options = {"params": {"rate": (0.5, 5)}, "bias": "none", **OPTIONS}
    manual = oc.calibrate(lambda x, rate: np.sqrt(rate * x), x, np.sqrt(counts), **options)
    fit = oc.calibrate(
        lambda x, rate: rate * x, x, counts, transform="sqrt", jacobian=lambda x, rate: {"rate": x}, **options
    )
    assert_allclose(fit.model.bind_jacobian(x[:, None])(np.array([[4.0]]))[0, 0, 0], np.sqrt(x) / 4)
    assert fit.draws["rate"].mean() == pytest.approx(manual.draws["rate"].mean(), rel=0.01)
    assert fit.predict(what="measurement").draws.min() == 0
    is_zero = counts == 0
    slopes = np.where(is_zero, 1, 2 * np.sqrt(counts))
    assert is_zero.any()
    assert_allclose(fit.loo().model.log_density, manual.loo().model.log_density - np.log(slopes), atol=0.05)


def test_outputs_have_separate_transforms():
    y = {"level": Y, "offset": X - 2 + 0.1 * np.random.default_rng(2).standard_normal(len(X))}
    formulas = {"level": "a * exp(-k * x)", "offset": "k * (x - 2)"}
    fit = oc.calibrate(formulas, X, y, PARAMS, transform={"level": "log"}, **OPTIONS)
    reality, model, bias = (fit.predict(what=what) for what in ("reality", "model", "bias"))
    assert_allclose(reality["level"].mean, Y, rtol=0.25)
    assert_allclose(reality["offset"].mean, X - 2, atol=0.2)
    for name in y:
        assert_allclose(bias[name].draws, reality[name].draws - model[name].draws, atol=1e-12)


def test_parameters_outside_the_domain_are_excluded():
    fit = oc.calibrate("a * x", X, 3 * X * Y / decay(X, 50, 0.7), {"a": (-10, 5)}, transform="log", **OPTIONS)
    assert fit.estimates()["a"].mean == pytest.approx(3, abs=0.2)
    for what in ("model", "reality", "bias", "measurement"):
        assert not fit.predict([0.0], what).draws.any()


def test_run_table_equals_a_manually_transformed_table():
    design = oc.design(PARAMS, 20)
    curves = decay(X, *design.to_numpy().T[..., None])
    curves[3] *= -1
    log_curves = np.log(np.where(curves > 0, curves, np.nan))
    fit = oc.calibrate(oc.Runs(X, design, curves), X, Y, PARAMS, transform="log", **OPTIONS)
    manual = oc.calibrate(oc.Runs(X, design, log_curves), X, np.log(Y), PARAMS, **OPTIONS)
    assert fit.record.emulation.failed == 1
    assert_allclose(fit.predict().draws, np.exp(manual.predict().draws))
    assert [warning.code for warning in fit.warnings] == [warning.code for warning in manual.warnings]


def test_runs_that_are_zero_at_a_measured_input_are_rejected():
    slopes = np.linspace(1, 5, 10)
    runs = oc.Runs(X, {"a": slopes}, slopes[:, None] * (X - 0.2))
    with pytest.raises(oc.InputError, match=r"No run has a positive value of 'y' where x=0.2.*not measured"):
        oc.calibrate(runs, X, Y, {"a": (1, 5)}, transform="log")


def test_budget_journals_untransformed_values(tmp_path, log_fit):
    journal = tmp_path / "runs.jsonl"
    fit = oc.calibrate(decay, X, Y, PARAMS, transform="log", budget=oc.Budget(20, journal=journal), **OPTIONS)
    expected = log_fit.estimates()["k"]
    assert fit.estimates()["k"].mean == pytest.approx(expected.mean, abs=0.5 * expected.sd)
    run = next(entry for entry in map(json.loads, journal.read_text().splitlines()) if "outputs" in entry)
    assert max(run["outputs"]["y"]) == pytest.approx(decay(X[0], **run["theta"]), rel=0.05)


@pytest.mark.parametrize("model", [None, decay])
def test_saved_fit_keeps_its_transform(tmp_path, log_fit, model):
    log_fit.save(tmp_path / "fit.nc")
    loaded = oc.load(tmp_path / "fit.nc", model)
    assert repr(loaded) == repr(log_fit)
    assert_allclose(loaded.predict(what="bias").draws, log_fit.predict(what="bias").draws, atol=1e-6)
    assert_array_equal(loaded.to_arviz()["observed_data"]["y"], Y)


def test_summary_names_the_scale_and_plots_use_user_units(log_fit):
    assert "bias in log(y)" in " ".join(repr(log_fit).split())
    for kind, expected in {"fit": Y, "bias": Y - log_fit.predict(what="model").mean}.items():
        (axes,) = log_fit.plot(kind).axes
        points = next(line for line in axes.lines if line.get_label().startswith("measured"))
        assert_allclose(points.get_ydata(), expected, atol=0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": {"c": Y * (np.arange(len(X)) != 5)}}, r"'c' row 5 is 0.*positive.*NaN.*transform='sqrt'"),
        ({"y": Y - 20, "transform": "sqrt"}, r"y row \d+ is -.*non-negative.*leave transform out"),
        ({"transform": "log10"}, "transform is 'log10'. Give 'log'"),
        ({"transform": np.log}, "transform is <ufunc"),
        ({"transform": {"z": "log"}}, "transform names 'z'"),
        ({"noise_sd": "relative"}, "noise_sd='relative' contradicts transform='log'"),
        ({"noise_sd": xr.DataArray(0.1 * Y, attrs={"units": "mg"})}, r"in 'mg'.*sd of log\(y\)"),
        ({"model": oc.Runs(X, {"a": [20, 90], "k": [0.3, 1.2]}, -np.ones((2, 24)))}, "No run has a positive"),
    ],
)
def test_invalid_input_is_rejected(changes, message):
    with pytest.raises(oc.InputError, match=message):
        oc.calibrate(**{"model": decay, "x": X, "y": Y, "params": PARAMS, "transform": "log"} | changes)


def test_model_that_is_never_positive_is_reported():
    with pytest.raises(
        oc.SimulatorError, match=r"where x=0.2 that is not finite and positive.*transform='log'"
    ):
        oc.calibrate("a * (x - 0.2) * k", X, Y, PARAMS, transform="log")
