"""The factor on the noise sd's prior that cancels what pseudo-observations would wrongly say about that sd."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from orthocal.data.noise_prior import NoisePrior
from orthocal.utilities.arrays import FloatArray

# The curvature is corrected out to about this many posterior sds. Without a bound, the factor would reward a bias
# that interpolates the pseudo-observations.
_MAX_SD_DISTANCE = 3.5


@dataclass(frozen=True)
class SdCorrection:
    """A log density in the noise sd, added to that of the user's prior.

    Attributes:
        reference_sd: the sd at which the sites were fitted.
        excess_count: the number of factors 1 / sd to cancel.
        excess_curvature_count: the number of rows' worth of curvature in log sd to cancel.
        information: one over the posterior variance of log sd.
        prior_log_density: the user's, or None for a flat prior.
    """

    reference_sd: float
    excess_count: float
    excess_curvature_count: float
    information: float
    prior_log_density: Callable[[FloatArray], FloatArray] | None = None

    def __call__(self, sds: FloatArray) -> FloatArray:
        log_ratios = np.log(sds / self.reference_sd)
        row_deviance = np.minimum(
            log_ratios + np.expm1(-2 * log_ratios) / 2, _MAX_SD_DISTANCE**2 / self.information
        )
        log_density = self.excess_count * log_ratios + self.excess_curvature_count * row_deviance
        return np.asarray(log_density + (self.prior_log_density(sds) if self.prior_log_density else 0.0))

    def apply_to_prior(self, user_prior: NoisePrior | None) -> NoisePrior:
        """Return `user_prior`, or the flat prior, times this factor."""
        if user_prior is None:
            return NoisePrior("", 0.0, np.inf, self.reference_sd, self)
        return replace(user_prior, log_density=replace(self, prior_log_density=user_prior.log_density))


def get_user_prior(prior: NoisePrior | None) -> NoisePrior | None:
    """Invert `SdCorrection.apply_to_prior`."""
    if prior is None or not isinstance(prior.log_density, SdCorrection):
        return prior
    log_density = prior.log_density.prior_log_density
    return replace(prior, log_density=log_density) if log_density else None
