"""The part of an emulated posterior that lies far from its modes, which runs near the modes would never reach.

It is a real tail, or a region where the emulator is too uncertain to exclude it. Because it is distant, a small
mass widens the intervals considerably.
"""

from dataclasses import dataclass

import numpy as np

from orthocal.emulation.training import compute_emulator_fraction
from orthocal.posterior.initialisation import InitialisedPosterior
from orthocal.posterior.target import CalibrationTarget, build_diffuse_proposal
from orthocal.sampling.importance import AdaptationContext, PooledSample
from orthocal.sampling.mixture import combine_mixtures
from orthocal.sampling.proposals import Proposal
from orthocal.sampling.tail_search import build_tail_proposal
from orthocal.sampling.weights import compute_relative_weights, resample_indices, temper_weights
from orthocal.utilities.arrays import FloatArray, sum_squares

# The importance sample.
# The weights of the modes and of the diffuse proposal in the first round, which looks mostly far from the modes.
_INITIAL_FRACTIONS = (1, 3)
# The rounds of tail search that follow. The estimate only allocates runs, so it may be rough.
_TAIL_ROUND_COUNT = 2

# The distant points.
# The candidates for further runs.
_CANDIDATE_COUNT = 64
# Their weights are tempered to this ESS, so that they do not all coincide.
_CANDIDATE_ESS = _CANDIDATE_COUNT / 4
# The points at which the emulator's contribution is computed, each of which costs two linearisations.
_TEST_POINT_COUNT = 4
# Where the emulator adds little to the local width the mass is real, so its fraction is raised to this power.
_FRACTION_EXPONENT = 4


@dataclass(frozen=True)
class DistantPosteriorMass:
    """Distant `points` in standardised coordinates, and the fraction of the posterior width that the emulator adds."""

    points: FloatArray
    emulator_fraction: float


def find_distant_mass(
    prepared: InitialisedPosterior, size_multiplier: int, rng: np.random.Generator
) -> DistantPosteriorMass:
    """Estimate the distant mass by importance sampling, which is rough but much faster than the chains.

    Args:
        prepared: The emulated posterior.
        size_multiplier: Multiplies the number of draws in each round.
        rng: The source of the draws.
    """
    sample, modes = _draw_exploratory_sample(prepared, size_multiplier, rng), prepared.modes
    is_distant = np.isfinite(sample.log_target) & modes.is_in_tail(sample.points)
    # Draws beyond a bound are reported on it, and no run could be placed beyond it.
    points = np.clip(sample.points, *prepared.posterior.parameter_space.bounds)
    if not is_distant.any():
        return DistantPosteriorMass(points[:0], 0.0)
    squared_deviations = (points - modes.means[0]) ** 2 + sum_squares(modes.scale_factors[0]) / 10
    # Each draw's relative contribution to the variance of the parameter to which it adds most.
    leverage = (squared_deviations / (sample.weights @ squared_deviations)).max(axis=1)
    log_contributions, distant = (sample.log_weights + np.log(leverage))[is_distant], points[is_distant]
    candidates = distant[
        resample_indices(temper_weights(log_contributions, _CANDIDATE_ESS), _CANDIDATE_COUNT, rng)
    ]
    test_points = distant[
        resample_indices(compute_relative_weights(log_contributions), _TEST_POINT_COUNT, rng)
    ]
    spurious_fraction = np.mean(
        [
            compute_emulator_fraction(prepared, point[None]).max() ** _FRACTION_EXPONENT
            for point in test_points
        ]
    )
    variance_fraction = min(1.0, sample.weights @ (leverage * is_distant))
    return DistantPosteriorMass(np.unique(candidates, axis=0), float(variance_fraction * spurious_fraction))


def _draw_exploratory_sample(
    prepared: InitialisedPosterior, size_multiplier: int, rng: np.random.Generator
) -> PooledSample:
    target, modes = CalibrationTarget(prepared.pilot.problem, prepared.posterior), prepared.modes
    context = AdaptationContext(target, prepared.hyperparameter_sample, rng)
    round_size = size_multiplier * context.get_round_size(modes)
    initial = combine_mixtures([modes, build_diffuse_proposal(modes.dimension)], _INITIAL_FRACTIONS)
    pooled_sample = PooledSample.from_samples([context.draw_importance_sample(Proposal(initial), round_size)])
    if not np.isfinite(pooled_sample.log_target).any():
        return pooled_sample
    for _ in range(_TAIL_ROUND_COUNT):
        proposal = Proposal(build_tail_proposal(context, pooled_sample, round_size))
        sample = context.draw_importance_sample(proposal, round_size)
        pooled_sample = pooled_sample.append_sample(sample, _TAIL_ROUND_COUNT + 1)
    return pooled_sample
