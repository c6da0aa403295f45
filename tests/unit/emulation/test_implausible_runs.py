"""Simulators with extreme values in a corner of the priors, and posterior mass far from the modes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import orthocal as oc
from benchmarks.run_tables import sample_latin_hypercube
from tests.support.emulation import assert_same_posterior
from tests.support.saved_fits import assert_same
from tests.support.text import unwrapped

X = np.linspace(0, 2, 15)
PARAMS = {"a": (0, 2), "b": (0, 2)}


def smooth_model(x, a, b):
    return a * np.exp(-b * x) + 0.1 * np.sin(2 * a * x)


def extreme_model(x, a, b):
    """Only through b does it matter over the priors as a whole."""
    return smooth_model(x, a, b) + 50 * np.maximum(b - 1.8, 0) ** 0.5 * (1 + x)


Y = smooth_model(X, 1.2, 0.7) + np.random.default_rng(0).normal(0, 0.02, len(X))


def fit_run_table(model, run_count=50):
    theta = sample_latin_hypercube(PARAMS.values(), run_count, 0)
    runs = oc.Runs(X, dict(zip(PARAMS, theta.T, strict=True)), np.array([model(X, *row) for row in theta]))
    return fit_model(runs)


def fit_model(model, **options):
    return oc.calibrate(model, X, Y, PARAMS, seed=1, ess=1000, **options)


@pytest.fixture(scope="module")
def filtered_fit():
    return fit_run_table(extreme_model)


def test_implausible_runs_are_excluded_and_counted(filtered_fit):
    assert_same_posterior(filtered_fit, fit_model(extreme_model))
    assert "runs that fit far worse than the rest" in unwrapped(filtered_fit)
    assert filtered_fit.record.emulation.runs == 50


def test_prior_sensitivity_includes_the_excluded_runs(filtered_fit, tmp_path):
    filtered_fit.save(tmp_path / "fit.nc")
    loaded = oc.load(tmp_path / "fit.nc")
    assert_same(filtered_fit.record, loaded.record)
    assert fit_model(smooth_model).sensitivity().total["b"] < 0.6
    assert loaded.sensitivity().total["b"] == pytest.approx(
        fit_model(extreme_model).sensitivity().total["b"], abs=0.1
    )


def test_no_run_of_a_smooth_simulator_is_excluded():
    assert fit_run_table(smooth_model).record.emulation.whole is None


def test_the_only_evidence_of_a_poor_fit_is_retained():
    """Without the runs beyond the discontinuity, b would seem to fit well there."""

    def discontinuous_model(x, a, b):
        return smooth_model(x, a, 0.7) + 0.001 * b + 20 * (b > 1.7)

    assert (fit_run_table(discontinuous_model).draws["b"] > 1.8).mean() < 0.01


def test_a_budget_is_not_spent_on_a_real_tail_at_an_active_bound():
    def ridge(x, height, rate, floor, tilt):
        return height * np.exp(-rate * x) + floor + np.sin(tilt * x)

    x = np.random.default_rng(0).uniform(0, 3, 30)
    y = 3.5 * np.exp(-1.7 * x) + 1.5 * np.exp(-0.2 * x) + np.random.default_rng(1).normal(0, 0.05, 30)
    arguments = ridge, x, y, {"height": (2, 7), "rate": (0.4, 2.5), "floor": (0, 2), "tilt": (-0.3, 0.3)}
    with ThreadPoolExecutor(1) as executor:
        budget = oc.Budget(200, batch=8, journal=False)
        emulated = oc.calibrate(*arguments, budget=budget, executor=executor, seed=1, ess=1000)
    assert_same_posterior(emulated, oc.calibrate(*arguments, seed=1, ess=1000))
    assert emulated.record.emulation.spending.spent <= 72
