"""From each draw's Gaussian prediction and its weight, to one prediction of each measurement and its scores."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp, ndtr

from orthocal.diagnostics.leave_one_out.conditionals import Conditionals
from orthocal.results.record import Record
from orthocal.utilities.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class Predictions:
    """The prediction of each left-out measurement, noise included, and how good they are together.

    Attributes:
        low: with `high`, the ends of each 95% interval. Like `sd`, it is for a measurement that is no outlier.
        log_density: of each measurement under its prediction, including the probability of an outlier.
        mean_absolute_error: for each output.
        coverage: the fraction of the measurements that lie in their intervals.
        elpd: the expected log predictive density, summed over all measurements. Higher is better.
    """

    mean: FloatArray = field(repr=False)
    sd: FloatArray = field(repr=False)
    low: FloatArray = field(repr=False)
    high: FloatArray = field(repr=False)
    log_density: FloatArray = field(repr=False)
    mean_absolute_error: dict[str, float]
    coverage: float
    elpd: float
    elpd_se: float


def estimate_total(terms: FloatArray, count: int) -> tuple[float, float]:
    """The sum over `count` measurements, of which `terms` are all or a sample, and its standard error."""
    sd = terms.std(ddof=1) if len(terms) > 1 else np.nan
    return float(count * terms.mean()), float(count * sd / np.sqrt(len(terms)))


def compute_normal_log_density(loo_residual: FloatArray, variance: FloatArray) -> FloatArray:
    """The log density of a normal variable with mean zero."""
    return np.asarray(-0.5 * (loo_residual**2 / variance + np.log(2 * np.pi * variance)))


@dataclass(frozen=True)
class OutlierMixture:
    """The noise of a measurement before it is known whether it is an outlier. One entry per left-out measurement.

    Attributes:
        rate: the fraction of its output's rows that were down-weighted.
        typical_inflation: the root mean square of their inflation, or 1 without any.
        fitted_inflation: the factor by which the fit multiplied this row's noise sd.
        independent_fraction: of the noise variance, the part that no other row predicts.
    """

    rate: FloatArray
    typical_inflation: FloatArray
    fitted_inflation: FloatArray
    independent_fraction: FloatArray

    @classmethod
    def from_record(cls, record: Record, row_indices: IntArray, output_indices: IntArray) -> OutlierMixture:
        """Build the mixture for the measurements in `row_indices` of the outputs in `output_indices`."""
        rate, typical, fitted, independent = np.ones((4, len(row_indices)))
        for index, output in enumerate(record.outputs):
            noise, is_selected = output.measured.noise, output_indices == index
            inflation, rows = noise.outliers.inflation, row_indices[is_selected]
            rate[is_selected] = len(inflation) / len(output.measured.measured_rows)
            fitted[is_selected] = noise.row_sds[rows] / noise.scale_factors[rows]
            if inflation.size:
                typical[is_selected] = np.sqrt(np.mean(inflation**2))
            if noise.autocorrelation:
                independent[is_selected] = 1 - noise.autocorrelation.fraction
        return cls(rate, typical, fitted, independent)

    def remove_inflation(self, variance: FloatArray, noise_variance: FloatArray) -> FloatArray:
        """Return the predictive `variance` without each row's own inflation, which its measurement determined."""
        # The lower limit holds in exact arithmetic; a very large inflation makes the difference inaccurate.
        return np.maximum(
            variance - noise_variance * (self.fitted_inflation**2 - 1),
            noise_variance * self.independent_fraction,
        )

    def compute_log_density(
        self, loo_residual: FloatArray, variance: FloatArray, noise_variance: FloatArray
    ) -> FloatArray:
        """Return the log density of `loo_residual`, whose `variance` is that of a row that is no outlier."""
        log_density = compute_normal_log_density(loo_residual, variance)
        if not self.rate.any():
            return log_density
        inflated = variance + noise_variance * (self.typical_inflation**2 - 1)
        with np.errstate(divide="ignore"):
            outlier_term = np.log(self.rate) + compute_normal_log_density(loo_residual, inflated)
        return np.logaddexp(np.log1p(-self.rate) + log_density, outlier_term)


@dataclass(frozen=True)
class Scorer:
    """Turns each draw's Gaussian prediction into the weighted mixture's."""

    measured: FloatArray
    output: IntArray
    names: tuple[str, ...]
    count: int
    log_weights: FloatArray
    outliers: OutlierMixture
    noise_variance: FloatArray

    def score(self, loo_residual: FloatArray, variance: FloatArray) -> Predictions:
        """Return the mixture predictions, given each draw's residuals and variances (draws, measurements)."""
        weights = np.exp(self.log_weights)
        mean_residual, sd = _compute_mixture_moments(weights, loo_residual, variance)
        standardised_means, sds = (mean_residual - loo_residual) / sd, np.sqrt(variance) / sd
        low, high = (
            sd * _compute_mixture_quantile(weights, standardised_means, sds, level) - mean_residual
            for level in (0.025, 0.975)
        )
        log_densities = self.outliers.compute_log_density(loo_residual, variance, self.noise_variance)
        log_density = logsumexp(self.log_weights + log_densities, axis=0)
        errors = {
            self.names[k]: float(np.abs(mean_residual[self.output == k]).mean())
            for k in np.unique(self.output)
        }
        coverage = float(((low <= 0) & (high >= 0)).mean())
        mean, low, high = self.measured - mean_residual, self.measured + low, self.measured + high
        return Predictions(
            mean, sd, low, high, log_density, errors, coverage, *estimate_total(log_density, self.count)
        )

    def score_model(self, conditionals: Conditionals) -> Predictions:
        """Score the model alone, as a Gaussian: its residual may lie far beyond the range of the draws."""
        loo_residual, sd = _compute_mixture_moments(
            np.exp(self.log_weights), conditionals.model_residual, conditionals.model_variance
        )
        return self.score(
            np.broadcast_to(loo_residual, self.log_weights.shape), sd**2 + conditionals.noise_variance
        )


def _compute_mixture_moments(
    weights: FloatArray, means: FloatArray, variances: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """A mixture's mean and sd."""
    mean = (weights * means).sum(axis=0)
    return mean, np.sqrt((weights * ((means - mean) ** 2 + variances)).sum(axis=0))


def _compute_mixture_quantile(
    weights: FloatArray, standardised_means: FloatArray, sds: FloatArray, level: float
) -> FloatArray:
    """Return the `level` quantile of each column's Gaussian mixture, which has mean 0 and sd 1."""
    from scipy.optimize.elementwise import find_root

    def compute_cdf_error(value: FloatArray, columns: IntArray) -> FloatArray:
        column_indices = columns.astype(np.intp)
        return np.asarray(
            (
                weights[:, column_indices]
                * ndtr((value - standardised_means[:, column_indices]) / sds[:, column_indices])
            ).sum(axis=0)
            - level
        )

    # Cantelli's inequality brackets the quantile.
    bracket = -np.sqrt((1 - level) / level), np.sqrt(level / (1 - level))
    columns = np.arange(weights.shape[1])
    return np.asarray(find_root(compute_cdf_error, bracket, args=(columns,), tolerances={"xatol": 1e-3}).x)
