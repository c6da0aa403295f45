"""Population Monte Carlo adaptation of the proposal for θ to the bulk of the posterior (Cappé et al. 2008)."""

from dataclasses import replace

import numpy as np

from orthocal.errors import SimulatorError
from orthocal.sampling.importance import AdaptationContext, AdaptationResult, ImportanceSample, PooledSample
from orthocal.sampling.mixture import Mixture, combine_mixtures, fit_mixture
from orthocal.sampling.proposals import Proposal
from orthocal.sampling.trace import CHAIN_COUNT
from orthocal.sampling.transforms import fit_polynomial_shear
from orthocal.sampling.weights import compute_ess, compute_relative_weights, resample_indices, temper_weights

# Stopping. An efficiency is an effective sample size per draw.
# Bounds the cost where the proposal never becomes efficient.
_MAX_ROUND_COUNT = 14
# Above this efficiency another round would cost more than it saves.
_TARGET_EFFICIENCY = 0.5
# Above this one, adaptation stops when it stagnates.
_ACCEPTABLE_EFFICIENCY = 0.12
# It stagnates if the last two rounds improve on the earlier ones by less than this factor.
_MIN_IMPROVEMENT = 1.2
# The reported efficiency has this floor, since the chains' cost is planned in inverse proportion to it.
_MIN_EFFICIENCY = 0.01

# Refitting.
# Bounds the cost of evaluating the proposal's density.
_MAX_COMPONENT_COUNT = 40
# A posterior that needs more rounds needs more components, so the round size doubles after these rounds.
_DOUBLING_ROUNDS = (2, 5)
# Earlier rounds came from worse proposals, so their weights decay by this factor in each round.
_WEIGHT_DECAY = 0.7
# A fit uses the latest draws, up to this multiple of the round size.
_HISTORY_LENGTH = 4
# The weights of the fitted mixture and the initial one, which keeps every mode reachable.
_REFIT_FRACTIONS = (0.97, 0.03)
# Only these last rounds have proposals good enough to be worth pooling.
_POOLED_ROUND_COUNT = 3

# Recovery from a round in which every draw has zero density.
# The proposal may be too wide or too narrow, so both are tried.
_RECOVERY_INFLATIONS = (0.2, 3)
# If this many recoveries find no usable draw, the target is unusable.
_MAX_RECOVERY_COUNT = 3

# The initial proposal.
# The weights of the modes and of the target's diffuse proposal, if it has one.
_DIFFUSE_FRACTIONS = (3, 1)
# A spread of log weights above this plus the dimension indicates a curved ridge.
_RIDGE_SPREAD = 5
# A shear is used only if it reduces that spread by this factor, since it distorts the tails.
_SHEAR_SPREAD_RATIO = 0.7
# Fewer finite weights do not estimate the spread.
_MIN_FINITE_WEIGHT_COUNT = 20
# A shear needs more ridge points than the first number plus the second for each dimension.
_MIN_RIDGE_POINTS = 50
_MIN_RIDGE_POINTS_PER_DIMENSION = 10


def adapt_to_bulk(context: AdaptationContext, modes: Mixture) -> AdaptationResult:
    """Refit a proposal to each round's weighted draws, starting from `modes`, and add components as needed.

    Raises:
        SimulatorError: If the density is zero at every draw of the first rounds.
    """
    round_size = context.get_round_size(modes)
    sample = _draw_initial_sample(context, modes, round_size)
    proposal = sample.proposal
    fitter = _MixtureFitter(modes, initial_mixture=proposal.mixture)
    samples: list[ImportanceSample] = []
    efficiencies: list[float] = []
    for round_index in range(_MAX_ROUND_COUNT):
        context.progress.set_status(f"Adapting the sampler (round {round_index + 1})")
        if round_index > 0:
            sample = context.draw_importance_sample(proposal, round_size)
        if not np.isfinite(sample.log_weights).any():
            if round_index >= _MAX_RECOVERY_COUNT and not samples:
                raise SimulatorError(
                    "No value of the parameters near the best fit was usable: the model fails there, or is too "
                    "rough for its loss to have a minimum. Check that it is deterministic and smooth in its "
                    "parameters."
                )
            rescaled = [proposal.mixture.inflate_scale(factor) for factor in _RECOVERY_INFLATIONS]
            proposal = replace(proposal, mixture=combine_mixtures(rescaled))
            continue
        weights = compute_relative_weights(sample.log_weights)
        start_indices = resample_indices(weights, CHAIN_COUNT, context.rng)
        ess = compute_ess(weights)
        samples.append(sample)
        efficiencies.append(ess / round_size)
        proposal = fitter.refit_proposal(sample, ess, context.rng)
        if _is_adapted(efficiencies, round_index):
            break
        if round_index in _DOUBLING_ROUNDS:
            round_size *= 2
    points, hyperparameters = samples[-1].points, context.hyperparameters
    value_indices = start_indices // (len(points) // hyperparameters.value_count)
    return AdaptationResult(
        context=context,
        proposal=proposal,
        efficiency=max(efficiencies[-1], _MIN_EFFICIENCY),
        initial_points=points[start_indices],
        initial_coordinates=[coordinates[value_indices] for coordinates in hyperparameters.coordinates],
        pooled_sample=PooledSample.from_samples(samples[-_POOLED_ROUND_COUNT:]),
    )


def _is_adapted(efficiencies: list[float], round_index: int) -> bool:
    if efficiencies[-1] > _TARGET_EFFICIENCY:
        return True
    is_stagnant = max(efficiencies[-2:]) < _MIN_IMPROVEMENT * max(efficiencies[:-2], default=0)
    return round_index >= 2 and efficiencies[-1] > _ACCEPTABLE_EFFICIENCY and is_stagnant


class _MixtureFitter:
    """Accumulates the recent rounds' draws in the mixture's coordinates, and fits mixtures to them."""

    def __init__(self, modes: Mixture, initial_mixture: Mixture) -> None:
        self._modes, self._initial_mixture = modes, initial_mixture
        self._component_count = modes.component_count
        self._points, self._weights = np.empty((0, modes.dimension)), np.empty(0)

    def refit_proposal(self, sample: ImportanceSample, ess: float, rng: np.random.Generator) -> Proposal:
        """Add `sample`, whose effective size is `ess`, and return its proposal with a new mixture."""
        proposal, points_per_component = sample.proposal, self._modes.points_per_component
        history_size = _HISTORY_LENGTH * len(sample.points)
        points = proposal.transform.apply_forward(sample.points)
        weights = ess * temper_weights(sample.log_weights, 2 * points_per_component)
        self._points = np.vstack([self._points, points])[-history_size:]
        self._weights = np.append(_WEIGHT_DECAY * self._weights, weights)[-history_size:]
        if ess / len(sample.points) < _TARGET_EFFICIENCY:
            increased_count = self._component_count + 1 + self._component_count // 2
            self._component_count = min(_MAX_COMPONENT_COUNT, increased_count)
        supported_count = int(compute_ess(self._weights) / points_per_component)
        component_count = min(self._component_count + 1, max(self._modes.component_count, supported_count))
        fitted = fit_mixture(self._points, self._weights, component_count=component_count, rng=rng)
        if fitted is None:
            return proposal
        mixtures = [fitted.add_defensive_components(), self._initial_mixture]
        return replace(proposal, mixture=combine_mixtures(mixtures, _REFIT_FRACTIONS))


def _draw_initial_sample(context: AdaptationContext, modes: Mixture, count: int) -> ImportanceSample:
    """Draw from `modes` or, if most of those draws miss a curved ridge, from a sheared proposal."""
    mixture = modes
    diffuse = context.target.diffuse_proposal
    if diffuse:
        mixture = combine_mixtures([modes, diffuse], _DIFFUSE_FRACTIONS)
    sample = context.draw_importance_sample(Proposal(mixture), count)
    spread = _compute_log_weight_spread(sample)
    if modes.dimension == 1 or spread < _RIDGE_SPREAD + modes.dimension:
        return sample
    sheared_proposal = _build_sheared_proposal(context, modes)
    if sheared_proposal is None:
        return sample
    sheared_sample = context.draw_importance_sample(sheared_proposal, count)
    is_better = _compute_log_weight_spread(sheared_sample) < _SHEAR_SPREAD_RATIO * spread
    return sheared_sample if is_better else sample


def _compute_log_weight_spread(sample: ImportanceSample) -> float:
    """Return the maximum minus the median of the finite log weights, or infinity if they are too few."""
    log_weights = sample.log_weights[np.isfinite(sample.log_weights)]
    if len(log_weights) < _MIN_FINITE_WEIGHT_COUNT:
        return np.inf
    return float(log_weights.max() - np.median(log_weights))


def _build_sheared_proposal(context: AdaptationContext, modes: Mixture) -> Proposal | None:
    """Fit a shear and a mixture to points on the ridge. Return None if the target supplies too few."""
    points = context.target.sample_ridge(modes, context.rng)
    if len(points) <= _MIN_RIDGE_POINTS + _MIN_RIDGE_POINTS_PER_DIMENSION * modes.dimension:
        return None
    shear = fit_polynomial_shear(points)
    if shear is None:
        return None
    transformed, weights = shear.apply_forward(points), np.ones(len(points))
    mixture = fit_mixture(transformed, weights, component_count=modes.component_count + 1, rng=context.rng)
    return Proposal(mixture.add_defensive_components(), shear) if mixture else None
