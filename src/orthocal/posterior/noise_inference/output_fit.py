"""One output's pilot fit row by row, and the choices of its noise that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from orthocal.data.measurements import Output
from orthocal.errors import InputError
from orthocal.noise.base import NoiseModel
from orthocal.noise.gaussian import SignalNoise
from orthocal.noise.specification import MIN_ROW_COUNT
from orthocal.posterior.noise_inference.correlation import select_autocorrelation
from orthocal.posterior.noise_inference.evidence import (
    MIN_RELATIVE_LENGTHSCALE,
    Evidence,
    LinearisedOutput,
    build_bias_grid,
)
from orthocal.posterior.noise_inference.outliers import select_outliers
from orthocal.posterior.noise_inference.row_sample import RowSample
from orthocal.posterior.noise_inference.variance import select_variance_function, to_constant_variance
from orthocal.posterior.pilot.base import Pilot
from orthocal.utilities.arrays import FloatArray

# Below this many rows, an inferred correlation gains little coverage and widens the intervals by a fifth.
_MIN_CORRELATED_ROW_COUNT = 30
# In rows. An instrument seldom averages over more, whereas a dynamic model's error often persists that long.
_MAX_INFERRED_LENGTH = 50
# The evidence needs this many rows beyond the number of parameters, to determine a noise sd and its variance.
_MIN_RESIDUAL_COUNT = 6
# Residuals below these fractions of the bias's sd or of the measurements' sd are interpolation or rounding error.
_NEGLIGIBLE_BIAS_FRACTION = 3e-4
_NEGLIGIBLE_SIGNAL_FRACTION = 1e-6
# With a mean square below this many noise variances, the bias interpolates and the residuals show nothing.
_MIN_MEAN_SQUARE = 0.25
# An outlier of this many sds has distorted the pilot, so the variance function waits for the next one.
_GROSS_INFLATION = 30


@dataclass(frozen=True)
class OutputFit:
    """The `pilot`'s fit to one output. `model_values` and `bias` have one element per row, NaN if unmeasured."""

    pilot: Pilot
    output_index: int
    sample: RowSample
    model_values: FloatArray
    bias: FloatArray

    @property
    def output(self) -> Output:
        """The measurements, with the noise that the pilot assumed."""
        return self.pilot.problem.measurements.outputs[self.output_index]

    @property
    def _noise_sd(self) -> float:
        return float(self.pilot.noise_sd[self.output_index])

    @property
    def _bias_sd(self) -> float:
        return float(self.pilot.hyperparameters[self.output_index].bias_sd[0])

    @cached_property
    def _shows_noise(self) -> bool:
        row_count, rank = len(self.sample.row_indices), len(self.sample.gradient_basis)
        signal_sd = self.output.inlier_values.std()
        floor = max(_NEGLIGIBLE_BIAS_FRACTION * self._bias_sd, _NEGLIGIBLE_SIGNAL_FRACTION * signal_sd)
        return row_count >= max(MIN_ROW_COUNT, rank + _MIN_RESIDUAL_COUNT) and self._noise_sd > floor > 0

    @cached_property
    def _linearised(self) -> LinearisedOutput:
        return self._linearise(self.pilot.lengthscales[self.output_index])

    def _linearise(self, min_lengthscales: FloatArray) -> LinearisedOutput:
        problem, rows = self.pilot.problem, self.sample.row_indices
        factors, log_priors = build_bias_grid(
            problem.kernel,
            problem.hyperpriors[self.output_index],
            problem.measurements.x[rows],
            lengthscales=min_lengthscales,
            ratio=self._bias_sd / self._noise_sd,
        )
        residuals = (self.output.values - self.model_values)[rows]
        return LinearisedOutput(
            residuals, self.sample.gradient_basis, factors, log_priors, self.output.noise.known_sd
        )

    def _bind_evidence(self, linearised: LinearisedOutput) -> Callable[[NoiseModel], Evidence]:
        return lambda noise: linearised.compute_evidence(noise.build_covariance(self.sample.row_indices))

    def select_row_sds(self) -> NoiseModel:
        """Return the noise with its outliers, and then its variance function, selected afresh."""
        noise = self.output.noise
        self._require_enough_rows()
        if not self._shows_noise:
            return noise
        noise = self._with_outliers(noise)
        growth = noise.row_sds / self.output.noise.row_sds
        if growth[noise.outliers.row_indices].max(initial=0) > _GROSS_INFLATION:
            return noise
        # A row can stand out only because the previous variance function understated its sd.
        return self._with_outliers(self.select_variance_function(noise))

    def _require_enough_rows(self) -> None:
        required_parts = self.output.noise.specification.required_parts
        min_count = len(self.sample.gradient_basis) + _MIN_RESIDUAL_COUNT
        if required_parts and len(self.sample.row_indices) < min_count:
            raise InputError(
                f"The noise of {self.output.name!r} has {required_parts[0]}, which needs at least {min_count} "
                f"measurements with this many parameters, and there are {len(self.sample.row_indices)}. "
                "Measure more, or leave that setting out."
            )

    def select_variance_function(self, noise: NoiseModel) -> NoiseModel:
        """Return `noise` with its variance function selected afresh."""
        if noise.specification.variance == "constant" or not self._shows_noise:
            return noise
        linearised = self._linearised.remove_unresolved_bias(self.bias[self.sample.row_indices])
        selected = select_variance_function(
            noise, self.model_values + self.bias, self._bind_evidence(linearised)
        )
        is_optional = noise.specification.variance == "auto" and self.pilot.problem.bias.has_process
        is_new = isinstance(selected, SignalNoise) and not isinstance(noise, SignalNoise)
        if is_optional and is_new and self._is_explained_by_bias(selected, linearised):
            return to_constant_variance(selected)
        return selected

    def _is_explained_by_bias(self, noise: NoiseModel, linearised: LinearisedOutput) -> bool:
        """Return whether the residuals are more probable if the bias follows the signal, and not the `noise`.

        The sampler's bias is stationary, so an error of the model that is concentrated at a peak would otherwise pass
        for noise, and θ would fit the baseline alone.
        """
        hyperprior, rows = self.pilot.problem.hyperpriors[self.output_index], self.sample.row_indices
        shortest = np.where(
            np.isnan(hyperprior.lengthscales),
            MIN_RELATIVE_LENGTHSCALE * hyperprior.median_lengthscales,
            hyperprior.lengthscales,
        )
        linearised = replace(self._linearise(shortest), residuals=linearised.residuals)
        # From the model alone, because the fitted reality contains the residuals that are to be explained.
        amplitudes = noise.predict_scale_factors(self.model_values[rows], lambda factors: factors[rows])
        as_bias = self._bind_evidence(linearised.scale_bias(amplitudes))(to_constant_variance(noise))
        return as_bias.log_marginal > self._bind_evidence(linearised)(noise).log_marginal

    def _with_outliers(self, noise: NoiseModel) -> NoiseModel:
        if noise.specification.tails == "normal":
            return noise
        measurements, rows = self.pilot.problem.measurements, self.output.measured_rows
        residuals = (self.output.values - self.model_values - self.bias)[rows]
        # The noise sd's estimate makes this the fraction of the degrees of freedom that the fit leaves.
        mean_square = np.mean((residuals / self.output.noise.row_sds[rows]) ** 2) / self._noise_sd**2
        if mean_square < _MIN_MEAN_SQUARE and noise.known_sd is None:
            return noise
        outliers = select_outliers(
            self._compute_weighted_fit_residuals(noise)[rows] / noise.scale_factors[rows],
            measurements.input_space.scale_for_distances(measurements.x[rows]),
            rows,
            fitted_count=max(len(self.sample.gradient_basis), len(rows) * (1 - mean_square)),
            is_required=noise.specification.tails == "heavy",
        )
        return replace(noise, outliers=outliers)

    def _compute_weighted_fit_residuals(self, noise: NoiseModel) -> FloatArray:
        """The pilot's θ ignores the bias and the variance function, so it can miss a narrow peak or the quietest rows.

        One Gauss-Newton step corrects that. It is omitted if the gradient is known only in a sample of the rows.
        """
        residuals, rows = self.output.values - self.model_values - self.bias, self.sample.row_indices
        if len(rows) == len(self.output.measured_rows):
            basis, sds = self.sample.gradient_basis, noise.row_sds[rows]
            residuals[rows] -= np.linalg.lstsq((basis / sds).T, residuals[rows] / sds)[0] @ basis
        return residuals

    def add_autocorrelation(self, noise: NoiseModel) -> NoiseModel:
        """Return `noise` with its autocorrelated part selected afresh."""
        setting = noise.specification.correlation
        is_long = len(self.sample.row_indices) >= _MIN_CORRELATED_ROW_COUNT
        if not (self._shows_noise and (setting == "ar1" or (setting == "auto" and is_long))):
            return noise
        compute_evidence = self._bind_evidence(self._linearised)
        autocorrelation = select_autocorrelation(noise, self.sample.series, compute_evidence)
        may_be_bias = setting == "auto" and self.pilot.problem.bias.has_process
        if autocorrelation and may_be_bias and autocorrelation.length > _MAX_INFERRED_LENGTH:
            autocorrelation = None
        return replace(noise, autocorrelation=autocorrelation)


def split_by_output(pilot: Pilot, samples: Sequence[RowSample]) -> list[OutputFit]:
    """Return the `pilot`'s fit to each output."""
    measurements, fits = pilot.problem.measurements, []
    for index, residuals in enumerate(pilot.problem.compute_residuals(pilot.point)):
        replicates, is_missing = measurements.replicates[index], np.isnan(measurements.outputs[index].values)
        at_points = np.zeros((2, len(measurements.points)))
        at_points[0, replicates.point_indices] = replicates.mean - residuals
        at_points[1, replicates.point_indices] = pilot.solvers[index].smooth_residuals(
            pilot.hyperparameters[index], residuals
        )
        model_values, bias = np.where(is_missing, np.nan, at_points[:, measurements.row_point_indices])
        fits.append(OutputFit(pilot, index, samples[index], model_values, bias))
    return fits
