"""The variance functions: constant, given, proportional to the signal, or linear in it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, override

import numpy as np

from orthocal.noise.base import NoiseModel
from orthocal.utilities.arrays import FloatArray
from orthocal.utilities.formatting import format_magnitude

# Scale factors that differ by less than this are equal up to rounding.
_EQUALITY_TOLERANCE = 1e-9


@dataclass(frozen=True)
class InferredNoise(NoiseModel):
    """Noise of one unknown sd."""

    name = "inferred"
    heteroscedasticity_remedy = (
        "Use noise='auto' if it changes with the signal, or give noise_sd for each row."
    )

    @override
    def describe_estimate(self, noise_sd: float) -> str:
        return f"sd {format_magnitude(noise_sd)}"

    @override
    def describe_assumption(self, *, is_only_output: bool) -> str:
        return "an inferred standard deviation"


@dataclass(frozen=True)
class KnownNoise(NoiseModel):
    """Noise whose sd is given for every row. `sd` is their geometric mean."""

    sd: float

    name = "given"
    heteroscedasticity_remedy = (
        "Give noise_sd for each row, or omit it and use noise='auto' if it changes with the signal."
    )

    @classmethod
    def from_row_sds(cls, measured: FloatArray, row_sds: FloatArray) -> Self:
        """Build the model from each row's sd. Rows where `measured` is NaN are ignored."""
        is_measured = ~np.isnan(measured)
        sd = float(np.exp(np.log(row_sds[is_measured]).mean()))
        return cls(np.where(is_measured, row_sds / sd, 1.0), sd)

    @property
    @override
    def known_sd(self) -> float:
        return self.sd

    @property
    def _is_constant(self) -> bool:
        return bool(np.abs(self.scale_factors - 1).max() < _EQUALITY_TOLERANCE)

    @override
    def describe_estimate(self, noise_sd: float) -> str:
        return f"given sd {'' if self._is_constant else 'typically '}{format_magnitude(noise_sd)}"

    @override
    def describe_assumption(self, *, is_only_output: bool) -> str:
        if is_only_output and self._is_constant:
            return f"a given standard deviation of {self.sd:.4g}"
        return "given standard deviations"


@dataclass(frozen=True)
class RelativeNoise(NoiseModel):
    """Noise that is an unknown fraction of the signal. The scale factor is 1 at `reference_signal`."""

    reference_signal: float

    name = "relative"
    heteroscedasticity_remedy = (
        "Omit noise_sd and use noise='auto' to infer how it changes with the signal, or give it for each row."
    )
    depends_on_signal = True

    @classmethod
    def from_signal(cls, measured: FloatArray, signal: FloatArray) -> Self:
        """Build the model from the `signal` in each row. `measured` is NaN where it is missing."""
        is_measured = ~np.isnan(measured)
        magnitudes = np.abs(measured[is_measured])
        # The floor keeps a measurement from counting as exact where the signal crosses zero.
        floored = np.maximum(np.abs(np.nan_to_num(signal)), magnitudes[magnitudes > 0].min() / 2)
        reference_signal = float(np.exp(np.log(floored[is_measured]).mean()))
        return cls(floored / reference_signal, reference_signal)

    @override
    def refit_to_signal(self, measured: FloatArray, signal: FloatArray) -> Self:
        return replace(self.from_signal(measured, signal), **self.get_shared_fields())

    @override
    def predict_scale_factors(
        self, signal: FloatArray, interpolate: Callable[[FloatArray], FloatArray]
    ) -> FloatArray:
        return np.abs(signal) / self.reference_signal

    @override
    def to_reported_sd(self, noise_sd: FloatArray) -> FloatArray:
        return noise_sd / self.reference_signal

    @override
    def describe_estimate(self, noise_sd: float) -> str:
        percentage = 100 * noise_sd / self.reference_signal
        return f"sd {format_magnitude(percentage)}% of the signal, typically {format_magnitude(noise_sd)}"

    @override
    def describe_assumption(self, *, is_only_output: bool) -> str:
        return "a standard deviation that was an inferred fraction of the signal"


@dataclass(frozen=True)
class SignalNoise(NoiseModel):
    """Noise whose scale factor is `floor` + `slope` × |signal − `origin`|. Their geometric mean is 1."""

    origin: float
    floor: float
    slope: float

    name = "signal"
    heteroscedasticity_remedy = "Give noise_sd for each row."

    @classmethod
    def from_signal(cls, signal: FloatArray, origin: float, sd_ratio: float, **shared_fields: Any) -> Self:
        """Build the model whose sd grows by `sd_ratio` from `origin` to the most distant `signal`, ignoring NaN."""
        distances = np.abs(signal - origin)
        slope = (sd_ratio - 1) / np.nanmax(distances)
        factors = 1 + slope * distances
        floor = float(np.exp(-np.nanmean(np.log(factors))))
        return cls(
            np.nan_to_num(floor * factors, nan=1.0), origin, floor, float(floor * slope), **shared_fields
        )

    @override
    def predict_scale_factors(
        self, signal: FloatArray, interpolate: Callable[[FloatArray], FloatArray]
    ) -> FloatArray:
        return self.floor + self.slope * np.abs(signal - self.origin)

    @override
    def describe_estimate(self, noise_sd: float) -> str:
        return f"sd typically {format_magnitude(noise_sd)}"

    @override
    def describe_assumption(self, *, is_only_output: bool) -> str:
        return "an inferred standard deviation that was linear in the signal"
