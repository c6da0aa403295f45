"""The pilot fit as a linear-Gaussian model, in which one update of the pseudo-observations is cheap."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from orthocal.bias.basis import select_inducing_points
from orthocal.bias.kernels import Correlation, Sites
from orthocal.noise.covariance import NoiseCovariance
from orthocal.posterior.noise_inference.output_fit import OutputFit
from orthocal.utilities.arrays import FloatArray, IntArray, split_into_batches

# The rank of the bias's factor. Detail beyond it is held at the pilot's estimate.
_MIN_RANK, _MAX_RANK = 16, 200
_MAX_FACTOR_SIZE = 10_000_000
_MIN_RELATIVE_EIGENVALUE = 1e-12


@dataclass(frozen=True)
class LinearOutput:
    """Measurements in `row_indices` = `offset` + `design` @ coefficients + noise.

    The coefficients are the step in θ and then the bias's, which have the noise sd as their prior sd.
    """

    row_indices: IntArray
    offset: FloatArray
    design: FloatArray
    parameter_count: int


def linearise_output(fit: OutputFit, gradients: FloatArray) -> LinearOutput:
    """Return the linear model of `fit`, given the model's `gradients` (parameters, distinct inputs)."""
    measurements = fit.pilot.problem.measurements
    rows = fit.output.noise.sort_rows(fit.output.measured_rows)
    factor, bias = _build_bias_factor(fit, measurements.x[rows]), fit.bias[rows]
    gram = factor.T @ factor
    resolved = factor @ np.linalg.lstsq(gram, bias @ factor, rcond=1e-14)[0] if gram.size else 0.0
    design = np.hstack([gradients[:, measurements.row_point_indices[rows]].T, factor])
    return LinearOutput(rows, fit.model_values[rows] + bias - resolved, design, len(gradients))


def _build_bias_factor(fit: OutputFit, points: FloatArray) -> FloatArray:
    """Return a Nyström factor (points, rank) of the bias's covariance over the noise variance."""
    kernel, estimate = fit.pilot.problem.kernel, fit.pilot.hyperparameters[fit.output_index]
    ratio, lengthscales = float(estimate.bias_sd[0] / estimate.noise_sd[0]), estimate.lengthscales
    if not ratio:
        return np.empty((len(points), 0))
    indices = np.zeros(1, dtype=np.intp)
    if lengthscales.size:
        max_rank = int(np.clip(_MAX_FACTOR_SIZE // len(points), _MIN_RANK, _MAX_RANK))
        indices = select_inducing_points(
            kernel, lengthscales[0], points, ratio**2 * len(points), min_count=_MIN_RANK, max_count=max_rank
        )[0]
    sites = Sites.from_points(points[indices])
    eigenvalues, eigenvectors = np.linalg.eigh(Correlation(kernel, sites)(lengthscales)[0])
    is_kept = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    whitener = ratio * eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])
    return np.vstack(
        [
            Correlation(kernel, Sites.from_points(points[batch]), sites)(lengthscales)[0] @ whitener
            for batch in split_into_batches(len(points), len(indices), limit=100_000)
        ]
    )


@dataclass(frozen=True)
class ParameterMessage:
    """A Gaussian factor in the step in θ: its `precision`, and that times its mean."""

    precision: FloatArray
    shift: FloatArray

    def __add__(self, other: ParameterMessage) -> ParameterMessage:
        return ParameterMessage(self.precision + other.precision, self.shift + other.shift)


@dataclass(frozen=True)
class LinearPosterior:
    """The coefficients of `model` given its rows' `values`. `prior` holds θ's prior and the other outputs."""

    model: LinearOutput
    values: FloatArray
    covariance: NoiseCovariance
    noise_sd: float
    prior: ParameterMessage

    @cached_property
    def _weighted_design(self) -> FloatArray:
        return self.covariance.apply_inverse(self.model.design.T)

    @cached_property
    def _information(self) -> tuple[FloatArray, FloatArray]:
        """The precision and shift without `prior`, times the noise variance."""
        precision = self._weighted_design @ self.model.design
        bias_indices = np.arange(self.model.parameter_count, len(precision))
        precision[bias_indices, bias_indices] += 1
        return precision, self._weighted_design @ (self.values - self.model.offset)

    @cached_property
    def _cholesky(self) -> tuple[FloatArray, bool]:
        precision, count = self._information[0].copy(), self.model.parameter_count
        precision[:count, :count] += self.noise_sd**2 * self.prior.precision
        precision[np.diag_indices_from(precision)] *= 1 + _MIN_RELATIVE_EIGENVALUE
        return cho_factor(precision)

    def apply_covariance(self, vectors: FloatArray) -> FloatArray:
        """Return the coefficients' covariance over the noise variance, times `vectors` (coefficients, ...)."""
        return np.asarray(cho_solve(self._cholesky, vectors, check_finite=False))

    @cached_property
    def _mean(self) -> FloatArray:
        shift = self._information[1].copy()
        shift[: self.model.parameter_count] += self.noise_sd**2 * self.prior.shift
        return self.apply_covariance(shift)

    @cached_property
    def _residuals(self) -> FloatArray:
        return self.values - self.model.offset - self.model.design @ self._mean

    @cached_property
    def weighted_residuals(self) -> FloatArray:
        """Q times the values' deviations from their prior mean. Q is their precision times the noise variance."""
        return self.covariance.apply_inverse(self._residuals)

    @property
    def sum_of_squares(self) -> float:
        """Of the whitened residuals and the bias's coefficients."""
        bias = self._mean[self.model.parameter_count :]
        return float(self._residuals @ self.weighted_residuals + bias @ bias)

    def compute_precision_diagonal(self, indices: IntArray) -> FloatArray:
        """Return the diagonal of Q at `indices`."""
        weighted, diagonal = self._weighted_design[:, indices], self.covariance.inverse_diagonal[indices]
        explained = (weighted * self.apply_covariance(weighted)).sum(axis=0)
        return np.maximum(diagonal - explained, _MIN_RELATIVE_EIGENVALUE * diagonal)

    def compute_message(self) -> ParameterMessage:
        """Return this output's likelihood of the step in θ, with its bias integrated out."""
        (precision, shift), count = self._information, self.model.parameter_count
        gain = np.linalg.solve(precision[count:, count:], precision[count:, :count]).T
        return ParameterMessage(
            (precision[:count, :count] - gain @ precision[count:, :count]) / self.noise_sd**2,
            (shift[:count] - gain @ shift[count:]) / self.noise_sd**2,
        )
