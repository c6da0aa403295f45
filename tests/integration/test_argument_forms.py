"""The forms that models, inputs, outputs and noise may take."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from math import exp
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import orthocal as oc
from benchmarks import two_species
from benchmarks.problems import ONE_PARAMETER, PEDAGOGICAL, line
from tests.support.simulators import loopback_client

DECAY = ONE_PARAMETER["Decay"]
X = DECAY.design(20, None)
NOISE = np.random.default_rng(0).standard_normal(20)
Y = DECAY.reality(X) + 0.05 * NOISE


@pytest.fixture(scope="module")
def reference_fit():
    return oc.calibrate(DECAY.model, X, Y, DECAY.params, seed=1)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "5 * exp(-t * x)"},
        {"model": lambda x, t: 5 * exp(-t * x)},
        {"model": lambda x, t: [5 * exp(-t * value) for value in x]},
        {"model": lambda x, t: 5 * np.exp(-np.mean(t) * x) + 0 * t},  # broadcasts, but wrongly
        {"model": lambda x, t: 5 * np.exp(-t * x[:, 0]), "x": X[:, None]},
        {"model": lambda x, t: 5 * np.exp(-t * x.hours), "x": pd.DataFrame({"hours": X})},
        {"model": "5 * exp(-t * hours)", "x": pd.Series(X, name="hours")},
        {"model": lambda x, t, size: size * np.exp(-t * x), "params": DECAY.params | {"size": 5}},
        {"params": {"t": stats.Uniform(a=0.4, b=2.5)}},
        {"jacobian": lambda x, t: {"t": -5 * x * np.exp(-t * x)}},
        {"x": np.append(X, 9), "y": np.append(Y, np.nan)},
        {"model": lambda x, t: 5 * np.exp(-float(t) * x), "executor": ThreadPoolExecutor(2)},
    ],
)
def test_every_form_gives_the_same_posterior(reference_fit, changes):
    draws = oc.calibrate(
        **{"model": DECAY.model, "x": X, "y": Y, "params": DECAY.params, "seed": 1} | changes
    ).draws["t"]
    assert draws.mean() == pytest.approx(reference_fit.draws["t"].mean(), abs=0.12 * draws.std())
    assert draws.std() == pytest.approx(reference_fit.draws["t"].std(), rel=0.12)


def evaluate_scalar_theta(x, t):
    return 5 * np.exp(-float(t) * x)


def test_a_model_may_return_the_same_buffer_each_time():
    buffer = np.empty(10_000)

    def evaluate_into_buffer(x, t):
        buffer[: len(x)] = evaluate_scalar_theta(x, t)
        return buffer[: len(x)]

    band = oc.calibrate(evaluate_into_buffer, X, Y, DECAY.params, seed=1).predict([1.0], what="model")
    np.testing.assert_allclose(band.draws[:, 0], 5 * np.exp(-band.parameters["t"]))


@contextmanager
def open_dask_client():
    with loopback_client(threads=1) as client:
        yield client
        assert client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1] > 50


@pytest.mark.parametrize(
    "create_executor", [lambda: ProcessPoolExecutor(1, get_context("spawn")), open_dask_client]
)
def test_an_executor_changes_no_draw_and_the_fit_outlives_it(create_executor, tmp_path):
    with create_executor() as executor:
        fit = oc.calibrate(evaluate_scalar_theta, X, Y, DECAY.params, ess=100, seed=1, executor=executor)
    serial_fit = oc.calibrate(evaluate_scalar_theta, X, Y, DECAY.params, ess=100, seed=1)
    np.testing.assert_array_equal(fit.draws["t"], serial_fit.draws["t"])
    np.testing.assert_array_equal(fit.predict([1.0]).mean, serial_fit.predict([1.0]).mean)
    fit.save(tmp_path / "fit.nc")


@settings(max_examples=5)
@given(order=st.permutations(range(20)))
def test_the_order_of_rows_does_not_matter(reference_fit, order):
    assert oc.calibrate(DECAY.model, X[order], Y[order], DECAY.params, seed=1).draws["t"] == pytest.approx(
        reference_fit.draws["t"]
    )


@pytest.mark.parametrize("order", [0, 1])
def test_the_model_receives_sorted_inputs_and_parameters_within_bounds(order):
    calls = []

    def record_call(x, t):
        calls.append((np.diff(x).min(), x.min(), x.max(), np.min(t), np.max(t)))
        return DECAY.model(x, t)

    oc.calibrate(
        record_call,
        np.tile(X[::-1], 2),
        np.tile(Y[::-1], 2),
        {"t": (0.4, 0.85)},
        loss=oc.Loss(order=order),
        seed=1,
    )
    min_spacing, first, last, lowest, highest = np.transpose(calls)
    assert (min_spacing <= 0).sum() == 5  # the trial calls that detect a dependence on row order
    assert X[0] <= first.min() < last.max() <= X[-1]
    assert 0.4 <= lowest.min() < highest.max() <= 0.85


def test_reality_is_model_plus_bias_and_measurement_adds_noise(reference_fit):
    x = [2.5, 0.3, 1.0, 0.3]
    reality, model, bias, measured = (
        reference_fit.predict(x, what) for what in ("reality", "model", "bias", "measurement")
    )
    assert model.draws == pytest.approx(DECAY.model(np.array(x), model.parameters["t"][:, None]))
    assert reality.mean == pytest.approx(model.mean + bias.mean)
    assert measured.sd**2 == pytest.approx(
        reality.sd**2 + np.mean(reference_fit.draws["noise_sd"] ** 2), rel=0.05
    )
    assert (np.abs(reality.mean - DECAY.reality(np.array(x))) < 3 * reality.sd).all()


def test_relative_noise_is_recovered():
    x = DECAY.design(200, None)
    y = DECAY.reality(x) * (1 + 0.05 * np.random.default_rng(0).standard_normal(200))
    fit = oc.calibrate(DECAY.model, x, y, DECAY.params, noise_sd="relative", loss=oc.Loss((0, 3)), seed=1)
    assert fit.draws["noise_sd"].mean() == pytest.approx(0.05, rel=0.1)
    assert fit.draws["t"].mean() == pytest.approx(0.8571, abs=3 * fit.draws["t"].std())
    band = fit.predict([0.2, 2.8], "measurement")
    assert band.sd / band.mean == pytest.approx([0.05, 0.05], rel=0.2)


@pytest.mark.parametrize("order", [0, 1])
def test_categorical_levels_have_equal_weight_in_the_loss(order):
    """The slopes are 1 and 3, so the best is 2 however many rows each rig has."""
    x = np.concatenate([np.linspace(0, 1, 8), np.linspace(0, 1, 32)])
    rig = ["east"] * 8 + ["west"] * 32
    y = np.repeat([1, 3], [8, 32]) * x + 0.01 * np.resize(NOISE, 40)
    fit = oc.calibrate(
        lambda x, t: t * x["x"], {"x": x, "rig": rig}, y, {"t": (0, 5)}, loss=oc.Loss(order=order), seed=1
    )
    assert fit.draws["t"].mean() == pytest.approx(2, abs=0.02)
    assert fit.predict({"x": [0.5, 0.5], "rig": ["west", "east"]}).mean == pytest.approx([1.5, 0.5], abs=0.03)


def test_drivers_reach_the_model_whole_and_in_order():
    time, push = np.linspace(0, 1, 40), np.random.default_rng(0).random(40)
    y = 2 * np.cumsum(push) + np.sin(6 * time) + 0.05 * np.resize(NOISE, 40)
    y[7] = np.nan

    def integrate_driver(x, gain):
        return gain * np.cumsum(x["push"])

    fit = oc.calibrate(
        integrate_driver, {"time": time, "push": push}, y, {"gain": (0, 5)}, drivers="push", seed=1
    )
    total, is_measured = np.cumsum(push), ~np.isnan(y)
    assert fit.draws["gain"].mean() == pytest.approx(
        np.nansum(y * total) / (total**2 @ is_measured), abs=2e-4
    )
    with pytest.warns(UserWarning, match="drawn from its prior"):
        other = fit.predict({"time": time, "push": push[::-1]})
    assert other.sd.mean() > 5 * fit.predict().sd.mean()


def test_a_two_output_fit_recovers_parameters_noise_and_reality():
    fit = two_species.fit(1)
    assert (
        np.abs(fit.record.theta.mean(axis=0) - two_species.compute_best_parameters())
        < 3 * fit.record.theta.std(axis=0)
    ).all()
    hours = np.array([1.0, 4.0])
    for name, band in fit.predict(hours).items():
        assert fit.draws[f"noise_sd[{name}]"].mean() == pytest.approx(two_species.NOISE_SD[name], rel=0.5)
        assert (np.abs(band.mean - two_species.reality(hours)[name]) < 3.5 * band.sd).all()


@pytest.mark.parametrize("bias", ["orthogonal", "koh", "none"])
def test_an_output_in_other_units_gives_the_same_posterior(bias):
    def sample_draws(unit):
        y = {"level": Y, "rate": unit * (np.gradient(DECAY.reality(X), X) + 0.1 * NOISE[::-1])}
        model = {"level": "5 * exp(-t * x)", "rate": f"-{unit} * 5 * t * exp(-t * x)"}
        return oc.calibrate(model, X, y, DECAY.params, bias=bias, seed=1).draws["t"]

    first, second = sample_draws(1), sample_draws(1e6)
    assert first.mean() == pytest.approx(second.mean(), abs=0.12 * first.std())


@pytest.mark.parametrize(
    ("over", "nodes"),
    [
        (oc.Levels([0.2, 0.9]), np.array([0.2, 0.9])),
        ("data", PEDAGOGICAL.design(30, None)),
        (stats.norm(0.5, 0.1), stats.norm(0.5, 0.1).ppf((np.arange(10_000) + 0.5) / 10_000)),
        (oc.Points(np.linspace(0.1, 0.6, 3000)), np.linspace(0.1, 0.6, 3000)),
    ],
)
def test_theta_is_the_best_fit_over_each_measure(over, nodes):
    x = PEDAGOGICAL.design(30, None)
    fit = oc.calibrate(
        line, x, PEDAGOGICAL.reality(x), {"t": (2, 6)}, loss=oc.Loss(over), noise_sd=0.002, seed=1
    )
    assert fit.draws["t"].mean() == pytest.approx(
        PEDAGOGICAL.reality(nodes) @ nodes / (nodes @ nodes), abs=0.002
    )
