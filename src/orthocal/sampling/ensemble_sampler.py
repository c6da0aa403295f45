"""The default sampler: adaptive importance sampling fits the proposals, and ensemble MCMC draws with them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from orthocal.sampling.adaptation import adapt_proposal
from orthocal.sampling.convergence import Convergence
from orthocal.sampling.ensemble_mcmc import (
    ChainState,
    SweepSchedule,
    TransitionKernel,
    initialise_chains,
    run_chains,
)
from orthocal.sampling.importance import AdaptationContext
from orthocal.sampling.mixture import Mixture, combine_mixtures, fit_mixture
from orthocal.sampling.sampler import Sampler, SamplerState
from orthocal.sampling.target import InitialApproximation, Target
from orthocal.sampling.trace import CHAIN_COUNT, Trace, concatenate_traces
from orthocal.utilities.arrays import FloatArray, select_evenly_spaced
from orthocal.utilities.progress import Progress

# The number of sweeps.
# The chains start from resampled posterior draws, so they need little warm-up.
_WARM_UP_SWEEP_COUNT = 3
# Without hyperparameters, consecutive sweeps are nearly independent.
_SWEEP_COUNT_WITHOUT_HYPERPARAMETERS = 20
# Hyperparameters move once in a sweep, and need about this many to meet their thresholds.
_BASE_SWEEP_COUNT = 80
# A block of more dimensions than this accepts fewer proposals, and gets extra sweeps.
_SMALL_BLOCK_DIMENSION = 2
_EXTRA_SWEEP_COUNT = 25
# With more blocks the sweeps double: most are then updated against one θ, and the slowest to mix decides.
_FEW_BLOCKS = 3
# The draws of one sweep share their hyperparameters, which limits their ESS.
_MAX_ESS_PER_SWEEP = 13

# The size of a sweep.
# Resampling retains about this fraction of the importance weights' ESS.
_RESAMPLING_EFFICIENCY = 0.8
# R-hat needs this ESS to meet its threshold, even if less is requested.
_MIN_PLANNED_ESS = 600
# Runs are planned this much longer than estimated, so that one usually suffices.
_SAFETY_FACTOR = 1.1
# More draws for each unit of ESS would mostly be repeats.
_DRAWS_PER_ESS = 2.5
# The thinned draws are limited in number and in array elements, which bounds memory.
_MAX_THINNED_DRAW_COUNT = 4000
_MAX_THINNED_SIZE = 3_000_000

# Extension. A shortfall is the factor by which the chains must lengthen.
# Sampling stops at this multiple of the planned sweep count.
_MAX_SWEEP_MULTIPLIER = 30
# An extension relative to the trace's length: worth another assessment, yet not reliant on a noisy shortfall.
_EXTENSION_RANGE = (0.2, 1.0)
# Above this shortfall the proposals are refitted to the chains, which stall where a proposal is too sparse.
_REFIT_SHORTFALL = 1.6
# The proposal for θ is included only if θ's own shortfall exceeds this.
_PARAMETER_REFIT_SHORTFALL = 1.3
# Above this one the trace is discarded, since a chain that stalled biases the estimates for long afterwards.
_RESTART_SHORTFALL = 3
# The trace that replaces it is this much longer.
_RESTART_LENGTH_FACTOR = 1.5

# Refitting. The first three bound its cost.
_MAX_REFIT_DRAW_COUNT = 6000
_MAX_PARAMETER_COMPONENT_COUNT = 24
_MAX_BLOCK_COMPONENT_COUNT = 4
# The weights of the new mixture and the previous one, which covers what the chains have not yet visited.
_REFIT_FRACTIONS = (0.65, 0.35)


@dataclass(frozen=True)
class EnsembleSamplerState(SamplerState):
    """The chains and their kernel. `total_sweep_count` includes discarded traces."""

    chains: ChainState
    kernel: TransitionKernel
    total_sweep_count: int
    max_sweep_count: int


class EnsembleSampler(Sampler[EnsembleSamplerState]):
    """An ensemble independence sampler, which refits its proposals between runs if the chains mix badly."""

    def initialise_state(
        self,
        target: Target,
        approximation: InitialApproximation,
        *,
        target_ess: int,
        rng: np.random.Generator,
        progress: Progress,
    ) -> EnsembleSamplerState:
        context = AdaptationContext(target, approximation.hyperparameters, rng, progress)
        adapted = adapt_proposal(context, approximation.modes)
        target, block_proposals = adapted.context.target, adapted.context.hyperparameters.proposals
        sweep_count = _plan_sweep_count(target, target_ess)
        schedule = _plan_schedule(
            target, efficiency=adapted.efficiency, target_ess=target_ess, sweep_count=sweep_count
        )
        kernel = TransitionKernel(target, schedule, adapted.proposal, block_proposals)
        chains = initialise_chains(target, adapted.initial_points, adapted.initial_coordinates, rng)
        chains, _ = run_chains(chains, kernel, _WARM_UP_SWEEP_COUNT, rng)
        progress.set_status("Sampling")
        chains, trace = run_chains(chains, kernel, sweep_count, rng)
        return EnsembleSamplerState(
            target=target,
            trace=trace,
            is_exhausted=False,
            chains=chains,
            kernel=kernel,
            total_sweep_count=sweep_count,
            max_sweep_count=_MAX_SWEEP_MULTIPLIER * sweep_count,
        )

    def advance_state(
        self, state: EnsembleSamplerState, convergence: Convergence, rng: np.random.Generator
    ) -> EnsembleSamplerState:
        shortfall = max(diagnostic.shortfall for diagnostic in convergence.diagnostics)
        kernel = state.kernel
        if shortfall > _REFIT_SHORTFALL:
            kernel = _refit_kernel(kernel, state.trace, convergence, rng)
        if shortfall > _RESTART_SHORTFALL and state.total_sweep_count < state.max_sweep_count / 2:
            sweep_count = int(_RESTART_LENGTH_FACTOR * state.trace.sweep_count)
            chains, trace = run_chains(state.chains, kernel, sweep_count, rng)
        else:
            extension = np.clip(_SAFETY_FACTOR * shortfall - 1, *_EXTENSION_RANGE)
            sweep_count = int(state.trace.sweep_count * extension) + 1
            chains, trace = run_chains(state.chains, kernel, sweep_count, rng)
            trace = concatenate_traces([state.trace, trace])
        total_sweep_count = state.total_sweep_count + sweep_count
        return replace(
            state,
            trace=trace,
            is_exhausted=total_sweep_count >= state.max_sweep_count,
            chains=chains,
            kernel=kernel,
            total_sweep_count=total_sweep_count,
        )


def _plan_sweep_count(target: Target, target_ess: int) -> int:
    """Return enough sweeps for the hyperparameters to mix."""
    max_dimension = max((block.dimension for block in target.blocks), default=0)
    if max_dimension == 0:
        return _SWEEP_COUNT_WITHOUT_HYPERPARAMETERS
    sweep_count = _BASE_SWEEP_COUNT
    if max_dimension > _SMALL_BLOCK_DIMENSION:
        sweep_count += _EXTRA_SWEEP_COUNT
    if len(target.blocks) > _FEW_BLOCKS:
        sweep_count *= 2
    return max(sweep_count, int(target_ess / CHAIN_COUNT / _MAX_ESS_PER_SWEEP))


def _plan_schedule(target: Target, *, efficiency: float, target_ess: int, sweep_count: int) -> SweepSchedule:
    """Return sweeps with enough proposals of θ to reach `target_ess` in `sweep_count` of them."""
    ess_per_proposal = _RESAMPLING_EFFICIENCY * efficiency
    proposals_per_chain = _SAFETY_FACTOR * max(target_ess, _MIN_PLANNED_ESS) / ess_per_proposal / CHAIN_COUNT
    proposal_count = int(np.ceil(proposals_per_chain / sweep_count))
    draw_count = int(np.ceil(proposal_count * min(1, _DRAWS_PER_ESS * ess_per_proposal)))
    total_thinned_count = min(_MAX_THINNED_DRAW_COUNT, _MAX_THINNED_SIZE // target.evaluation_size)
    thinned_count = int(np.clip(total_thinned_count // (CHAIN_COUNT * sweep_count), 1, draw_count))
    return SweepSchedule(proposal_count, draw_count, thinned_count)


def _refit_kernel(
    kernel: TransitionKernel, trace: Trace, convergence: Convergence, rng: np.random.Generator
) -> TransitionKernel:
    """Combine each proposal with a mixture fitted to `trace`."""
    proposal = kernel.proposal
    if max(diagnostic.shortfall for diagnostic in convergence.parameters) > _PARAMETER_REFIT_SHORTFALL:
        points = trace.points.reshape(-1, trace.points.shape[-1])
        update = partial(_refit_mixture, max_component_count=_MAX_PARAMETER_COMPONENT_COUNT, rng=rng)
        proposal = proposal.refit_mixtures(
            update, points[select_evenly_spaced(len(points), _MAX_REFIT_DRAW_COUNT)]
        )
    block_proposals = []
    for mixture, coordinates in zip(kernel.block_proposals, trace.hyperparameter_coordinates, strict=True):
        if mixture:
            draws = coordinates.reshape(-1, mixture.dimension)
            mixture = _refit_mixture(mixture, draws, max_component_count=_MAX_BLOCK_COMPONENT_COUNT, rng=rng)
        block_proposals.append(mixture)
    return replace(kernel, proposal=proposal, block_proposals=block_proposals)


def _refit_mixture(
    previous: Mixture, draws: FloatArray, *, max_component_count: int, rng: np.random.Generator
) -> Mixture:
    points, multiplicities = np.unique(draws, axis=0, return_counts=True)
    # The multiplicities are uneven, so a component needs about twice `Mixture.points_per_component`.
    points_per_component = 30 + 8 * previous.dimension + previous.dimension**2
    component_count = int(np.clip(len(points) // points_per_component, 1, max_component_count))
    fitted = fit_mixture(points, multiplicities.astype(float), component_count=component_count, rng=rng)
    if fitted is None:
        return previous
    return combine_mixtures(
        [fitted.add_defensive_components(), previous], _REFIT_FRACTIONS
    ).prune_components()
