"""Parsing a program's output: JSON, unlabelled numbers, `name = value` lines or a table."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthocal.errors import InputError
from orthocal.execution.base import (
    OutputParseError,
    Request,
    convert_to_floats,
    select_outputs,
    split_outputs,
)
from orthocal.tables import read_table
from orthocal.utilities.arrays import FloatArray

NUMBER = re.compile(
    r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[ed][-+]?\d+)?|nan(?:\(\w*\))?|inf|infinity)", re.IGNORECASE
)
SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
ASSIGNMENT = re.compile(rf"([^=:]+)[=:]\s*({NUMBER.pattern})(?:\s+[^\d\s]\S*)?\s*", re.IGNORECASE)
# C's %g keeps six significant digits.
PRINTED_RELATIVE_TOLERANCE = 5e-6


def parse_float(token: str) -> float:
    """Fortran writes 1.5D+03, and Microsoft's C writes nan(ind)."""
    return float(token.lower().partition("(")[0].replace("d", "e"))


def read_output(
    text: str, request: Request, *, receives_inputs: bool, is_complete: bool
) -> dict[str, FloatArray]:
    """Return the outputs of `request` in `text`, each of shape (row_count,), with NaN for missing rows.

    `receives_inputs` is whether the program was passed the inputs. `is_complete` is False after a crash or
    a timeout, when the leading rows are still usable.
    """
    lines = text.splitlines()
    if not is_complete and not text.endswith("\n"):
        lines = lines[:-1]  # It may end in the middle of a number.
    lines = [line for line in lines if line.strip()]
    if not lines:
        raise OutputParseError("it is empty")
    columns = (
        _parse_json(lines, request)
        or _parse_assignments(lines, request)
        or _parse_table(lines, request)
        or _parse_unlabelled_numbers(lines, request, is_complete=is_complete)
    )
    outputs = {
        name: convert_to_floats(values, name) for name, values in select_outputs(columns, request).items()
    }
    if request.inputs and all(name in columns for name in request.inputs):
        return _align_rows(outputs, columns, request, receives_inputs=receives_inputs)
    for name, values in outputs.items():
        # Without the inputs beside them, too few values could belong to any of the rows.
        if len(values) > request.row_count or (is_complete and len(values) < request.row_count):
            raise OutputParseError(f"it has {len(values)} values of {name!r} for {request.row_count} inputs")
    return {name: _pad_with_nan(values, request.row_count) for name, values in outputs.items()}


def _pad_with_nan(values: FloatArray, rows: int) -> FloatArray:
    return np.concatenate([values, np.full(rows - len(values), np.nan)])


def _parse_json(lines: list[str], request: Request) -> dict[str, Any] | None:
    """Parse the whole output as JSON, or else its last line, which may follow log messages."""
    for text in ("\n".join(lines), lines[-1]):
        try:
            content = json.loads(text)
        except ValueError, RecursionError:
            continue
        if isinstance(content, dict):
            return content
        if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
            return {name: [row.get(name) for row in content] for name in content[0]}
        if isinstance(content, list):
            values = convert_to_floats(content, "the JSON list")
            if list(np.shape(content)) == [request.row_count, len(request.outputs)]:
                values = values.reshape(request.row_count, -1).T.ravel()
            return split_outputs(values, request)
    return None


def _parse_assignments(lines: list[str], request: Request) -> dict[str, Any] | None:
    columns: dict[str, list[float]] = {}
    for match in filter(None, map(ASSIGNMENT.fullmatch, lines)):
        columns.setdefault(match[1].strip(), []).append(parse_float(match[2]))
    return (
        {name: columns[name] for name in request.outputs} if columns.keys() >= set(request.outputs) else None
    )


def _parse_numbers(line: str) -> list[float] | None:
    tokens = SEPARATOR.split(line.strip().rstrip(",;"))
    return list(map(parse_float, tokens)) if all(map(NUMBER.fullmatch, tokens)) else None


def _parse_table(lines: list[str], request: Request) -> dict[str, Any] | None:
    """A table whose header names the outputs, or else the inputs and one other column."""
    text_inputs = [name for name, column in request.inputs.items() if column.dtype.kind == "U"]
    while len(lines) > 1 and not text_inputs and not NUMBER.fullmatch(SEPARATOR.split(lines[-1].strip())[0]):
        lines = lines[:-1]  # trailing log lines, such as "Done in 3 s"
    width = max(len(_parse_numbers(line) or ()) for line in lines[-3:])
    # "computing y at 3 points" has too many words to head the numbers below it.
    texts = [line for line in lines[:500] if _parse_numbers(line) is None]
    header = "\n".join(
        line for line in texts if width != 1 or len(line.split()) < 4 or re.search("[,;\t]", line)
    ).casefold()

    def are_in_header(names: Any) -> bool:
        return bool(names) and all(
            re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", header) for name in names
        )

    if not (are_in_header(request.outputs) or are_in_header(request.inputs)):
        return None
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "output")
        path.write_text("\n".join(lines), encoding="utf-8")
        outputs = request.outputs if are_in_header(request.outputs) else ()
        try:
            inputs = [*request.inputs]
            return read_table(path, (), outputs, optional=inputs, others=not outputs, by_program=True).columns
        except InputError as error:
            if "has no column" in str(error) or not outputs:
                return None  # The name was only mentioned in a message.
            raise OutputParseError(str(error).replace(f"{path},", "its").replace(str(path), "it")) from None


def _parse_unlabelled_numbers(lines: list[str], request: Request, *, is_complete: bool) -> dict[str, Any]:
    """The lines that hold only numbers: the outputs, perhaps after the inputs, one row of them to a line."""
    rows = [numbers for numbers in map(_parse_numbers, lines) if numbers]
    if not rows:
        raise OutputParseError(f"it has no line of numbers, and ends {lines[-1][-80:]!r}")
    widths = set(map(len, rows))
    output_count = len(request.outputs)
    line_per_output = len(rows) == output_count and widths == {request.row_count}
    if widths == {output_count} and (
        is_complete or len(rows) == len(lines) or len(rows) == request.row_count
    ):
        return dict(zip(request.outputs, np.array(rows).T, strict=True))
    if widths == {len(request.inputs) + output_count} and not line_per_output:
        return dict(zip([*request.inputs, *request.outputs], np.array(rows).T, strict=True))
    return split_outputs(np.concatenate(rows), request)


def _align_rows(
    outputs: dict[str, FloatArray], columns: Mapping[str, Any], request: Request, *, receives_inputs: bool
) -> dict[str, FloatArray]:
    """Match `outputs` to the requested rows, using the input columns that the program wrote."""
    requested = list(request.inputs.values())
    written = [
        np.array(columns[name], dtype=str).ravel()
        if column.dtype.kind == "U"
        else convert_to_floats(columns[name], name)
        for name, column in request.inputs.items()
    ]
    row_count = len(written[0])
    if any(len(column) != row_count for column in (*written, *outputs.values())) or not row_count:
        raise OutputParseError("its columns differ in length, or are empty")
    is_in_order = row_count <= request.row_count and all(
        _matches_requested_inputs(requested_column[:row_count], written_column, is_rounded=receives_inputs)
        for requested_column, written_column in zip(requested, written, strict=True)
    )
    if is_in_order and (receives_inputs or row_count == request.row_count):
        return {name: _pad_with_nan(values, request.row_count) for name, values in outputs.items()}
    if not receives_inputs and len(requested) == 1 and requested[0].dtype.kind != "U":
        return {
            name: _interpolate_output(requested[0], written[0], values) for name, values in outputs.items()
        }
    # Six digits match what most programs print, unless that is too few to tell the inputs apart.
    digits = (
        6 if len(set(_format_row_keys(requested, 6))) == len(set(_format_row_keys(requested, 12))) else 12
    )
    row_by_key = {key: row for row, key in enumerate(_format_row_keys(written, digits))}
    rows = np.array([row_by_key.get(key, -1) for key in _format_row_keys(requested, digits)])
    if (rows < 0).all():
        raise OutputParseError("its inputs are not the ones asked for")
    return {name: np.where(rows < 0, np.nan, values[rows]) for name, values in outputs.items()}


def _format_row_keys(columns: list[NDArray[Any]], digits: int) -> list[tuple[str, ...]]:
    texts = [
        [value if isinstance(value, str) else f"{value:.{digits}g}" for value in column.tolist()]
        for column in columns
    ]
    return list(zip(*texts, strict=True))


def _matches_requested_inputs(requested: NDArray[Any], written: NDArray[Any], *, is_rounded: bool) -> bool:
    """Return whether `written` equals `requested` to the printed precision."""
    if requested.dtype.kind == "U":
        return bool((requested == written).all())
    if not is_rounded:
        return bool(
            np.allclose(
                requested, written, rtol=0, atol=PRINTED_RELATIVE_TOLERANCE * np.ptp(requested.astype(float))
            )
        )
    decimals = next((d for d in range(16) if np.allclose(written.round(d), written, rtol=1e-15, atol=0)), 16)
    digits = next(
        (d for d in range(3, 17) if all(float(f"{value:.{d}g}") == value for value in written.tolist())), 17
    )
    is_close = np.abs(requested - written) <= 0.501 * np.maximum(
        10.0**-decimals, 10.0 ** (1 - digits) * np.abs(requested)
    )
    # Rounding never reverses two values, whereas a program that sorts its inputs does.
    return bool(is_close.all() and (np.diff(written[np.argsort(requested, kind="stable")]) >= 0).all())


def _interpolate_output(requested: FloatArray, grid: FloatArray, values: FloatArray) -> FloatArray:
    """Interpolate linearly from the program's `grid`, such as a solver's time steps. NaN outside it."""
    if not np.isfinite(grid).all() or not ((np.diff(grid) >= 0).all() or len(np.unique(grid)) == len(grid)):
        raise OutputParseError("its input column has gaps, or holds several curves")
    order = np.argsort(grid, kind="stable")
    tolerance = PRINTED_RELATIVE_TOLERANCE * np.ptp(grid)
    inside = (requested >= grid.min() - tolerance) & (requested <= grid.max() + tolerance)
    return np.where(inside, np.interp(requested, grid[order], values[order]), np.nan)
