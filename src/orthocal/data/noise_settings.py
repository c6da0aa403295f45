"""The `noise` argument, validated against each output's measurements and `noise_sd`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orthocal.data.measurements import Measurements, Output, parse_per_output
from orthocal.errors import InputError
from orthocal.noise.gaussian import InferredNoise
from orthocal.noise.specification import INDEPENDENT_NOISE, MIN_ROW_COUNT, Noise

_NAMED_SETTINGS = {"auto": Noise(), "iid": INDEPENDENT_NOISE}


def apply_noise_settings(measurements: Measurements, noise: Any) -> Measurements:
    """Return `measurements` with the `noise` argument of `calibrate` attached to each output's noise model."""
    names = measurements.output_names
    settings = (
        parse_per_output(noise, names, "noise") if isinstance(noise, Mapping) else dict.fromkeys(names, noise)
    )
    outputs = [
        replace(
            output, noise=replace(output.noise, specification=_resolve_setting(settings[output.name], output))
        )
        for output in measurements.outputs
    ]
    return replace(measurements, outputs=tuple(outputs))


def _resolve_setting(setting: Any, output: Output) -> Noise:
    has_noise_sd = not isinstance(output.noise, InferredNoise)
    if setting is None:
        # A given `noise_sd` states the whole noise, unless `noise` is given too.
        return INDEPENDENT_NOISE if has_noise_sd else Noise()
    noise = _NAMED_SETTINGS.get(setting) if isinstance(setting, str) else setting
    if not isinstance(noise, Noise):
        raise InputError(
            f"noise is {setting!r}. Give 'auto', 'iid', an oc.Noise, or a mapping of these by output."
        )
    if has_noise_sd and noise.variance == "signal":
        raise InputError(
            f"The noise of {output.name!r} has variance='signal', which contradicts its noise_sd. Leave one out."
        )
    row_count = len(output.uncensored_rows)
    if noise.required_parts and row_count < MIN_ROW_COUNT:
        raise InputError(
            f"The noise of {output.name!r} has {noise.required_parts[0]}, which needs at least {MIN_ROW_COUNT} "
            f"measurements, and there are {row_count}. Measure more, or leave that setting out."
        )
    return replace(noise, variance="constant") if has_noise_sd else noise
