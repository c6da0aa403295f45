"""The notation of a value beyond a detection limit, such as "<0.05"."""

import re

_INEQUALITY = re.compile(r"\s*(?:(?P<below><=?|≤)|>=?|≥)\s*(?P<limit>[-+−]?[.,]?\d.*)")


def split_inequality[T](cell: T) -> tuple[int, T | str]:
    """Return −1 for "<" or 1 for ">", and the text of the limit. For any other `cell`, return 0 and `cell`."""
    match = _INEQUALITY.fullmatch(cell) if isinstance(cell, str) else None
    return (-1 if match["below"] else 1, match["limit"]) if match else (0, cell)
