"""The entry point, which runs a sampler until its draws have converged."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from orthocal.sampling.convergence import Convergence, assess_convergence
from orthocal.sampling.ensemble_sampler import EnsembleSampler
from orthocal.sampling.sampler import Sampler
from orthocal.sampling.target import InitialApproximation, Target
from orthocal.sampling.trace import Trace
from orthocal.utilities.progress import Progress


@dataclass(frozen=True)
class SamplingResult[T: Target]:
    """The draws, their diagnostics, and the target with any revisions that it made during adaptation."""

    target: T
    trace: Trace
    convergence: Convergence


def sample_posterior[T: Target](
    target: T,
    approximation: InitialApproximation,
    *,
    target_ess: int,
    rng: np.random.Generator,
    progress: Progress | None = None,
    sampler: Sampler[Any] | None = None,
) -> SamplingResult[T]:
    """Sample until every diagnostic meets its thresholds, or the sampler reaches its limit of effort.

    Args:
        target: The posterior.
        approximation: Its modes and hyperparameter proposals; see `approximate_at_modes` for a plain density.
        target_ess: The bulk effective sample size that each parameter must reach.
        rng: The only source of randomness.
        progress: Receives status messages.
        sampler: The algorithm, by default `EnsembleSampler`.
    """
    progress, sampler = progress or Progress(), sampler or EnsembleSampler()
    state = sampler.initialise_state(target, approximation, target_ess=target_ess, rng=rng, progress=progress)
    while True:
        monitored_draws = state.target.extract_monitored_draws(state.trace)
        convergence = assess_convergence(state.trace.parameter_draws, monitored_draws, target_ess)
        if convergence.is_converged or state.is_exhausted:
            return SamplingResult(cast(T, state.target), state.trace, convergence)
        min_ess = min(diagnostic.ess for diagnostic in convergence.parameters)
        progress.set_status(f"Sampling: ESS {min_ess:.0f} of {target_ess}")
        state = sampler.advance_state(state, convergence, rng)
