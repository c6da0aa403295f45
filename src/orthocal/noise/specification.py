"""What the user says about the noise."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from orthocal.errors import InputError, suggest_name

# Fewer measurements of an output cannot show anything about its noise but the sd.
MIN_ROW_COUNT = 12

# For each part: inferred, absent, and required.
_CHOICES = {
    "variance": ("auto", "constant", "signal"),
    "correlation": ("auto", "none", "ar1"),
    "tails": ("auto", "normal", "heavy"),
}


@dataclass(frozen=True)
class Noise:
    """The form of the measurement noise. What is "auto" is inferred, and may be found absent.

    Attributes:
        variance: "constant", or "signal" for an sd that rises or falls linearly with the signal.
        correlation: "none", or "ar1" for an autocorrelated part beside the independent part.
        tails: "normal", or "heavy" to down-weight rows that miss the fit by several sds.
        detection_limits: (low, high) in the units of `y`; either may be None. A measurement at or beyond a limit
            is censored: it says only that the value was at or beyond that limit.
    """

    variance: str = "auto"
    correlation: str = "auto"
    tails: str = "auto"
    detection_limits: tuple[float | None, float | None] = (None, None)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"The noise's {name} is {value!r}. {suggest_name(str(value), choices)}")
        object.__setattr__(self, "detection_limits", _parse_detection_limits(self.detection_limits))

    @property
    def is_form_fixed(self) -> bool:
        """Whether the noise is stated to be independent and normal with a constant sd, so that no part is inferred."""
        return replace(self, detection_limits=(None, None)) == INDEPENDENT_NOISE

    @property
    def required_parts(self) -> list[str]:
        """The settings that require a departure from independent normal noise, such as "tails='heavy'"."""
        return [
            f"{name}={choices[-1]!r}"
            for name, choices in _CHOICES.items()
            if getattr(self, name) == choices[-1]
        ]


def _parse_detection_limits(limits: Any) -> tuple[float | None, float | None]:
    is_pair = (isinstance(limits, tuple | list) or getattr(limits, "ndim", 0) == 1) and len(limits) == 2
    if not is_pair or not all(
        limit is None or (isinstance(limit, Real) and not isinstance(limit, bool) and not math.isnan(limit))
        for limit in limits
    ):
        raise InputError(
            f"detection_limits is {limits!r}. Give (low, high), each a number or None, as in (0.05, None)."
        )
    low = -math.inf if limits[0] is None else float(limits[0])
    high = math.inf if limits[1] is None else float(limits[1])
    if low >= high:
        raise InputError(f"detection_limits is ({low:g}, {high:g}). Give (low, high) with low < high.")
    return (None if math.isinf(low) else low), (None if math.isinf(high) else high)


INDEPENDENT_NOISE = Noise(variance="constant", correlation="none", tails="normal")
