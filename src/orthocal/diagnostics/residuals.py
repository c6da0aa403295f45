"""The decomposition of measurement − model into bias and noise, for one output."""

from dataclasses import dataclass

import numpy as np

from orthocal.bias.factorisation import Hyperparameters, JointCovariance, Kriging
from orthocal.bias.kernels import Sites
from orthocal.data.inputs import format_input_row
from orthocal.data.measurements import Output
from orthocal.emulation.model import EmulatedModel
from orthocal.results.continuation import evaluate_continuation
from orthocal.results.record import OutputRecord, Record
from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray, select_evenly_spaced
from orthocal.utilities.formatting import format_list, format_magnitude

# The fitted bias's sum of squares, in noise variances, that noise alone seldom reaches.
_DETECTION_THRESHOLD = 8.0
# The number of draws at which an emulator is evaluated for the tangent term of a projected bias.
_TANGENT_DRAW_COUNT = 200
# As fractions of the measurements' spread: noise that is rounding, and noise that is the bias's interpolation error.
_ROUNDING_FRACTION = 1e-7
_INTERPOLATION_ERROR_FRACTION = 1e-3
# With residuals this small, in noise variances, the fit passes through the data and they show nothing of it.
_MIN_RESIDUAL_VARIANCE = 0.25


@dataclass(frozen=True)
class BiasSize:
    """The size of bias = reality − model at the measured rows, and the noise sd of a typical measurement."""

    rms: float
    largest: float  # signed
    row: int  # of x, where it is largest
    noise_sd: float
    is_detected: bool


@dataclass(frozen=True)
class Residuals:
    """Measurement − model − bias, in units of each row's noise sd."""

    rows: IntArray
    values: FloatArray  # an outlier's sd is not inflated here
    whitened: FloatArray  # independent with unit variance under the fitted noise
    is_down_weighted: BoolArray
    # Whether they are mostly noise, rather than rounding or what is left when the bias interpolates.
    is_noise_dominated: bool
    is_noise_free: bool  # whether the noise was inferred, and found to be next to nothing


def compute_median_noise_sd(output: OutputRecord) -> float:
    """Return the posterior median of the noise sd, for a row whose scale factor is 1."""
    return float(np.median(output.bias.noise_sd))


def whiten_rows(output: Output, values: FloatArray) -> FloatArray:
    """Return `values`, one per measured row, whitened by the noise's covariance relative to the noise variance."""
    rows = output.measured_rows
    series_rows = output.noise.sort_rows(rows)
    order, whitened = np.searchsorted(rows, series_rows), np.empty(len(rows))
    whitened[order] = output.noise.build_covariance(series_rows).whiten_values(values[order])
    return whitened


def find_down_weighted(output: Output, row_indices: IntArray) -> BoolArray:
    """Return whether each of `row_indices` was down-weighted as an outlier."""
    return np.isin(row_indices, output.noise.outliers.row_indices)


def describe_outlying_rows(record: Record, row_indices: IntArray, sizes: FloatArray) -> str:
    """Return a sentence that names `row_indices`, the largest of `sizes` (in noise sds) first."""
    worst, *others = row_indices[np.argsort(-sizes, kind="stable")]
    location = (
        f" ({format_input_row(record.input_space, record.x, worst)})" if record.input_space.names else ""
    )
    subject = "the others are in rows" if len(others) > 1 else "the other is in row"
    listing = f"; {subject} {format_list(others, 6)}" if others else ""
    return (
        f"Row {worst}, counting from 0{location}, is {format_magnitude(sizes.max())} noise sds from the "
        f"fit{listing}."
    )


def compute_bias_size(record: Record, output: OutputRecord) -> BiasSize:
    """Return the size of the bias of `output` at a central θ."""
    rows, noise_sd = output.measured.measured_rows, compute_median_noise_sd(output)
    # Past a bound the draws' residuals are those of the continued model, which fits better than the real one.
    is_bound_active = any(sum(parameter.bound_probabilities) > 0.5 for parameter in record.parameters)
    has_emulator_error = record.emulation and record.bias_kind.has_process and not is_bound_active
    residuals = _compute_simulator_residuals(record, output) if has_emulator_error else None
    bias = output.fitted_bias[rows] if residuals is None else _smooth_residuals(record, output, residuals)
    largest_index = int(np.abs(bias).argmax())
    evidence = (whiten_rows(output.measured, bias / noise_sd) ** 2).sum()
    is_detected = record.bias_kind.has_process and evidence > _DETECTION_THRESHOLD
    if residuals is not None:  # a residual within the emulator's error is no evidence
        is_detected = is_detected and (np.abs(residuals.mean(axis=0)) > 2 * residuals.std(axis=0)).any()
    return BiasSize(
        float(np.sqrt((bias**2).mean())),
        float(bias[largest_index]),
        int(rows[largest_index]),
        noise_sd,
        bool(is_detected),
    )


def _get_inducing_points(record: Record, output: OutputRecord) -> FloatArray:
    measurements = record.get_measurements()
    replicates = measurements.replicates[measurements.output_names.index(output.name)]
    return measurements.points[replicates.point_indices[output.bias.inducing_indices]]


def _compute_simulator_residuals(record: Record, output: OutputRecord) -> FloatArray:
    """Return measurements − simulator, (draws, inducing points). The fitted bias takes the emulator's mean as exact."""
    residuals = output.bias.residuals
    if record.emulation is None or not record.bias_kind.has_tangent:
        return residuals
    model = EmulatedModel(
        record.emulation.emulator, record.input_space, record.parameter_names, record.fixed_values
    )
    draws = select_evenly_spaced(len(residuals), _TANGENT_DRAW_COUNT)
    continuation = evaluate_continuation(record, model, _get_inducing_points(record, output), None, draws)
    return np.asarray(
        residuals[draws] + continuation[:, record.get_measurements().output_names.index(output.name)]
    )


def _smooth_residuals(record: Record, output: OutputRecord, residuals: FloatArray) -> FloatArray:
    """Return the bias at the measured rows, given draws of the `residuals` at the inducing points."""
    bias, inducing_points = output.bias, _get_inducing_points(record, output)
    medians = (np.median(draws, axis=0)[None] for draws in (bias.noise_sd, bias.bias_sd, bias.lengthscales))
    kriging = Kriging(
        JointCovariance(record.kernel, inducing_points, bias.inducing_noise_covariance),
        Hyperparameters(*medians),
    )
    return kriging.compute_mean(
        Sites.from_points(record.x[output.measured.measured_rows]), residuals.mean(axis=0)
    )


def compute_residuals(output: OutputRecord) -> Residuals:
    """Return the standardised residuals of `output` at a central θ."""
    measured, rows, noise_sd = output.measured, output.measured.measured_rows, compute_median_noise_sd(output)
    residuals = (measured.values - output.fitted_model - output.fitted_bias)[rows]
    values = np.nan_to_num(residuals / (noise_sd * measured.noise.scale_factors[rows]))
    whitened = whiten_rows(measured, np.nan_to_num(residuals / noise_sd))
    if censoring := measured.noise.censoring:
        # Randomised residuals are normal under the fitted noise, which pseudo-observations are not.
        signal, sds = output.fitted_model + output.fitted_bias, noise_sd * measured.noise.scale_factors
        indices, censored_rows = np.searchsorted(rows, censoring.row_indices), censoring.row_indices
        draws = censoring.sample_latent_values(signal, sds)
        values[indices] = whitened[indices] = (draws - signal[censored_rows]) / sds[censored_rows]
    is_down_weighted = find_down_weighted(measured, rows)
    observed = measured.inlier_values
    noise_fraction = noise_sd / (observed.std() if np.ptp(observed) else abs(observed[0]) or 1.0)
    interpolates = bool((whitened**2).mean() < _MIN_RESIDUAL_VARIANCE)
    is_noise_free = measured.noise.known_sd is None and bool(
        noise_fraction < (_INTERPOLATION_ERROR_FRACTION if interpolates else _ROUNDING_FRACTION)
    )
    return Residuals(
        rows, values, whitened, is_down_weighted, not (interpolates or is_noise_free), is_noise_free
    )


def compute_user_noise_sd(output: OutputRecord) -> float:
    """Return the median noise sd in the user's units. Under a transform it is that of the median measurement."""
    return compute_median_noise_sd(output) * float(np.nanmedian(output.measured.compute_inverse_slopes()))
