"""Substitution of `{name}` placeholders in a program's arguments and templates."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from orthocal.errors import InputError, suggest_name


def _compile_pattern(names: Collection[str]) -> re.Pattern[str]:
    """Only a name in braces counts, so that JSON, C blocks and a shell's ${NAME} need no escaping."""
    name = "|".join([*map(re.escape, names), r"[^\W\d]\w*"])
    return re.compile(
        rf"\{{(?P<literal>\{{(?:{name})(?::[^{{}}\s]+)?\}})\}}|(?<!\$)\{{(?P<name>{name})(?::(?P<format>[^{{}}\s]+))?\}}"
    )


def list_placeholders(text: str, known: Collection[str]) -> list[str]:
    return [match["name"] for match in _compile_pattern(known).finditer(text) if match["name"]]


def fill_placeholders(text: str, values: Mapping[str, Any]) -> str:
    """Return `text` with `values` substituted. The items of a list are separated by spaces."""
    return _compile_pattern(values).sub(
        lambda match: match["literal"] or " ".join(_format_placeholder(match, values)), text
    )


def fill_argument(argument: str, values: Mapping[str, Any]) -> list[str]:
    """An argument that is just the placeholder of a list becomes one argument for each value."""
    match = _compile_pattern(values).fullmatch(argument)
    return (
        _format_placeholder(match, values)
        if match and match["name"]
        else [fill_placeholders(argument, values)]
    )


def _format_placeholder(match: re.Match[str], values: Mapping[str, Any]) -> list[str]:
    name = match["name"]
    if name not in values:
        raise InputError(
            f"{match[0]} in the command or its template is not a parameter or an input. "
            f"{suggest_name(name, values)} For real braces, write {{{match[0]}}}."
        )
    items = values[name] if isinstance(values[name], list) else [values[name]]
    try:
        return [_format_value(item, match["format"]) for item in items]
    except ValueError as error:
        raise InputError(f"{match[0]} has a format that does not suit its value: {error}.") from None


def convert_whole_number(value: Any) -> Any:
    """A whole float as an int. A count read from a table is a float here, but the program may parse an int."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value


def _format_value(value: Any, format_spec: str | None) -> str:
    if format_spec:
        return format(convert_whole_number(value) if format_spec.endswith("d") else value, format_spec)
    return str(convert_whole_number(value))
