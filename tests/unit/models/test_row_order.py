"""Models whose values depend on the order of the rows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import odeint
from scipy.optimize import curve_fit

import orthocal as oc

HEIGHT = np.linspace(5, 0.5, 20)
REPEATED = np.tile(HEIGHT[::2], 2)
LOAD_CYCLE = np.append(HEIGHT[::-2], HEIGHT[1::2])
DELAY = np.linspace(0, 0.2, 20)
NOISE = np.random.default_rng(1).normal(0, 0.01, 20)
PARAMS = {"g": (6, 14)}
OPTIONS = {"ess": 100, "seed": 1}
OVER_DATA = {"loss": oc.Loss("data")}


def add_delay(x, g):
    return np.sqrt(2 * x / g) + DELAY


def add_delay_in_loop(x, g):
    return np.array([np.sqrt(2 * height / g) + DELAY[row] for row, height in enumerate(x)])


def accumulate_time(x, g):
    return np.cumsum(np.sqrt(2 * x / g))


def add_hysteresis(x, g):
    return np.sqrt(2 * np.maximum.accumulate(x) / g)


def add_hysteresis_below_threshold(x, g):
    return np.where(g < 10.5, add_hysteresis(x, g), np.sqrt(2 * x / g))


def assert_matches_least_squares(fit, model, x, y):
    (expected,), covariance = curve_fit(lambda _, g: model(x, g), np.arange(len(y)), y, [10])
    assert fit.draws["g"].mean() == pytest.approx(expected, abs=0.5 * np.sqrt(covariance[0, 0]))


@pytest.mark.parametrize(
    ("model", "x", "options"),
    [
        (add_delay, HEIGHT, OVER_DATA),
        (add_delay, REPEATED, OVER_DATA),
        (add_delay_in_loop, HEIGHT, {"bias": "none"}),
        (accumulate_time, REPEATED, {"bias": "none"}),
        (add_hysteresis, LOAD_CYCLE, {"bias": "none"}),
        (add_hysteresis_below_threshold, LOAD_CYCLE, {"bias": "none"}),
        (lambda x, g: add_delay(x[:, 0] + x[:, 1], g), np.column_stack([HEIGHT, REPEATED]), {"bias": "none"}),
    ],
)
def test_the_model_receives_rows_in_the_given_order(model, x, options):
    y = model(x, 9.8) + NOISE
    fit = oc.calibrate(model, x, y, PARAMS, **options, **OPTIONS)
    assert_matches_least_squares(fit, model, x, y)
    band = fit.predict(x, "model", draws=2)
    assert band.draws[0] == pytest.approx(model(x, band.parameters["g"][0]))


def test_koh_bias_keeps_rows_matched():
    fit = oc.calibrate(add_delay, HEIGHT, add_delay(HEIGHT, 9.8) + NOISE, PARAMS, bias="koh", **OPTIONS)
    assert np.median(fit.draws["g"]) == pytest.approx(9.8, abs=0.2)


@pytest.mark.parametrize("model", [add_delay, accumulate_time])
def test_a_loss_between_rows_is_refused(model):
    with pytest.raises(oc.InputError, match=r"order of the rows.*over='data'"):
        oc.calibrate(model, HEIGHT, model(HEIGHT, 9.8) + NOISE, PARAMS)


def test_an_undecidable_order_is_refused():
    def accumulate_count(x, g):
        return g * np.cumsum(x > 0)

    y = np.abs(np.linspace(-100, 100, 20))  # symmetric, so both orders fit equally
    with pytest.raises(oc.InputError, match="about equally"):
        oc.calibrate(accumulate_count, HEIGHT, y, PARAMS, bias="none")


@pytest.mark.parametrize("drivers", [None, "h"])
def test_a_series_in_the_closure_aligns_with_a_sorted_frame(drivers):
    frame = pd.DataFrame({"h": HEIGHT, "delay": DELAY}).sort_values("h")

    def add_series(x, g):
        return np.sqrt(2 * x["h"] / g) + frame["delay"]

    fit = oc.calibrate(
        add_series,
        frame[["h"]],
        add_series(frame, 9.8),
        PARAMS,
        bias="none",
        noise_sd=0.01,
        drivers=drivers,
        **OPTIONS,
    )
    assert fit.draws["g"].mean() == pytest.approx(9.8, abs=0.02)


@pytest.mark.parametrize("order", [np.arange(20)[::-1], np.random.default_rng(0).permutation(20)])
@pytest.mark.parametrize("solver", ["odeint", "euler"])
def test_a_solver_still_receives_sorted_inputs(order, solver):
    def integrate_ode(x, g):
        if solver == "euler":
            return np.cumprod(1 - np.diff(x, prepend=0) * g / 20)
        return odeint(lambda amount, _: -g / 20 * amount, 1.0, x)[:, 0]

    x = HEIGHT[::-1]
    y = integrate_ode(x, 9.8) + NOISE
    expected = oc.calibrate(integrate_ode, x, y, PARAMS, bias="none", **OPTIONS)
    fit = oc.calibrate(integrate_ode, x[order], y[order], PARAMS, bias="none", **OPTIONS)
    assert fit.draws["g"] == pytest.approx(expected.draws["g"])


def test_row_order_survives_save_and_load(tmp_path):
    fit = oc.calibrate(add_delay, REPEATED, add_delay(REPEATED, 9.8) + NOISE, PARAMS, **OVER_DATA, **OPTIONS)
    fit.save(tmp_path / "fit.nc")
    for model in (None, add_delay):
        band = oc.load(tmp_path / "fit.nc", model).predict(what="model")
        assert band.mean == pytest.approx(add_delay(REPEATED, 9.8), abs=0.01)
    with pytest.raises(oc.InputError, match="order of the rows"):
        oc.load(tmp_path / "fit.nc", add_delay).predict(REPEATED[::-1], "model")


@pytest.mark.parametrize("options", [{}, OVER_DATA, {"bias": "none"}])
@pytest.mark.parametrize("model", [add_delay, accumulate_time])
def test_a_budget_refuses_and_advises_drivers(model, options):
    y, budget = model(HEIGHT, 9.8) + NOISE, oc.Budget(16, journal=False)
    with (
        ThreadPoolExecutor(1) as executor,
        pytest.raises(oc.InputError, match=r"row numbers to x and name it in drivers"),
    ):
        oc.calibrate(model, HEIGHT, y, PARAMS, budget=budget, executor=executor, **options)


def test_the_advised_drivers_give_the_right_answer_on_a_budget():
    y, budget = add_delay(REPEATED, 9.8) + NOISE, oc.Budget(16, journal=False)
    with ThreadPoolExecutor(1) as executor:
        fit = oc.calibrate(
            lambda x, g: add_delay(x["h"], g),
            {"h": REPEATED, "row": range(20)},
            y,
            PARAMS,
            drivers="row",
            budget=budget,
            executor=executor,
            **OPTIONS,
        )
    assert_matches_least_squares(fit, add_delay, REPEATED, y)
