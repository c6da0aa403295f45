"""Student-t mixtures and importance weights, against SciPy and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from orthocal.sampling.mixture import Mixture, combine_mixtures, fit_mixture
from orthocal.sampling.weights import compute_ess, log_sum_exp, resample_indices, temper_weights

SEEDS = st.integers(0, 2**32 - 1)


def build_random_mixture(rng, dimension, component_count):
    factors = np.eye(dimension) + 0.2 * rng.standard_normal((component_count, dimension, dimension))
    return Mixture(
        rng.uniform(0.5, 2, component_count), rng.normal(0, 2, (component_count, dimension)), factors
    )


@given(seed=SEEDS, dimension=st.integers(1, 5), component_count=st.integers(1, 4))
def test_log_density_matches_scipy(seed, dimension, component_count):
    rng = np.random.default_rng(seed)
    mixture, points = build_random_mixture(rng, dimension, component_count), rng.normal(0, 3, (20, dimension))
    degrees = mixture.degrees_of_freedom
    densities = [
        stats.multivariate_t(mean, factor @ factor.T, df=degrees).pdf(points)
        for mean, factor in zip(mixture.means, mixture.scale_factors, strict=True)
    ]
    expected = np.log(np.average(densities, axis=0, weights=mixture.weights))
    omitted_constant = stats.multivariate_t(np.zeros(dimension), df=degrees).logpdf(np.zeros(dimension))
    np.testing.assert_allclose(mixture.compute_log_density(points) + omitted_constant, expected, rtol=1e-7)


def test_draws_match_marginal_distribution():
    rng = np.random.default_rng(0)
    mixture = build_random_mixture(rng, 3, 2)
    scales = np.linalg.norm(mixture.scale_factors[:, 1], axis=1)
    draws = mixture.sample_points(20_000, rng)[:, 1]
    probabilities = stats.t.cdf(draws[:, None], mixture.degrees_of_freedom, mixture.means[:, 1], scales)
    assert stats.kstest(np.average(probabilities, axis=1, weights=mixture.weights), "uniform").pvalue > 0.001


def test_combined_density_is_weighted_mean():
    rng = np.random.default_rng(0)
    mixtures, points = [build_random_mixture(rng, 2, count) for count in (1, 3)], rng.normal(0, 2, (10, 2))
    first, second = (np.exp(mixture.compute_log_density(points)) for mixture in mixtures)
    actual = np.exp(combine_mixtures(mixtures, [3, 1]).compute_log_density(points))
    np.testing.assert_allclose(actual, 0.75 * first + 0.25 * second)


def test_fit_recovers_mixture_from_weighted_points():
    rng = np.random.default_rng(0)
    factors = np.array([[[1, 0], [0.5, 0.5]], [[0.6, 0], [0, 1.2]]])
    expected = Mixture(np.array([0.3, 0.7]), np.array([[-8.0, 0], [8, 2]]), factors)
    proposal = Mixture(np.ones(2), expected.means + 0.3, 1.5 * factors)
    points = proposal.sample_points(20_000, rng)
    weights = np.exp(expected.compute_log_density(points) - proposal.compute_log_density(points))
    fitted = fit_mixture(points, weights, component_count=2, rng=rng)
    order = np.argsort(fitted.means[:, 0])
    np.testing.assert_allclose(fitted.weights[order], expected.weights, atol=0.02)
    np.testing.assert_allclose(fitted.means[order], expected.means, atol=0.06)
    scale_matrices = fitted.scale_factors @ fitted.scale_factors.mT
    np.testing.assert_allclose(scale_matrices[order], factors @ factors.mT, atol=0.08)


@pytest.mark.parametrize("points", [np.eye(2), np.column_stack([np.arange(50.0), np.zeros(50)])])
def test_fit_rejects_points_that_do_not_span_every_direction(points):
    assert fit_mixture(points, np.ones(len(points)), component_count=1, rng=np.random.default_rng(0)) is None


def test_log_sum_exp_matches_scipy_beyond_overflow():
    terms = np.random.default_rng(0).normal(0, 1000, (5, 7))
    np.testing.assert_allclose(log_sum_exp(terms), special.logsumexp(terms, axis=0))


@given(seed=SEEDS, log_weight_sd=st.floats(0.1, 1e6))
def test_tempering_reaches_min_ess_and_preserves_order(seed, log_weight_sd):
    log_weights = np.sort(np.random.default_rng(seed).normal(0, log_weight_sd, 200))
    weights = temper_weights(log_weights, 50)
    assert weights.sum() == pytest.approx(1)
    assert compute_ess(weights) >= 50
    assert (np.diff(weights) >= 0).all()


def test_tempering_leaves_sufficient_weights_unchanged():
    log_weights = np.linspace(0, 1, 100)
    np.testing.assert_allclose(temper_weights(log_weights, 10), special.softmax(log_weights))


@given(seed=SEEDS, count=st.integers(1, 500))
def test_systematic_resampling_is_within_one_of_expected_counts(seed, count):
    rng = np.random.default_rng(seed)
    weights = rng.exponential(size=30)
    counts = np.bincount(resample_indices(weights, count, rng), minlength=30)
    np.testing.assert_array_less(np.abs(counts - count * weights / weights.sum()), 1 + 1e-9)
