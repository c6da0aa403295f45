"""Extract the unit of a column, and compare units between files. Units are compared as text, never converted."""

import re
import unicodedata
from collections.abc import Mapping

from orthocal.errors import InputError

# The unit of a column written as percentages, whose values have been divided by 100.
FRACTION_UNIT = "fraction"

_BRACKETED_UNIT = re.compile(r"\s*(?:\(((?:[^()]|\([^()]*\))*)\)|\[([^\[\]]*)\])$")


def split_unit(heading: str) -> tuple[str, str]:
    """Return the name and the bracketed unit of `heading`, such as ("Height", "m"). The unit may be empty."""
    match = _BRACKETED_UNIT.search(heading)
    return (heading[: match.start()], (match[1] or match[2] or "").strip()) if match else (heading, "")


def _normalise_unit(unit: str) -> str:
    """Remove differences of notation. Case is preserved, since mPa and MPa differ."""
    text = unicodedata.normalize("NFKC", unit.replace("º", "°")).replace("μ", "u").replace("−", "-")
    return re.sub(r"[\s^*·⋅°]|deg(?=\s?[CF])", "", text) or text


def validate_units(
    units: Mapping[str, str], source: str, expected_units: Mapping[str, str], expected_source: str
) -> None:
    """Raise `InputError` if a column has one unit in `units` and another in `expected_units`.

    Args:
        units: the unit of each column that states one, by column name.
        source: the origin of `units`, for the message.
        expected_units: the units to compare with.
        expected_source: the origin of `expected_units`, for the message.
    """
    for name, unit in units.items():
        expected_unit = expected_units.get(name, unit)
        if _normalise_unit(unit) != _normalise_unit(expected_unit):
            raise InputError(
                f"{source}, column {name!r} has the unit {unit!r}, which differs from {expected_unit!r} in "
                f"{expected_source}. Convert the values if the units differ, and write the unit identically."
            )
