"""The fitted noise in words: its variance function, its autocorrelation and the down-weighted rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from orthocal.diagnostics.residuals import (
    compute_median_noise_sd,
    compute_residuals,
    describe_outlying_rows,
)
from orthocal.noise.gaussian import SignalNoise
from orthocal.noise.specification import MIN_ROW_COUNT
from orthocal.results.record import OutputRecord, Record
from orthocal.utilities.formatting import format_count, format_list, format_magnitude

# Further outputs whose noise is not independent, normal and constant are only named.
_MAX_DESCRIBED_COUNT = 4


def describe_noise(record: Record) -> Iterator[str]:
    """Yield a sentence on the form of each output's inferred noise, its down-weighted rows and its censored rows."""
    yield from describe_censoring(record)
    outputs = [output for output in record.outputs if _is_form_inferred(output)]
    extended = [output for output in outputs if _has_fitted_parts(output)]
    for output in extended[:_MAX_DESCRIBED_COUNT]:
        name = output.measured.transformed_name
        yield f"The noise in {name} {_describe_correlation(output)}, and {_describe_variance(output)}."
        if output.measured.noise.outliers.row_indices.size:
            yield _describe_down_weighted_rows(record, output)
    if remaining := [output.name for output in extended[_MAX_DESCRIBED_COUNT:]]:
        yield f"The noise also follows the signal, is correlated or has outliers in {format_list(remaining, 6)}."
    names_by_variance: dict[str, list[str]] = {}
    for output in outputs:
        if not _has_fitted_parts(output):
            names_by_variance.setdefault(_describe_variance(output), []).append(
                output.measured.transformed_name
            )
    for variance, names in names_by_variance.items():
        yield f"The noise in {format_list(names, 6)} is treated as independent, and {variance}."


def describe_censoring(record: Record) -> Iterator[str]:
    """Yield a sentence that counts the censored rows, if there are any."""
    counts = [
        f"{count:,} of {len(output.measured.measured_rows):,} in {output.name} {side}"
        for output in record.outputs
        if (censoring := output.measured.noise.censoring)
        for sign, side in ((-1, "below"), (1, "above"))
        if (count := np.count_nonzero(censoring.signs == sign))
    ]
    if counts:
        yield f"Measurements beyond a detection limit were treated as censored: {format_list(counts, 6)}."


def summarise_noise(record: Record) -> dict[str, dict[str, Any]]:
    """Return each output's fitted noise as plain values, for the JSON summary."""
    summaries = {}
    for output in record.outputs:
        noise, (low, high) = output.measured.noise, _compute_sd_range(output)
        autocorrelation = noise.autocorrelation
        summaries[output.name] = {
            "sd_min": low,
            "sd_max": high,
            "varies_with_signal": isinstance(noise, SignalNoise) or noise.depends_on_signal,
            "neighbour_correlation": autocorrelation.neighbour_correlation if autocorrelation else 0.0,
            "down_weighted_rows": np.sort(noise.outliers.row_indices).tolist(),
            "censored_row_count": len(output.measured.censored_rows),
        }
    return summaries


def _compute_sd_range(output: OutputRecord) -> tuple[float, float]:
    """Return the smallest and largest noise sd over the measured rows, without the outliers' inflation."""
    sds = compute_median_noise_sd(output) * output.measured.noise.scale_factors[output.measured.measured_rows]
    return float(sds.min()), float(sds.max())


def describe_noise_method(output: OutputRecord) -> str:
    """Return the methods paragraph's sentence on the fitted parts of the noise, or an empty string."""
    noise = output.measured.noise
    findings = []
    if isinstance(noise, SignalNoise):
        low, high = map(format_magnitude, _compute_sd_range(output))
        findings.append(f"the standard deviation ranged from {low} to {high}")
    if noise.autocorrelation:
        correlation = noise.autocorrelation.neighbour_correlation
        findings.append(f"neighbouring errors had a correlation of {correlation:.2f}")
    if outlier_count := len(noise.outliers.row_indices):
        rows = format_list(np.sort(noise.outliers.row_indices), 6)
        findings.append(
            f"{format_count(outlier_count, 'outlier')} (row index {rows}, counting from 0) "
            f"{'was' if outlier_count == 1 else 'were'} down-weighted by inflating the standard deviation to "
            "the size of the residual"
        )
    return f"In {output.measured.transformed_name}, {'; '.join(findings)}." if findings else ""


def is_any_form_inferred(record: Record) -> bool:
    """Return whether the pilot fit selected the form of any output's noise."""
    return any(map(_is_form_inferred, record.outputs))


def _has_fitted_parts(output: OutputRecord) -> bool:
    noise = output.measured.noise
    return bool(isinstance(noise, SignalNoise) or noise.autocorrelation or noise.outliers.row_indices.size)


def _is_form_inferred(output: OutputRecord) -> bool:
    return _has_fitted_parts(output) or (
        not output.measured.noise.specification.is_form_fixed
        and len(output.measured.uncensored_rows) >= MIN_ROW_COUNT
        and not compute_residuals(output).is_noise_free
    )


def _describe_correlation(output: OutputRecord) -> str:
    autocorrelation = output.measured.noise.autocorrelation
    if autocorrelation is None:
        return "is treated as independent"
    # The fit includes an improbable autocorrelation if it would widen the intervals.
    verb = "is" if autocorrelation.probability > 0.5 else "may be"
    return f"{verb} correlated ({autocorrelation.neighbour_correlation:.2f} between neighbouring rows)"


def _describe_variance(output: OutputRecord) -> str:
    noise = output.measured.noise
    if isinstance(noise, SignalNoise):
        low, high = map(format_magnitude, _compute_sd_range(output))
        return f"its sd varies with the signal from {low} to {high}"
    if noise.known_sd is not None:
        return "its sd is as given"
    return "its sd is proportional to the signal" if noise.depends_on_signal else "its sd is constant"


def _describe_down_weighted_rows(record: Record, output: OutputRecord) -> str:
    residuals = compute_residuals(output)
    rows, sizes = (values[residuals.is_down_weighted] for values in (residuals.rows, abs(residuals.values)))
    return (
        f"{format_count(len(rows), 'outlier')} in {output.name} {'was' if len(rows) == 1 else 'were'} "
        f"down-weighted. {describe_outlying_rows(record, rows, sizes)}"
    )
