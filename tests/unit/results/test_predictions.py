"""A prediction depends on the fitted model and on its own input only."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import orthocal as oc
from benchmarks.extrapolation import fit_problem, measure_coverage

X = np.linspace(1, 6, 20)
NOISE = np.random.default_rng(0).standard_normal(20)
calibrate = partial(oc.calibrate, seed=1, ess=200)
ignore_driver_warning = pytest.mark.filterwarnings("ignore:These drivers differ")


@pytest.mark.parametrize("is_loaded", [False, True])
def test_changed_model_is_refused_until_restored(tmp_path, is_loaded):
    settings = {"dose": 10}

    def compute_concentration(time, rate):
        return settings["dose"] * np.exp(-rate * time)

    fit = calibrate(compute_concentration, X, 10 * np.exp(-0.4 * X) + 0.05 * NOISE, {"rate": (0.1, 1)})
    if is_loaded:
        fit.save(tmp_path / "original.nc")
        fit = oc.load(tmp_path / "original.nc", compute_concentration)
    settings["dose"] = 100
    file_actions = partial(fit.save, tmp_path / "new.nc"), partial(fit.report, tmp_path / "new.html")
    for action in (fit.predict, fit.plot, fit.loo, fit.sensitivity, *file_actions):
        with pytest.raises(oc.InputError, match=r"changed since it was calibrated.*differs by up to 60"):
            action()
    assert not list(tmp_path.glob("*new*"))
    settings["dose"] = np.nan
    with pytest.raises(oc.InputError, match="finite in only one"):
        fit.predict()
    settings["dose"] = 10
    assert fit.predict([1.0]).mean == pytest.approx(10 * np.exp(-0.4), abs=0.1)


def test_stochastic_model_is_refused_only_after_a_change(tmp_path):
    rng, settings = np.random.default_rng(0), {"gain": 1, "sd": 0}

    def compute_line(x, slope):
        return settings["gain"] * slope * x + settings["sd"] * rng.standard_normal(len(x))

    original = calibrate(compute_line, X, 2 * X + 0.1 * NOISE, {"slope": (0, 5)})
    # Sampling a stochastic model is slow, so the flag is set on a deterministic model's record.
    settings["sd"] = 0.05
    record = replace(original.record, numerics=replace(original.record.numerics, is_stochastic=True))
    fit = oc.Fit(record, original.model)
    assert fit.predict(what="model").mean == pytest.approx(2 * X, abs=0.2)
    settings["gain"] = 2
    with pytest.raises(oc.InputError, match="has changed"):
        fit.predict()


def test_given_noise_sd_is_independent_of_other_rows():
    x, noise_sd = np.r_[X, 1], np.r_[np.linspace(2, 20, 20), 4]
    fit = calibrate("a*x", x, 5 * x + noise_sd * np.r_[NOISE, 0], {"a": (0, 10)}, noise_sd=noise_sd)

    def compute_noise_sd(inputs):
        return np.sqrt(fit.predict(inputs, "measurement").sd ** 2 - fit.predict(inputs).sd ** 2)

    pooled_sd = np.sqrt((2**2 + 4**2) / 2)
    assert compute_noise_sd([1, 6]) == pytest.approx([pooled_sd, 20])
    assert compute_noise_sd([1, 6, 5.99]) == pytest.approx([pooled_sd, 20, 20])
    assert compute_noise_sd(x)[[0, -1]] == pytest.approx([pooled_sd, pooled_sd])
    assert compute_noise_sd(None) == pytest.approx(noise_sd)


def compute_growth(x, rate):
    return np.exp(rate * x)


def create_growth_runs():
    rates = np.linspace(0.2, 0.5, 12)
    grid = np.linspace(1, 16, 61)
    return oc.Runs(grid, {"rate": rates}, np.exp(np.outer(rates, grid)))


@pytest.mark.parametrize("form", ["function", "loaded", "emulated"])
def test_continuation_past_a_bound_is_not_extrapolated(tmp_path, form):
    y = np.exp(0.55 * X) + 0.3 * NOISE
    model = create_growth_runs() if form == "emulated" else compute_growth
    fit = calibrate(model, X, y, {"rate": (0.2, 0.5)}, loss=oc.Loss(over=(1, 6)))
    if form == "loaded":
        fit.save(tmp_path / "fit.nc")
        fit = oc.load(tmp_path / "fit.nc", compute_growth)
    largest_bias = np.exp(0.55 * 6) - np.exp(0.5 * 6)
    band = fit.predict([6, 6.001, 16], "bias")
    assert band.mean[:2] == pytest.approx(largest_bias, abs=0.7)
    # The continuation at x = 16 is 0.05 * 16 * exp(8), about 2,400.
    assert abs(band.mean[2]) < largest_bias / 2
    assert largest_bias / 3 < band.sd[2] < 3 * largest_bias


@pytest.fixture(scope="module")
def drag_fit():
    return fit_problem("drag", 0)


def test_extrapolation_is_named_and_covered(drag_fit):
    inside = drag_fit.predict({"x": [0, 0.1 + 0.2, 1], "load": [1, 1 + 1e-15, 1]})
    beyond = drag_fit.predict({"x": [0, 1.25, -0.1], "load": [1, 1, 1]})
    other_load = drag_fit.predict({"x": [0, 0.3], "load": [1, 1.5]})
    assert inside.note == ""
    assert "2 of 3 rows, as far as x = 1.25 (measured up to 1)" in beyond.note
    assert "load = 1.5 (measured only at 1)" in other_load.note
    assert other_load.sd[1] > 5 * inside.sd[1]
    assert [beyond.sd[0], other_load.sd[0]] == pytest.approx([inside.sd[0]] * 2, rel=0.02)
    assert measure_coverage("drag", drag_fit)[[0, 1, -1]].tolist() == [1, 1, 1]


def test_band_is_not_widened_within_the_loss_domain():
    y = 2 * X + np.sin(X) + 0.05 * NOISE
    fit = calibrate("a*x", X, y, {"a": (0, 5)}, loss=oc.Loss(over=(1, 6.2)))
    fixed_sd_fit = oc.Fit(replace(fit.record, hyperparameters={}), fit.model)
    band, stationary = (each.predict([6.2, 12]) for each in (fit, fixed_sd_fit))
    assert band.sd[0] == stationary.sd[0]
    assert band.sd[1] > 2 * stationary.sd[1]
    assert "extrapolation at 2 of 2 rows" in band.note


def test_each_label_has_its_own_measured_range():
    x = {"time": np.r_[X[:10], X[10:]], "rig": ["east"] * 10 + ["west"] * 10}
    fit = calibrate(lambda x, slope: slope * x["time"], x, 2 * X + 0.1 * NOISE, {"slope": (0, 5)})
    assert fit.predict({"time": [2, 5], "rig": ["east", "west"]}).note == ""
    assert "time = 5 (measured up to 3.368" in fit.predict({"time": [5], "rig": ["east"]}).note


def test_bias_is_independent_of_many_distant_rows(drag_fit):
    x = np.r_[0.13, 0.5, 0.97, np.linspace(0, 1000, 1000)]
    alone, together = (
        drag_fit.predict({"x": rows, "load": np.ones(len(rows))}, draws=400) for rows in (x[:3], x)
    )
    assert together.sd[:3] == pytest.approx(alone.sd, rel=0.15)
    assert (np.abs(together.mean[:3] - alone.mean) < 0.2 * alone.sd).all()


def test_emulator_error_is_independent_of_other_rows():
    rng = np.random.default_rng(0)
    inputs, rates = np.linspace(1, 6, 16), rng.permutation(np.linspace(0.5, 1, 16))
    runs = oc.Runs(inputs, {"rate": rates}, np.sin(rates * inputs))
    fit = calibrate(runs, X, np.sin(0.75 * X) + 0.02 * NOISE, {"rate": (0.5, 1)})
    x = np.r_[X[3], 3.3, np.linspace(1, 6, 100)]
    assert fit.predict(x, "model").sd[:2] == pytest.approx(fit.predict(x[:2], "model").sd, rel=0.15)
    with pytest.warns(UserWarning, match="emulator is extrapolating"):
        assert "emulator is extrapolating" in fit.predict([7.5]).note


TIME, INFLOW = np.arange(30.0), np.random.default_rng(1).random(30)


def compute_volume(x, gain):
    return gain * np.cumsum(x["inflow"])


def select_rows(rows):
    return {"time": TIME[rows], "inflow": INFLOW[rows]}


@pytest.fixture(scope="module")
def driven_fit():
    y = 2 * np.cumsum(INFLOW[:20]) + np.sin(TIME[:20] / 3) + 0.05 * NOISE
    return calibrate(compute_volume, select_rows(slice(20)), y, {"gain": (0, 5)}, drivers="inflow")


@ignore_driver_warning
@pytest.mark.parametrize("start", [0, 15])
def test_future_drivers_leave_measured_rows_unchanged(driven_fit, start):
    expected = driven_fit.predict(select_rows(slice(start, 20)))
    band = driven_fit.predict(select_rows(slice(start, 30)))
    assert band.mean[:-10] == pytest.approx(expected.mean, abs=0.005)
    assert band.sd[:-10] == pytest.approx(expected.sd, rel=0.05)
    assert band.mean[-1] == pytest.approx(2 * INFLOW.sum(), abs=1)
    assert "restarts" not in band.note


@ignore_driver_warning
@pytest.mark.parametrize("what", ["reality", "model"])
def test_future_rows_alone_note_the_restart(driven_fit, what):
    assert "state restarts" in driven_fit.predict(select_rows(slice(20, 30)), what).note


def test_reordered_drivers_without_a_time_column_are_a_new_series():
    inflow = (INFLOW[:20] > 0.5).astype(float)
    y = 2 * np.cumsum(inflow) + 0.05 * NOISE
    fit = calibrate(compute_volume, {"inflow": inflow}, y, {"gain": (0, 5)}, drivers="inflow")
    band = fit.predict({"inflow": 1 - inflow}, "model")
    assert band.mean == pytest.approx(2 * np.cumsum(1 - inflow), rel=0.01)


@ignore_driver_warning
def test_driven_continuation_is_not_extrapolated(tmp_path):
    """The bias is 0.2 times the cumulative inflow, which is 25 times larger in the unmeasured last rows."""
    x = {"time": TIME * np.where(TIME < 20, 1, 10), "inflow": INFLOW * np.where(TIME < 20, 1, 50)}
    y = np.r_[2 * np.cumsum(INFLOW[:20]) + 0.05 * NOISE, np.full(10, np.nan)]
    largest_bias = 0.2 * INFLOW[:20].sum()
    calibrate(compute_volume, x, y, {"gain": (0, 1.8)}, drivers="inflow").save(tmp_path / "fit.nc")
    band = oc.load(tmp_path / "fit.nc").predict(what="bias")
    assert band.mean[19] == pytest.approx(largest_bias, abs=0.1)
    assert abs(band.mean[-1]) < largest_bias / 2
    other = oc.load(tmp_path / "fit.nc", compute_volume).predict(select_rows(slice(20, 30)), "bias")
    assert np.abs(other.mean).max() < 0.01
    assert other.sd.min() > largest_bias / 3
