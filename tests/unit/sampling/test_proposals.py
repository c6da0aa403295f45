"""Transforms against finite differences, and proposals and pooled weights against quadrature."""

import numpy as np
import pytest
from scipy import stats

from orthocal.sampling.importance import ImportanceSample, PooledSample
from orthocal.sampling.mixture import Mixture
from orthocal.sampling.proposals import CompositeProposal, Proposal
from orthocal.sampling.rejection_filter import add_rejection_filter, fit_surrogate
from orthocal.sampling.transforms import IdentityTransform, ProbitTransform, fit_polynomial_shear

LIMITS = np.array([[-4.0, -4], [4, 4]])
GRID = np.stack(np.meshgrid(*[np.linspace(-3.99, 3.99, 300)] * 2), axis=-1).reshape(-1, 2)


def build_isotropic_mixture(mean, scale):
    return Mixture.from_component(np.array(mean, dtype=float), scale * np.eye(len(mean)))


def fit_shear_to_parabola(rng):
    x = rng.normal(0, 0.5, 300)
    return fit_polynomial_shear(np.column_stack([x, rng.uniform(0.3, 1) * x**2 + rng.normal(0, 0.2, 300)]))


def build_proposals(rng):
    shear = fit_shear_to_parabola(rng)
    untransformed = Proposal(build_isotropic_mixture(rng.normal(0, 0.3, 2), rng.uniform(0.3, 0.6)))
    sheared = Proposal(build_isotropic_mixture([0, 0], 0.8), shear)
    probit = Proposal(build_isotropic_mixture(rng.normal(0, 0.2, 2), 0.6), ProbitTransform(LIMITS))
    composite = CompositeProposal(untransformed.mixture, bulk=sheared, bulk_fraction=rng.uniform(0.2, 0.8))
    return untransformed, sheared, probit, composite


@pytest.mark.parametrize(
    "transform",
    [IdentityTransform(), ProbitTransform(LIMITS + 1), fit_shear_to_parabola(np.random.default_rng(0))],
    ids=["identity", "probit", "shear"],
)
def test_transform_has_inverse_and_correct_jacobian(transform):
    points = np.random.default_rng(1).uniform(-1.5, 1.5, (20, 2))
    transformed = transform.apply_forward(points)
    np.testing.assert_allclose(transform.apply_inverse(transformed), points, atol=1e-10)
    differences = [
        transform.apply_forward(points + step) - transform.apply_forward(points - step)
        for step in 1e-6 * np.eye(2)
    ]
    expected = np.linalg.slogdet(np.stack(differences, axis=-1) / 2e-6)[1]
    np.testing.assert_allclose(transform.add_log_jacobian(np.ones(20), transformed), 1 + expected, atol=1e-6)


def assert_draws_match_density(proposal, draws):
    """Compare the mean absolute coordinates with quadrature, and return the density's sum over the grid."""
    density = np.exp(proposal.compute_log_density(GRID))
    np.testing.assert_allclose(np.abs(draws).mean(axis=0), density @ np.abs(GRID) / density.sum(), rtol=0.03)
    return density.sum()


@pytest.mark.parametrize("seed", range(3))
def test_proposals_match_their_densities_and_share_normalising_constant(seed):
    """Draws from different proposals are pooled, which is wrong if their constants differ."""
    rng = np.random.default_rng(seed)
    totals = [
        assert_draws_match_density(proposal, proposal.sample_points(20_000, rng))
        for proposal in build_proposals(rng)
    ]
    np.testing.assert_allclose(totals, totals[0], rtol=0.02)


def test_rejection_filter_matches_its_density_and_concentrates_draws():
    rng = np.random.default_rng(0)
    training_points = rng.uniform(*LIMITS, (1000, 2))
    residuals = (training_points - [1, -2]) / 0.2
    surrogate = fit_surrogate(
        training_points, residuals, compute_log_prior=lambda points: np.zeros(len(points)), rng=rng
    )
    unfiltered = Proposal(build_isotropic_mixture([0, 0], 0.8), ProbitTransform(LIMITS))
    filtered = add_rejection_filter(unfiltered, surrogate, rng)
    draws = filtered.sample_points(3000, rng)
    assert_draws_match_density(filtered, draws)
    np.testing.assert_allclose(np.median(draws, axis=0), [1, -2], atol=0.1)


def test_pooled_sample_weights_latest_samples_as_one():
    rng, target = np.random.default_rng(0), stats.multivariate_normal([0.3, 0.2], [0.3, 0.1])
    samples = []
    for proposal, count in zip(build_proposals(rng), [500, 4000, 8000, 2000], strict=True):
        points = proposal.sample_points(count, rng)
        samples.append(ImportanceSample(proposal, points, target.logpdf(points)))
    pooled = PooledSample.from_samples(samples[:2]).append_sample(samples[2], 3).append_sample(samples[3], 3)
    np.testing.assert_allclose(pooled.weights, PooledSample.from_samples(samples[1:]).weights)
    deviations = pooled.points - target.mean
    np.testing.assert_allclose(pooled.weights @ deviations, 0, atol=0.02)
    np.testing.assert_allclose(pooled.weights @ deviations**2, np.diag(target.cov), rtol=0.07)
