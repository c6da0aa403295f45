"""Integers and Booleans reach the model in their types, unless that would change its values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import orthocal as oc

COUNT = np.arange(1, 21)
TABLE = np.sqrt(np.arange(21))
X = {"count": COUNT, "wet": COUNT % 3 == 0}
NOISE = np.random.default_rng(1).normal(0, 0.01, 20)
PARAMS = {"gain": (1, 3), "steps": np.int64(3), "is_enabled": True}
OPTIONS = {"ess": 100, "seed": 1}


def compute_typed(x, gain, steps, is_enabled):
    return gain * TABLE[x["count"]] * len(range(steps)) + ~x["wet"] + (is_enabled is True)


Y = compute_typed(X, 2, 3, True) + NOISE


@pytest.mark.parametrize("x", [X, pd.DataFrame(X).convert_dtypes()])
def test_types_survive_save_load_and_predict(x, tmp_path):
    received = set()

    def record_types(x, gain, steps, is_enabled):
        received.add((x["count"].dtype.kind, x["wet"].dtype.kind, type(steps), type(is_enabled)))
        return gain * np.sqrt(np.asarray(x["count"])) * steps + 2 - np.asarray(x["wet"])

    oc.calibrate(record_types, x, Y, PARAMS, bias="none", **OPTIONS).save(tmp_path / "fit.nc")
    fit = oc.load(tmp_path / "fit.nc", record_types)
    received.clear()
    assert fit.predict({"count": [4], "wet": [True]}).mean == pytest.approx([13], abs=0.02)
    assert received == {("i", "b", int, bool)}


@pytest.mark.parametrize("budget", [None, oc.Budget(16, journal=False)])
def test_a_model_that_needs_the_types(budget):
    with ThreadPoolExecutor(1) as executor:
        fit = oc.calibrate(
            compute_typed, X, Y, PARAMS, loss=oc.Loss("data"), budget=budget, executor=executor, **OPTIONS
        )
    assert fit.draws["gain"].mean() == pytest.approx(2, abs=0.002)


def test_an_index_under_a_continuous_loss_is_refused():
    with pytest.raises(oc.InputError, match=r"must be an integer.*over='data'"):
        oc.calibrate(compute_typed, X, Y, PARAMS)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, gain, n: gain * x["count"] ** -2 * n,
        lambda x, gain, n: gain * x["count"] ** 16 / 20.0**16,
        lambda x, gain, n: np.full_like(x["count"], gain) * x["count"],
        lambda x, gain, n: gain * (x["wet"] + x["wet"]) - x["wet"],
        lambda x, gain, n: gain * np.power(10, -n) * 1000 * x["count"],
    ],
)
def test_integer_arithmetic_does_not_change_the_draws(model):
    floats = {name: column.astype(float) for name, column in X.items()}
    y, options = model(floats, 2.5, 3.0) + NOISE, {"bias": "none", **OPTIONS}
    expected = oc.calibrate(model, floats, y, {"gain": (1, 3), "n": 3.0}, **options)
    fit = oc.calibrate(model, X, y, {"gain": (1, 3), "n": 3}, **options)
    assert fit.draws["gain"] == pytest.approx(expected.draws["gain"])


def test_predictions_between_and_beyond_integers_use_floats():
    fit = oc.calibrate(
        lambda x, gain: gain * x**5, COUNT, 2.0 * COUNT**5 + 1e4 * NOISE, {"gain": (1, 3)}, **OPTIONS
    )
    for x in (2.5, 100_000):
        assert fit.predict([x], "model").mean == pytest.approx([2.0 * x**5], rel=1e-3)


def test_a_series_reaches_a_model_that_needs_one():
    x = pd.Series(TABLE[1:])
    fit = oc.calibrate(
        lambda x, gain: gain * x.values, x, 2 * x + NOISE, {"gain": (1, 3)}, bias="none", **OPTIONS
    )
    assert fit.draws["gain"].mean() == pytest.approx(2, abs=0.005)


def test_design_keeps_the_types():
    frame = oc.design(PARAMS, 8, x=X, per_input=True, loss=oc.Loss("data"))
    assert [dtype.kind for dtype in frame.dtypes] == ["i", "b", "f", "i", "b"]
