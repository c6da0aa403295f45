"""The draws of a set of chains."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orthocal.utilities.arrays import FloatArray, IntArray

# The usual minimum for a reliable R-hat (Vehtari et al. 2021).
CHAIN_COUNT = 4


@dataclass(frozen=True)
class Trace:
    """A sweep updates the hyperparameters once, and then draws θ several times.

    Attributes:
        points: θ, (chains, sweeps, draws, dimension).
        hyperparameter_coordinates: For each block, (chains, sweeps, block dimension).
        recorded: The arrays from `Target.record_draws`, which lead with (chains, sweeps).
        thinned_indices: The draws within each sweep for which the target records its large arrays.
    """

    points: FloatArray
    hyperparameter_coordinates: tuple[FloatArray, ...]
    recorded: dict[str, FloatArray]
    thinned_indices: IntArray

    @property
    def sweep_count(self) -> int:
        return int(self.points.shape[1])

    @property
    def draws_per_sweep(self) -> int:
        return int(self.points.shape[2])

    @property
    def parameter_draws(self) -> FloatArray:
        """θ as (chains, sweeps × draws, dimension)."""
        return self.points.reshape(len(self.points), -1, self.points.shape[-1])


def concatenate_traces(traces: Sequence[Trace]) -> Trace:
    """Join `traces` of the same chains along the sweep axis."""
    blocks = zip(*(trace.hyperparameter_coordinates for trace in traces), strict=True)
    names = traces[0].recorded
    return Trace(
        points=np.concatenate([trace.points for trace in traces], axis=1),
        hyperparameter_coordinates=tuple(np.concatenate(block, axis=1) for block in blocks),
        recorded={name: np.concatenate([trace.recorded[name] for trace in traces], axis=1) for name in names},
        thinned_indices=traces[0].thinned_indices,
    )
