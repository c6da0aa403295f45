"""Formatting of numbers, lists and tables for messages and summaries."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

WIDTH = 100
_MAX_DIGITS = 16  # the precision of a float
_MAX_LISTED_ITEMS = 12


def format_to_precision(value: float, uncertainty: float, digits: int = 2) -> str:
    """Format `value` to the decimal position of the last of the `digits` significant digits of `uncertainty`."""
    if not (math.isfinite(value) and 0 < uncertainty < math.inf):
        return f"{value:.15g}"
    last_exponent = _compute_exponent(uncertainty, digits) - digits + 1
    if value:
        last_exponent = max(last_exponent, _compute_exponent(value, _MAX_DIGITS) - _MAX_DIGITS + 1)
    rounded = round(float(value), -last_exponent) + 0.0  # adding zero turns −0 into 0
    if not rounded:
        return f"{0:.{-last_exponent}f}" if -6 <= last_exponent < 0 else "0"
    first_exponent = _compute_exponent(rounded, _MAX_DIGITS)
    if (first_exponent >= -4 or last_exponent >= -6) and (first_exponent < 6 or last_exponent <= 0):
        return f"{rounded:.{max(-last_exponent, 0)}f}"
    return f"{rounded:.{max(first_exponent - last_exponent, 0)}e}"


def _compute_exponent(value: float, digits: int) -> int:
    """Return the power of ten of the first digit, after rounding to `digits`."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def format_magnitude(value: float) -> str:
    """Format a standard deviation or an error to two significant digits."""
    return format_to_precision(value, abs(value))


def format_percent(fraction: float) -> str:
    """Format `fraction` as a whole percentage, which is 0% or 100% only if exact."""
    if 0 < fraction < 0.005 or 0.995 <= fraction < 1:
        return "under 1%" if fraction < 0.5 else "over 99%"
    return f"{fraction:.0%}"


def format_count(count: int, noun: str) -> str:
    """Format a count, as in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[object], max_count: int = _MAX_LISTED_ITEMS) -> str:
    """Join `items`, as in "a, b and c", or "a, b and 7 more"."""
    words = list(map(str, items))
    if len(words) > max_count:
        words = [*words[: max_count - 1], f"{len(words) - max_count + 1:,} more"]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def format_input_value(value: float, value_range: float) -> str:
    """Format `value` with enough digits to identify it within `value_range`, and no trailing zeros."""
    return f"{float(format_to_precision(value, value_range, 4)):.15g}"


def format_fixed_values(fixed: Mapping[str, float]) -> list[str]:
    """Return "name = value" for each fixed parameter. Integers and Booleans keep their own form."""
    return [
        f"{name} = {value if isinstance(value, int) else format(value, '.15g')}"
        for name, value in fixed.items()
    ]


def format_text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a plain-text table with the first column left-aligned and the others right-aligned."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:], strict=False)]).rstrip()
        for line in lines
    )


def wrap_paragraph(paragraph: str, hanging_indent: str = "") -> str:
    """Wrap `paragraph` to `WIDTH`, keeping its indent and adding `hanging_indent` after the first line."""
    indent = paragraph[: len(paragraph) - len(paragraph.lstrip(" "))] + hanging_indent
    return textwrap.fill(
        paragraph, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def format_duration(seconds: float) -> str:
    """Format `seconds` to two significant digits, in the largest unit that gives at least 2."""
    units = {"days": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3}
    unit, unit_seconds = next((pair for pair in units.items() if seconds >= 2 * pair[1]), ("µs", 1e-6))
    return f"{float(f'{seconds / unit_seconds:.2g}'):g} {unit}"
