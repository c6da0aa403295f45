"""An emulated fit's part of the summary."""

from orthocal.data.measurements import Measurements
from orthocal.emulation.emulators.cross_validation import CrossValidation
from orthocal.emulation.record import BudgetUsage, Emulation, FailedRun
from orthocal.execution.journal.status import describe_journal_status

# Limits that keep the summary short.
_MAX_LISTED_FAILURES = 5
_MAX_LISTED_OUTPUTS = 3
_MAX_STDERR_LINES = 3


def describe_emulation(emulation: Emulation, measurements: Measurements) -> list[str]:
    """Return unwrapped paragraphs. An indented paragraph belongs to the preceding one."""
    fractions = ", ".join(f"{name} {fraction:.0%}" for name, fraction in emulation.share.items())
    return [
        f"The model is an emulator of {emulation.runs:,} runs{_describe_budget_usage(emulation.spending)}.",
        describe_cross_validation(emulation.quality, measurements),
        f"Share of each interval's width that is due to the emulator: {fractions}.",
        *emulation.notes,
        *(describe_journal_status(emulation.journal_status) if emulation.journal_status else ()),
        *_describe_failures(emulation),
    ]


def describe_failure(run: FailedRun) -> str:
    """Return one line with the parameters of `run`, the cause, and the end of its standard error."""
    parameters = ", ".join(f"{name} = {value:.6g}" for name, value in run.theta.items())
    cause, *stderr_lines = [line.strip() for line in run.reason.splitlines() if line.strip()] or [""]
    reason = f"{cause} {' | '.join(stderr_lines[-_MAX_STDERR_LINES:])}".strip()
    # A program's escape codes must not reach the terminal.
    reason = "".join(character if character.isprintable() else " " for character in reason)
    return f"{parameters}: {reason}" if reason else parameters


def _describe_budget_usage(usage: BudgetUsage | None) -> str:
    if usage is None:
        return ""
    description = f". It took {usage.spent:,} of the budget of {usage.budget:,}"
    if usage.is_settled:
        return f"{description}, and more would not help"
    if not usage.is_exhausted:
        return description
    return f"{description}, which ran out before the answer settled: raise it to sharpen the answer"


def describe_cross_validation(outputs: dict[str, CrossValidation], measurements: Measurements) -> str:
    """Return a sentence on the leave-one-out errors of the least accurate `outputs`."""
    sorted_outputs = sorted(outputs.items(), key=lambda item: -item[1].relative_error)
    labels = {output.name: output.transformed_name for output in measurements.outputs}
    phrases = [
        f"{labels[name]} by {quality.rmse:.2g} ({100 * quality.relative_error:.2g}% of the runs' spread, "
        f"{quality.coverage:.0%} within its 95% interval)"
        for name, quality in sorted_outputs[:_MAX_LISTED_OUTPUTS]
    ]
    omitted_count = len(sorted_outputs) - len(phrases)
    suffix = f"; {omitted_count} other output(s) by smaller fractions" if omitted_count else ""
    return f"Predicting each run from the others, the emulator misses {'; '.join(phrases)}{suffix}."


def _describe_failures(emulation: Emulation) -> list[str]:
    counts = []
    if emulation.failed:
        counts.append(f"{emulation.failed:,} run(s) failed")
    if emulation.partial:
        counts.append(f"{emulation.partial:,} run(s) are incomplete, and their finite values are used")
    if not counts:
        return []
    lines = [f"  {describe_failure(run)}" for run in emulation.failures[:_MAX_LISTED_FAILURES]]
    if omitted_count := len(emulation.failures) - len(lines):
        lines.append(f"  and {omitted_count:,} more, in fit.record.emulation.failures")
    return [" and ".join(counts) + (":" if lines else "."), *lines]
