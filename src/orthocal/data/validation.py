"""Validation of scalars, intervals and distributions that several arguments accept."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from orthocal.data.containers import convert_labelled_series, require_unitless
from orthocal.errors import InputError, suggest_name
from orthocal.utilities.arrays import FloatArray


def parse_positive(value: Any, argument: str) -> float:
    """Return `value` as a finite positive float, or raise an `InputError` that names `argument`."""
    require_unitless(value, argument)
    if not is_number(value) or not 0 < value < np.inf:
        raise InputError(f"{argument} is {value!r}. Give a positive number.")
    return float(value)


def is_number(value: Any) -> bool:
    """Return whether `value` is a real scalar other than a Boolean."""
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def is_pair(value: Any) -> bool:
    """Return whether `value` is two numbers, as in (low, high)."""
    is_sequence = isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1
    return is_sequence and len(value) == 2 and all(map(is_number, value))


def parse_interval(pair: Any, argument: str) -> tuple[float, float]:
    """Return `pair` as finite bounds with low < high, or raise an `InputError` that names `argument`."""
    low, high = map(float, pair)
    if not np.isfinite([low, high]).all():
        raise InputError(f"{argument} is ({low:g}, {high:g}). Give finite bounds, or a SciPy distribution.")
    if low >= high:
        defect = "reversed" if low > high else "equal"
        raise InputError(
            f"{argument} has {defect} bounds ({low:g}, {high:g}). Give (low, high) with low < high."
        )
    return low, high


def get_quantile_function(distribution: Any, argument: str) -> Callable[[FloatArray], FloatArray] | None:
    """Return the inverse CDF of a continuous SciPy distribution (`ppf` or `icdf`), or None for other objects."""
    # Bounds and distributions with units both arrive here, since `is_pair` accepts only plain numbers.
    is_sequence = isinstance(distribution, tuple | list)
    for value in distribution if is_sequence else [distribution, *getattr(distribution, "args", ())]:
        require_unitless(value, argument)
    quantile = getattr(distribution, "ppf", None) or getattr(distribution, "icdf", None)
    if quantile is None:
        return None
    try:
        quartiles = np.asarray(quantile(np.array([0.25, 0.5, 0.75])))
        median = np.asarray(quantile(0.5))
        is_valid = (
            median.ndim == 0 and (np.diff(quartiles) > 0).all() and np.isfinite(distribution.logpdf(median))
        )
    except TypeError, ValueError, AttributeError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"{argument} is not a continuous distribution of one variable with valid parameters. "
            "Give one such as scipy.stats.norm(0, 1)."
        )
    return lambda probabilities: np.asarray(quantile(probabilities), dtype=float)


def describe_distribution(distribution: Any) -> str:
    """Return a SciPy distribution's name and arguments, as in "norm(0, 1)"."""
    if not hasattr(distribution, "dist"):
        return str(getattr(distribution, "name", distribution))
    arguments = [f"{value:g}" for value in distribution.args]
    arguments += [f"{name}={value:g}" for name, value in distribution.kwds.items()]
    return f"{distribution.dist.name}({', '.join(arguments)})"


def parse_per_input(setting: Any, names: Sequence[str], argument: str) -> FloatArray:
    """Return a positive number for each input in `names`, from a scalar, list or mapping; NaN where omitted."""
    if setting is None:
        return np.full(len(names), np.nan)
    require_unitless(setting, argument)
    setting = convert_labelled_series(setting)
    if isinstance(setting, Mapping):
        for name in setting:
            if name not in names:
                raise InputError(
                    f"{argument} names {name!r}, which is not an input. {suggest_name(str(name), names)}"
                )
        return np.array(
            [
                parse_positive(setting[name], f"{argument} of {name!r}") if name in setting else np.nan
                for name in names
            ]
        )
    values = (
        list(setting) if isinstance(setting, list | tuple) or np.ndim(setting) else [setting] * len(names)
    )
    if len(values) != len(names):
        raise InputError(
            f"{argument} has {len(values)} values for {len(names)} input(s). Give one, or one for each."
        )
    return np.array([parse_positive(value, argument) for value in values])
