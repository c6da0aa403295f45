"""Flags that describe a study, or that override part of a study file."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from orthocal.errors import InputError

if TYPE_CHECKING:
    from orthocal.cli.study import Study

_FUNCTION_PATTERN = re.compile(r"(.+\.py|[\w.]+):\w+|.+\.py")


@Parameter(name="*")
@dataclass
class Flags:
    """
    Parameters
    ----------
    y
        The measured column. Repeat it for several outputs.
    model
        A formula in columns and parameters, or FILE.py:FUNCTION. For several outputs, repeat OUTPUT=FORMULA.
    param
        NAME=LOW:HIGH, NAME='normal(MEAN, SD)', or NAME=VALUE to hold it fixed. Repeat it for each.
    x
        An input column; repeat it for several. Default: those that the formula uses, or the only other one.
    runs
        A table of finished simulator runs, in place of --model. It may be repeated.
    bias
        How the model may be wrong. Default: orthogonal.
    kernel
        The bias's smoothness. Default: matern52.
    over
        Where the model should fit best: INPUT=LOW:HIGH or INPUT='DISTRIBUTION(…)' for each input, or data.
    order
        Also match derivatives up to this order. Default: 0.
    noise_sd
        A number, a column, relative, or a prior such as halfnorm(scale=0.1); for several outputs, repeat
        OUTPUT=…. Default: inferred.
    noise
        The noise's form: auto, iid, or parts such as correlation=ar1,detection_limits=0.05:; for several outputs,
        repeat OUTPUT=…. Default: auto, or iid with --noise-sd.
    transform
        The scale of the loss, bias and noise: log, sqrt or none; for several outputs, repeat OUTPUT=….
    driver
        A column that drives the model but is not an input of the bias. It may be repeated.
    measured
        A column that is 1 in rows to compare with the model, and 0 in rows only to simulate.
    seed
        The same seed gives the same draws.
    ess
        The effective sample size to reach. Default: 2000.
    budget
        The maximum number of simulator runs.
    model_version
        A label that you change whenever the simulator's results change. With it, resuming repeats no run.
    workers
        How many simulator runs to make at once. Default: one for each core.
    scheduler
        The address of a Dask scheduler that makes the runs.
    sheet
        The workbook's sheet, if several have the columns.
    decimal
        The table's decimal mark, if it is ambiguous.
    encoding
        The table's code page, if it is not UTF-8, UTF-16 or Windows-1252.
    text
        A column of labels that look like numbers. It may be repeated.
    """

    y: list[str] = field(default_factory=list)
    model: Annotated[list[str], Parameter(allow_leading_hyphen=True)] = field(default_factory=list)
    param: list[str] = field(default_factory=list)
    x: list[str] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)
    bias: Literal["orthogonal", "projected", "koh", "none"] | None = None
    kernel: Literal["matern32", "matern52", "gaussian"] | None = None
    over: Annotated[list[str], Parameter(allow_leading_hyphen=True)] = field(default_factory=list)
    order: int | None = None
    noise_sd: list[str] = field(default_factory=list)
    noise: list[str] = field(default_factory=list)
    transform: list[str] = field(default_factory=list)
    driver: list[str] = field(default_factory=list)
    measured: str | None = None
    seed: int | None = None
    ess: int | None = None
    budget: int | None = None
    model_version: str | None = None
    workers: int | None = None
    scheduler: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    text: list[str] = field(default_factory=list)


def open_study(file: Path, flags: Flags, *, needs_model: bool = True) -> Study:
    """Return the study in a TOML `file` overridden by `flags`, or the one that `flags` describe for a table."""
    from orthocal.cli import schema
    from orthocal.cli.study import Study

    is_study = file.suffix.lower() == ".toml"
    if not is_study:
        _require_table_flags(flags, needs_model=needs_model)
    settings: dict[str, Any] = schema.read_toml(file) if is_study else {"data": {"file": str(file)}}
    # Paths in flags are relative to the working directory, not to the study.
    overrides = _convert_flags(flags, Path.cwd() if is_study else Path())
    if overrides["model"]:
        settings.pop("model", None)
    elif not needs_model:
        settings.setdefault("model", {"runs": []})
    # Added after the check above, because this flag amends the study's model and does not replace it.
    overrides["model"]["version"] = flags.model_version
    if flags.over and isinstance(settings.get("loss"), dict):
        settings["loss"] = {key: value for key, value in settings["loss"].items() if "point" not in key}
    if flags.noise and isinstance(settings.get("data"), dict):
        settings["data"].pop("noise", None)  # a table of parts cannot be merged with a table of outputs
    source = f"{file}: " if is_study else ""
    return Study(
        schema.validate_settings(_merge_settings(settings, overrides), source),
        file.parent if is_study else Path(),
    )


def _require_table_flags(flags: Flags, *, needs_model: bool) -> None:
    required_flags = {
        "--y COLUMN": flags.y,
        "--model FORMULA": flags.model or flags.runs or not needs_model,
        "--param NAME=LOW:HIGH": flags.param,
    }
    if missing := [usage for usage, given in required_flags.items() if not given]:
        raise InputError(f"A table needs {' and '.join(missing)}. Or start a study with `orthocal init`.")


def parse_flag_priors(flags: Flags) -> dict[str, Any]:
    """Return the priors of a design that has no measurements yet."""
    from orthocal.cli.study import parse_measure

    if not flags.param or flags != Flags(param=flags.param, seed=flags.seed):
        raise InputError(
            "Name a study or a table of measurements. Without one, give only --param and --seed."
        )
    priors = _parse_parameters(flags.param)
    return {name: parse_measure(prior, f"--param {name}") for name, prior in priors.items()}


def _merge_settings(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(merged.get(key, {}), dict):
            if section := _merge_settings(merged.get(key, {}), value):
                merged[key] = section
        elif value not in (None, [], {}):
            merged[key] = value
    return merged


def _convert_flags(flags: Flags, base_directory: Path) -> dict[str, Any]:
    noise_sd = _parse_value_or_assignments(flags.noise_sd, "--noise-sd")
    over = _parse_value_or_assignments(flags.over, "--over")
    return {
        "seed": flags.seed,
        "ess": flags.ess,
        "data": {
            **{
                key: getattr(flags, key)
                for key in ("x", "y", "measured", "sheet", "decimal", "encoding", "text")
            },
            "drivers": flags.driver,
            "transform": _parse_value_or_assignments(flags.transform, "--transform"),
            "noise_sd": _parse_values(noise_sd),
            "noise": _parse_noise_flags(flags.noise),
        },
        "model": _parse_model_flags(flags.model, flags.y, base_directory)
        | ({"runs": [str(base_directory / file) for file in flags.runs]} if flags.runs else {}),
        "parameters": _parse_parameters(flags.param),
        "bias": {"kind": flags.bias, "kernel": flags.kernel},
        "loss": {"over": _parse_values(over), "order": flags.order},
        "budget": {"runs": flags.budget, "workers": flags.workers, "scheduler": flags.scheduler},
    }


def _parse_model_flags(texts: list[str], outputs: list[str], base_directory: Path) -> dict[str, Any]:
    if len(texts) == 1 and _FUNCTION_PATTERN.fullmatch(texts[0]):
        return {"function": str(base_directory / texts[0]) if ".py:" in texts[0] else texts[0]}
    if len(texts) > 1 or (texts and texts[0].partition("=")[0].strip() in outputs and "=" in texts[0]):
        return {"formula": parse_assignments(texts, "--model", "time=sqrt(2*height/g)")}
    return {"formula": texts[0]} if texts else {}


def _parse_noise_flags(texts: list[str]) -> str | dict[str, Any]:
    """Parse --noise: a name, PART=VALUE pairs separated by commas, or either of these after OUTPUT=."""
    if len(texts) == 1 and "=" not in texts[0]:
        return texts[0]
    assignments = [
        assignment
        for text in texts
        for assignment in (text.split(",") if re.match(r"[^=]*=[^=]*,", text) else [text])
    ]
    example = "correlation=ar1,tails=normal"
    return {
        name: parse_assignments(value.split(","), "--noise", example) if "=" in value else value
        for name, value in parse_assignments(assignments, "--noise", example).items()
    }


def parse_assignments(texts: list[str], flag: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals and value):
            raise InputError(f"{flag} {text!r} needs a name and a value, as in {flag} {example}.")
        if name in pairs:
            raise InputError(f"{flag} gives {name!r} twice. Keep one.")
        pairs[name] = value
    return pairs


def _parse_value_or_assignments(texts: list[str], flag: str) -> str | dict[str, str] | None:
    if len(texts) == 1 and not re.match(r"[^=(]*(\([^=]*\))?\s*=", texts[0]):
        return texts[0]
    return parse_assignments(texts, flag, "COLUMN=…") or None


def _parse_parameters(texts: list[str]) -> dict[str, Any]:
    """Parse --param. As in TOML, a number with no decimal point or exponent is an integer."""
    parameters = {}
    for name, text in parse_assignments(texts, "--param", "g=6:14").items():
        try:
            parameters[name] = int(text)
        except ValueError:
            parameters[name] = _parse_values(text)
    return parameters


def _parse_values(text: str | dict[str, str] | None) -> Any:
    """Parse numbers and LOW:HIGH into a study file's types. Other text is unchanged."""
    if not isinstance(text, str):
        return text and {name: _parse_values(value) for name, value in text.items()}
    try:
        numbers = [float(part) for part in text.split(":")]
    except ValueError:
        return text
    return numbers if len(numbers) > 1 else numbers[0]
