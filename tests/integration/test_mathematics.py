import emcee
import numpy as np
import pytest
from scipy import stats

import orthocal as oc
from benchmarks.problems import PEDAGOGICAL, line
from orthocal.mathematics import LogPosterior, LossFunction, constrained_covariance

X, Y = np.array([1.0, 2.0]), np.array([2.3, 3.9])
# The two points are correlated by 0.75.
BIAS_OPTIONS = {"kernel": "gaussian", "lengthscale": (-2 * np.log(0.75)) ** -0.5, "sd": 0.2}


def evaluate_two_point_model(x, t):
    return t / 4 + 2 * x + np.sin(t * x)


def test_two_point_minima():
    minima = [
        minimum["t"] for minimum in LossFunction(evaluate_two_point_model, X, Y, {"t": (-3.5, 3.5)}).minima()
    ]
    assert minima[0] == pytest.approx(0.0226835, abs=2e-7)
    assert sorted(minima[1:]) == pytest.approx([-3.014, -1.632, 2.848], abs=1e-3)


def test_two_point_loss_curve():
    t = np.linspace(-3, 3, 6001)
    curve = LossFunction(evaluate_two_point_model, X, Y, {"t": (-3.5, 3.5)})(t=t)
    assert curve == pytest.approx(((Y - evaluate_two_point_model(X, t[:, None])) ** 2).mean(axis=1))
    maxima = t[1:-1][(curve[1:-1] > curve[:-2]) & (curve[1:-1] > curve[2:])]
    assert maxima == pytest.approx([-2.053, -1.141, 0.975], abs=1e-3)


def test_two_point_kernel_norm():
    loss = LossFunction(evaluate_two_point_model, X, Y, {"t": (-3.5, 3.5)}, oc.Bias("koh", **BIAS_OPTIONS))
    assert loss.minimiser()["t"] == pytest.approx(-0.1072, abs=1e-4)
    residuals = Y - evaluate_two_point_model(X, 0.5)
    assert loss(t=0.5) == pytest.approx(
        residuals @ np.linalg.solve(np.array([[1, 0.75], [0.75, 1]]) / 25, residuals)
    )


def test_two_point_covariance():
    covariance = constrained_covariance(
        evaluate_two_point_model, X, {"t": 0.0226835}, oc.Bias(**BIAS_OPTIONS)
    )
    assert covariance == pytest.approx(
        np.array([[0.0081661, -0.00453994], [-0.00453994, 0.00252398]]), rel=1e-4
    )


@pytest.mark.parametrize(("order", "expected"), [(0, 5.1793), (1, 1.2731)])
def test_average_constrained_variance(order, expected):
    x = (np.arange(400) + 0.5) / 400
    bias = oc.Bias(kernel="matern32", lengthscale=3**0.5 / 2, sd=1)
    covariance = constrained_covariance(line, x, {"t": 3}, bias, oc.Loss(over=(0, 1), order=order))
    assert 1 / np.diag(covariance).mean() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("order", "expected"), [(0, 3.565277), (1, 3.172126)])
def test_pedagogical_minimiser(order, expected):
    loss = LossFunction(line, np.linspace(0, 1, 5), PEDAGOGICAL.reality, {"t": (2, 6)}, oc.Loss(order=order))
    assert loss.minimiser()["t"] == pytest.approx(expected, abs=2e-6)


def test_minimiser_on_random_nodes_tends_to_theta():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 5)

    def compute_error(node_count):
        loss = oc.Loss(over=oc.Points(rng.random(node_count)))
        return LossFunction(line, x, PEDAGOGICAL.reality, {"t": (2, 6)}, loss).minimiser()["t"] - 3.565277

    coarse_error, fine_error = (
        np.sqrt(np.mean([compute_error(node_count) ** 2 for _ in range(20)])) for node_count in (20, 2000)
    )
    assert 5 < coarse_error / fine_error < 20  # the square root of the ratio of node counts
    assert fine_error < 0.02


@pytest.mark.parametrize("prior", [(2, 6), stats.lognorm(0.05, scale=3.4)])
def test_emcee_agrees_with_calibrate(prior):
    rng = np.random.default_rng(1)
    x = PEDAGOGICAL.design(15, rng)
    arguments = line, x, PEDAGOGICAL.measure(x, rng), {"t": prior}
    density = LogPosterior(*arguments)
    assert density.names == ["t", "log bias_to_noise", "log lengthscale"]
    sampler = emcee.EnsembleSampler(100, 3, density, vectorize=True)
    start = emcee.State(density.start(100, seed=0), random_state=np.random.RandomState(0).get_state())
    sampler.run_mcmc(start, 400)
    emcee_draws = sampler.get_chain(discard=80, flat=True)[:, 0]
    draws = oc.calibrate(*arguments, seed=1, ess=6000).draws["t"]
    assert emcee_draws.mean() == pytest.approx(draws.mean(), abs=0.12 * draws.std())
    assert emcee_draws.std() == pytest.approx(draws.std(), rel=0.08)


def test_log_posterior_is_zero_outside_the_prior():
    x = np.linspace(0, 1, 9)
    density = LogPosterior(line, x, 3 * x, {"t": (2, 6)}, bias="none", noise_sd=0.1)
    assert density([[1.0], [7.0]]).tolist() == [-np.inf, -np.inf]
    assert density([3.0]) - density([3.1]) == pytest.approx(0.5 * x @ x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: constrained_covariance(line, X, {"t": 1}, oc.Bias()), "lengthscale"),
        (lambda: LossFunction(line, X, Y, {"t": (0, 1)}, oc.Loss(over=(0, 3))), "as a function"),
        (lambda: LossFunction(line, X, Y, {"t": (0, 1)})(t=2), "outside its range"),
        (lambda: LossFunction(line, X, Y, {"t": (0, 1)})(s=2), "each of t"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(call, message):
    with pytest.raises(oc.InputError, match=message):
        call()
