"""Panels that compare the fit and its bias with the measurements."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from orthocal.diagnostics.residuals import compute_user_noise_sd, find_down_weighted
from orthocal.report import drawing
from orthocal.report.drawing import CORRECTED_COLOUR, GUIDE_COLOUR, MODEL_COLOUR, Panel
from orthocal.report.plot_context import IntervalBand, PlotContext
from orthocal.results.record import OutputRecord
from orthocal.utilities.arrays import FloatArray, IntArray, select_evenly_spaced

# For ranking the inputs by the trend of the bias along each.
_BIN_COUNT = 5
_MAX_RANKING_ROWS = 5000


def build_fit_panels(context: PlotContext) -> list[Panel]:
    """Return panels of the measurements, the calibrated model and the bias-corrected model."""
    if context.layout.style == "levels":
        return [Panel("Data and model", partial(_draw_levels, context, is_bias=False))]
    if context.layout.style == "curves":
        return _build_curve_panels(context, "Data and model", _draw_fit_curve)
    return [
        Panel(
            context.format_title("Data and model", output),
            partial(_draw_predicted_against_measured, context, output),
        )
        for output in context.outputs
    ]


def build_bias_panels(context: PlotContext) -> list[Panel]:
    """Return panels of bias = reality − model against each input."""
    if context.layout.style == "levels":
        return [Panel("Bias: reality − model", partial(_draw_levels, context, is_bias=True))]
    if context.layout.style == "curves":
        return _build_curve_panels(context, "Bias: reality − model", _draw_bias_curve)
    return [
        Panel(
            context.format_title("Bias: reality − model", output),
            partial(_draw_bias_by_input, context, output, column),
        )
        for columns in zip(*(_rank_inputs(context, output) for output in context.outputs), strict=True)
        for output, column in zip(context.outputs, columns, strict=True)
    ]


def _rank_inputs(context: PlotContext, output: OutputRecord) -> list[int]:
    """Return the input columns by decreasing sd of the binned mean bias along each."""
    rows = output.measured.measured_rows[
        select_evenly_spaced(len(output.measured.measured_rows), _MAX_RANKING_ROWS)
    ]
    residuals = output.fitted_bias if context.has_bias else output.compute_user_residuals()

    def compute_trend_size(column: int) -> float:
        ordered = residuals[rows[np.argsort(context.record.x[rows, column], kind="stable")]]
        return float(np.std([part.mean() for part in np.array_split(ordered, min(_BIN_COUNT, len(rows)))]))

    return sorted(context.layout.varying_columns, key=compute_trend_size, reverse=True)


def _build_curve_panels(
    context: PlotContext, subject: str, draw: Callable[[PlotContext, OutputRecord, int, Axes], None]
) -> list[Panel]:
    layout = context.layout
    return [
        Panel(
            layout.labels[group] or context.format_title(subject, output),
            partial(draw, context, output, int(group)),
        )
        for output in context.outputs
        for group in np.flatnonzero(np.bincount(layout.group[output.measured.measured_rows]))
    ]


def _compute_prediction_bands(
    context: PlotContext, output: OutputRecord, point_indices: IntArray
) -> list[tuple[IntervalBand, str, str]]:
    """Return (band, colour, label) for the model and, if the fit has a bias, for model + bias."""
    model, bias = (
        draws[output.name][:, point_indices]
        for draws in (context.predictions.model, context.predictions.bias)
    )
    bands = [
        (context.compute_band(model), MODEL_COLOUR, "model"),
        (context.compute_band(model + bias), CORRECTED_COLOUR, "model + bias"),
    ]
    return bands if context.has_bias else bands[:1]


def _draw_curve_measurements(
    context: PlotContext, output: OutputRecord, group: int, values: FloatArray, label: str, axes: Axes
) -> IntArray:
    """Draw the measured `values` of curve `group`, and return the indices of its plot points."""
    rows = output.measured.measured_rows
    position = context.layout.get_positions(context.record)
    rows = rows[context.layout.group[rows] == group]
    drawing.set_curve_scale(axes, context)
    drawing.draw_points(axes, position[rows], values[rows], label)
    drawing.mark_down_weighted(axes, position[rows], values[rows], find_down_weighted(output.measured, rows))
    drawing.mark_censored(axes, position[rows], values[rows], output.measured.censoring_signs[rows])
    return np.flatnonzero(context.predictions.plot_points.group == group)


def _draw_fit_curve(context: PlotContext, output: OutputRecord, group: int, axes: Axes) -> None:
    point_indices = _draw_curve_measurements(
        context, output, group, output.measured.user_values, "measured", axes
    )
    for band, colour, label in _compute_prediction_bands(context, output, point_indices):
        drawing.draw_band(axes, context.predictions.plot_points.position[point_indices], band, colour, label)
    drawing.label_axes(axes, context.layout.get_axis_name(context.record), output.name)
    drawing.draw_legend(axes)


def _draw_bias_curve(context: PlotContext, output: OutputRecord, group: int, axes: Axes) -> None:
    residuals = output.compute_user_residuals()
    point_indices = _draw_curve_measurements(context, output, group, residuals, "measured − model", axes)
    if context.has_bias:
        band = context.compute_band(context.predictions.bias[output.name][:, point_indices])
        drawing.draw_band(
            axes, context.predictions.plot_points.position[point_indices], band, CORRECTED_COLOUR, "bias"
        )
    _label_bias_axes(axes, context.layout.get_axis_name(context.record), output)


def _label_bias_axes(axes: Axes, x_label: str, output: OutputRecord) -> None:
    axes.axhline(0, color=MODEL_COLOUR, lw=1, zorder=1)
    drawing.label_axes(axes, x_label, f"bias in {output.name}")
    drawing.draw_legend(axes)


def _find_measured_points(context: PlotContext, output: OutputRecord) -> tuple[IntArray, IntArray]:
    """Return the indices of a scatter layout's plot points where `output` was measured, and their data rows."""
    rows = context.predictions.plot_points.rows
    assert rows is not None
    point_indices = np.flatnonzero(~np.isnan(output.measured.values[rows]))
    return point_indices, rows[point_indices]


def _draw_predicted_against_measured(context: PlotContext, output: OutputRecord, axes: Axes) -> None:
    point_indices, rows = _find_measured_points(context, output)
    measured = output.measured.user_values[rows]
    for band, colour, label in _compute_prediction_bands(context, output, point_indices):
        drawing.draw_error_bars(axes, measured, band, colour, label)
    # The plot points are a subsample, which may omit the outliers.
    outlier_rows = output.measured.noise.outliers.row_indices
    drawing.mark_down_weighted(
        axes,
        output.measured.user_values[outlier_rows],
        output.compute_user_fit()[outlier_rows],
        np.ones(len(outlier_rows), dtype=bool),
    )
    drawing.mark_censored(
        axes, output.measured.user_values, output.compute_user_fit(), output.measured.censoring_signs
    )
    drawing.draw_diagonal(axes, measured[0])
    drawing.annotate_subsample(axes, len(rows), len(output.measured.measured_rows))
    drawing.label_axes(axes, f"measured {output.name}", "predicted")
    drawing.draw_legend(axes)


def _draw_bias_by_input(context: PlotContext, output: OutputRecord, column: int, axes: Axes) -> None:
    record = context.record
    name, values = record.input_space.names[column], record.x[:, column]
    if context.has_bias:
        point_indices, rows = _find_measured_points(context, output)
        band = context.compute_band(context.predictions.bias[output.name][:, point_indices])
        drawing.draw_error_bars(axes, values[rows], band, CORRECTED_COLOUR, "bias at the measured inputs")
        drawing.annotate_subsample(axes, len(rows), len(output.measured.measured_rows))
    else:
        residuals = output.compute_user_residuals()
        drawing.draw_points(axes, values, residuals, "measured − model")
        drawing.mark_down_weighted(
            axes, values, residuals, find_down_weighted(output.measured, np.arange(len(values)))
        )
        drawing.mark_censored(axes, values, residuals, output.measured.censoring_signs)
    if name in record.input_space.labels:
        labels = record.input_space.labels[name]
        tick_indices = select_evenly_spaced(len(labels), 6)
        texts = [drawing.shorten_label(labels[k], 44 // len(tick_indices)) for k in tick_indices]
        axes.set_xticks(tick_indices, texts, **drawing.LITERAL_TEXT)
    _label_bias_axes(axes, name, output)


def _draw_levels(context: PlotContext, axes: Axes, *, is_bias: bool) -> None:
    """Draw a row per output and input setting. Several outputs are scaled by noise sd, since units differ."""
    layout = context.layout
    is_single_output = len(context.outputs) == 1
    labels: list[str] = []
    measured, scaled_bands = [], []
    for output in context.outputs:
        rows = output.measured.measured_rows
        groups, group_indices = np.unique(layout.group[rows], return_inverse=True)
        values = output.measured.user_values[rows]
        unit = 1 if is_single_output else compute_user_noise_sd(output)
        if is_bias:
            values = output.compute_user_residuals()[rows]
            bias = context.compute_band(context.predictions.bias[output.name][:, groups])
            bands = [(bias, CORRECTED_COLOUR, "bias")] if context.has_bias else []
            origin = np.zeros(len(groups))
        else:
            bands = _compute_prediction_bands(context, output, groups)
            weights = output.measured.noise.compute_precision(rows)
            origin = (
                np.zeros(len(groups))
                if is_single_output
                else np.bincount(group_indices, weights * values) / np.bincount(group_indices, weights)
            )
        measured.append([(values - origin[group_indices]) / unit, len(labels) + group_indices])
        scaled_bands.append(
            [
                np.array([band.mean - origin, band.low - origin, band.high - origin]) / unit
                for band, _, _ in bands
            ]
        )
        labels += [_format_level_label(context, output, group) for group in groups]
    x, y = np.hstack(measured)
    drawing.draw_points(axes, x, y, "measured − model" if is_bias else "measured")
    is_down_weighted = [
        find_down_weighted(output.measured, output.measured.measured_rows) for output in context.outputs
    ]
    drawing.mark_down_weighted(axes, x, y, np.concatenate(is_down_weighted))
    signs = [output.measured.censoring_signs[output.measured.measured_rows] for output in context.outputs]
    drawing.mark_censored(axes, x, y, np.concatenate(signs))
    for index, (_, colour, label) in enumerate(bands):
        band = IntervalBand(*np.hstack([output_bands[index] for output_bands in scaled_bands]))
        positions = np.arange(len(labels)) + 0.4 * index - 0.2
        drawing.draw_error_bars(axes, positions, band, colour, label, is_vertical=False)
    if is_bias or not is_single_output:
        axes.axvline(0, color=GUIDE_COLOUR, lw=0.8, zorder=0)
    scaled_label = "bias, in noise sds" if is_bias else "noise sds from the measured mean"
    physical_label = f"bias in {output.name}" if is_bias else output.name
    drawing.label_axes(axes, physical_label if is_single_output else scaled_label)
    drawing.label_rows(axes, labels)
    drawing.draw_legend(axes)


def _format_level_label(context: PlotContext, output: OutputRecord, group: int) -> str:
    setting = context.layout.labels[group]
    if not setting:
        return output.name
    return f"{output.name}, {setting}" if len(context.outputs) > 1 else setting
