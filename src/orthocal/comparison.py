"""Ranking fits of the same measurements by leave-one-out cross-validation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from orthocal.diagnostics.leave_one_out.estimator import LeaveOneOut, format_with_error
from orthocal.diagnostics.leave_one_out.scores import estimate_total
from orthocal.errors import InputError
from orthocal.fit import Fit
from orthocal.utilities.formatting import format_list, format_percent, format_text_table, wrap_paragraph

# A fit is clearly worse if its elpd is lower by this many standard errors, and by this much elpd: the standard error
# of a smaller difference is itself unreliable.
_MIN_STANDARD_ERRORS = 2.0
_MIN_ELPD_DIFFERENCE = 4.0


@dataclass(frozen=True)
class Rank:
    """One fit's leave-one-out predictions by model plus bias.

    Attributes:
        elpd: the expected log predictive density, with its standard error `se`. Higher is better.
        difference: from the best fit's. Its standard error is computed from the pointwise differences.
        coverage: of the measurements by their 95% intervals.
        model_elpd: of the model alone.
        unreliable: the number of predictions that are flagged as unreliable.
    """

    elpd: float
    se: float
    difference: float
    difference_se: float
    coverage: float
    model_elpd: float
    unreliable: int

    @property
    def is_clearly_worse(self) -> bool:
        """Whether the elpd is below the best fit's by more than its sampling error."""
        return -self.difference > max(_MIN_STANDARD_ERRORS * self.difference_se, _MIN_ELPD_DIFFERENCE)


@dataclass(frozen=True, repr=False)
class Comparison(Mapping[str, Rank]):
    """Each fit's `Rank` by name, the best first. Print it for a table."""

    ranks: dict[str, Rank]

    @property
    def best(self) -> str:
        """The name of the fit with the highest elpd."""
        return next(iter(self.ranks))

    def __getitem__(self, name: str) -> Rank:
        return self.ranks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.ranks)

    def __len__(self) -> int:
        return len(self.ranks)

    def __repr__(self) -> str:
        rows = [
            [
                str(name),
                format_with_error(rank.elpd, rank.se),
                "" if name == self.best else format_with_error(rank.difference, rank.difference_se),
                format_percent(rank.coverage),
                f"{rank.model_elpd:.1f}",
            ]
            for name, rank in self.items()
        ]
        header = ["fit", "elpd", "difference", "within 95%", "elpd of model alone"]
        return f"{format_text_table(header, rows)}\n\n{wrap_paragraph(' '.join(self._describe_ranking()))}"

    def _describe_ranking(self) -> Iterator[str]:
        if tied := [name for name, rank in self.items() if name != self.best and not rank.is_clearly_worse]:
            yield f"These data cannot tell {format_list(tied)} from {self.best}."
        if worse := [name for name, rank in self.items() if rank.is_clearly_worse]:
            yield f"{self.best} clearly predicts better than {format_list(worse)}."
        yield "This ranks predictions; it does not say whose parameters mean more."
        if unreliable_counts := [
            f"{rank.unreliable} of {name}" for name, rank in self.items() if rank.unreliable
        ]:
            yield f"Some predictions may flatter their fit ({format_list(unreliable_counts)}): see its loo()."


def compare(fits: Mapping[str, Fit]) -> Comparison:
    """Rank fits of the same measurements by their leave-one-out expected log predictive density.

    Args:
        fits: two or more, by name. They may differ in model, bias, loss, priors, noise and transform.

    Raises:
        InputError: they are not fits, or not of the same measurements in the same order.
    """
    if (
        not isinstance(fits, Mapping)
        or len(fits) < 2
        or not all(isinstance(fit, Fit) for fit in fits.values())
    ):
        raise InputError("compare takes two or more fits by name, as in {'orthogonal': fit, 'koh': other}.")
    first = next(iter(fits))
    for name in fits:
        _require_same_measurements(fits, first, name)
    scores = sorted(
        ((name, fit.loo()) for name, fit in fits.items()), key=lambda item: -item[1].corrected.elpd
    )
    return Comparison({name: _build_rank(loo, scores[0][1]) for name, loo in scores})


def _require_same_measurements(fits: Mapping[str, Fit], first: str, other: str) -> None:
    first_values, other_values = (
        [output.measured.user_values[output.measured.uncensored_rows] for output in fits[name].record.outputs]
        for name in (first, other)
    )
    if len(first_values) != len(other_values) or not all(
        map(np.array_equal, first_values, other_values, strict=True)
    ):
        raise InputError(
            f"The fits {first!r} and {other!r} are of different measurements, so their densities cannot be "
            "compared. Fit the same y, in the same units and with the same detection limits, "
            "with rows and outputs in the same order."
        )


def _build_rank(loo: LeaveOneOut, best: LeaveOneOut) -> Rank:
    corrected = loo.corrected
    difference, difference_se = estimate_total(corrected.log_density - best.corrected.log_density, loo.count)
    unreliable = int((~loo.is_reliable).sum())
    return Rank(
        elpd=corrected.elpd,
        se=corrected.elpd_se,
        difference=difference,
        difference_se=difference_se,
        coverage=corrected.coverage,
        model_elpd=loo.model.elpd,
        unreliable=unreliable,
    )
