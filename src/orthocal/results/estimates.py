"""The numbers that a summary prints for each parameter."""

from dataclasses import dataclass

import numpy as np

from orthocal.results.band import compute_central_interval
from orthocal.results.record import Record


@dataclass(frozen=True)
class Estimate:
    """One quantity's posterior. `low` and `high` end an equal-tailed interval."""

    mean: float
    sd: float
    median: float
    low: float
    high: float
    ess: float
    rhat: float


def compute_estimate(record: Record, name: str, level: float = 0.95) -> Estimate:
    """Of a parameter, an inferred noise sd or a hyperparameter."""
    draws, diagnostic = (record.draws | record.hyperparameters)[name].ravel(), record.diagnostics[name]
    numbers = draws.mean(), draws.std(ddof=1), np.median(draws), *compute_central_interval(draws, level)
    return Estimate(*map(float, numbers), diagnostic.ess, diagnostic.rhat)  # type: ignore[call-arg]
