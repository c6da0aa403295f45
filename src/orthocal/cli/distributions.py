"""SciPy distributions written as text, such as ``normal(9.8, 0.5)``."""

import re
from typing import Any

from orthocal.errors import InputError, suggest_name

_CALL_PATTERN = re.compile(r"\s*(?:scipy\.)?(?:stats\.)?(\w+)\s*\((.*)\)\s*")


def _get_families() -> dict[str, Any]:
    from scipy import stats

    families = {name: item for name, item in vars(stats).items() if isinstance(item, stats.rv_continuous)}
    return families | {"normal": stats.norm}


def is_distribution_text(text: str) -> bool:
    """Return whether `text` is a distribution and not a formula, which has no keyword arguments."""
    match = _CALL_PATTERN.fullmatch(text)
    return match is not None and (
        match[1].lower() in _get_families() or bool(re.search(r"\b(loc|scale)\s*=", text))
    )


def parse_distribution(text: str, key: str) -> Any:
    """Return the frozen SciPy distribution that `text` names. Error messages refer to the setting `key`."""
    match = _CALL_PATTERN.fullmatch(text)
    if not match:
        raise InputError(
            f"`{key}` is {text!r}. Give bounds (6:14 on the command line, [6, 14] in a study) or a "
            "distribution such as normal(9.8, 0.5). Numbers take a decimal point and no quotes."
        )
    families, name = _get_families(), match[1].lower()
    if name not in families:
        raise InputError(f"`{key}` names no continuous SciPy distribution. {suggest_name(name, families)}")
    family = families[name]
    usage = f"{name}({family.shapes + ', ' if family.shapes else ''}loc=…, scale=…)"
    arguments = [argument.rpartition("=") for argument in match[2].split(",") if argument.strip()]
    try:
        positional_values = [float(value) for label, _, value in arguments if not label]
        distribution = family(
            *positional_values, **{label.strip(): float(value) for label, _, value in arguments if label}
        )
    except TypeError, ValueError:
        raise InputError(f"`{key}` is {text!r}. Write it as {usage}, with plain numbers.") from None
    # SciPy reads uniform(6, 14) as 6 to 20, and the 3 of gamma(2, 3) as a shift. Few people mean either.
    if name == "uniform" and positional_values:
        raise InputError(f"`{key}` is {text!r}. For a uniform distribution give just its bounds.")
    if family.shapes and len(positional_values) > family.numargs:
        raise InputError(f"`{key}` is {text!r}. Name the location and scale, as in {usage}.")
    low, high = distribution.support()
    if not low < high:
        raise InputError(f"`{key}` is {text!r}, which is outside the values that {usage} allows.")
    return distribution
