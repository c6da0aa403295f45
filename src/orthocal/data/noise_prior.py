"""A prior on an output's noise sd, given as a distribution in `noise_sd`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthocal.data.validation import describe_distribution, get_quantile_function
from orthocal.errors import InputError
from orthocal.utilities.arrays import FloatArray

# Replaces a log density that is not finite, since the mode search takes differences of it.
_MIN_LOG_DENSITY = -1e200


@dataclass(frozen=True)
class NoisePrior:
    """A density of the noise sd on (`low`, `high`), with `low` ≥ 0.

    The sampler's coordinate u is unconstrained: sd = low + 1 / (exp(−u) + 1 / (high − low)). On (0, ∞) it is log sd.
    """

    description: str
    low: float
    high: float
    median: float
    log_density: Callable[[FloatArray], FloatArray]

    def to_sd(self, coordinates: FloatArray) -> FloatArray:
        """Return the noise sd at each of `coordinates`."""
        return np.asarray(self.low + 1 / (np.exp(-coordinates) + 1 / (self.high - self.low)))

    @property
    def median_coordinate(self) -> float:
        """The coordinate at which the sd is `median`."""
        return float(-np.log(1 / (self.median - self.low) - 1 / (self.high - self.low)))

    def compute_log_density(self, coordinates: FloatArray) -> FloatArray:
        """Return the log density of `coordinates`, up to a constant."""
        log_jacobian = coordinates - 2 * np.logaddexp(0, coordinates - np.log(self.high - self.low))
        with np.errstate(all="ignore"):
            log_density = self.log_density(self.to_sd(coordinates))
        return np.where(np.isfinite(log_density), log_density + log_jacobian, _MIN_LOG_DENSITY)


def is_distribution(value: Any) -> bool:
    """Return whether a `noise_sd` setting is a distribution, valid or not."""
    return hasattr(value, "cdf")


def parse_noise_prior(distribution: Any) -> NoisePrior:
    """Return the SciPy `distribution` truncated at zero, or raise `InputError` if it cannot describe an sd."""
    quantile = get_quantile_function(distribution, "noise_sd")
    if quantile is None:
        raise InputError(
            f"noise_sd is {distribution!r}. Give a continuous SciPy distribution, such as stats.halfnorm(scale=0.1)."
        )
    description, negative_probability = describe_distribution(distribution), float(distribution.cdf(0.0))
    if negative_probability > 0.5:
        raise InputError(
            f"noise_sd is {description}, which is mostly negative. Give a prior on the sd itself, "
            "such as a log-normal or half-normal distribution."
        )
    low, high = map(float, distribution.support())
    median = float(quantile(np.array([(1 + negative_probability) / 2]))[0])
    return NoisePrior(description, max(low, 0.0), high, median, distribution.logpdf)
