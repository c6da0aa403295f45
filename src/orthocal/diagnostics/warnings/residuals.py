"""Tests of the parts of the noise that the user fixed: its independence, variance function and normal tails."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc, ndtr

from orthocal.diagnostics.residuals import (
    Residuals,
    compute_bias_size,
    compute_residuals,
    describe_outlying_rows,
)
from orthocal.noise.outliers import find_outliers
from orthocal.results.record import FitWarning, OutputRecord, Record
from orthocal.utilities.arrays import FloatArray, IntArray
from orthocal.utilities.formatting import format_count, format_magnitude

# Each test's false-positive rate, divided among the outputs.
_SIGNIFICANCE_LEVEL = 0.003
_MIN_ROWS = 8
# With many rows any flaw is significant, so it must also be large enough to matter.
_MIN_CORRELATION = 0.15
_MIN_NOISE_RATIO = 1.5
_MIN_EXCESS = 1.3
# A bias whose lengthscale is below this fraction of the measured range resembles correlated noise.
_SHORT_LENGTHSCALE_FRACTION = 0.06

# For each variable that the noise might follow: the residuals' order along it.
Orders = dict[str, IntArray]


def find_residual_warnings(
    record: Record, output: OutputRecord, unconstrained_lengthscales: FloatArray
) -> Iterator[FitWarning]:
    """Yield the warnings about one output. `unconstrained_lengthscales` are its bias's without the constraint."""
    residuals, level = compute_residuals(output), _SIGNIFICANCE_LEVEL / len(record.outputs)
    is_testable = residuals.is_noise_dominated and len(residuals.rows) >= _MIN_ROWS
    orders = _sort_by_inputs(record, residuals) if is_testable else {}
    specification = output.measured.noise.specification
    correlation_warning = (
        _check_autocorrelation(record, output, residuals, orders, level) if is_testable else None
    )
    if warning := _check_lengthscales(record, output, unconstrained_lengthscales) or correlation_warning:
        yield warning
    if warning := _check_known_noise(output, residuals, level):
        yield warning
    # The other tests assume independent residuals, and would only report the same pattern again.
    if correlation_warning or not is_testable:
        return
    signal = np.abs(output.fitted_model + output.fitted_bias)[residuals.rows]
    by_signal = {f"the size of {output.name}": np.argsort(signal, kind="stable")} if np.ptp(signal) else {}
    if heteroscedasticity := _detect_heteroscedasticity(residuals, orders | by_signal, level):
        name, ratio, local_scale = heteroscedasticity
        if specification.variance == "constant":
            yield _build_heteroscedasticity_warning(output, name, ratio)
        residuals = replace(residuals, whitened=residuals.whitened / local_scale)
    if specification.tails == "normal" and (warning := _check_outliers(record, output, residuals, level)):
        yield warning


def _sort_by_inputs(record: Record, residuals: Residuals) -> Orders:
    columns = zip(record.input_space.names, record.x[residuals.rows].T, strict=True)
    return {name: np.argsort(column, kind="stable") for name, column in columns if np.ptp(column)}


def _winsorise_residuals(values: FloatArray) -> FloatArray:
    """Return `values` clipped, so that a few outliers do not appear as correlation or heteroscedasticity."""
    limit = 3 * np.abs(values).mean()
    return np.asarray(np.clip(values, -limit, limit))


def _check_lengthscales(
    record: Record, output: OutputRecord, unconstrained_lengthscales: FloatArray
) -> FitWarning | None:
    # Otherwise the fit has already compared a rough bias with autocorrelated noise.
    if output.measured.noise.specification.correlation != "none":
        return None
    if not any(name.startswith("lengthscale") for name in record.hyperparameters):
        return None
    lengthscales, rows = output.bias.lengthscales, output.measured.measured_rows
    ranges = np.ptp(record.x[rows][:, list(record.kernel.columns)], axis=0)
    medians = np.median(lengthscales, axis=0)
    is_short = (
        (medians < _SHORT_LENGTHSCALE_FRACTION * ranges)
        & (np.ptp(lengthscales, axis=0) > 0)
        & ~np.array(record.kernel.is_categorical)
    )
    # The constraint alone shortens the lengthscale where the model has a sharp feature. That is not noise.
    is_short &= unconstrained_lengthscales < 2 * _SHORT_LENGTHSCALE_FRACTION * ranges
    if not is_short.any() or not compute_bias_size(record, output).is_detected:
        return None
    k = int(is_short.argmax())
    given = " The given noise_sd may also be too small." if output.measured.noise.known_sd is not None else ""
    return FitWarning(
        "correlated-noise",
        f"The bias in {output.name} may be absorbing correlated noise: its length scale in "
        f"{record.input_space.names[record.kernel.columns[k]]} is only {format_magnitude(medians[k])}, in a range of "
        f"{format_magnitude(ranges[k])}. If that variation would not recur in a repeat of the experiment, the "
        f"intervals are too narrow.{given} Use noise='auto' to infer the correlation, or add an independent "
        "repeat.",
    )


def _check_autocorrelation(
    record: Record, output: OutputRecord, residuals: Residuals, orders: Orders, level: float
) -> FitWarning | None:
    """Test the lag-1 autocorrelation along each input and in row order, which is often time order."""
    steps = np.diff(output.measured.values[residuals.rows])
    # Sorting a table by the measurement makes neighbouring residuals agree.
    by_row = {"": np.arange(len(residuals.rows))} if steps.min() < 0 < steps.max() else {}
    values = _winsorise_residuals(np.where(residuals.is_down_weighted, 0, residuals.values))
    values = values - values.mean()
    correlations = {
        name: float(values[order[1:]] @ values[order[:-1]] / (values @ values or 1.0))
        for name, order in (orders | by_row).items()
    }
    name = max(correlations, key=correlations.__getitem__, default="")
    correlation = correlations.get(name, 0.0)
    if correlation < _MIN_CORRELATION or ndtr(-correlation * np.sqrt(len(values))) > level / len(
        correlations
    ):
        return None
    evidence = (
        f"Neighbouring residuals of {output.name} are correlated ({correlation:.2f}) "
        f"{f'along {name}' if name else 'in the order of the rows'}"
    )
    noise = output.measured.noise
    if not record.bias_kind.has_process and name and noise.specification.correlation != "ar1":
        return FitWarning(
            "unmodelled-bias",
            f"{evidence}, which an error of the model would cause. With bias='none' the intervals are valid only for "
            "an exact model. Use the default bias or, if the model is exact, noise=oc.Noise(correlation='ar1').",
        )
    if noise.specification.correlation != "none":
        return None
    return FitWarning(
        "correlated-noise",
        f"{evidence}. The noise is taken to be independent, so the intervals are too narrow, and the bias may be "
        "absorbing some of it. Use noise='auto' to infer the correlation, or add the drifting quantity as an input.",
    )


def _check_known_noise(output: OutputRecord, residuals: Residuals, level: float) -> FitWarning | None:
    squares = _winsorise_residuals(residuals.whitened) ** 2
    excess = float(np.sqrt(squares.mean()))
    if (
        output.measured.noise.known_sd is None
        or excess < _MIN_EXCESS
        or chdtrc(len(squares), squares.sum()) > level
    ):
        return None
    name = output.measured.transformed_name
    return FitWarning(
        "noise-mismatch",
        f"The residuals of {name} are {format_magnitude(excess)} times the given noise_sd, so the "
        "intervals are too narrow. Check that it is the standard deviation of one measurement, not a variance or "
        "the error of a mean, or leave it out to infer it.",
    )


def _detect_heteroscedasticity(
    residuals: Residuals, orders: Orders, level: float
) -> tuple[str, float, FloatArray] | None:
    """Return the variable that best explains the residuals' scale, the ratio of scales, and each row's scale."""
    magnitudes, row_count = np.abs(_winsorise_residuals(residuals.whitened)), len(residuals.rows)
    if not orders or not np.ptp(magnitudes):
        return None
    # Linear and quadratic contrasts in rank, of unit norm: under constant variance their scores are about N(0, 1).
    trend = np.linspace(-1, 1, row_count)
    contrasts = np.array([trend, trend**2 - (trend**2).mean()])
    contrasts /= np.linalg.norm(contrasts, axis=1, keepdims=True) * magnitudes.std()
    scores = {name: float(((contrasts @ magnitudes[order]) ** 2).sum()) for name, order in orders.items()}
    name = max(scores, key=scores.__getitem__)
    if chdtrc(2, scores[name]) > level / len(scores):
        return None
    bins = np.array_split(orders[name], int(np.clip(row_count // 25, 3, 10)))
    means = np.maximum([magnitudes[rows].mean() for rows in bins], 1e-3 * magnitudes.mean())
    local_scale = np.empty(row_count)
    local_scale[orders[name]] = np.repeat(means, [len(rows) for rows in bins])
    ratio = float(means.max() / means.min())
    return (name, ratio, local_scale) if ratio > _MIN_NOISE_RATIO else None


def _build_heteroscedasticity_warning(output: OutputRecord, name: str, ratio: float) -> FitWarning:
    remedy = output.measured.noise.heteroscedasticity_remedy
    return FitWarning(
        "uneven-noise",
        f"The noise in {output.name} changes with {name}, by a factor of about {format_magnitude(ratio)} more than "
        f"the fit allows for, so the rows are wrongly weighted and the intervals may be off. {remedy}",
    )


def _check_outliers(
    record: Record, output: OutputRecord, residuals: Residuals, level: float
) -> FitWarning | None:
    values = residuals.whitened
    # The parameters and the bias use up degrees of freedom, which shows in residuals smaller than the noise.
    fitted_count = max(len(record.parameter_names), len(values) * (1 - float(np.mean(values**2))))
    indices, sizes = find_outliers(values, fitted_count=fitted_count, level=level)
    if not indices.size:
        return None
    return FitWarning(
        "outliers",
        f"{output.name} has {format_count(len(indices), 'outlier')}. "
        f"{describe_outlying_rows(record, residuals.rows[indices], sizes)} Outliers shift the estimates and widen "
        "the intervals. Use noise='auto' to down-weight them, correct them, or mark them as not measured (NaN, or "
        "an empty cell).",
    )
