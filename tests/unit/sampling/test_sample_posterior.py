"""The sampler on analytic densities, against their exact distribution functions."""

from copy import deepcopy

import numpy as np
import pytest
from scipy import stats

from orthocal.errors import SimulatorError
from orthocal.sampling.adaptation import adapt_proposal
from orthocal.sampling.driver import sample_posterior
from orthocal.sampling.ensemble_mcmc import run_chains
from orthocal.sampling.ensemble_sampler import EnsembleSampler
from orthocal.sampling.importance import AdaptationContext
from orthocal.sampling.mixture import Mixture
from orthocal.sampling.sampler import Sampler, SamplerState
from orthocal.sampling.target import (
    GaussianApproximation,
    HyperparameterBlock,
    HyperparameterSample,
    InitialApproximation,
    LikelihoodDraw,
    Target,
    approximate_at_modes,
)
from orthocal.sampling.trace import Trace
from orthocal.sampling.transforms import PolynomialShear, ProbitTransform
from orthocal.utilities.progress import Progress

TARGET_ESS = 2000
PROBABILITIES = np.array([0.025, 0.25, 0.5, 0.75, 0.975])


class LeastSquaresTarget(Target):
    """The density exp(−|r(θ)|² / 2) between limits."""

    limits = None

    def __init__(self, compute_residuals, limits):
        self.compute_residuals, self.limits = compute_residuals, np.array(limits, dtype=float).T

    def evaluate_parameters(self, points):
        log_likelihood = -0.5 * (self.compute_residuals(points) ** 2).sum(axis=1)
        return (log_likelihood,), self.compute_log_prior(points)

    def linearise_at(self, point, conditioned):
        residuals = self.compute_residuals(point[None])[0]
        jacobian = (self.compute_residuals(point + 1e-7 * np.eye(len(point))) - residuals).T / 1e-7
        covariance = np.linalg.inv(jacobian.T @ jacobian + 1e-3 * np.eye(len(point)))
        step = -covariance @ jacobian.T @ residuals
        log_marginal = 0.5 * (np.linalg.slogdet(covariance)[1] - np.sum((residuals + jacobian @ step) ** 2))
        factor = np.linalg.cholesky(covariance)
        return GaussianApproximation((point + step)[None], factor[None], np.array([log_marginal]))


def draw_converged_sample(target, mode_points, seed):
    approximation = approximate_at_modes(target, np.array(mode_points, dtype=float))
    result = sample_posterior(target, approximation, target_ess=TARGET_ESS, rng=np.random.default_rng(seed))
    assert result.convergence.is_converged
    return result.trace.parameter_draws.reshape(-1, target.limits.shape[1])


def adapt_from_modes(target, mode_points):
    approximation = approximate_at_modes(target, np.array(mode_points, dtype=float))
    context = AdaptationContext(target, approximation.hyperparameters, np.random.default_rng(0))
    return adapt_proposal(context, approximation.modes)


def assert_quantiles_match(draws, distribution, ess=TARGET_ESS):
    """The fraction of draws below each exact quantile is within four Monte Carlo standard errors."""
    fractions = (draws[:, None] < distribution.ppf(PROBABILITIES)).mean(axis=0)
    standard_errors = np.sqrt(PROBABILITIES * (1 - PROBABILITIES) / ess)
    np.testing.assert_array_less(np.abs(fractions - PROBABILITIES), 4 * standard_errors)


@pytest.mark.parametrize("seed", range(3))
def test_correlated_gaussian(seed):
    mean, factor = np.array([1, -2, 0.5]), np.array([[1, 0, 0], [2, 0.05, 0], [-0.5, 0.3, 0.2]])
    target = LeastSquaresTarget(lambda points: (points - mean) @ np.linalg.inv(factor).T, [(-30, 30)] * 3)
    for whitened in target.compute_residuals(draw_converged_sample(target, [mean], seed)).T:
        assert_quantiles_match(whitened, stats.norm())


class BananaTarget(LeastSquaresTarget):
    """x is standard normal, and y is normal about `curvature` x² with sd `width`."""

    def __init__(self, curvature, width):
        super().__init__(self.standardise_points, [(-10, 10), (-10, 100)])
        self.curvature, self.width = curvature, width

    def standardise_points(self, points):
        x, y = points.T
        return np.column_stack([x, (y - self.curvature * x**2) / self.width])


class ProjectingBananaTarget(BananaTarget):
    def sample_ridge(self, modes, rng):
        x, y = modes.sample_points(500, rng).T
        return np.column_stack([x, y + self.curvature * x**2])


# A shear needs a ridge that is a function of its first principal axis, which fails at a curvature of 1.
THIN_BANANA = ProjectingBananaTarget(0.2, 1e-3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target", [BananaTarget(1, 0.2), THIN_BANANA], ids=["wide", "thin"])
def test_banana(target, seed):
    for standardised in target.compute_residuals(draw_converged_sample(target, [[0, 0]], seed)).T:
        assert_quantiles_match(standardised, stats.norm())


def test_thin_ridge_selects_polynomial_shear():
    adapted = adapt_from_modes(THIN_BANANA, [[0, 0]])
    assert isinstance(getattr(adapted.proposal, "bulk", adapted.proposal).transform, PolynomialShear)
    assert adapted.efficiency > 0.5


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dimension", [1, 6])
def test_truncated_gaussian(dimension, seed):
    target = LeastSquaresTarget(lambda points: points / 0.6, [(0, 1)] * dimension)
    for draws in draw_converged_sample(target, np.zeros((1, dimension)), seed).T:
        assert_quantiles_match(draws, stats.truncnorm(0, 1 / 0.6, scale=0.6))


def test_mode_in_corner_selects_probit_transform():
    adapted = adapt_from_modes(
        LeastSquaresTarget(lambda points: points / 0.6, [(0, 1)] * 6), np.zeros((1, 6))
    )
    assert isinstance(getattr(adapted.proposal, "bulk", adapted.proposal).transform, ProbitTransform)


@pytest.mark.parametrize("seed", range(3))
def test_two_modes_of_unequal_mass(seed):
    """The modes have equal heights and sds of 0.1 and 0.3, so they hold a quarter and three quarters."""
    target = LeastSquaresTarget(lambda x: np.where(x < 0, (x + 3) / 0.1, (x - 3) / 0.3), [(-10, 10)])
    draws = draw_converged_sample(target, [[3], [-3]], seed)[:, 0]
    probabilities = 0.25 * stats.norm.cdf(draws, -3, 0.1) + 0.75 * stats.norm.cdf(draws, 3, 0.3)
    assert_quantiles_match(probabilities, stats.uniform())


class StandardNormalBlock(HyperparameterBlock):
    dimension = 1

    def compute_log_prior(self, coordinates):
        return -0.5 * coordinates[:, 0] ** 2


class HierarchicalTarget(LeastSquaresTarget):
    """θ is normal with unit sd about half the sum of standard normal hyperparameters.

    A standard normal latent variable must be below θ if `is_skewed`, which multiplies the density by Φ(θ).
    """

    blocks = ()

    def __init__(self, block_count, is_skewed=False):
        super().__init__(lambda points: points, [(-20, 20)])
        self.blocks, self.is_skewed = [StandardNormalBlock()] * block_count, is_skewed

    def evaluate_parameters(self, points):
        return (points[:, 0],), self.compute_log_prior(points)

    def compute_likelihood(self, evaluation, conditioned, rng):
        (theta,) = evaluation
        latents = rng.standard_normal((*theta.shape, 1))
        is_allowed = (latents[..., 0] < theta) | (not self.is_skewed)
        return LikelihoodDraw(-0.5 * (theta - sum(conditioned) / 2) ** 2, latents, is_allowed)

    def linearise_at(self, point, conditioned):
        means = sum(conditioned) / 2
        return GaussianApproximation(means, np.ones((len(means), 1, 1)), np.zeros(len(means)))

    def build_approximation(self, rng):
        """The proposals are off-centre, so that a missing Hastings correction would bias the draws."""
        proposal = Mixture.from_component(np.array([0.4]), np.array([[1.1]]))
        coordinates = [rng.standard_normal((16, 1)) for _ in self.blocks]
        proposals = [proposal] * len(self.blocks)
        return InitialApproximation(
            proposal, HyperparameterSample(proposals, coordinates, coordinates, np.zeros(16))
        )


@pytest.mark.parametrize("block_count", [1, 4])
def test_hyperparameter_blocks(block_count):
    target, rng = HierarchicalTarget(block_count), np.random.default_rng(0)
    result = sample_posterior(target, target.build_approximation(rng), target_ess=TARGET_ESS, rng=rng)
    assert result.convergence.is_converged
    assert_quantiles_match(result.trace.points.ravel(), stats.norm(0, np.sqrt(1 + block_count / 4)))
    for index, coordinates in enumerate(result.trace.hyperparameter_coordinates):
        assert_quantiles_match(coordinates.ravel(), stats.norm(), result.convergence.monitored[index, 0].ess)


def test_indicator_on_latent_variables():
    target, rng = HierarchicalTarget(1, is_skewed=True), np.random.default_rng(0)
    result = sample_posterior(target, target.build_approximation(rng), target_ess=TARGET_ESS, rng=rng)
    assert_quantiles_match(result.trace.points.ravel(), stats.skewnorm(np.sqrt(1.25), scale=np.sqrt(1.25)))


def test_running_chains_leaves_state_unchanged():
    target, rng = HierarchicalTarget(4, is_skewed=True), np.random.default_rng(0)
    approximation = target.build_approximation(rng)
    state = EnsembleSampler().initialise_state(
        target, approximation, target_ess=100, rng=rng, progress=Progress()
    )
    expected = deepcopy(vars(state.chains))
    run_chains(state.chains, state.kernel, 5, rng)
    np.testing.assert_equal(vars(state.chains), expected)


def test_zero_density_everywhere_raises_simulator_error():
    target = LeastSquaresTarget(lambda points: points, [(1e6, 2e6)])
    with pytest.raises(SimulatorError, match="No value of the parameters"):
        adapt_from_modes(target, [[0]])


class DoublingSampler(Sampler):
    """Draws independent standard normal values, and doubles their number each time it advances."""

    def __init__(self, max_sweep_count):
        self.max_sweep_count = max_sweep_count

    def initialise_state(self, target, approximation, *, target_ess, rng, progress):
        return self.build_state(target, 100, rng)

    def advance_state(self, state, convergence, rng):
        return self.build_state(state.target, 2 * state.trace.sweep_count, rng)

    def build_state(self, target, sweep_count, rng):
        trace = Trace(rng.standard_normal((4, sweep_count, 1, 1)), (), {}, np.zeros(1, dtype=int))
        return SamplerState(target, trace, is_exhausted=sweep_count >= self.max_sweep_count)


@pytest.mark.parametrize(("max_sweep_count", "expected"), [(10_000, (800, True)), (200, (200, False))])
def test_driver_stops_at_convergence_or_exhaustion(max_sweep_count, expected):
    target, sampler = LeastSquaresTarget(lambda points: points, [(-9, 9)]), DoublingSampler(max_sweep_count)
    approximation = approximate_at_modes(target, np.zeros((1, 1)))
    result = sample_posterior(
        target, approximation, target_ess=2300, rng=np.random.default_rng(0), sampler=sampler
    )
    assert (result.trace.sweep_count, result.convergence.is_converged) == expected
