"""The commented study file that `orthocal init` writes."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from orthocal.errors import InputError
from orthocal.models.formula import CONSTANTS
from orthocal.tables import Layout, read_table
from orthocal.utilities.arrays import ColumnArray

_MAX_INPUT_COUNT = 6  # inputs chosen by default

_TEMPLATE = """\
# Check this study with `orthocal check`, then run it with `orthocal fit`. Paths start from this file.
seed = 1                # the same seed gives the same draws
out = "results"         # the directory for the saved fit and its report
# ess = 2000            # how many effective draws to reach

[data]
file = {file}
{layout}# Its columns:
{columns}
y = {y}    # what was measured
x = {x}    # the conditions of each measurement
# noise_sd = 0.1        # if it is known: a number, a column's name, or "relative"
# noise = "auto"        # infer its form; or "iid", or fix a part, as in {{ correlation = "ar1" }}
# transform = "log"     # if errors are a percentage of the value; "sqrt" for counts

[model]
# REPLACE this straight line with your model, and the parameters below with its own.
formula = {formula}
# In place of the formula, one of:
# function = "model.py:predict"        # def predict(x, a, b), with parameters by name
# runs = "runs*.csv"                   # finished simulator runs; `orthocal design` writes the next ones
# command = ["./simulate", "{{a}}"]      # a program, which needs a [budget]

[parameters]
# [low, high], a distribution such as "normal(9.8, 0.5)", or a number to hold the parameter fixed.
{parameters}

[bias]
kind = "orthogonal"     # or "projected", "koh", or "none" if the model is exact

[loss]
# The parameters are those that fit best over this domain. By default it is what the data span.
# over = {over}

# [budget]
# runs = 100            # the maximum number of simulator runs
"""


def render_study_template(file: Path, directory: Path, x: list[str], y: str | None, layout: Layout) -> str:
    """Return a runnable study, to be saved in `directory`, that fits a linear model to the table in `file`."""
    table = read_table(file, x, [y] if y else [], censorable=[y] if y else [], others=True, layout=layout)
    columns = table.columns
    numeric_names = [
        name for name, column in columns.items() if _is_numeric(column) and np.isfinite(column).any()
    ]
    if not numeric_names:
        raise InputError(" ".join([f"{file} has no column of numbers.", *table.notes]))
    y = y or numeric_names[-1]
    x = (
        x
        or [name for name in numeric_names if name != y and _is_candidate_input(columns[name])][
            :_MAX_INPUT_COUNT
        ]
    )
    regressors = [name for name in x if name in numeric_names and _is_candidate_input(columns[name])]
    priors = _compute_prior_bounds(columns, regressors, y)
    terms = [
        f"{slope}*{_quote_formula_name(name)}"
        for slope, name in zip(list(priors)[1:], regressors, strict=True)
    ]
    ranges = [
        f"{_format_toml(name)} = [{columns[name].min():g}, {columns[name].max():g}]"
        for name in regressors[:1]
    ]
    layout_settings = {key: value for key, value in vars(layout).items() if value}
    return _TEMPLATE.format(
        file=_format_toml(_get_relative_path(directory.resolve(), file).as_posix()),
        layout="".join(f"{key} = {_format_toml(value)}\n" for key, value in layout_settings.items()),
        columns="\n".join(
            f"#   {_format_toml(name)}: {_describe_column(column)}" for name, column in columns.items()
        ),
        y=_format_toml(y),
        x=_format_toml(x),
        formula=_format_toml(" + ".join([next(iter(priors)), *terms])),
        parameters="\n".join(f"{name} = [{-bound:g}, {bound:g}]" for name, bound in priors.items()),
        over="{ " + ranges[0] + " }" if ranges else '"data"',
    )


def _get_relative_path(directory: Path, file: Path) -> Path:
    """Return `file` relative to `directory`, so that both can move, unless it is an absolute path outside it."""
    if file.is_absolute() and not file.is_relative_to(directory):
        return file
    return Path(os.path.relpath(file.resolve(), directory))


def _is_numeric(column: ColumnArray) -> bool:
    return column.dtype.kind == "f"


def _is_candidate_input(column: ColumnArray) -> bool:
    return bool(np.isfinite(column).all() and np.ptp(column) > 0)


def _compute_prior_bounds(
    columns: dict[str, ColumnArray], inputs: list[str], output: str
) -> dict[str, float]:
    """Return a wide bound on the intercept and on each slope, under names that no column has."""
    measured = columns[output][np.isfinite(columns[output])]
    slopes = [5 * (np.ptp(measured) or 1) / np.ptp(columns[name]) for name in inputs]
    max_slope_contribution = sum(
        slope * np.abs(columns[name]).max() for slope, name in zip(slopes, inputs, strict=True)
    )
    names = (
        name for name in [*"abcdfghk", *(f"p{k}" for k in range(len(columns) + 1))] if name not in columns
    )
    bounds = [2 * (np.abs(measured).max() or 1) + max_slope_contribution, *slopes]
    return {name: float(f"{bound:.2g}") for name, bound in zip(names, bounds, strict=False)}


def _quote_formula_name(name: str) -> str:
    return name if name.isidentifier() and name not in CONSTANTS else f"`{name}`"


def _describe_column(column: ColumnArray) -> str:
    if not _is_numeric(column):
        labels = list(dict.fromkeys(column.tolist()))
        return "text: " + ", ".join(map(_format_toml, labels[:4])) + (", ..." if len(labels) > 4 else "")
    missing_count = int(np.isnan(column).sum())
    if missing_count == len(column):
        return "empty"
    return f"{np.nanmin(column):g} to {np.nanmax(column):g}" + (
        f", {missing_count} empty" if missing_count else ""
    )


def _format_toml(value: Any) -> str:
    """JSON's strings and lists are TOML's too, once the one control character that it allows is escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
