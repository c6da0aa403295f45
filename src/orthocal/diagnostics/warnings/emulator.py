"""Warnings about an emulator and its runs."""

from collections.abc import Iterator

import numpy as np

from orthocal.emulation.record import Emulation
from orthocal.emulation.training import TrainedEmulator
from orthocal.results.record import FitWarning, Record
from orthocal.utilities.arrays import sum_squares

# The fraction of a parameter's uncertainty above which the emulator, not the data, dominates it.
_MAX_EMULATOR_FRACTION = 0.5
# Of the cross-validated 95% intervals. With few runs, the limit is three binomial sds below 95% instead.
_MIN_COVERAGE = 0.8
# The posterior mass that may lie outside the range of the runs.
_MAX_OUTSIDE_PROBABILITY = 0.25
# Failed runs are reported if they exceed this fraction, or are most of the runs nearest to the estimate.
_MAX_FAILED_FRACTION = 0.3
_NEIGHBOUR_COUNT = 8


def find_emulator_warnings(record: Record, trained: TrainedEmulator) -> tuple[FitWarning, ...]:
    """Return the warnings about the emulator of `record`, which was built from `trained`."""
    assert record.emulation is not None
    messages_by_code = {
        "emulator-dominates": _check_dominance(record.emulation),
        "emulator-overconfident": _check_coverage(record.emulation),
        "beyond-runs": _check_extrapolation(record, record.emulation, trained),
        "failed-runs": _check_failed_runs(record, record.emulation, trained),
    }
    return tuple(
        FitWarning(code, message) for code, messages in messages_by_code.items() for message in messages
    )


def _format_run_advice(emulation: Emulation) -> str:
    if emulation.spending is None:
        return "Add runs: oc.design chooses them."
    if emulation.spending.is_settled:
        return "More runs would help little: check whether the simulator is random or its output is rounded."
    if not emulation.spending.is_exhausted:
        return (
            "The runs stopped before the budget was used: correct the simulator's failures, or narrow params."
        )
    return "Raise the budget; the journal keeps the runs made so far."


def _check_dominance(emulation: Emulation) -> Iterator[str]:
    if names := [name for name, fraction in emulation.share.items() if fraction > _MAX_EMULATOR_FRACTION]:
        yield (
            f"Most of the uncertainty in {', '.join(names)} comes from having too few runs, not from the "
            f"measurements. {_format_run_advice(emulation)}"
        )


def _check_coverage(emulation: Emulation) -> Iterator[str]:
    success_count = emulation.runs - emulation.failed
    min_coverage = min(_MIN_COVERAGE, 0.95 - 3 * np.sqrt(0.95 * 0.05 / success_count))
    names = [name for name, quality in emulation.quality.items() if quality.coverage < min_coverage]
    if names and max(emulation.share.values()) > 0.02:
        yield (
            f"The emulator of {', '.join(names)} has larger cross-validation errors than it predicts, so "
            "the intervals may be too narrow. Look for a discontinuity in the simulator or for invalid runs, "
            "and narrow params to one side of it."
        )


def _check_extrapolation(record: Record, emulation: Emulation, trained: TrainedEmulator) -> Iterator[str]:
    if trained.extrapolations:
        yield f"{trained.extrapolations[0]} The emulator is extrapolating. Add runs there, or leave those out."
    for name, runs in emulation.theta.items():
        # Runs never lie exactly on the user's own bound, so an active bound is not extrapolation.
        margin = 0 if name in trained.prior_truncations else 0.05 * np.ptp(runs)
        draws = record.draws[name]
        if (
            outside := np.mean((draws < runs.min() - margin) | (draws > runs.max() + margin))
        ) > _MAX_OUTSIDE_PROBABILITY:
            yield (
                f"{outside:.0%} of the posterior of {name} lies beyond the runs, which have it from "
                f"{runs.min():.4g} to {runs.max():.4g}. The best fit may be further out. "
                f"{_format_run_advice(emulation)}"
            )


def _check_failed_runs(record: Record, emulation: Emulation, trained: TrainedEmulator) -> Iterator[str]:
    table = trained.table
    theta = np.column_stack([table.theta[name] for name in record.parameter_names])
    distances = sum_squares((theta - np.median(record.theta, axis=0)) / np.ptp(theta, axis=0))
    nearest = table.is_failed[np.argsort(distances)[:_NEIGHBOUR_COUNT]]
    if nearest.mean() > 0.5:
        yield (
            f"{nearest.sum()} of the {len(nearest)} runs nearest to the estimate failed, so the emulator is "
            "extrapolating there. Correct the simulator, or narrow params to where it works."
        )
    elif emulation.failed > _MAX_FAILED_FRACTION * emulation.runs:
        yield (
            f"{emulation.failed:,} of {emulation.runs:,} runs failed, and the emulator smooths over where they "
            "are. Correct the simulator, or narrow params to where it works."
        )
