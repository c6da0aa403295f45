"""Inducing points, surrogates and size limits."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import least_squares

import orthocal as oc
from benchmarks.agreement import build_fixed_hyperparameters, compare_with_dense
from benchmarks.large_problems import EGG_BOX, RIPPLED, decay
from benchmarks.problems import GOH, ONE_PARAMETER, PEDAGOGICAL
from orthocal import limits
from tests.support.emulation import assert_same_posterior

X = np.linspace(0, 1, 20_000)
Y = decay(X, 3, 2) + 0.2 * np.sin(9 * X) + np.random.default_rng(0).normal(0, 0.03, len(X))


@pytest.mark.parametrize(
    ("problem", "nodes", "options"),
    [
        (PEDAGOGICAL, 100, {}),
        (ONE_PARAMETER["Step"], 300, {}),
        (GOH, 900, build_fixed_hyperparameters(GOH, (0.7, 1.7), 20)),
        (EGG_BOX, 1600, build_fixed_hyperparameters(EGG_BOX, (0.13, 0.11), 0.3)),
    ],
    ids=["smooth", "step", "two inputs", "rough in two inputs"],
)
def test_agrees_with_the_dense_posterior(problem, nodes, options):
    assert np.less(compare_with_dense(problem, 500, nodes, 16, ess=6000, **options), (0.1, 0.05, 0.01)).all()


def record_run_counts(function, run_counts):
    """Wrap `function` to append to `run_counts` the number of θs that it evaluates at all the rows."""

    def model(x, a, k):
        run_counts.append(np.size(a) * (len(x) >= len(X)))
        return function(x, a, k)

    return model


def test_every_mode_has_a_surrogate_and_the_fitted_model_is_central():
    run_counts = []
    fit = oc.calibrate(
        record_run_counts(lambda x, a, k: decay(x, a**2, k), run_counts),
        X,
        Y,
        {"a": (-3, 3), "k": (0, 6)},
        seed=1,
    )
    assert (fit.draws["a"] > 0).mean() == pytest.approx(0.5, abs=0.06)
    assert sum(run_counts) < 500
    squares = fit.draws["a"] ** 2
    assert fit.record.outputs[0].fitted_model[0] == pytest.approx(squares.mean(), abs=0.5 * squares.std())


@pytest.mark.parametrize("upper_bound", [2.5, 1.0])
def test_free_optimum_thousands_of_sds_past_a_bound(upper_bound):
    run_counts = []
    fit = oc.calibrate(
        record_run_counts(decay, run_counts), X, Y, {"a": (0, upper_bound), "k": (0, 6)}, seed=1
    )
    best = least_squares(lambda k: decay(X, upper_bound, k) - Y, 1.0, xtol=1e-12, ftol=1e-14).x[0]
    assert fit.converged
    assert (fit.draws["a"] == upper_bound).all()
    assert fit.draws["k"].mean() == pytest.approx(best, abs=0.5 * fit.draws["k"].std())
    assert sum(run_counts) < 1500


def test_long_chains_keep_few_draws_of_the_bias():
    record = PEDAGOGICAL.fit(20, 1, ess=80_000).record
    assert 2000 < len(record.thinned_draws.draw_indices) <= 4000
    np.testing.assert_allclose(
        record.transform.to_physical(record.thinned_draws.unclipped_points),
        record.theta[record.thinned_draws.draw_indices],
    )
    residuals = (
        record.outputs[0].measured.values - record.theta[record.thinned_draws.draw_indices] * record.x[:, 0]
    )
    np.testing.assert_allclose(record.outputs[0].bias.residuals, residuals, atol=1e-9)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "parameters", "message"),
    [
        (limits.MAX_VALUE_COUNT + 1, 1, 1, 1, "limit is 5,000,000 values. Average"),
        (600_000, 1, 1, 60, "with 60 parameters the limit is 500,000"),
        (limits.MAX_LOW_RANK_VALUE_COUNT + 1, 2, 1, 1, "several numeric inputs"),
        (100, 21, 1, 1, "21 inputs.* drivers"),
        (600, 2, 30, 1, "about 27 outputs"),
    ],
)
def test_too_large_a_problem_is_refused_before_the_model_runs(rows, inputs, outputs, parameters, message):
    x, run_counts = np.arange(rows * inputs, dtype=float).reshape(rows, inputs), []
    y, params = {f"y{k}": x[:, 0] for k in range(outputs)}, {f"t{k}": (0, 1) for k in range(parameters)}
    with pytest.raises(oc.InputError, match=message):
        oc.calibrate(lambda x, **theta: run_counts.append(theta), x, y, params)
    assert not run_counts


def test_too_large_a_prediction_is_refused():
    with pytest.raises(oc.InputError, match="fewer draws"):
        PEDAGOGICAL.fit(10, 1).predict(np.linspace(0, 1, 1_000_000), draws=2000)


@pytest.mark.parametrize(
    ("problem", "rows", "over"),
    [(PEDAGOGICAL, 2000, "data"), (RIPPLED, 1500, None)],
    ids=["inducing points", "state space"],
)
def test_a_parameter_of_no_effect_adds_no_constraint(problem, rows, over):
    def model(x, idle, **theta):
        return problem.model(x, **theta)

    baseline = problem.fit(rows, 1, loss=oc.Loss(over))
    result = replace(problem, model=model, params=problem.params | {"idle": (0, 1)}).fit(
        rows, 1, loss=oc.Loss(over)
    )
    assert not result.record.numerics.gradient_gram[-1].any()
    assert_same_posterior(result, baseline)
    np.testing.assert_allclose(result.draws["noise_sd"].mean(), baseline.draws["noise_sd"].mean(), rtol=0.005)
