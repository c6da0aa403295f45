"""The exceptions that orthocal raises for invalid input and failing simulators."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An argument, file or setting is invalid. The message names it and the remedy."""


class SimulatorError(InputError):
    """The model fails too often for a posterior to be computed. Catch it before `InputError`."""


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name` in `known_names`, or else lists them."""
    choices = list(known_names)
    nearest = get_close_matches(name, choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(map(repr, choices))}." if choices else ""
