"""The parameters' priors, and the standardised coordinates in which every prior is about one unit wide."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthocal.data.validation import (
    describe_distribution,
    get_quantile_function,
    is_number,
    is_pair,
    parse_interval,
)
from orthocal.errors import InputError
from orthocal.parameters.transform import ParameterTransform
from orthocal.utilities.arrays import BoolArray, FloatArray, sample_latin_ranks

MAX_PARAMETER_COUNT = 60

# A uniform prior spans decades if its lower bound is below this fraction of its upper bound.
_WIDE_RANGE_RATIO = 0.01
# Log-spaced points start at this fraction of the upper bound if the lower bound is zero.
_MIN_LOG_RANGE_RATIO = 1e-6

# The quantiles whose middle is a prior's centre, and whose range is its scale.
_SCALE_PROBABILITIES = (0.04, 0.5, 0.96)
# A log density that varies less than this is constant up to rounding.
_FLATNESS_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Prior:
    """One parameter's prior, in physical coordinates. Without a `log_density` it is uniform."""

    description: str
    low: float
    high: float
    quantile: Callable[[FloatArray], FloatArray]
    log_density: Callable[[FloatArray], FloatArray] | None = None


@dataclass(frozen=True)
class ParameterSpace:
    """The priors of the free parameters, and the values of the fixed ones.

    Attributes:
        marginals: each free parameter's prior.
        transform: between standardised and physical coordinates.
        fixed: the fixed values. Integers and Booleans keep their types.
        limits: (2, parameters), standardised; initially `bounds`. Beyond a bound the density is constant.
        is_flat: (parameters,), whether each prior is uniform in its standardised coordinate.
        argument_names: the free and fixed parameters in the order of `params`, which programs rely on.
    """

    marginals: dict[str, Prior]
    transform: ParameterTransform
    fixed: dict[str, float]
    limits: FloatArray
    is_flat: BoolArray
    argument_names: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters."""
        return self.transform.names

    @property
    def bounds(self) -> FloatArray:
        """The priors' support (2, parameters), in standardised coordinates."""
        return self.transform.bounds

    def to_physical(self, points: FloatArray) -> FloatArray:
        """Convert standardised `points` (..., parameters) to the user's units, within the support."""
        return self.transform.to_physical(points)

    def get_model_arguments(self, theta: FloatArray) -> dict[str, float]:
        """Return every argument of the model by name, for one physical value `theta` of the free parameters."""
        values = dict(zip(self.names, theta.tolist(), strict=True)) | self.fixed
        return {name: values[name] for name in self.argument_names}

    @property
    def is_extended(self) -> bool:
        """Whether any limit has been moved past its bound."""
        return not np.array_equal(self.limits, self.transform.bounds)

    def replace_limits(self, limits: FloatArray) -> ParameterSpace:
        """Return the same priors with standardised `limits` (2, parameters)."""
        return replace(self, limits=limits)

    def has_density_at_bounds(self) -> BoolArray:
        """Return whether each prior's density is positive and finite at each bound, (2, parameters)."""
        has_density = np.ones((2, len(self.marginals)), dtype=bool)
        for index, prior in enumerate(self.marginals.values()):
            if prior.log_density:
                bounds = self.transform.to_standardised(self.transform.support)[:, index]
                with np.errstate(all="ignore"):
                    has_density[:, index] = np.isfinite(bounds) & np.isfinite(
                        prior.log_density(self.transform.support[:, index])
                    )
        return has_density

    def compute_log_prior(self, points: FloatArray) -> FloatArray:
        """Return the log density at standardised `points` (batch, parameters), up to a constant."""
        log_density = np.where(
            ((points >= self.limits[0]) & (points <= self.limits[1])).all(axis=1), 0.0, -np.inf
        )
        if self.is_flat.all():
            return log_density
        values = self.transform.to_physical(points)
        with np.errstate(all="ignore"):
            for index, prior in enumerate(self.marginals.values()):
                if prior.log_density and not self.is_flat[index]:
                    log_density += prior.log_density(values[:, index])
                    log_density += np.log(values[:, index]) if self.transform.is_log[index] else 0.0
        return np.where(np.isfinite(log_density), log_density, -np.inf)

    def transform_unit_cube(self, probabilities: FloatArray) -> FloatArray:
        """Return the standardised points with the cumulative `probabilities` (batch, parameters)."""
        values = [
            prior.quantile(column)
            for prior, column in zip(self.marginals.values(), probabilities.T, strict=True)
        ]
        return self.transform.to_standardised(np.column_stack(values))

    def sample_latin_hypercube(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return `count` standardised points, and `count // 2` log-spaced ones if a uniform prior spans decades."""
        parameter_count = len(self.marginals)
        probabilities = (
            sample_latin_ranks(count, parameter_count, rng) + rng.random((count, parameter_count))
        ) / count
        points = self.transform_unit_cube(probabilities)
        log_spaced = points[: count // 2].copy()
        for index, prior in enumerate(self.marginals.values()):
            if prior.log_density is None and 0 <= prior.low < _WIDE_RANGE_RATIO * prior.high:
                low = prior.low or _MIN_LOG_RANGE_RATIO * prior.high
                values = low * (prior.high / low) ** probabilities[: count // 2, index]
                log_spaced[:, index] = (values - self.transform.centre[index]) / self.transform.scale[index]
        return points if np.array_equal(log_spaced, points[: count // 2]) else np.vstack([points, log_spaced])


def parse_params(params: Any) -> ParameterSpace:
    """Return the space that the user's `params` describes, or raise `InputError` if it is invalid."""
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise InputError("params must map each parameter's name to its range, as in {'g': (6, 14)}.")
    if "noise_sd" in params:
        raise InputError(
            "params names 'noise_sd', which is the name of the measurement noise. Rename the parameter."
        )
    fixed = {
        name: _convert_scalar(value)
        for name, value in params.items()
        if is_number(value) or isinstance(value, bool | np.bool_)
    }
    for name, value in fixed.items():
        if isinstance(value, float) and not np.isfinite(value):
            raise InputError(f"params[{name!r}] is {value}. Give a finite number, or (low, high).")
    free = {
        name: _parse_prior(value, f"params[{name!r}]") for name, value in params.items() if name not in fixed
    }
    if not free:
        raise InputError(
            "params has nothing to calibrate. Give at least one parameter a range, as in {'g': (6, 14)}."
        )
    if len(free) > MAX_PARAMETER_COUNT:
        raise InputError(
            f"params has {len(free)} free parameters and the limit is {MAX_PARAMETER_COUNT}. "
            "Fix the least influential ones by giving each a number."
        )
    return build_parameter_space(free, fixed, tuple(params))


def build_parameter_space(
    free: Mapping[str, Prior], fixed: dict[str, float], argument_names: tuple[str, ...]
) -> ParameterSpace:
    """Return the space of the `free` priors and `fixed` values, with standardised coordinates to suit them."""
    is_log, centre, scale, is_flat = map(
        np.array, zip(*map(_select_standardisation, free.values()), strict=True)
    )
    support = np.array([[prior.low, prior.high] for prior in free.values()]).T
    transform = ParameterTransform(tuple(free), is_log, centre, scale, support)
    return ParameterSpace(dict(free), transform, fixed, transform.bounds, is_flat, argument_names)


def _convert_scalar(value: Any) -> float:
    """Return the Python bool, int or float for a Python or NumPy scalar."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return int(value) if isinstance(value, int | np.integer) else float(value)


def _parse_prior(value: Any, argument_name: str) -> Prior:
    if is_pair(value):
        low, high = parse_interval(value, argument_name)
        return Prior(
            f"uniform from {low:.10g} to {high:.10g}",
            low,
            high,
            lambda probability: low + (high - low) * probability,
        )
    quantile = get_quantile_function(value, argument_name)
    if quantile is None:
        raise InputError(
            f"{argument_name} is {value!r}. Give (low, high), a SciPy distribution, or a number to hold it fixed."
        )
    low, high = map(float, value.support())
    return Prior(describe_distribution(value), low, high, quantile, value.logpdf)


def _select_standardisation(prior: Prior) -> tuple[bool, float, float, bool]:
    """Return whether to take the logarithm, the centre and scale after that, and whether the density is flat."""
    if prior.log_density is None:
        return False, (prior.low + prior.high) / 2, prior.high - prior.low, True
    low, middle, high = prior.quantile(np.array(_SCALE_PROBABILITIES))
    is_log = (
        prior.low >= 0
        and low > 0
        and _compute_skewness(*np.log([low, middle, high])) < 0.5 * _compute_skewness(low, middle, high)
    )
    values = prior.quantile(np.linspace(0.001, 0.999, 99))
    is_flat = np.ptp(prior.log_density(values) + (np.log(values) if is_log else 0)) < _FLATNESS_TOLERANCE
    low, middle, high = np.log([low, middle, high]) if is_log else (low, middle, high)
    return bool(is_log), float(middle), float(high - low), bool(is_flat)


def _compute_skewness(low: float, middle: float, high: float) -> float:
    return abs(high + low - 2 * middle) / (high - low)
