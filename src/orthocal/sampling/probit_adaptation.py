"""Adaptation to a posterior that fills much of the prior's box in many dimensions.

A Gaussian at the mode then puts nearly all its draws outside the box, and the mode, often in a corner, is
atypical. So the mixture is fitted in probit coordinates, starting from the prior, and the hyperparameters'
proposals are fitted again at the posterior mean.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from orthocal.sampling.importance import AdaptationContext, AdaptationResult, PooledSample
from orthocal.sampling.mixture import Mixture, combine_mixtures, fit_mixture
from orthocal.sampling.proposals import Proposal
from orthocal.sampling.rejection_filter import add_rejection_filter, fit_surrogate
from orthocal.sampling.target import ResidualFunction, Target
from orthocal.sampling.trace import CHAIN_COUNT
from orthocal.sampling.transforms import ProbitTransform
from orthocal.sampling.weights import (
    compute_ess,
    compute_relative_weights,
    resample_distinct,
    resample_indices,
    temper_weights,
)
from orthocal.utilities.arrays import BoolArray, FloatArray

# When this adaptation applies.
# In fewer dimensions enough of a Gaussian's draws fall inside the box.
_MIN_DIMENSION = 5
# The box shapes the posterior if less than this fraction of the modes' draws is inside it.
_MAX_INSIDE_FRACTION = 0.25
# Estimates that fraction to about 0.02.
_INSIDE_DRAW_COUNT = 500

# The rounds.
# The draws from the prior, and from the modes, to which the initial mixture is fitted.
_INITIAL_DRAW_COUNT = 1000
# Bounds the cost of the search for the bulk, at fixed hyperparameters.
_MAX_SEARCH_ROUND_COUNT = 16
# The rounds that follow the refit of the hyperparameters.
_FINAL_ROUND_COUNT = 4
# Earlier rounds add little weight, and each costs a density evaluation at every point.
_POOLED_ROUND_COUNT = 5
# In many dimensions the draws support few components.
_MAX_COMPONENT_COUNT = 8
# A fit uses this many resampled draws, which bounds its cost.
_FIT_DRAW_COUNT = 8000
# The reported efficiency has this floor, since the chains' cost is planned in inverse proportion to it.
_MIN_EFFICIENCY = 0.02

# Limits that lie beyond the target's bounds.
# A bound is active, and its limit stays, if more than this fraction of the posterior lies beyond it.
_ACTIVE_BOUND_MASS = 0.25
# The limits are restricted only if this fraction of the weight remains to fit a mixture to.
_MIN_RETAINED_MASS = 0.3

# The rejection filter's surrogate.
# Each fit adds training points where the previous surrogate had mass.
_SURROGATE_FIT_COUNT = 3
# The training points added for each fit: about ten for each feature.
_TRAINING_POINT_COUNT = 4000
# They are selected with weights tempered to this ESS, so that they extend beyond the bulk.
_TRAINING_ESS = 10_000
# The posterior draws over which the residuals' scale is averaged.
_REFERENCE_POINT_COUNT = 100
# The surrogate is cheap, so the mixture is fitted to far more draws than the target could afford.
_SURROGATE_DRAW_COUNT = 100_000
# Those draws come from a wider mixture, so that the fit can expand.
_SURROGATE_DRAW_INFLATION = 1.1
# The filter can only remove density, so the mixture that it thins must be wider than the posterior.
_ENVELOPE_INFLATION = 1.15


def is_shaped_by_limits(target: Target, modes: Mixture) -> bool:
    """Return whether most draws from `modes` fall outside the limits of a `target` with many dimensions."""
    if modes.dimension < _MIN_DIMENSION:
        return False
    points = modes.sample_points(_INSIDE_DRAW_COUNT, np.random.default_rng(0))
    return bool(_is_inside(points, target.limits).mean() < _MAX_INSIDE_FRACTION)


def adapt_in_probit_space(context: AdaptationContext, modes: Mixture) -> AdaptationResult | None:
    """Adapt a proposal from the prior and `modes`. Return None if the posterior is too narrow to find this way.

    The result's context has refitted hyperparameters, and may have a target with restricted limits.
    """
    search = _find_bulk(context, modes)
    if search is None:
        return None
    target = _restrict_inactive_limits(context.target, search, context.rng)
    mean = np.average(search.points, axis=0, weights=search.weights)
    hyperparameters = target.refit_hyperparameters(context.hyperparameters, mean, context.rng)
    context = replace(context, target=target, hyperparameters=hyperparameters)
    residual_function = target.residual_function
    if residual_function:
        final = _AdaptationState(_build_filtered_proposal(context, search, residual_function))
        is_found = final.draw_round(context)
    else:
        final = _AdaptationState(search.proposal)
        is_found = final.run_rounds(context, _FINAL_ROUND_COUNT)
    if not is_found or final.pooled_sample is None:
        return None
    return AdaptationResult(
        context=context,
        proposal=final.proposal,
        efficiency=max(compute_ess(final.weights) / len(final.points), _MIN_EFFICIENCY),
        initial_points=final.points[resample_indices(final.weights, CHAIN_COUNT, context.rng)],
        initial_coordinates=[
            median.repeat(CHAIN_COUNT, axis=0) for median in hyperparameters.compute_medians()
        ],
        pooled_sample=final.pooled_sample,
    )


class _AdaptationState:
    """A proposal, and the weighted draws of the last few rounds."""

    def __init__(self, proposal: Proposal) -> None:
        self.proposal = proposal
        self.pooled_sample: PooledSample | None = None
        self.points, self.log_weights = np.empty(0), np.empty(0)

    @property
    def weights(self) -> FloatArray:
        return compute_relative_weights(self.log_weights)

    def draw_round(self, context: AdaptationContext) -> bool:
        """Add a round of draws, and return whether any pooled draw has positive density."""
        sample = context.draw_importance_sample(self.proposal, context.get_round_size(self.proposal.mixture))
        if self.pooled_sample is None:
            self.pooled_sample = PooledSample.from_samples([sample])
        else:
            self.pooled_sample = self.pooled_sample.append_sample(sample, _POOLED_ROUND_COUNT)
        self.points, self.log_weights = self.pooled_sample.points, self.pooled_sample.log_weights
        return bool(np.isfinite(self.log_weights).any())

    def run_rounds(self, context: AdaptationContext, round_count: int) -> bool:
        """Draw and refit alternately. Return False as soon as no pooled draw has positive density."""
        for _ in range(round_count):
            if not self.draw_round(context):
                return False
            self.proposal = _refit_proposal(self.proposal, self.points, self.log_weights, context.rng)
        return True


def _find_bulk(context: AdaptationContext, modes: Mixture) -> _AdaptationState | None:
    """Adapt at the median hyperparameters until the draws suffice to fit one component."""
    search = _AdaptationState(_build_initial_proposal(context.target, modes, context.rng))
    medians = context.hyperparameters.compute_medians()
    conditioned = [
        block.condition_on(median) for block, median in zip(context.target.blocks, medians, strict=True)
    ]
    at_medians = replace(
        context.hyperparameters, coordinates=medians, conditioned=conditioned, log_marginal=np.zeros(1)
    )
    context = replace(context, hyperparameters=at_medians)
    for round_index in range(_MAX_SEARCH_ROUND_COUNT):
        context.progress.set_status(f"Adapting the sampler (round {round_index + 1})")
        if not search.run_rounds(context, 1):
            return None
        if compute_ess(search.weights) > modes.points_per_component:
            break
    return search


def _build_initial_proposal(target: Target, modes: Mixture, rng: np.random.Generator) -> Proposal:
    """Combine a component for the prior with one for the draws from `modes`, reflected into the box."""
    transform, (low, high) = ProbitTransform(target.limits), target.limits
    width = high - low
    reflected = high - np.abs((modes.sample_points(_INITIAL_DRAW_COUNT, rng) - low) % (2 * width) - width)
    fits = [
        fit_mixture(transform.apply_forward(points), np.ones(len(points)), component_count=1, rng=rng)
        for points in (target.sample_prior(_INITIAL_DRAW_COUNT, rng), reflected)
    ]
    return Proposal(combine_mixtures([fit for fit in fits if fit]), transform)


def _refit_proposal(
    proposal: Proposal, points: FloatArray, log_weights: FloatArray, rng: np.random.Generator
) -> Proposal:
    points_per_component = proposal.mixture.points_per_component
    weights = temper_weights(log_weights, points_per_component)
    component_count = min(1 + int(compute_ess(weights) / (2 * points_per_component)), _MAX_COMPONENT_COUNT)
    indices, multiplicities = resample_distinct(weights, _FIT_DRAW_COUNT, rng)
    transformed = proposal.transform.apply_forward(points[indices])
    fitted = fit_mixture(transformed, multiplicities, component_count=component_count, rng=rng)
    return replace(proposal, mixture=fitted.add_defensive_components()) if fitted else proposal


def _restrict_inactive_limits(target: Target, search: _AdaptationState, rng: np.random.Generator) -> Target:
    """Move each limit back to a bound that is active at the mode but not in the bulk, and update `search`."""
    weights = search.weights / search.weights.sum()
    is_beyond = np.array([search.points < target.bounds[0], search.points > target.bounds[1]])
    limits = np.where(weights @ is_beyond > _ACTIVE_BOUND_MASS, target.limits, target.bounds)
    is_retained = _is_inside(search.points, limits)
    if np.array_equal(limits, target.limits) or weights[is_retained].sum() < _MIN_RETAINED_MASS:
        return target
    search.points, search.log_weights = search.points[is_retained], search.log_weights[is_retained]
    proposal = replace(search.proposal, transform=ProbitTransform(limits))
    search.proposal = _refit_proposal(proposal, search.points, search.log_weights, rng)
    return target.restrict_limits(limits)


def _build_filtered_proposal(
    context: AdaptationContext, search: _AdaptationState, residual_function: ResidualFunction
) -> Proposal:
    """Fit a surrogate and the mixture alternately, and filter the mixture by the last surrogate."""
    rng, proposal = context.rng, search.proposal
    compute_residuals = partial(
        residual_function,
        coordinates=context.hyperparameters.compute_medians(),
        reference_points=search.points[resample_indices(search.weights, _REFERENCE_POINT_COUNT, rng)],
    )
    training_points = search.points[-_TRAINING_POINT_COUNT:]
    residuals = compute_residuals(training_points)
    for fit_index in range(_SURROGATE_FIT_COUNT):
        surrogate = fit_surrogate(
            training_points, residuals, compute_log_prior=context.target.compute_log_prior, rng=rng
        )
        inflated = replace(proposal, mixture=proposal.mixture.inflate_scale(_SURROGATE_DRAW_INFLATION))
        points = inflated.sample_points(_SURROGATE_DRAW_COUNT, rng)
        log_weights = surrogate.compute_log_density(points) - inflated.compute_log_density(points)
        proposal = _refit_proposal(proposal, points, log_weights, rng)
        if fit_index < _SURROGATE_FIT_COUNT - 1:
            indices, _ = resample_distinct(
                temper_weights(log_weights, _TRAINING_ESS), _TRAINING_POINT_COUNT, rng
            )
            training_points = np.vstack([training_points, points[indices]])
            residuals = np.vstack([residuals, compute_residuals(points[indices])])
    envelope = replace(proposal, mixture=proposal.mixture.inflate_scale(_ENVELOPE_INFLATION))
    return add_rejection_filter(envelope, surrogate, rng)


def _is_inside(points: FloatArray, limits: FloatArray) -> BoolArray:
    return np.asarray(((points >= limits[0]) & (points <= limits[1])).all(axis=1))
