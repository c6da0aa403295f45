"""Expectation propagation for one output's censored rows, and the corrections for an unknown noise sd.

A site is a Gaussian factor on a row's latent measurement, noise included, so it also suits correlated noise.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import brentq
from scipy.special import erfcx

from orthocal.noise.base import NoiseModel
from orthocal.noise.censoring import Censoring
from orthocal.posterior.noise_inference.censoring.linear_model import (
    LinearOutput,
    LinearPosterior,
    ParameterMessage,
)
from orthocal.posterior.noise_inference.censoring.sd_correction import SdCorrection
from orthocal.utilities.arrays import FloatArray, IntArray

_MAX_ITERATIONS = 200
# Sites that overlap would overshoot if all took their full step at once.
_STEP_FRACTION = 0.6
# On the root sum of squares of the sites' steps, in noise sds.
_TOLERANCE = 0.01
# A row far beyond its limit keeps this relative weight, so that its variance is finite.
_MIN_WEIGHT = 1e-7
_MAX_VARIANCE_INFLATION = 30.0


@dataclass(frozen=True)
class Sites:
    """An output's pseudo-observations, within the linear `model`.

    Attributes:
        values: for each of the model's rows, the measurement or the site's mean.
        censoring: the censored rows among them, with the sites' variances.
        indices: of those rows in `values`.
    """

    model: LinearOutput
    noise: NoiseModel
    prior: ParameterMessage
    noise_sd: float
    values: FloatArray
    censoring: Censoring
    indices: IntArray

    @cached_property
    def posterior(self) -> LinearPosterior:
        """The linear model given the measurements and these sites."""
        covariance = replace(self.noise, censoring=self.censoring).build_covariance(self.model.row_indices)
        return LinearPosterior(self.model, self.values, covariance, self.noise_sd, self.prior)

    @cached_property
    def _precision_diagonal(self) -> FloatArray:
        return self.posterior.compute_precision_diagonal(self.indices)

    @cached_property
    def _scores(self) -> FloatArray:
        return self.posterior.weighted_residuals[self.indices] / self.noise_sd

    @cached_property
    def _cavity(self) -> tuple[FloatArray, FloatArray]:
        """The mean of each latent measurement given all other rows, and its sd in noise sds."""
        means = self.values[self.indices] - self.noise_sd * self._scores / self._precision_diagonal
        variances = 1 / self._precision_diagonal - self.censoring.site_variances
        # The lower limit holds in exact arithmetic.
        fraction = self.noise.autocorrelation.fraction if self.noise.autocorrelation else 0.0
        min_variances = max(1 - fraction, 1e-3) * self.noise.scale_factors[self.censoring.row_indices] ** 2
        return means, np.sqrt(np.maximum(variances, min_variances))

    @cached_property
    def _truncation(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The cavity's z-score beyond the limit, and the first and minus the second derivative of log Φ there."""
        means, sds = self._cavity
        z = self.censoring.signs * (means - self.censoring.limits) / (self.noise_sd * sds)
        slope = np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))
        return z, slope, np.clip(slope * (slope + z), _MIN_WEIGHT, 1.0)

    @property
    def _excess_count(self) -> float:
        """The slope in log sd that the sites lose because the sampler scales their variances with the noise's."""
        return float(self.censoring.site_variances @ (self._precision_diagonal - self._scores**2))

    def _replace_sites(self, means: FloatArray, variances: FloatArray) -> Sites:
        values = self.values.copy()
        values[self.indices] = means
        return replace(self, values=values, censoring=replace(self.censoring, site_variances=variances))

    def _update_sites(self) -> tuple[Sites, float]:
        """Return the sites after a damped step towards the truncated cavities' moments, and the full step's size."""
        (means, sds), (_, slope, weight) = self._cavity, self._truncation
        # Damping acts on the weight and the pull, which stay finite for a site of zero or infinite variance.
        old_weight = 1 / (1 + self.censoring.site_variances / sds**2)
        old_pull = old_weight * (self.values[self.indices] - means) / (self.noise_sd * sds)
        weight_step, pull_step = weight - old_weight, self.censoring.signs * slope - old_pull
        weight, pull = old_weight + _STEP_FRACTION * weight_step, old_pull + _STEP_FRACTION * pull_step
        sites = self._replace_sites(means + self.noise_sd * sds * pull / weight, sds**2 * (1 / weight - 1))
        return sites, float(np.sqrt(weight_step @ weight_step + pull_step @ pull_step))

    def _estimate_noise_sd(self) -> float:
        """Return the next iterate of the mode of log sd, under a flat prior on the sd."""
        count = len(self.values) - self._excess_count - self.model.parameter_count - 1
        return float(np.sqrt(self.posterior.sum_of_squares / max(count, 1))) or self.noise_sd

    def iterate_to_convergence(self, *, estimates_noise_sd: bool) -> Sites:
        """Return the fixed point of expectation propagation."""
        sites = self
        for _ in range(_MAX_ITERATIONS):
            noise_sd = sites._estimate_noise_sd() if estimates_noise_sd else sites.noise_sd
            sd_step = np.sqrt(2 * len(self.values)) * abs(np.log(noise_sd / sites.noise_sd))
            updated, step = sites._update_sites()
            if max(step, sd_step) < _TOLERANCE:
                break
            sites = replace(updated, noise_sd=noise_sd)
        return sites

    def correct_for_unknown_sd(self, *, has_sd_prior: bool) -> tuple[Sites, SdCorrection]:
        """Return sites and a factor on the noise sd's prior that give θ and that sd their marginal variances.

        Censoring correlates the signal with the noise sd, which Gaussian rows cannot express.
        """
        (z, slope, weight), sds = self._truncation, self._cavity[1]
        count = self.posterior.sum_of_squares / self.noise_sd**2
        curvature = 2 * count - (2 * slope**2 / weight + z * slope - weight * z**2).sum()
        coupling = (self.censoring.signs * (slope + weight * z) / sds) @ self.model.design[self.indices]
        shared = float(coupling @ self.posterior.apply_covariance(coupling))
        information = max(curvature - shared, 2.0)
        sites = (
            self if has_sd_prior else self._inflate_variance(coupling, shared * (1 + shared / information))
        )
        added = float((sites.censoring.site_variances - self.censoring.site_variances) @ self._scores**2)
        return sites, SdCorrection(
            self.noise_sd, self._excess_count - added, max(count + added - information / 2, 0.0), information
        )

    def _inflate_variance(self, direction: FloatArray, target_variance: float) -> Sites:
        """Weaken the sites until the coefficients have `target_variance` along `direction`. Their mean is kept."""
        variances = self.censoring.site_variances
        total_variances = variances + self.noise.scale_factors[self.censoring.row_indices] ** 2

        def inflate_sites(factor: float) -> Sites:
            added = (factor - 1) * total_variances
            means = self.values[self.indices] + added * self.noise_sd * self._scores
            return self._replace_sites(means, variances + added)

        def compute_excess(factor: float) -> float:
            return (
                float(direction @ inflate_sites(factor).posterior.apply_covariance(direction))
                - target_variance
            )

        if compute_excess(1.0) >= 0:
            return self
        if compute_excess(_MAX_VARIANCE_INFLATION) <= 0:
            return inflate_sites(_MAX_VARIANCE_INFLATION)
        return inflate_sites(brentq(compute_excess, 1.0, _MAX_VARIANCE_INFLATION, rtol=1e-2))
