"""The user's specification of the loss that defines θ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from orthocal.errors import InputError

MAX_ORDER = 6


@dataclass(frozen=True)
class Levels:
    """An input that takes only these values (numbers or text), each with equal weight."""

    values: Any


@dataclass(frozen=True)
class Points:
    """A loss summed over given inputs, in the same form as x, with optional weights that are not negative."""

    nodes: Any
    weights: Any = None


@dataclass(frozen=True)
class Loss:
    """θ is the value that minimises this distance between reality and the model.

    Attributes:
        over: where the fit matters. For one input, `(low, high)`, a SciPy distribution or `Levels`; for
            several, a list of these or a mapping that names some inputs; or "data"; or `Points`.
            The default is the box that the measured inputs span.
        order: 0 for L²; k to match derivatives up to order k as well (the Sobolev loss).
        length: the length that multiplies each derivative, in that input's units: one number, one for each
            input, or a mapping. The default is 1.
        weights: each output's weight, by name. The default is one over the variance of its measurements.
        expected: for an emulated model, define θ by the loss averaged over the emulator's uncertainty.
    """

    over: Any = None
    order: int = 0
    length: float | Sequence[float] | Mapping[str, float] | None = None
    weights: Mapping[str, float] | None = None
    expected: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.order, Integral) or not 0 <= self.order <= MAX_ORDER:
            raise InputError(f"The loss's order is {self.order!r}. Give an integer from 0 to {MAX_ORDER}.")
        if isinstance(self.over, str) and self.over != "data":
            raise InputError(
                f"over is {self.over!r}. Give 'data', (low, high), a distribution, Levels or Points."
            )
        if isinstance(self.over, str) and self.order:
            raise InputError("over='data' has no derivatives to match. Use order=0, or give over a range.")
