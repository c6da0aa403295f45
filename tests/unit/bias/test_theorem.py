"""The likelihood and the sampler, against a dense implementation of Theorem 3."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

import orthocal as oc
from benchmarks.problems import FALLING_BALL, ONE_PARAMETER, PEDAGOGICAL
from orthocal.mathematics import LogPosterior
from tests.support import dense_reference as dense

PARAMS = {"a": (-9, 9), "b": (-9, 9)}


def evaluate_model(x, a, b):
    input_sum = x.sum(axis=1)
    return a * np.sin(2 * input_sum) + b * np.exp(-input_sum) + 0.1 * a * b * x[:, 0] + 0.05 * a**2


def compute_gradients(x, a, b):
    input_sum = x.sum(axis=1)
    return np.array(
        [np.sin(2 * input_sum) + 0.1 * b * x[:, 0] + 0.1 * a, np.exp(-input_sum) + 0.1 * a * x[:, 0]]
    )


def assert_equal_up_to_a_constant(actual, expected):
    assert actual - actual[0] == pytest.approx(np.array(expected) - expected[0], rel=1e-3, abs=1e-3)


@given(
    seed=st.integers(0, 2**31),
    input_count=st.integers(1, 3),
    row_count=st.integers(4, 30),
    family=st.sampled_from(["matern32", "matern52", "gaussian"]),
    kind=st.sampled_from(["orthogonal", "orthogonal", "koh", "none"]),
)
def test_likelihood_with_replicates_and_unequal_noise(seed, input_count, row_count, family, kind):
    rng = np.random.default_rng(seed)
    x, nodes, weights = rng.random((row_count, input_count)), rng.random((20, input_count)), rng.random(20)
    x = np.vstack([x, x[: row_count // 3]])
    lengthscales, sd, noise = (
        rng.uniform(0.2, 1, input_count),
        rng.uniform(0.1, 1),
        rng.uniform(0.05, 0.3, len(x)),
    )
    y = evaluate_model(x, 1, 2) + 0.2 * np.cos(5 * x[:, 0]) + noise * rng.standard_normal(len(x))
    bias, loss = oc.Bias(kind, family, list(lengthscales), sd), oc.Loss(oc.Points(nodes, weights))
    thetas = [1, 2] + 0.3 * rng.standard_normal((6, 2))

    def compute_expected(theta):
        correlation = dense.compute_correlation(x, x, lengthscales, family) * (kind == "koh")
        if kind == "orthogonal":
            correlation = dense.compute_constrained_correlation(
                x, nodes, compute_gradients(nodes, *theta) * weights, lengthscales, family
            )
        return dense.compute_log_density(
            y - evaluate_model(x, *theta), sd**2 * correlation + np.diag(noise**2)
        )

    actual = LogPosterior(evaluate_model, x, y, PARAMS, bias=bias, loss=loss, noise_sd=noise)(thetas)
    assert_equal_up_to_a_constant(actual, [compute_expected(theta) for theta in thetas])


@given(seed=st.integers(0, 2**31))
def test_likelihood_of_two_outputs_conditioned_jointly(seed):
    rng = np.random.default_rng(seed)
    x, nodes, lengthscale = rng.random((14, 1)), rng.random((12, 1)), rng.uniform(0.2, 1)
    sds, weights, noise = (dict(zip("pq", rng.uniform(0.1, 2, 2), strict=True)) for _ in range(3))

    def evaluate_outputs(x, a, b):
        return {"p": evaluate_model(x, a, b), "q": evaluate_model(1 - x, b, a)}

    def stack_measured_values(values):
        return np.concatenate([values["p"][:9], values["q"][5:]])

    y = {name: values + rng.standard_normal(14) for name, values in evaluate_outputs(x, 1, 2).items()}
    y["p"][9:] = y["q"][:5] = np.nan

    def compute_covariance(p, q, p_other, q_other):
        pairs = [("p", p, p_other), ("q", q, q_other)]
        return block_diag(
            *(sds[name] ** 2 * dense.compute_correlation(u, v, lengthscale) for name, u, v in pairs)
        )

    def compute_expected(a, b):
        p, q = compute_gradients(nodes, a, b), compute_gradients(1 - nodes, b, a)[::-1]
        gradients = np.hstack([weights["p"] * p, weights["q"] * q])
        cross_covariance = gradients @ compute_covariance(nodes, nodes, x[:9], x[5:])
        constraint_covariance = gradients @ compute_covariance(nodes, nodes, nodes, nodes) @ gradients.T
        covariance = compute_covariance(x[:9], x[5:], x[:9], x[5:]) - cross_covariance.T @ np.linalg.solve(
            constraint_covariance, cross_covariance
        )
        noise_covariance = np.diag(np.repeat([noise["p"], noise["q"]], 9) ** 2)
        return dense.compute_log_density(
            stack_measured_values(y) - stack_measured_values(evaluate_outputs(x, a, b)),
            covariance + noise_covariance,
        )

    bias, loss = oc.Bias(lengthscale=lengthscale, sd=sds), oc.Loss(oc.Points(nodes), weights=weights)
    thetas = [1, 2] + 0.3 * rng.standard_normal((6, 2))
    actual = LogPosterior(evaluate_outputs, x, y, PARAMS, bias=bias, loss=loss, noise_sd=noise)(thetas)
    assert_equal_up_to_a_constant(actual, [compute_expected(*theta) for theta in thetas])


@pytest.mark.parametrize(
    ("name", "row_count"), [("Pedagogical", 10), ("Pedagogical", 30), ("Decay", 10), ("Exact", 10)]
)
def test_tail_quantiles_agree_with_an_exact_grid(name, row_count):
    problem, rng = ONE_PARAMETER[name], np.random.default_rng(row_count)
    x = problem.design(row_count, rng)
    y = problem.measure(x, rng)
    draws = oc.calibrate(
        problem.model, x, y, problem.params, loss=oc.Loss(problem.domain), ess=20_000, seed=1
    ).draws["t"]
    grid = np.linspace(*np.clip(draws.mean() + draws.std() * np.array([-9, 9]), *problem.params["t"]), 181)
    probabilities = np.interp(
        np.quantile(draws, [0.025, 0.5, 0.975]),
        grid,
        dense.compute_distribution_functions(problem, x, y[None], grid)[0],
    )
    assert probabilities[[0, 2]] == pytest.approx([0.025, 0.975], abs=0.005)
    assert probabilities[1] == pytest.approx(0.5, abs=0.015)


def compute_violations(fit, gradient, nodes, weights):
    """Return |∫ ∇f z dμ| in each draw, as a fraction of its Cauchy-Schwarz bound."""
    band = fit.predict(nodes, "bias", draws=200)
    gradients = gradient(nodes, *(values[:, None] for values in band.parameters.values())) + 0 * band.draws
    return np.abs((gradients * band.draws) @ weights) / np.sqrt(
        (gradients**2 @ weights) * (band.draws**2 @ weights)
    )


def compute_decay_gradient(x, t):
    return x * np.exp(-t * x)


def test_sampled_biases_satisfy_the_constraints_on_given_nodes():
    nodes, weights = dense.compute_gauss_rule(0, 1, 9)
    loss = oc.Loss(oc.Points(nodes, weights))
    assert (
        compute_violations(
            ONE_PARAMETER["Decay"].fit(12, 1, loss=loss), compute_decay_gradient, nodes, weights
        ).max()
        < 1e-4
    )
    fit = FALLING_BALL.fit(12, 1, loss=loss)
    for gradient in (lambda x, v0, g: x, lambda x, v0, g: x**2):
        assert compute_violations(fit, gradient, nodes, weights).max() < 1e-4


def test_sampled_biases_satisfy_the_constraint_on_a_finer_quadrature():
    fits = [ONE_PARAMETER["Decay"].fit(12, 1, bias=bias) for bias in ("orthogonal", "koh")]
    orthogonal, unconstrained = (
        np.median(compute_violations(fit, compute_decay_gradient, *dense.compute_gauss_rule(0, 3, 80)))
        for fit in fits
    )
    assert orthogonal < 0.005
    assert unconstrained > 0.1


def test_false_modes_are_rejected():
    """Without the restriction to the global minimum, the mean width is 0.95."""
    estimates = [ONE_PARAMETER["Tuo-Wu"].fit(30, seed).estimates()["t"] for seed in range(10)]
    assert np.mean([estimate.high - estimate.low for estimate in estimates]) < 0.06
    assert np.mean([estimate.mean for estimate in estimates]) == pytest.approx(-0.1789, abs=0.01)


def test_target_ess_is_reached_and_a_seed_is_reproducible():
    from arviz_stats.base import array_stats

    first, repeated, unconstrained = (
        PEDAGOGICAL.fit(30, 1, ess=3000, **seed) for seed in ({}, {}, {"bias": "koh"})
    )
    assert array_stats.ess(first.draws["t"], method="bulk") >= 3000
    assert array_stats.rhat(first.draws["t"]) <= 1.01
    assert np.array_equal(first.draws["t"], repeated.draws["t"])
    assert unconstrained.draws["t"].std() > 3 * first.draws["t"].std()
