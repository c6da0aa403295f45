"""The rows of one output that are known only to lie beyond a detection limit."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from orthocal.utilities.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class Censoring:
    """Each censored row enters the fit as a Gaussian pseudo-observation, whose mean is in `Output.values`.

    Attributes:
        row_indices: in increasing order.
        limits: on the scale of the output's transform.
        signs: −1 where the value is at most its limit, and 1 where it is at least its limit.
        site_variances: what each pseudo-observation adds to its row's variance, in noise variances.
    """

    row_indices: IntArray
    limits: FloatArray
    signs: FloatArray
    site_variances: FloatArray

    def sample_latent_values(self, signal: FloatArray, sds: FloatArray) -> FloatArray:
        """Return a reproducible draw beyond each limit. `signal` and the noise's `sds` are for every row of x."""
        means, sds = signal[self.row_indices], sds[self.row_indices]
        log_probabilities = log_ndtr(self.signs * (means - self.limits) / sds)
        log_uniforms = -np.random.default_rng(0).standard_exponential(len(means))
        return np.asarray(means - self.signs * sds * ndtri_exp(log_probabilities + log_uniforms))
