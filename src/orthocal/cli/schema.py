"""The keys of a study file, and messages for mistakes in them. Flags on the command line set the same keys."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from orthocal.errors import InputError, suggest_name

MAX_STUDY_BYTES = 1_000_000

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Bounds = Annotated[list[float], Field(min_length=2, max_length=2)]


Transform = Literal["none", "log", "sqrt"]


class Section(BaseModel):
    # Strict, so that `ess = "2000"` or `seed = true` is an error and is not coerced.
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Data(Section):
    file: str | None = None
    x: OneOrMore[str] | None = None
    y: Annotated[OneOrMore[str], Field(min_length=1)]
    drivers: OneOrMore[str] = []
    noise_sd: Annotated[
        float | str | dict[str, float | str] | None,
        Field(description='a number, "relative", a column, a distribution, or a table of these by output'),
    ] = None
    noise: Annotated[
        str | dict[str, str | list[float] | dict[str, str | list[float]]] | None,
        Field(
            description='"auto", "iid", a table such as { correlation = "ar1" }, or a table of these by output'
        ),
    ] = None
    transform: Annotated[
        Transform | dict[str, Transform] | None,
        Field(description='"log", "sqrt", "none", or a table of these by output'),
    ] = None
    measured: str | None = None
    text: OneOrMore[str] = []
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None


# Each kind of model, with the other keys that it takes.
MODEL_KINDS = {
    "formula": ("version",),
    "function": ("jacobian", "version"),
    "runs": ("curves", "design", "key", "scale", "per_input"),
    "command": ("template", "output", "files", "timeout", "per_input", "stdin", "dakota", "keep", "version"),
    "umbridge": ("name", "config", "timeout", "per_input", "version"),
}


class Model(Section):
    formula: Annotated[str | dict[str, str] | None, Field(description="text, or a table of it by output")] = (
        None
    )
    function: str | None = None
    jacobian: str | None = None
    runs: OneOrMore[str] | None = None
    curves: bool = False
    design: str | None = None
    key: str = "run"
    scale: Annotated[
        float | dict[str, float], Field(description="a number, or a table of them by output")
    ] = 1.0
    command: Annotated[str | list[str] | None, Field(description="a list of text")] = None
    template: Annotated[str | list[str] | dict[str, str] | None, Field(description="a file's name")] = None
    output: str | None = None
    files: OneOrMore[str] = []
    timeout: Positive | None = None
    per_input: bool | None = None
    stdin: str | None = None
    dakota: bool = False
    keep: str | None = None
    umbridge: str | None = None
    name: str | None = None
    config: dict[str, Any] | None = None
    version: str | None = None

    @property
    def kind(self) -> str:
        return next(kind for kind in MODEL_KINDS if getattr(self, kind) is not None)

    @property
    def options(self) -> dict[str, Any]:
        """The keys given beside the one that names the kind."""
        return {key: getattr(self, key) for key in MODEL_KINDS[self.kind] if key in self.model_fields_set}

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        kinds = [kind for kind in MODEL_KINDS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"needs exactly one of {', '.join(MODEL_KINDS)}, and has {len(kinds)}.")
        for key in sorted(self.model_fields_set - {self.kind, *MODEL_KINDS[self.kind]}):
            accepting_kinds = " or ".join(kind for kind, keys in MODEL_KINDS.items() if key in keys)
            raise ValueError(f"has `{key}`, which goes with {accepting_kinds}, not with {self.kind}.")
        return self


class Bias(Section):
    kind: Literal["orthogonal", "projected", "koh", "none"] = "orthogonal"
    kernel: Literal["matern32", "matern52", "gaussian"] | None = None
    lengthscale: Annotated[
        float | list[float] | dict[str, float] | None, Field(description="a number, or one for each input")
    ] = None
    sd: Annotated[float | dict[str, float] | None, Field(description="a number, or one for each output")] = (
        None
    )


class Loss(Section):
    over: Annotated[
        str | Bounds | dict[str, str | Bounds | dict[Literal["levels"], list[float] | list[str]]] | None,
        Field(description='"data", [low, high], a distribution, or by input those or { levels = [...] }'),
    ] = None
    points: str | None = None
    point_weights: str | None = None
    order: Annotated[int, Field(ge=0)] = 0
    length: Annotated[
        float | list[float] | dict[str, float] | None, Field(description="a number, or one for each input")
    ] = None
    weights: dict[str, float] | None = None
    expected: bool = False

    @model_validator(mode="after")
    def _require_one_measure(self) -> Self:
        if self.over is not None and self.points is not None:
            raise ValueError("has both `over` and `points`. Keep one.")
        if self.point_weights is not None and self.points is None:
            raise ValueError("has `point_weights` but no `points`.")
        return self


class Budget(Section):
    runs: Count | None = None
    batch: Count | None = None
    journal: Annotated[str | Literal[False] | None, Field(description="a file's name, or false")] = None
    start: OneOrMore[str] | None = None
    timeout: Positive | None = None
    workers: Count | None = None
    scheduler: str | None = None

    @model_validator(mode="after")
    def _require_runs(self) -> Self:
        if self.runs is None and (unused_keys := sorted(self.model_fields_set - {"scheduler"})):
            raise ValueError(f"has `{unused_keys[0]}`, which does nothing without `runs` (--budget).")
        return self


class Study(Section):
    seed: Annotated[int, Field(ge=0)] | None = None
    ess: Count | None = None
    out: str | None = None
    data: Data
    model: Model
    parameters: Annotated[
        dict[str, int | float | Bounds | str],
        Field(
            min_length=1, description='[low, high], a distribution such as "normal(9.8, 0.5)", or a number'
        ),
    ]
    bias: Bias = Field(default_factory=Bias)
    loss: Loss = Field(default_factory=Loss)
    budget: Budget = Field(default_factory=Budget)


SECTIONS: dict[str, type[Section]] = {
    "data": Data,
    "model": Model,
    "bias": Bias,
    "loss": Loss,
    "budget": Budget,
}
# Likely misnomers, such as the Python argument's name.
_SYNONYMS = {"params": "parameters", "inputs": "x", "outputs": "y", "output": "y", "path": "file"}


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of the study file at `path`, unvalidated."""
    from orthocal.tables.grids import decode_text, read_bytes

    try:
        return tomllib.loads(decode_text(read_bytes(path, MAX_STUDY_BYTES)))
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    except RecursionError:
        raise InputError(f"{path} nests brackets too deeply to be a study.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, numbers a decimal point, and "
            "a path with backslashes 'single quotes'."
        ) from None


def validate_settings(settings: Mapping[str, Any], source: str) -> Study:
    """Return the study, or raise an `InputError` that lists every invalid key, each prefixed with `source`."""
    try:
        return Study.model_validate(settings)
    except ValidationError as error:
        messages = dict.fromkeys(_describe_errors(error, settings))
        raise InputError("\n".join(f"{source}{message}" for message in messages)) from None


def _describe_errors(error: ValidationError, settings: Mapping[str, Any]) -> Iterator[str]:
    for detail in error.errors():
        # Past the key itself, pydantic's location names the branches of a union, which mean nothing to a user.
        first, *rest = map(str, detail["loc"])
        location = [first, *rest[:1]]
        section = SECTIONS[first] if first in SECTIONS and rest else Study
        name = location[-1] if section is not Study else first
        key = ".".join(location)
        if detail["type"] == "extra_forbidden":
            yield f"`{key}` is not a setting. {_suggest_key(name, section)}"
        elif detail["type"] == "missing":
            yield f"`{key}` is missing."
        elif detail["type"] == "value_error":
            yield f"[{first}] {detail['ctx']['error']}"
        elif detail["type"] == "model_type":
            keys = ", ".join(list(SECTIONS[first].model_fields)[:4])
            yield f"`{key}` must be a section: a line [{first}], then keys such as {keys}."
        elif expected := section.model_fields[name].description:
            value = settings[first][rest[0]] if rest else settings[first]
            yield f"`{key}` is {value!r:.80}, and must be {expected}."
        else:
            yield f"`{key}` is {detail['input']!r:.80}. {detail['msg'].replace('Input', 'It')}."


def _suggest_key(name: str, section: type[Section]) -> str:
    normalised_name = _SYNONYMS.get(name.lower(), name.lower().replace("-", "_"))
    if normalised_name in section.model_fields:
        return f"Did you mean {normalised_name!r}?"
    if normalised_name in Study.model_fields:
        return "It belongs at the top of the file, above every [section]."
    section_titles = [title for title, other in SECTIONS.items() if normalised_name in other.model_fields]
    if section_titles:
        return f"It belongs under [{section_titles[0]}]" + (
            f", as {normalised_name!r}." if normalised_name != name else "."
        )
    return suggest_name(normalised_name, section.model_fields)
