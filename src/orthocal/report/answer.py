"""The verdict on a fit, and the HTML templates for notebooks and the report."""

from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from orthocal.report.summary import build_summary
from orthocal.results.bound_values import find_on_bound
from orthocal.results.record import Record
from orthocal.utilities.formatting import format_count, format_list, format_percent


@dataclass(frozen=True)
class Verdict:
    """Whether to trust a fit. `grade` is "good", "caution" or "bad"."""

    grade: str
    headline: str
    reason: str


def assess_fit(record: Record) -> Verdict:
    """Return a verdict from the convergence diagnostics, the warnings and the posterior mass on the bounds."""
    if not record.is_converged:
        return Verdict("bad", "Do not rely on this fit.", "The sampler did not converge.")
    if record.warnings:
        reason = (
            f"The sampler converged, but the checks raised {format_count(len(record.warnings), 'warning')}."
        )
        return Verdict("caution", "Use this fit with care.", reason)
    is_on_bound = find_on_bound(record.transform, record.transform.to_standardised(record.theta)).any(axis=0)
    probability = float(is_on_bound.any(axis=1).mean())
    if probability > 0.5:
        names = [
            name for name, column in zip(record.parameter_names, is_on_bound.T, strict=True) if column.any()
        ]
        reason = (
            f"The sampler converged, but {format_percent(probability)} of the posterior is on a bound (of "
            f"{format_list(names, 4)}), so the bound determines the result. Widen it unless it is a physical limit."
        )
        return Verdict("caution", "Use this fit with care.", reason)
    return Verdict("good", "No problem was found.", "The sampler converged, and no check raised a warning.")


def render_template(template_name: str, record: Record, **variables: Any) -> str:
    """Return the template rendered with the summary of `record` and with `variables`, all HTML-escaped."""
    environment = Environment(
        loader=PackageLoader("orthocal.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    summary = build_summary(record)
    return environment.get_template(template_name).render(
        summary=summary,
        estimates=[
            dict(zip(summary.header, row, strict=True)) for row in summary.rows[: len(record.parameter_names)]
        ],
        verdict=assess_fit(record),
        warnings=record.warnings,
        **variables,
    )
