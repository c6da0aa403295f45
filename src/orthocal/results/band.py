"""A prediction with its uncertainty."""

from dataclasses import dataclass, field

import numpy as np

from orthocal.data.validation import is_number
from orthocal.errors import InputError
from orthocal.utilities.arrays import FloatArray


@dataclass(frozen=True)
class Band:
    """One output at some inputs.

    Attributes:
        mean: the posterior mean at each input.
        sd: the posterior standard deviation at each input.
        draws: (draws, inputs); each row is one plausible curve.
        parameters: the value of each parameter in each row of `draws`.
        note: what the reader should know about this prediction, if anything.
    """

    mean: FloatArray
    sd: FloatArray
    draws: FloatArray = field(repr=False)
    parameters: dict[str, FloatArray] = field(repr=False)
    note: str = ""

    def interval(self, level: float = 0.95) -> tuple[FloatArray, FloatArray]:
        """The lower and upper ends of the equal-tailed interval at each input."""
        low, high = compute_central_interval(self.draws, level)
        return low, high


def compute_central_interval(draws: FloatArray, level: float) -> FloatArray:
    """The equal-tailed interval of draws along the first axis."""
    require_level(level)
    # This rule gives the interval its stated probability of holding one more draw, however few there are.
    return np.asarray(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull"))


def require_level(level: float) -> None:
    """Refuse what is no probability of an interval, such as 95."""
    if not is_number(level) or not 0 < level < 1:
        raise InputError(f"level is {level!r}. Give a probability between 0 and 1, such as 0.95.")
