"""Extension of a proposal into the posterior's tails.

Where a model saturates, as a growth curve does, much of the posterior can lie in a long, curved tail. A mixture
fitted to the bulk never proposes it, so the chains appear converged and the intervals are far too short. Each round
draws from a tail search and refits the proposal, until the search finds no mass that the proposal misses.
"""

from dataclasses import replace

import numpy as np

from orthocal.sampling.importance import AdaptationResult, PooledSample, ResampledParticles
from orthocal.sampling.mixture import Mixture, combine_mixtures, fit_mixture
from orthocal.sampling.proposals import CompositeProposal, Proposal, mix_log_densities
from orthocal.sampling.tail_search import build_tail_proposal
from orthocal.sampling.weights import compute_ess, resample_distinct, temper_weights
from orthocal.utilities.arrays import FloatArray

# The rounds.
# A posterior that needs many rounds needs many components, so the round size is multiplied by these in turn.
_ROUND_SIZE_MULTIPLIERS = (1, 1, 2, 2, 2, 4, 4, 4, 4, 4, 4, 4)
# After these rounds half the draws come from the proposal, since the search's alone are too few to fit it.
_SEARCH_ONLY_ROUND_COUNT = 2

# Stopping, by `ResampledParticles.compute_excess_weight`.
# Less than this does not justify a refit in the first round. The tolerance grows by half of it in each round.
_EXCESS_WEIGHT_TOLERANCE = 0.03
# With more than this, adaptation stops after two rounds without improvement, instead of one.
_LARGE_EXCESS_WEIGHT = 0.3

# The fit.
# The maximum component count starts small and grows in each round, since few posteriors need many.
_INITIAL_COMPONENT_COUNT = 6
_COMPONENTS_ADDED_PER_ROUND = 3
# Bounds the cost of evaluating the proposal's density.
_MAX_COMPONENT_COUNT = 36
# The defensive mixture fits a tempered posterior, wider by this over the square root of the dimension.
_TEMPERED_INFLATION = 1.2
# The weights of the fits to the posterior and to the tempered posterior.
_FIT_FRACTIONS = (0.82, 0.18)
# A fit to few points underestimates the scale.
_FIT_INFLATION = 1.04
# A fit uses this multiple of the draws that its components need, which bounds its cost.
_FIT_OVERSAMPLING = 3
# The candidate weights of the bulk's proposal. On a very thin ridge only that one is efficient.
_BULK_FRACTIONS = (0.15, 0.5, 0.85)


def adapt_to_tails(bulk: AdaptationResult) -> AdaptationResult:
    """Return `bulk`, whose proposal must be normalised, with a proposal that also covers the tails."""
    context, proposal, pooled_sample = bulk.context, bulk.proposal, bulk.pooled_sample
    round_size = context.get_round_size(proposal.mixture)
    stagnant_round_count = 0
    for round_index, multiplier in enumerate(_ROUND_SIZE_MULTIPLIERS):
        context.progress.set_status(f"Exploring the tails (round {round_index + 1})")
        search = Proposal(build_tail_proposal(context, pooled_sample, round_size))
        if round_index >= _SEARCH_ONLY_ROUND_COUNT:
            search = CompositeProposal(search.mixture, bulk=proposal, bulk_fraction=0.5)
        sample = context.draw_importance_sample(search, multiplier * round_size)
        pooled_sample = pooled_sample.append_sample(sample, len(_ROUND_SIZE_MULTIPLIERS))

        particles = pooled_sample.resample_particles(context.rng)
        log_proposal = proposal.compute_log_density(particles.points)
        excess_weight = particles.compute_excess_weight(log_proposal)
        tolerance = _EXCESS_WEIGHT_TOLERANCE * (1 + round_index / 2)
        if excess_weight < tolerance:
            break

        improvement = 0.0
        fitted = _fit_tail_mixture(pooled_sample, round_index, context.rng)
        if fitted:
            candidate, log_candidate = _combine_with_bulk(bulk.proposal, fitted, particles)
            improvement = excess_weight - particles.compute_excess_weight(log_candidate)
            if improvement > 0:
                proposal, log_proposal = candidate, log_candidate
        # The excess that refits cannot remove is due to the hyperparameters, which no proposal for θ can follow.
        stagnant_round_count = stagnant_round_count + 1 if improvement < tolerance else 0
        if stagnant_round_count >= (2 if excess_weight > _LARGE_EXCESS_WEIGHT else 1):
            break
    efficiency = particles.estimate_efficiency(log_proposal)
    return replace(bulk, proposal=proposal, efficiency=efficiency, pooled_sample=pooled_sample)


def _fit_tail_mixture(sample: PooledSample, round_index: int, rng: np.random.Generator) -> Mixture | None:
    """Fit the posterior and, as a defensive mixture that follows the same curves, a tempered posterior."""
    mixture = sample.samples[-1].proposal.mixture
    points_per_component = mixture.points_per_component
    max_count = min(
        _INITIAL_COMPONENT_COUNT + _COMPONENTS_ADDED_PER_ROUND * round_index, _MAX_COMPONENT_COUNT
    )
    fits = []
    for width in (1, 1 + _TEMPERED_INFLATION / mixture.dimension**0.5):
        log_weights = sample.log_target / width**2 - sample.log_mixture_intensity
        weights = temper_weights(log_weights, 2 * width * points_per_component)
        component_count = int(np.clip(compute_ess(weights) / points_per_component, 1, max_count))
        draw_count = _FIT_OVERSAMPLING * component_count * points_per_component
        indices, multiplicities = resample_distinct(weights, draw_count, rng)
        fitted = fit_mixture(sample.points[indices], multiplicities, component_count=component_count, rng=rng)
        if fitted is None:
            return None
        fits.append(fitted.inflate_scale(_FIT_INFLATION))
    return combine_mixtures(fits, _FIT_FRACTIONS)


def _combine_with_bulk(
    bulk: Proposal, mixture: Mixture, particles: ResampledParticles
) -> tuple[Proposal, FloatArray]:
    """Return the most efficient combination of `bulk` and `mixture`, and its log density at the particles."""
    log_bulk = bulk.compute_log_density(particles.points)
    log_tail = mixture.compute_log_density(particles.points)
    candidates = {fraction: mix_log_densities(log_bulk, log_tail, fraction) for fraction in _BULK_FRACTIONS}
    best = max(candidates, key=lambda fraction: particles.estimate_efficiency(candidates[fraction]))
    return CompositeProposal(mixture, bulk=bulk, bulk_fraction=best), candidates[best]
