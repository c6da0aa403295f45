"""Convergence diagnostics: ArviZ's bulk effective sample size (ESS) and rank-normalised R-hat."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from orthocal.utilities.arrays import FloatArray

# The threshold that Vehtari et al. (2021) recommend.
PARAMETER_MAX_RHAT = 1.01
# Hyperparameters are nuisance quantities that move once in a sweep, so their thresholds are looser.
HYPERPARAMETER_TARGET_ESS = 100.0
HYPERPARAMETER_MAX_RHAT = 1.05


@dataclass(frozen=True)
class Diagnostic:
    """One quantity's ESS and R-hat, and their thresholds. The field names are keys in saved fits."""

    ess: float
    rhat: float
    target_ess: float
    max_rhat: float

    @property
    def is_met(self) -> bool:
        """Whether both thresholds are met."""
        return self.ess >= self.target_ess and self.rhat <= self.max_rhat

    @property
    def shortfall(self) -> float:
        """The factor by which the chains must lengthen. R-hat − 1 is inversely proportional to their length."""
        return max(self.target_ess / self.ess, (self.rhat - 1) / (self.max_rhat - 1))


@dataclass(frozen=True)
class Convergence:
    """The diagnostics of each parameter, and of each quantity in `Target.extract_monitored_draws` by its key."""

    parameters: list[Diagnostic]
    monitored: dict[Any, Diagnostic]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [*self.parameters, *self.monitored.values()]

    @property
    def is_converged(self) -> bool:
        return all(diagnostic.is_met for diagnostic in self.diagnostics)


def compute_diagnostic(draws: FloatArray, *, target_ess: float, max_rhat: float) -> Diagnostic:
    """Diagnose `draws` (chains, draws) against the two thresholds. If any chain is constant, the ESS is 1."""
    from arviz_stats.base import array_stats

    if (np.ptp(draws, axis=1) == 0).any():
        return Diagnostic(1.0, np.inf, target_ess, max_rhat)
    # ArviZ treats a range under 1e-15 as constant, whatever the units.
    rescaled = (draws - draws[0, 0]) / np.ptp(draws)
    ess, rhat = array_stats.ess(rescaled, method="bulk"), array_stats.rhat(rescaled)
    return Diagnostic(float(ess), float(rhat), target_ess, max_rhat)


def assess_convergence(
    parameter_draws: FloatArray, monitored_draws: dict[Any, FloatArray], target_ess: int
) -> Convergence:
    """Diagnose every quantity.

    Args:
        parameter_draws: θ, (chains, draws, dimension).
        monitored_draws: The other quantities, each (chains, draws).
        target_ess: The ESS that each parameter must reach.
    """
    parameters = [
        compute_diagnostic(draws, target_ess=target_ess, max_rhat=PARAMETER_MAX_RHAT)
        for draws in np.moveaxis(parameter_draws, -1, 0)
    ]
    monitored = {
        key: compute_diagnostic(draws, target_ess=HYPERPARAMETER_TARGET_ESS, max_rhat=HYPERPARAMETER_MAX_RHAT)
        for key, draws in monitored_draws.items()
    }
    return Convergence(parameters, monitored)
