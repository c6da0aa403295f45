"""The summary of a fit: as plain pieces, which the HTML report shares, and laid out for a terminal."""

from dataclasses import dataclass

import numpy as np

from orthocal.diagnostics.identifiability import find_posterior_modes, find_redundancy
from orthocal.emulation.description import describe_emulation
from orthocal.report import explanations
from orthocal.report.noise import describe_noise
from orthocal.results.band import compute_central_interval
from orthocal.results.bound_values import format_parameter_value, snap_to_bounds
from orthocal.results.record import Record
from orthocal.utilities.formatting import (
    format_count,
    format_list,
    format_magnitude,
    format_text_table,
    format_to_precision,
    wrap_paragraph,
)

# Next to a bound, the finest spread that sets the printed digits, as a fraction of the interval's width.
_MIN_RELATIVE_SPREAD = 0.01


@dataclass(frozen=True)
class Summary:
    """A table of formatted cells, and unwrapped sentences by topic."""

    title: str
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    meaning: tuple[str, ...]
    bias: tuple[str, ...]
    notes: tuple[str, ...]
    emulator: tuple[str, ...]
    computation: tuple[str, ...]


def build_summary(record: Record) -> Summary:
    """Return the summary's table and sentences, without the warnings."""
    redundancy, modes = find_redundancy(record), find_posterior_modes(record)
    measurement_count = sum(len(output.measured.measured_rows) for output in record.outputs)
    return Summary(
        title=(
            f"Calibration of {record.model_description} against {format_count(measurement_count, 'measurement')} of "
            f"{format_list((output.name for output in record.outputs), 4)}, with {record.bias_kind.description}"
        ),
        header=("parameter", "mean", "sd", "median", "95% interval", "ESS", "R-hat"),
        rows=tuple(_format_row(record, name) for name in record.draws),
        meaning=tuple(explanations.describe_parameters(record, redundancy, modes)),
        bias=(*explanations.describe_bias(record, redundancy), *describe_noise(record)),
        notes=tuple(explanations.describe_caveats(record, redundancy, modes)),
        emulator=tuple(describe_emulation(record.emulation, record.get_measurements()))
        if record.emulation
        else (),
        computation=tuple(explanations.describe_computation(record)),
    )


def _format_row(record: Record, name: str) -> tuple[str, ...]:
    index = record.parameter_names.index(name) if name in record.parameter_names else None
    draws = record.draws[name].ravel()
    if index is not None:
        draws = snap_to_bounds(record.transform, record.theta)[:, index]
    median, (low, high) = float(np.median(draws)), compute_central_interval(draws, 0.95)
    mean, sd = (draws.mean(), draws.std(ddof=1)) if np.ptp(draws) else (median, 0.0)
    # A long tail inflates the sd, and would round the near end of the interval away.
    spread = min((width for width in (sd, median - low, high - median) if width), default=0.0)
    if index is not None and any(record.parameters[index].bound_probabilities):
        spread = max(spread, _MIN_RELATIVE_SPREAD * (high - low))
    mean_text, median_text, low_text, high_text = (
        format_to_precision(value, spread)
        if index is None
        else format_parameter_value(record, index, value, spread)
        for value in (mean, median, low, high)
    )
    diagnostic = record.diagnostics[name]
    return (
        *(name, mean_text, format_magnitude(sd), median_text, f"{low_text} to {high_text}"),
        *(f"{diagnostic.ess:.0f}", f"{diagnostic.rhat:.3f}"),
    )


def format_summary(record: Record) -> str:
    """Return the summary and the warnings as text for a terminal."""
    summary = build_summary(record)
    blocks = [
        wrap_paragraph(summary.title),
        format_text_table(summary.header, summary.rows),
        wrap_paragraph(" ".join(summary.meaning)),
        *(
            "\n".join(map(wrap_paragraph, sentences))
            for sentences in (summary.bias, summary.notes, summary.emulator)
        ),
        wrap_paragraph(" ".join(summary.computation)),
        *(wrap_paragraph(f"Warning [{warning.code}]: {warning}", "  ") for warning in record.warnings),
    ]
    return "\n\n".join(block for block in blocks if block)
