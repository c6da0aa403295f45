"""The types in which a Python model receives its inputs and fixed parameters.

Inputs are stored as floats. Restoring a type lets a model index with integers or negate a Boolean mask, but
integer arithmetic overflows, truncates in `np.zeros_like` and rejects negative powers. So `DirectModel` keeps
the types only where they leave the model's values unchanged, and a call that raises a type error is repeated
with the other choices.
"""

from collections.abc import Mapping
from typing import Any

from orthocal.data.inputs import InputSpace

# Which types are restored: "bool" and "int" columns, "fixed" parameters, and x as a pandas "series".
type TypeChoice = frozenset[str]

FLOATS_ONLY: TypeChoice = frozenset()
# Without trial runs to compare, integer columns are the one type too likely to change a result silently.
DEFAULT_TYPES: TypeChoice = frozenset({"bool", "fixed"})
# In order of preference.
_TYPE_CHOICES = (
    {"bool", "fixed", "int"},
    DEFAULT_TYPES,
    {"bool", "int"},
    {"bool"},
    {"fixed"},
    FLOATS_ONLY,
    {"bool", "fixed", "series"},
)


def list_type_choices(space: InputSpace, theta: Mapping[str, Any]) -> list[TypeChoice]:
    """Return the choices that differ for the inputs `space` and parameters `theta`, in order of preference."""
    applicable = set(space.dtypes.values())
    if any(isinstance(value, int) for value in theta.values()):
        applicable.add("fixed")
    if space.is_series:
        applicable.add("series")
    return list(dict.fromkeys(frozenset(applicable.intersection(choice)) for choice in _TYPE_CHOICES))


def cast_parameters(theta: Mapping[str, Any], types: TypeChoice) -> Mapping[str, Any]:
    """Return `theta` with its integers and Booleans as floats, unless `types` contains "fixed"."""
    if "fixed" in types:
        return theta
    return {name: float(value) if isinstance(value, int) else value for name, value in theta.items()}
