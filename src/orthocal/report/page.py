"""The HTML report: one file, with no script and nothing to fetch."""

import re
import warnings
from dataclasses import dataclass
from io import StringIO
from os import PathLike
from pathlib import Path

import matplotlib.style
from markupsafe import Markup

from orthocal import __version__
from orthocal.errors import InputError
from orthocal.models.base import Model
from orthocal.report.answer import render_template
from orthocal.report.drawing import Panel, draw_single_panel
from orthocal.report.methods import describe_methods, get_references
from orthocal.report.plot_context import MIN_QUANTILE_DRAW_COUNT, PlotContext
from orthocal.report.plots import PANEL_BUILDERS
from orthocal.results.record import Record
from orthocal.utilities.files import replace_atomically
from orthocal.utilities.formatting import format_magnitude

# Text is not converted to paths, so the browser renders any script. A fixed salt makes the ids reproducible.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "orthocal", "font.size": 11}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_DOTS_PER_INCH = 130
_LOO_OMITTED_MESSAGE = (
    "This fit has too many rows for a leave-one-out check in the report; fit.loo() makes one."
)


@dataclass(frozen=True)
class Topic:
    """One kind of plot in the report. The limit on its panels bounds the page's size and time."""

    kind: str
    heading: str
    max_panel_count: int
    guide: str
    guide_without_bias: str = ""


_TOPICS = (
    Topic(
        "fit",
        "Data and model",
        4,
        "Orange is the calibrated model, and blue is the model corrected by its estimated bias. Shading and "
        "whiskers are 95% intervals. They leave out the noise, so measurements scatter beyond them.",
        "Orange is the calibrated model with its 95% interval, which leaves out the noise.",
    ),
    Topic(
        "bias",
        "Bias",
        6,
        "The bias is reality − calibrated model. Where its 95% interval lies above zero, the model is "
        "too low; where below, too high.",
        "This fit assumes that the model has no bias. A trend in these misfits would show that it has one.",
    ),
    Topic(
        "posteriors",
        "Parameters",
        6,
        "The prior is what was assumed of a parameter, and the posterior is what is known with the data. A "
        "posterior as wide as its prior means that the data said little.",
    ),
    Topic(
        "pairs",
        "Parameters in pairs",
        3,
        "Each dot is a plausible pair of values. A thin, slanted cloud means that the data fix a combination of "
        "the two better than either one.",
    ),
    Topic(
        "residuals",
        "Residuals",
        3,
        "Residuals are what neither the model nor its bias explains. They should show no pattern beyond any "
        "correlation that the summary reports, and follow the line that normal noise would. That comparison "
        "omits down-weighted rows and removes the fitted correlation.",
    ),
    Topic(
        "loo",
        "Leave-one-out",
        2,
        "Each measurement is predicted from all the others. About 19 in 20 whiskers should cross zero.",
    ),
    Topic(
        "emulator",
        "Emulator",
        2,
        "Each run of the simulator is predicted from all the others. About 19 in 20 whiskers should cross zero.",
    ),
    Topic(
        "traces",
        "Sampler",
        2,
        "The chains that were furthest from their targets. They should overlap, with no drift and no long flat "
        "stretch.",
    ),
)


@dataclass(frozen=True)
class Section:
    """A topic's figures as (title, SVG), and its panel count before truncation."""

    topic: Topic
    guide: str
    figures: list[tuple[str, Markup]]
    panel_count: int


def write_report(record: Record, model: Model, path: str | PathLike[str]) -> Path:
    """Write the HTML report to `path` atomically, and return the path."""
    if not isinstance(path, str | PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
        # This also keeps a mistyped path from replacing the data or a saved fit.
        raise InputError(
            f"The report's path is {str(path)!r}. Give a name that ends in .html, such as 'fit.html'."
        )
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(
            _render_page(PlotContext(record, model, limit_loo_draws=True)), encoding="utf-8", errors="replace"
        )
    return Path(path)


def _render_page(context: PlotContext) -> str:
    record = context.record
    sections = []
    is_omitted = {
        "pairs": len(record.parameter_names) == 1,
        "loo": context.draw_count < MIN_QUANTILE_DRAW_COUNT,
    }
    for topic in _TOPICS:
        if is_omitted.get(topic.kind):
            continue
        if panels := PANEL_BUILDERS[topic.kind](context):
            guide = topic.guide if context.has_bias else (topic.guide_without_bias or topic.guide)
            figures = [(panel.title, _render_svg(panel)) for panel in panels[: topic.max_panel_count]]
            sections.append(Section(topic, guide, figures, len(panels)))
    return render_template(
        "report.html",
        record,
        sections=sections,
        validation=_LOO_OMITTED_MESSAGE if is_omitted["loo"] else _describe_leave_one_out(context),
        methods=describe_methods(record),
        references=get_references(record),
        version=__version__,
    )


def _render_svg(panel: Panel) -> Markup:
    """Render one panel as its own SVG, so that on a narrow screen panels stack instead of shrinking."""
    buffer = StringIO()
    with matplotlib.style.context(["default", _SVG_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        draw_single_panel(panel).savefig(buffer, format="svg", dpi=_DOTS_PER_INCH, metadata=_NO_METADATA)
    svg = buffer.getvalue()
    # Matplotlib numbers the groups from 1 in every picture, and ids must be unique in a page.
    return Markup(re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]))


def _describe_leave_one_out(context: PlotContext) -> str:
    """Return sentences on the leave-one-out coverage and error."""
    result = context.leave_one_out
    count = len(result.rows)
    subject = f"{count:,} measurements" if count == result.count else f"a sample of {count:,} measurements"
    sentence = (
        f"Predicted one at a time from the others, {round(result.corrected.coverage * count):,} of {subject} "
        "fall within their 95% intervals."
    )
    if len(result.outputs) > 1:
        return sentence
    model_error, corrected_error = (
        scores.mean_absolute_error[result.outputs[0]] for scores in (result.model, result.corrected)
    )
    with_bias = (
        f" for the model alone and {format_magnitude(corrected_error)} with its bias"
        if context.has_bias
        else ""
    )
    return f"{sentence} The mean absolute error is {format_magnitude(model_error)}{with_bias}."
