"""The plots that `Fit.plot` offers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from matplotlib.figure import Figure, FigureBase

from orthocal.errors import InputError, suggest_name
from orthocal.models.base import Model
from orthocal.report import data_panels, posterior_panels, residual_panels
from orthocal.report.drawing import Panel, arrange_panels
from orthocal.report.plot_context import PlotContext
from orthocal.results.band import require_level
from orthocal.results.record import Record

_MAX_PANEL_COUNT = 24  # more are too small to read
_MIN_OVERVIEW_PANEL_COUNT = 6  # two rows of three


def build_overview_panels(context: PlotContext) -> list[Panel]:
    """Return the first panels of the main plots, and diagnostic panels to fill the last row."""
    fit, bias = data_panels.build_fit_panels(context), data_panels.build_bias_panels(context)
    posteriors = posterior_panels.build_posterior_panels(context)[
        : min(len(context.record.parameter_names), 3)
    ]
    main = [*fit[:4], *bias[: max(2, len(fit[:4]))], *posteriors]
    pairs = posterior_panels.build_pair_panels(context) if len(context.record.parameter_names) > 1 else []
    checks = [
        *posterior_panels.build_emulator_panels(context)[:1],
        *pairs[:1],
        *residual_panels.build_residual_panels(context)[:2],
        *posterior_panels.build_trace_panels(context),
    ]
    panel_count = max(_MIN_OVERVIEW_PANEL_COUNT, 3 * (len(main) // 3 + 1))
    return [*main, *checks][:panel_count]


PANEL_BUILDERS: dict[str, Callable[[PlotContext], list[Panel]]] = {
    "overview": build_overview_panels,
    "fit": data_panels.build_fit_panels,
    "bias": data_panels.build_bias_panels,
    "posteriors": posterior_panels.build_posterior_panels,
    "pairs": posterior_panels.build_pair_panels,
    "residuals": residual_panels.build_residual_panels,
    "loo": residual_panels.build_loo_panels,
    "traces": posterior_panels.build_trace_panels,
    "emulator": posterior_panels.build_emulator_panels,
}
_EMPTY_PLOT_MESSAGES = {
    "pairs": "This fit has one parameter and a given noise, so there is no pair to plot. Use 'posteriors'.",
    "emulator": "This fit ran the model itself, so there is no emulator to check.",
}


def draw_plot(
    record: Record,
    model: Model,
    kind: str,
    names: str | Sequence[str] | None,
    level: float,
    figure: Figure | None,
) -> Figure:
    """Return a figure of the plot `kind`. `Fit.plot` documents the arguments."""
    if not isinstance(kind, str) or kind not in PANEL_BUILDERS:
        raise InputError(f"kind is {kind!r:.60}. {suggest_name(str(kind), PANEL_BUILDERS)}")
    if not isinstance(figure, FigureBase | None):
        raise InputError("figure must be a Matplotlib figure or subfigure, such as pyplot.figure().")
    require_level(level)
    panels = PANEL_BUILDERS[kind](PlotContext(record, model, level, _parse_names(record, names)))
    if not panels:
        raise InputError(_EMPTY_PLOT_MESSAGES[kind])
    footnote = ""
    if len(panels) > _MAX_PANEL_COUNT:
        footnote = f"The first {_MAX_PANEL_COUNT} of {len(panels)} panels. Choose others with names=[...]."
    return arrange_panels(panels[:_MAX_PANEL_COUNT], figure, footnote)


def _parse_names(record: Record, names: Any) -> tuple[str, ...]:
    is_collection = isinstance(names, Iterable) and not isinstance(names, str)
    requested_names = () if names is None else tuple(names if is_collection else [names])
    known_names = [*(output.name for output in record.outputs), *record.draws, *record.hyperparameters]
    for name in requested_names:
        if name not in known_names:
            raise InputError(
                f"names has {name!r}, which is no output or parameter. {suggest_name(str(name), known_names)}"
            )
    return requested_names
