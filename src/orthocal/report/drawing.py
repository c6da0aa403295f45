"""Panels, shared drawing primitives, and figure layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import NullLocator, ScalarFormatter

from orthocal.report.plot_context import IntervalBand, PlotContext
from orthocal.utilities.arrays import BoolArray, FloatArray, select_evenly_spaced

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
MODEL_COLOUR, CORRECTED_COLOUR, DATA_COLOUR, GUIDE_COLOUR = "#D55E00", "#0072B2", "#222222", "#777777"
_OUTLIER_COLOUR, _CENSORED_COLOUR = "#CC79A7", "#009E73"
PANEL_INCHES = (4.2, 3.3)

# Labels are the user's text, so a pair of dollar signs must not be parsed as mathtext.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_LABEL_LENGTH = 40  # characters that fit across a panel
_LEFT_MARGIN = 0.2  # fraction of the figure's width, before the labels are measured

# Point counts at which the rendering changes.
_MAX_VECTOR_POINTS = 250  # more are rasterised, to keep SVG files small
_MAX_SCATTER_POINTS = 3000  # more overlap, and are drawn as a density
_MIN_BAND_POINTS = 30  # fewer are drawn as error bars
_DENSITY_GRID_SHAPE = (200, 130)  # (columns, rows)


@dataclass(frozen=True)
class Panel:
    """One pair of axes. Nothing is computed until it is drawn, so panels that are left out cost nothing."""

    title: str
    draw: Callable[[Axes], None]


class PlotFigure(Figure):
    """A Matplotlib figure that stays out of pyplot until it is shown, and displays itself in a notebook."""

    def show(self, warn: bool = True) -> None:
        """Open it in a window, as `pyplot.show` does."""
        from matplotlib import pyplot

        if self.canvas.manager is None:
            pyplot.figure(FigureClass=lambda **_: self)
        pyplot.show()

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def arrange_panels(panels: Sequence[Panel], figure: Figure | None = None, footnote: str = "") -> Figure:
    """Draw `panels` in a grid and return the figure, which is new unless `figure` is given."""
    column_count = _get_column_count(len(panels))
    row_count = -(-len(panels) // column_count)
    if figure is None:
        inches = (column_count * PANEL_INCHES[0], row_count * PANEL_INCHES[1])
        figure = PlotFigure(figsize=inches, layout=ConstrainedLayoutEngine(hspace=0.07, wspace=0.05))
    cells = figure.add_gridspec(row_count, column_count)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(cells[index])
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(nbins=5)
        axes.tick_params(labelsize="small")
        axes.ticklabel_format(scilimits=(-4, 5))
        axes.set_title(shorten_label(panel.title), fontsize="medium", **LITERAL_TEXT)
        panel.draw(axes)
        _disable_tick_offsets(axes)
    if footnote:
        figure.supxlabel(footnote, fontsize="small", color=GUIDE_COLOUR, **LITERAL_TEXT)
    return figure


def _get_column_count(panel_count: int) -> int:
    if panel_count == 4:
        return 2
    return min(panel_count, 3) if panel_count <= 9 else 4


def _disable_tick_offsets(axes: Axes) -> None:
    """An offset such as "1e-4+2.002" is easily misread, so it is kept for ticks that would need over 7 digits."""
    for axis, (low, high) in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
        formatter = axis.get_major_formatter()
        if isinstance(formatter, ScalarFormatter) and high - low > 1e-5 * abs(high):
            formatter.set_useOffset(False)


def draw_single_panel(panel: Panel) -> Figure:
    """Return a figure with only `panel`.

    Only the left margin is measured, which is twice as fast as a layout engine.
    """
    figure = Figure(figsize=PANEL_INCHES)
    figure.subplots_adjust(left=_LEFT_MARGIN, right=0.95, bottom=0.235, top=0.91)
    axes = arrange_panels([panel], figure).axes[0]
    labels = axes.yaxis.get_tightbbox()
    figure.subplots_adjust(
        left=_LEFT_MARGIN + 0.02 - (labels.x0 / figure.bbox.width if labels else _LEFT_MARGIN - 0.03)
    )
    return figure


def shorten_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return `text` on one line, with its middle elided if it exceeds `max_length` characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def label_axes(axes: Axes, x: str = "", y: str = "") -> None:
    """Set the axis labels."""
    # A long name starts from the left, to keep clear of any power of ten or offset in the right-hand corner.
    axes.set_xlabel(shorten_label(x, 32), loc="left" if len(x) > 28 else "center", **LITERAL_TEXT)
    axes.set_ylabel(shorten_label(y, 30), **LITERAL_TEXT)


def label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Label the y positions 0, 1, … from top to bottom."""
    font_size = min(8.5, 150 / len(labels))
    axes.set_yticks(
        range(len(labels)), [shorten_label(label, 24) for label in labels], fontsize=font_size, **LITERAL_TEXT
    )
    axes.set_ylim(len(labels) - 0.5, -0.5)


def draw_legend(axes: Axes) -> None:
    """Draw the legend below the panel, where it hides no data and needs no search for a location."""
    entry_count = len(axes.get_legend_handles_labels()[1])
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, -0.22),
        ncols=4,
        fontsize="small" if entry_count < 4 else "x-small",
        frameon=False,
        borderpad=0,
        columnspacing=1.0 if entry_count < 4 else 0.5,
        handlelength=1.3,
        handletextpad=0.4,
    )


def draw_annotation(axes: Axes, text: str) -> None:
    """Draw `text` in the top left corner."""
    axes.text(
        0.02,
        0.99,
        text,
        transform=axes.transAxes,
        va="top",
        fontsize="small",
        color="#555555",
        **LITERAL_TEXT,
    )


def annotate_subsample(axes: Axes, shown_count: int, row_count: int) -> None:
    """Annotate the panel if it shows fewer than `row_count` rows."""
    if shown_count < row_count:
        draw_annotation(axes, f"{shown_count:,} of {row_count:,} rows")


def set_curve_scale(axes: Axes, context: PlotContext) -> None:
    """Set the scale of a curve's x axis. Call this before drawing."""
    if context.layout.is_log:
        set_log_scale(axes, "x")


def set_log_scale(axes: Axes, axis_name: str) -> None:
    """Make axis "x" or "y" logarithmic, without the mathtext labels and minor ticks that dominate layout time."""
    axes.set(**{f"{axis_name}scale": "log"})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def draw_points(axes: Axes, x: FloatArray, y: FloatArray, label: str = "", colour: str = DATA_COLOUR) -> None:
    """Draw a scatter plot or, for many points, a density in which a single outlier is still visible."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    if len(x) > _MAX_SCATTER_POINTS and np.ptp(x) > 0 and np.ptp(y) > 0:
        _draw_density(axes, x, y)
        axes.plot([], [], "s", color=GUIDE_COLOUR, label=label)
    elif len(x) > _MAX_VECTOR_POINTS:
        axes.plot(
            x[:_MAX_SCATTER_POINTS],
            y[:_MAX_SCATTER_POINTS],
            ".",
            color=colour,
            ms=3,
            mew=0,
            alpha=0.5,
            label=label,
            rasterized=True,
            zorder=0.5,
        )
    else:
        axes.plot(x, y, "o", color=colour, ms=3.5, mew=0, alpha=0.8, label=label, zorder=3)


def mark_down_weighted(axes: Axes, x: FloatArray, y: FloatArray, is_down_weighted: BoolArray) -> None:
    """Circle the points that were down-weighted as outliers. Of very many, an evenly spaced subset is circled."""
    indices = np.flatnonzero(is_down_weighted)
    if not indices.size:
        return
    indices = indices[select_evenly_spaced(len(indices), _MAX_SCATTER_POINTS)]
    is_dense = len(indices) > _MAX_VECTOR_POINTS
    axes.plot(
        x[indices],
        y[indices],
        "o",
        color=_OUTLIER_COLOUR,
        mfc="none",
        ms=3 if is_dense else 7.5,
        mew=0.4 if is_dense else 1.2,
        label="down-weighted",
        rasterized=is_dense,
        zorder=1 if is_dense else 3,
    )


def mark_censored(axes: Axes, x: FloatArray, y: FloatArray, signs: FloatArray) -> None:
    """Put a triangle on each point whose sign is not 0: downward for a value below its limit, upward for one above."""
    for sign, marker, label in ((-1, "v", "below limit"), (1, "^", "above limit")):
        indices = np.flatnonzero(signs == sign)
        if indices.size:
            indices = indices[select_evenly_spaced(len(indices), _MAX_VECTOR_POINTS)]
            axes.plot(
                x[indices],
                y[indices],
                marker,
                color=_CENSORED_COLOUR,
                mfc="none",
                ms=7,
                label=label,
                zorder=3,
            )


def _draw_density(axes: Axes, x: FloatArray, y: FloatArray) -> None:
    """Draw a 2D histogram. Bins are computed directly, because NumPy's bin search is ten times slower."""
    is_log, (width, height) = axes.get_xscale() == "log", _DENSITY_GRID_SHAPE
    column_indices, row_indices = (
        ((values - values.min()) * ((cells - 1e-6) / np.ptp(values))).astype(np.intp)
        for values, cells in ((np.log(x) if is_log else x, width), (y, height))
    )
    counts = np.bincount(row_indices * width + column_indices, minlength=width * height).reshape(
        height, width
    )
    axes.pcolormesh(
        (np.geomspace if is_log else np.linspace)(x.min(), x.max(), width + 1),
        np.linspace(y.min(), y.max(), height + 1),
        np.ma.masked_equal(counts, 0),
        norm=LogNorm(1, max(2, counts.max())),
        cmap=LinearSegmentedColormap.from_list("density", ["#bbbbbb", "#8f8f8f"], N=12),
        rasterized=True,
        zorder=0.9,
    )
    # Leave the usual margins, or the most extreme points would hide under the frame.
    axes.use_sticky_edges = False


def draw_band(axes: Axes, x: FloatArray, band: IntervalBand, colour: str, label: str) -> None:
    """Draw a curve with its interval.

    Sparse points get error bars, because shading would understate the uncertainty between them.
    """
    if len(x) < _MIN_BAND_POINTS:
        draw_error_bars(axes, x, band, colour, "")
    else:
        is_rasterised = len(x) > _MAX_VECTOR_POINTS
        axes.fill_between(x, band.low, band.high, color=colour, alpha=0.25, lw=0, rasterized=is_rasterised)
    # The model is dashed and on top, so that both curves show where they coincide.
    line_style, zorder = ("--", 2.5) if colour == MODEL_COLOUR else ("-", 2)
    axes.plot(x, band.mean, line_style, color=colour, lw=1.3, label=label, zorder=zorder)


def draw_error_bars(
    axes: Axes,
    positions: FloatArray,
    band: IntervalBand,
    colour: str,
    label: str,
    *,
    is_vertical: bool = True,
) -> None:
    """Draw a marker and an interval at each position. The intervals form one polyline, to keep files small."""
    order = 1 if is_vertical else -1
    segments = np.column_stack([band.low, band.high, np.full(len(positions), np.nan)]).ravel()
    is_sparse = len(positions) <= 40
    axes.plot(
        *(np.repeat(positions, 3), segments)[::order], color=colour, lw=1.4 if is_sparse else 0.7, alpha=0.5
    )
    axes.plot(
        *(positions, band.mean)[::order], "o", color=colour, ms=4 if is_sparse else 2.5, mew=0, label=label
    )


def draw_diagonal(axes: Axes, point: float) -> None:
    """Draw the line y = x through (`point`, `point`)."""
    axes.axline((point, point), slope=1, color=GUIDE_COLOUR, lw=0.8, zorder=0)
