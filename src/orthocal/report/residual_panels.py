"""Panels of residuals and leave-one-out errors."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from orthocal.diagnostics.residuals import compute_residuals, compute_user_noise_sd, find_down_weighted
from orthocal.report import drawing
from orthocal.report.drawing import CORRECTED_COLOUR, DATA_COLOUR, MODEL_COLOUR, Panel
from orthocal.report.plot_context import PlotContext
from orthocal.results.record import OutputRecord
from orthocal.utilities.arrays import FloatArray, IntArray, select_evenly_spaced

_MAX_LOO_POINTS = 100  # more error bars overlap

# The normal Q-Q plot.
_QQ_TAIL_POINT_COUNT = 60  # geometrically spaced ranks from each end
_MIN_QQ_RESIDUAL_COUNT = 8  # fewer do not show a distribution


def build_residual_panels(context: PlotContext) -> list[Panel]:
    """Return panels of residual = measured − model − bias, with a normal Q-Q plot if there are enough."""
    first, *others = _build_output_panels(context, "Residuals", _draw_residuals)
    noise = [
        residuals.whitened[~residuals.is_down_weighted]
        for residuals in map(compute_residuals, context.outputs)
        if residuals.is_noise_dominated
    ]
    qq_panel = Panel("Are the residuals normal?", partial(_draw_qq_plot, noise))
    return [first, qq_panel, *others] if sum(map(len, noise)) >= _MIN_QQ_RESIDUAL_COUNT else [first, *others]


def build_loo_panels(context: PlotContext) -> list[Panel]:
    """Return panels of the leave-one-out prediction errors."""
    return _build_output_panels(context, "Leave-one-out", _draw_leave_one_out)


def _build_output_panels(
    context: PlotContext, subject: str, draw: Callable[[PlotContext, list[OutputRecord], Axes], None]
) -> list[Panel]:
    """Return one panel per output, or one shared panel in the "levels" layout."""
    if context.layout.style == "levels":
        return [Panel(subject, partial(draw, context, context.outputs))]
    return [
        Panel(context.format_title(subject, output), partial(draw, context, [output]))
        for output in context.outputs
    ]


def _prepare_x_axis(
    context: PlotContext, output: OutputRecord, rows: IntArray, axes: Axes
) -> tuple[FloatArray, str]:
    """Configure the x axis, and return the positions of `rows` on it and its label."""
    if context.layout.style == "levels":
        axes.locator_params("x", integer=True)
        return np.arange(1.0, len(rows) + 1), "measurement"
    if context.layout.style == "scatter":
        return output.compute_user_fit()[rows], f"predicted {output.name}"
    drawing.set_curve_scale(axes, context)
    return context.layout.get_positions(context.record)[rows], context.layout.get_axis_name(context.record)


def _draw_residuals(context: PlotContext, outputs: list[OutputRecord], axes: Axes) -> None:
    output_residuals = [compute_residuals(output) for output in outputs]
    x, name = _prepare_x_axis(
        context, outputs[0], np.concatenate([residuals.rows for residuals in output_residuals]), axes
    )
    values = np.concatenate([residuals.values for residuals in output_residuals])
    drawing.draw_points(axes, x, values, "residual")
    drawing.mark_down_weighted(
        axes, x, values, np.concatenate([residuals.is_down_weighted for residuals in output_residuals])
    )
    signs = [output.measured.censoring_signs[output.measured.measured_rows] for output in outputs]
    drawing.mark_censored(axes, x, values, np.concatenate(signs))
    limit = ndtri((1 + context.level) / 2)
    axes.axhspan(
        -limit, limit, color=CORRECTED_COLOUR, alpha=0.12, lw=0, label=f"{context.level_label} of noise"
    )
    axes.axhline(0, color=CORRECTED_COLOUR, lw=1)
    if not any(residuals.is_noise_dominated for residuals in output_residuals):
        drawing.draw_annotation(axes, "the fit passes through the data")
    drawing.label_axes(axes, name, "residual, in noise sds")
    drawing.draw_legend(axes)


def _draw_qq_plot(noise: list[FloatArray], axes: Axes) -> None:
    ordered = np.sort(np.concatenate(noise))
    count = len(ordered)
    # Departures from normality show in the tails, so ranks are dense there and sparse in the middle.
    tail = np.geomspace(1, count, _QQ_TAIL_POINT_COUNT).astype(int) - 1
    ranks = np.unique(np.concatenate([tail, count - 1 - tail, select_evenly_spaced(count, 100)]))
    drawing.draw_points(axes, ndtri((ranks + 0.5) / count), ordered[ranks])
    drawing.draw_diagonal(axes, 0)
    drawing.label_axes(axes, "expected of normal noise", "residual, in noise sds")


def _draw_leave_one_out(context: PlotContext, outputs: list[OutputRecord], axes: Axes) -> None:
    result = context.leave_one_out
    is_single_output = len(outputs) == 1
    indices = np.flatnonzero(
        np.isin(result.output, [result.outputs.index(output.name) for output in outputs])
    )
    shown_indices = indices[select_evenly_spaced(len(indices), _MAX_LOO_POINTS)]
    x, name = _prepare_x_axis(context, outputs[0], result.rows[shown_indices], axes)
    units = np.array(
        [1 if is_single_output else compute_user_noise_sd(output) for output in context.record.outputs]
    )
    unit = units[result.output[shown_indices]]
    model_errors, corrected_errors = (
        (scores.mean - result.measured)[shown_indices] / unit for scores in (result.model, result.corrected)
    )
    band = context.compute_normal_band(corrected_errors, result.corrected.sd[shown_indices] / unit)
    if result.corrected is not result.model:
        axes.plot(x, model_errors, "x", color=MODEL_COLOUR, ms=3.5, mew=0.9, label="model")
        drawing.draw_error_bars(axes, x, band, CORRECTED_COLOUR, result.corrected_label)
    else:
        drawing.draw_error_bars(axes, x, band, MODEL_COLOUR, "model")
    is_down_weighted = np.concatenate(
        [
            find_down_weighted(output.measured, result.rows[result.output == index])
            for index, output in enumerate(context.record.outputs)
        ]
    )
    drawing.mark_down_weighted(axes, x, corrected_errors, is_down_weighted[shown_indices])
    axes.axhline(0, color=DATA_COLOUR, lw=0.8)
    drawing.annotate_subsample(
        axes, len(shown_indices), sum(len(output.measured.measured_rows) for output in outputs)
    )
    drawing.label_axes(axes, name, "predicted − measured" if is_single_output else "error, in noise sds")
    drawing.draw_legend(axes)
