"""A distribution in `noise_sd` is the prior of the noise sd: the posterior against one on a grid."""

import numpy as np
import pytest
from scipy import stats

import orthocal as oc

X = np.linspace(0.2, 2, 8)
Y = 1.5 * X + 0.3 * np.random.default_rng(0).standard_normal(len(X))
PARAMS = {"slope": (-3, 6)}
SLOPES, NOISE_SDS = np.linspace(-3, 6, 901), np.linspace(0.001, 2, 2000)


def compute_grid_moments(prior, covariances=None):
    """Return the posterior (mean, sd) of the slope and the noise sd. `covariances` is the bias's, if any."""
    variances, axes = np.linalg.eigh(np.zeros((len(X), len(X))) if covariances is None else covariances)
    variances = variances + NOISE_SDS[:, None] ** 2
    squares = ((Y - SLOPES[:, None] * X) @ axes) ** 2
    log_density = -0.5 * (squares @ (1 / variances).T + np.log(variances).sum(axis=1)) + prior.logpdf(
        NOISE_SDS
    )
    weights = np.exp(log_density - log_density.max())
    moments = {}
    for name, grid, marginal in (("slope", SLOPES, weights.sum(1)), ("noise_sd", NOISE_SDS, weights.sum(0))):
        mean = np.average(grid, weights=marginal)
        moments[name] = mean, np.sqrt(np.average((grid - mean) ** 2, weights=marginal))
    return moments


def assert_moments_match(fit, moments):
    """The tolerances are about four Monte Carlo standard errors of the noise sd's 1,000 effective draws."""
    for name, (mean, sd) in moments.items():
        assert fit.draws[name].mean() == pytest.approx(mean, abs=0.13 * sd)
        assert fit.draws[name].std() == pytest.approx(sd, rel=0.13)


@pytest.mark.parametrize(
    "prior",
    [
        stats.lognorm(0.3, scale=0.6),
        stats.halfnorm(scale=0.1),
        stats.norm(0.1, 0.2),
        stats.Normal(mu=0.05, sigma=0.005),
        stats.uniform(0.5, 0.3),
        stats.loguniform(0.01, 0.15),
    ],
)
def test_posterior_matches_a_grid(prior):
    fit = oc.calibrate("slope * x", X, Y, PARAMS, bias="none", noise_sd=prior, ess=20_000, seed=1)
    assert_moments_match(fit, compute_grid_moments(prior))


def test_posterior_with_a_bias_matches_a_grid():
    prior, bias = stats.lognorm(0.5, scale=0.1), oc.Bias("koh", kernel="matern32", lengthscale=1.0, sd=0.4)
    fit = oc.calibrate("slope * x", X, Y, PARAMS, bias=bias, noise_sd=prior, ess=20_000, seed=1)
    distances = np.sqrt(3) * np.abs(X[:, None] - X)
    assert_moments_match(fit, compute_grid_moments(prior, 0.4**2 * (1 + distances) * np.exp(-distances)))


def test_prior_applies_to_one_output_and_is_saved(tmp_path):
    y, formulas = {"u": Y, "v": Y[::-1]}, {"u": "slope * x", "v": "slope * (2.2 - x)"}
    fit = oc.calibrate(formulas, X, y, PARAMS, noise_sd={"u": stats.uniform(0.01, 0.01)}, ess=200, seed=1)
    assert 0.01 <= fit.draws["noise_sd[u]"].min() < fit.draws["noise_sd[u]"].max() <= 0.02
    assert np.median(fit.draws["noise_sd[v]"]) > 0.05
    fit.save(tmp_path / "fit.nc")
    descriptions = [output.noise_prior_description for output in oc.load(tmp_path / "fit.nc").record.outputs]
    assert descriptions == ["uniform(0.01, 0.01)", ""]
