"""The prior of one output's noise sd, bias sd and lengthscales, in unconstrained coordinates.

p(v) ∝ 1/√v for the noise variance v, σ/√v ~ half-Cauchy(5), and each log lengthscale is normal about
half the diagonal of the inputs' box. With the more usual p(v) ∝ 1/v the bias absorbs noise, and intervals
cover too little. A `NoisePrior` from the user replaces p(v).
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from orthocal.bias.factorisation import Hyperparameters
from orthocal.data.noise_prior import NoisePrior
from orthocal.utilities.arrays import FloatArray, IntArray

# The prior, as stated above.
_RATIO_SCALE = 5.0
_LOG_LENGTHSCALE_SD = 0.8

# Numerical limits.
# The square of a larger exponential would come close to overflow.
_MAX_COORDINATE = 150
# Lengthscales relative to their prior median. The prior density is negligible beyond these.
_MIN_RELATIVE_LENGTHSCALE = 1e-9
_MAX_RELATIVE_LENGTHSCALE = 1e5

# Start points of the mode search, which span explanations from mostly noise to mostly bias, and rough to smooth.
_START_RATIOS = (0.5, 4.0, 30.0, 300.0, 1e4)
_START_RELATIVE_LENGTHSCALES = (0.1, 0.4, 1.2)
# From a long lengthscale a fine oscillation looks like noise, and no gradient leads to it.
_FINE_RELATIVE_LENGTHSCALES = tuple(0.1 / 4**power for power in range(1, 12))


@dataclass(frozen=True)
class HyperPrior:
    """The coordinates are log noise sd, log(σ/√v) and the log lengthscales, each only if it is inferred.

    Attributes:
        noise_sd: NaN if it is a coordinate; 1 if the likelihood integrates it out.
        bias_sd: NaN if it is inferred; 0 for no bias.
        lengthscales: (inputs of the bias,), NaN where inferred.
        median_lengthscales: the lengthscales' prior medians.
        noise_floor: the noise sd below which the density decays, so that noise-free data have a posterior.
        max_abs_measurement: the maximum absolute measurement.
        measurement_count: the output's number of measurements.
        is_scale_marginalised: whether the likelihood integrates out a common factor on both sds.
        noise_prior: the user's prior on the noise sd, which also defines its coordinate.
    """

    noise_sd: float
    bias_sd: float
    lengthscales: FloatArray
    median_lengthscales: FloatArray
    noise_floor: float
    max_abs_measurement: float
    measurement_count: int
    is_scale_marginalised: bool
    noise_prior: NoisePrior | None = None

    @cached_property
    def inferred_lengthscale_indices(self) -> IntArray:
        """The inputs whose lengthscales are inferred."""
        return np.flatnonzero(np.isnan(self.lengthscales))

    @property
    def infers_noise(self) -> bool:
        """Whether the noise sd is a coordinate."""
        return bool(np.isnan(self.noise_sd))

    @property
    def infers_bias_sd(self) -> bool:
        """Whether the bias's sd is inferred."""
        return bool(np.isnan(self.bias_sd))

    @property
    def dimension(self) -> int:
        """The number of coordinates."""
        return self.infers_noise + self.infers_bias_sd + len(self.inferred_lengthscale_indices)

    @property
    def max_ratio(self) -> float:
        """The σ/√v above which the measurements' covariance is numerically singular."""
        return float(min(1e5, 1e6 / np.sqrt(self.measurement_count)))

    def get_median(self) -> Hyperparameters:
        """Return the prior's median ratio of bias to noise and its median lengthscales, for a unit noise sd."""
        lengthscales = np.where(np.isnan(self.lengthscales), self.median_lengthscales, self.lengthscales)
        return Hyperparameters(np.ones(1), np.full(1, _RATIO_SCALE), lengthscales[None])

    def to_hyperparameters(self, coordinates: FloatArray) -> Hyperparameters:
        """Return the hyperparameters at `coordinates` (batch, dimension)."""
        batch_size = len(coordinates)
        coordinates = np.clip(coordinates, -_MAX_COORDINATE, _MAX_COORDINATE)
        values = np.exp(coordinates)
        noise_sd = (
            self._to_noise_sd(coordinates[:, 0]) if self.infers_noise else np.full(batch_size, self.noise_sd)
        )
        if self.infers_bias_sd:
            bias_sd = noise_sd * values[:, int(self.infers_noise)]
        else:
            bias_sd = np.full(batch_size, self.bias_sd)
        lengthscales = np.tile(self.lengthscales, (batch_size, 1))
        medians = self._inferred_medians
        if medians.size:
            lengthscales[:, self.inferred_lengthscale_indices] = np.clip(
                values[:, -len(medians) :],
                _MIN_RELATIVE_LENGTHSCALE * medians,
                _MAX_RELATIVE_LENGTHSCALE * medians,
            )
        return Hyperparameters(np.maximum(noise_sd, bias_sd / (3 * self.max_ratio)), bias_sd, lengthscales)

    def _to_noise_sd(self, coordinates: FloatArray) -> FloatArray:
        return self.noise_prior.to_sd(coordinates) if self.noise_prior else np.exp(coordinates)

    @property
    def _inferred_medians(self) -> FloatArray:
        return self.median_lengthscales[self.inferred_lengthscale_indices]

    @property
    def _is_noise_given(self) -> bool:
        return not (self.infers_noise or self.is_scale_marginalised)

    def compute_log_density(self, coordinates: FloatArray) -> FloatArray:
        """Return the log density at `coordinates` (batch, dimension), up to a constant."""
        coordinates = np.clip(coordinates, -_MAX_COORDINATE, _MAX_COORDINATE)
        log_density = np.zeros(len(coordinates))
        if self.infers_noise:
            log_density += self._compute_noise_log_density(coordinates[:, 0])
        if self.infers_bias_sd:
            log_ratio = coordinates[:, int(self.infers_noise)]
            log_density += self.compute_log_ratio_density(log_ratio)
            log_density -= self._compute_ratio_penalty(log_ratio)
        medians = self._inferred_medians
        if medians.size:
            log_density += self.compute_log_lengthscale_density(coordinates[:, -len(medians) :])
        return log_density

    def compute_log_ratio_density(self, log_ratio: FloatArray) -> FloatArray:
        """Return the half-Cauchy log density of log(σ/√v), up to a constant."""
        return log_ratio - np.logaddexp(0, 2 * (log_ratio - np.log(_RATIO_SCALE)))

    def compute_log_lengthscale_density(self, log_lengthscales: FloatArray) -> FloatArray:
        """Return the log density of the inferred `log_lengthscales` (batch, inferred), up to a constant."""
        deviations = log_lengthscales - np.log(self._inferred_medians)
        return -0.5 * (deviations**2).sum(axis=1) / _LOG_LENGTHSCALE_SD**2

    def _compute_noise_log_density(self, coordinates: FloatArray) -> FloatArray:
        bias_floor = np.nan_to_num(self.bias_sd) / self.max_ratio / np.sqrt(self.measurement_count)
        floor = max(self.noise_floor, bias_floor)
        log_density = self.noise_prior.compute_log_density(coordinates) if self.noise_prior else coordinates
        return np.asarray(
            log_density - 0.5 * self.measurement_count * (floor / self._to_noise_sd(coordinates)) ** 2
        )

    def _compute_ratio_penalty(self, log_ratio: FloatArray) -> FloatArray:
        """Return a soft upper limit on σ/√v.

        With noise-free data the likelihood grows without bound in the ratio, at a rate proportional to
        `measurement_count`. Rounding has the same effect where the constraints leave the bias no variance.
        """
        limit = self.max_ratio
        if self._is_noise_given:
            limit = max(limit, 100 * self.max_abs_measurement / self.noise_sd)
        excess = np.logaddexp(0, 2 * (log_ratio - np.log(limit)))
        return np.asarray(max(self.measurement_count, 10) * excess**2)

    def build_start_points(self, residual_sd: float, min_relative_lengthscale: float = 1.0) -> FloatArray:
        """Return coordinates (starts, dimension) that divide `residual_sd` between bias and noise in many ways.

        Lengthscales go down to a tenth of their prior median, or to `min_relative_lengthscale` if that is less.
        """
        residual_sd = max(residual_sd, self.noise_floor)
        ratios = list(_START_RATIOS) if self.infers_bias_sd or self.infers_noise else [1.0]
        if self._is_noise_given:
            ratios = [*ratios[:2], residual_sd / self.noise_sd + 1, 10 * residual_sd / self.noise_sd + 1]
        factors = _START_RELATIVE_LENGTHSCALES if self.inferred_lengthscale_indices.size else (1.0,)
        fine_factors = [
            factor for factor in _FINE_RELATIVE_LENGTHSCALES if factor >= min_relative_lengthscale
        ]
        rows = []
        for ratio, factor in [*product(ratios, factors), *product(ratios[:2], fine_factors)]:
            row = []
            if self.infers_noise:
                row.append(residual_sd / np.hypot(1, ratio / 3))
            if self.infers_bias_sd:
                row.append(ratio)
            rows.append([*row, *(factor * self._inferred_medians)])
        starts = np.asarray(np.log(rows)).reshape(len(rows), self.dimension)
        if self.noise_prior is None:
            return starts
        # A narrow prior may exclude every sd above, so each start is repeated at its median with the same bias sd.
        at_median = starts.copy()
        at_median[:, 0] = self.noise_prior.median_coordinate
        if self.infers_bias_sd:
            at_median[:, 1] += starts[:, 0] - np.log(self.noise_prior.median)
        return np.vstack([starts, at_median])
