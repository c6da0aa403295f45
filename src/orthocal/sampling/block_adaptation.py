"""Adaptive importance sampling of one block of hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orthocal.sampling.mixture import Mixture, combine_mixtures, fit_mixture
from orthocal.sampling.weights import compute_ess, compute_relative_weights, temper_weights
from orthocal.utilities.arrays import FloatArray

# Each draw costs a factorisation, so the rounds are few and small.
_MAX_ROUND_COUNT = 4
_BASE_ROUND_SIZE = 64
_ROUND_SIZE_PER_DIMENSION = 12
# A Laplace approximation is too narrow for a skewed density. This inflation is divided by the dimension.
_INITIAL_INFLATION = 0.4
# Weights are tempered to this ESS per dimension, so that a fit cannot collapse onto a few draws.
_MIN_ESS_PER_DIMENSION = 6
# Above this ESS per dimension the draws support a second component.
_TWO_COMPONENT_ESS_PER_DIMENSION = 40
# At this ESS per draw, another round would cost more than it saves.
_TARGET_EFFICIENCY = 0.45


@dataclass(frozen=True)
class BlockAdaptation:
    """A proposal, with the `coordinates` (draws, dimension) and `weights` (draws,) that it was fitted to."""

    proposal: Mixture
    coordinates: FloatArray
    weights: FloatArray


def adapt_block_proposal(
    compute_log_density: Callable[[FloatArray], FloatArray], laplace: Mixture, rng: np.random.Generator
) -> BlockAdaptation:
    """Fit a proposal to a block's approximate marginal posterior.

    Args:
        compute_log_density: From coordinates (draws, dimension) to their unnormalised log density (draws,).
        laplace: The Laplace approximation of that density.
        rng: The source of the draws.
    """
    dimension = laplace.dimension
    round_size = _BASE_ROUND_SIZE + _ROUND_SIZE_PER_DIMENSION * dimension
    mixture = laplace.inflate_scale(1 + _INITIAL_INFLATION / dimension)
    coordinates, weights = np.empty((0, dimension)), np.empty(0)
    for _ in range(_MAX_ROUND_COUNT):
        proposal = mixture.add_defensive_components()
        draws = proposal.sample_points(round_size, rng)
        log_weights = compute_log_density(draws) - proposal.compute_log_density(draws)
        ess = compute_ess(compute_relative_weights(log_weights))
        coordinates = np.vstack([coordinates, draws])
        weights = np.append(weights, ess * temper_weights(log_weights, _MIN_ESS_PER_DIMENSION * dimension))
        component_count = 2 if compute_ess(weights) > _TWO_COMPONENT_ESS_PER_DIMENSION * dimension else 1
        fitted = fit_mixture(coordinates, weights, component_count=component_count, rng=rng) or mixture
        # Few draws estimate a covariance badly, so the Laplace approximation counts as 2 d² of them.
        mixture = combine_mixtures([fitted, laplace], [weights.sum(), 2 * dimension**2])
        if ess > _TARGET_EFFICIENCY * round_size:
            break
    return BlockAdaptation(mixture.add_defensive_components(), coordinates, weights)
