"""The interface between the driver, which decides when to stop, and an algorithm that produces draws."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from orthocal.sampling.convergence import Convergence
from orthocal.sampling.target import InitialApproximation, Target
from orthocal.sampling.trace import Trace
from orthocal.utilities.progress import Progress


@dataclass(frozen=True)
class SamplerState:
    """What the driver reads. A sampler subclasses it with whatever it needs to continue.

    Attributes:
        target: The target of the draws, with any revisions from `restrict_limits` and `revalidate_surrogates`.
        trace: All the usable draws so far.
        is_exhausted: Whether the sampler has reached its limit of effort.
    """

    target: Target
    trace: Trace
    is_exhausted: bool


class Sampler[State: SamplerState](ABC):
    """A sampling algorithm. It holds no state: both methods return a new one."""

    @abstractmethod
    def initialise_state(
        self,
        target: Target,
        approximation: InitialApproximation,
        *,
        target_ess: int,
        rng: np.random.Generator,
        progress: Progress,
    ) -> State:
        """Adapt to `target` from `approximation`, and draw a first trace that should reach `target_ess`."""

    @abstractmethod
    def advance_state(self, state: State, convergence: Convergence, rng: np.random.Generator) -> State:
        """Extend or replace the trace of `state`, whose diagnostics in `convergence` miss their thresholds."""
