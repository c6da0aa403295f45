"""Degenerate problems that occur in practice, with default settings."""

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import orthocal as oc
from benchmarks.problems import ONE_PARAMETER, PEDAGOGICAL, line

X = PEDAGOGICAL.design(30, None)
NOISE = np.random.default_rng(0).standard_normal(30)
Y = PEDAGOGICAL.reality(X) + 0.2 * NOISE
PARAMS = {"t": (2, 6)}
DECAY = ONE_PARAMETER["Decay"]
DECAY_Y = DECAY.reality(3 * X) + 0.05 * NOISE


def calibrate_to_convergence(*arguments, **options):
    fit = oc.calibrate(*arguments, seed=1, **options)
    assert fit.converged
    return fit


@pytest.fixture(scope="module")
def baseline_fit():
    return calibrate_to_convergence(line, X, Y, PARAMS)


@pytest.fixture(scope="module")
def decay_fit():
    return calibrate_to_convergence(DECAY.model, 3 * X, DECAY_Y, DECAY.params)


def assert_similar_draws(draws, reference, sds=0.1):
    assert draws.mean() == pytest.approx(reference.mean(), abs=sds * reference.std())
    assert draws.std() == pytest.approx(reference.std(), rel=0.12)


def test_best_fit_beyond_a_bound(baseline_fit):
    fit = calibrate_to_convergence(lambda x, t: t * x if np.all(t <= 3) else 1 / 0, X, Y, {"t": (2, 3)})
    assert (fit.draws["t"] == 3).all()
    assert fit.record.numerics.failures.failure_count == 0
    assert_similar_draws(fit.draws["noise_sd"], baseline_fit.draws["noise_sd"], 0.25)
    assert fit.predict(X).mean == pytest.approx(baseline_fit.predict(X).mean, abs=0.02)
    assert fit.predict(X, "bias").mean == pytest.approx(fit.predict(X).mean - 3 * X, abs=1e-6)


def test_best_fit_near_a_bound(baseline_fit):
    fit = calibrate_to_convergence(line, X, Y, {"t": (2, 3.58)})
    assert_similar_draws(fit.draws["t"], np.minimum(baseline_fit.draws["t"], 3.58))
    assert fit.record.parameters[0].bound_probabilities[1] == pytest.approx(
        (baseline_fit.draws["t"] > 3.58).mean(), abs=0.04
    )


def test_other_parameters_compensate_for_one_on_its_bound(baseline_fit):
    fit = calibrate_to_convergence(lambda x, t, offset: t * x + offset, X, Y, PARAMS | {"offset": (-1, 0)})
    assert (fit.draws["offset"] == 0).all()
    assert_similar_draws(fit.draws["t"], baseline_fit.draws["t"], 0.15)


@pytest.mark.parametrize("effect", [1e-1, 1e-3, 1e-6])
def test_a_faint_parameter_whose_best_fit_is_past_its_bound(baseline_fit, effect):
    fit = calibrate_to_convergence(
        lambda x, t, faint: t * x + effect * faint, X, Y, PARAMS | {"faint": (0, 1)}
    )
    assert (fit.draws["faint"] == 1).mean() > 0.99
    assert_similar_draws(fit.draws["t"] + 1.5 * effect, baseline_fit.draws["t"], 0.15)
    assert_similar_draws(fit.draws["noise_sd"], baseline_fit.draws["noise_sd"], 0.25)


def test_a_parameter_without_effect_keeps_its_prior(baseline_fit):
    fit = calibrate_to_convergence(lambda x, t, idle: t * x, X, Y, PARAMS | {"idle": (0, 1)})
    assert_similar_draws(fit.draws["t"], baseline_fit.draws["t"])
    assert stats.kstest(fit.draws["idle"].ravel(), "uniform").statistic < 0.04


def test_many_parameters_without_effect_keep_their_priors(baseline_fit):
    idle = {f"idle{k}": (0, 1) for k in range(15)}
    fit = calibrate_to_convergence(lambda x, t, **idle: t * x, X, Y, PARAMS | idle)
    assert_similar_draws(fit.draws["t"], baseline_fit.draws["t"])
    assert fit.draws["t"].size < 20_000
    assert max(stats.kstest(fit.draws[name].ravel(), "uniform").statistic for name in idle) < 0.05


@pytest.mark.parametrize("noise_sd", [0.2, 0.002])
def test_two_parameters_that_act_only_together(noise_sd):
    y = PEDAGOGICAL.reality(X) + noise_sd * NOISE
    draws = calibrate_to_convergence(lambda x, a, b: a * b * x, X, y, {"a": (0.5, 4), "b": (0.5, 4)}).draws
    product = draws["a"] * draws["b"]
    assert_similar_draws(product, calibrate_to_convergence(line, X, y, PARAMS).draws["t"], 0.15)
    # Along the ridge the uniform priors leave a density of 1/a.
    assert stats.kstest(draws["a"].ravel(), stats.loguniform(product.mean() / 4, 4).cdf).statistic < 0.05


def test_two_equal_modes_are_both_kept(baseline_fit):
    draws = calibrate_to_convergence(lambda x, t: t**2 * x, X, Y, {"t": (-3, 3)}).draws["t"]
    assert (draws > 0).mean() == pytest.approx(0.5, abs=0.05)
    assert_similar_draws(draws**2, baseline_fit.draws["t"])


def test_a_narrow_mode_among_many_is_found():
    fit = calibrate_to_convergence(
        lambda x, w: np.sin(w * x), X, np.sin(40 * X) + 0.1 * NOISE, {"w": (1, 80)}
    )
    assert np.abs(fit.draws["w"] - 40).max() < 0.5


def test_data_without_noise():
    estimate = calibrate_to_convergence(
        line, X, PEDAGOGICAL.reality(X), PARAMS, loss=oc.Loss((0, 1))
    ).estimates()["t"]
    assert estimate.low < 3.565277 < estimate.high < estimate.low + 1e-3


def test_an_exact_model_without_noise():
    fit = calibrate_to_convergence(
        lambda x, a, b: a * np.exp(-b * x), X, 2 * np.exp(-1.3 * X), {"a": (0, 6), "b": (0, 5)}
    )
    assert np.abs(fit.record.theta - [2, 1.3]).max() < 1e-7


def test_an_exact_model_costs_little_precision():
    y = 3.5 * X + 0.2 * NOISE
    assert_similar_draws(
        calibrate_to_convergence(line, X, y, PARAMS, noise="iid").draws["t"],
        calibrate_to_convergence(line, X, y, PARAMS, bias="none", noise="iid").draws["t"],
        0.3,
    )


def test_replicates_equal_their_means():
    x = X[::6]
    y = PEDAGOGICAL.reality(x) + 0.2 * NOISE.reshape(6, 5)
    options = {"bias": oc.Bias(sd=0.5, lengthscale=0.4)}
    replicated = calibrate_to_convergence(line, np.tile(x, 6), y.ravel(), PARAMS, noise_sd=0.2, **options)
    assert_similar_draws(
        replicated.draws["t"],
        calibrate_to_convergence(line, x, y.mean(axis=0), PARAMS, noise_sd=0.2 / 6**0.5, **options).draws[
            "t"
        ],
    )


def test_one_distinct_input_gives_a_t_interval():
    y = 2 + 0.2 * NOISE
    exact = stats.t(28, 2 * y.mean(), 2 * y.std() / 28**0.5)
    fit = calibrate_to_convergence(line, np.full(30, 0.5), y, PARAMS, noise="iid")
    assert stats.kstest(fit.draws["t"].ravel(), exact.cdf).statistic < 0.04


@pytest.mark.parametrize(("scale", "offset"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_posterior_is_invariant_to_units(baseline_fit, scale, offset):
    def to_new_units(values):
        return np.asarray(values) * scale + offset

    def to_original_units(values):
        return (values - offset) / scale

    for draws in [
        calibrate_to_convergence(lambda x, t: t * to_original_units(x), to_new_units(X), Y, PARAMS).draws[
            "t"
        ],
        calibrate_to_convergence(lambda x, t: to_new_units(t * x), X, to_new_units(Y), PARAMS).draws["t"],
        to_original_units(
            calibrate_to_convergence(
                lambda x, t: to_original_units(t) * x, X, Y, {"t": to_new_units(PARAMS["t"])}
            ).draws["t"]
        ),
    ]:
        assert_similar_draws(draws, baseline_fit.draws["t"])


@pytest.mark.parametrize("prior", [(1e-3, 1e3), (0.1, 1e5), stats.loguniform(1e-3, 1e3), stats.lognorm(3)])
def test_a_prior_of_six_decades(decay_fit, prior):
    assert_similar_draws(
        calibrate_to_convergence(DECAY.model, 3 * X, DECAY_Y, {"t": prior}).draws["t"], decay_fit.draws["t"]
    )


def evaluate_rounded_model(x, t):
    return np.array([float(f"{value:.5g}") for value in DECAY.model(x, t)])


def solve_decay_ode(x, t):
    return solve_ivp(lambda _, amount: -t * amount, (0, x[-1]), [5.0], t_eval=x).y[0]


@pytest.mark.parametrize("model", [evaluate_rounded_model, solve_decay_ode])
def test_a_model_with_numerical_noise(decay_fit, model):
    assert_similar_draws(
        calibrate_to_convergence(model, 3 * X, DECAY_Y, DECAY.params).draws["t"], decay_fit.draws["t"], 0.25
    )


@pytest.mark.parametrize("failure", [lambda x: x * np.nan, lambda x: 1 / 0])
def test_model_failures_exclude_parameter_values(baseline_fit, failure):
    fit = calibrate_to_convergence(lambda x, t: t * x if t < 3.6 else failure(x), X, Y, PARAMS)
    assert fit.draws["t"].max() < 3.6
    assert_similar_draws(fit.draws["t"], baseline_fit.draws["t"][baseline_fit.draws["t"] < 3.6])
    assert f"{fit.record.numerics.failures.failure_count:,}" in str(fit)
