"""The study key `data.noise`, which the flag `--noise` sets too."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from orthocal.errors import InputError, suggest_name
from orthocal.noise.specification import INDEPENDENT_NOISE, Noise

_PART_NAMES = tuple(field.name for field in fields(Noise))
_NAMED_SETTINGS = ("auto", "iid")


def build_noise_argument(
    setting: str | Mapping[str, Any] | None, output_names: Sequence[str]
) -> str | Noise | dict[str, str | Noise] | None:
    """Convert the value of `data.noise` to the `noise` argument of `calibrate`."""
    if setting is None:
        return None
    if isinstance(setting, str) or all(_is_part(name, value) for name, value in setting.items()):
        return _build_noise(setting, "data.noise")
    other_names = [name for name in setting if name not in output_names]
    for name in other_names:
        if name not in _PART_NAMES:
            raise InputError(
                f"`data.noise` (--noise) names {name!r}, which is neither an output nor a part of the noise. "
                f"{suggest_name(name, [*_PART_NAMES, *output_names])}"
            )
    if len(other_names) == len(setting):
        return _build_noise(setting, "data.noise")
    if other_names:
        raise InputError(
            f"`data.noise` (--noise) has both `{other_names[0]}` and settings by output. Give it for each output."
        )
    return {name: _build_noise(value, f"data.noise.{name}") for name, value in setting.items()}


def _is_part(name: str, value: Any) -> bool:
    """An output may have the name of a part, so the value decides too."""
    return name in _PART_NAMES and isinstance(value, str | list) and value != "iid"


def _build_noise(setting: str | Mapping[str, Any], key: str) -> str | Noise:
    if isinstance(setting, str):
        if setting not in _NAMED_SETTINGS:
            raise InputError(
                f"`{key}` (--noise) is {setting!r}. Give 'auto', 'iid', or any of {', '.join(_PART_NAMES)}, as in "
                '{ correlation = "ar1" } or --noise correlation=ar1. The size of the noise is `data.noise_sd`.'
            )
        return setting
    for name in setting:
        if name not in _PART_NAMES:
            raise InputError(f"`{key}.{name}` (--noise) is not a setting. {suggest_name(name, _PART_NAMES)}")
    try:
        parts = dict(setting)
        if isinstance(limits := parts.get("detection_limits"), str):
            parts["detection_limits"] = _parse_limits_text(limits)
        return Noise(**parts)
    except InputError as error:
        raise InputError(f"`{key}` (--noise): {error}") from None


def _parse_limits_text(text: str) -> tuple[float | None, ...]:
    try:
        low, high = (float(limit) if limit.strip() else None for limit in text.split(":"))
    except ValueError:
        raise InputError(
            f"detection_limits is {text!r}. Give LOW:HIGH, of which either may be empty, as in 0.05: or :100."
        ) from None
    return low, high


def format_noise_setting(noise: Noise) -> str:
    """Return `noise` in the syntax of `--noise`."""
    if noise == INDEPENDENT_NOISE:
        return "iid"
    limits = ":".join("" if limit is None else f"{limit:.10g}" for limit in noise.detection_limits)
    parts = asdict(noise) | {"detection_limits": limits}
    return (
        ",".join(f"{name}={value}" for name, value in parts.items() if value not in ("auto", ":")) or "auto"
    )
