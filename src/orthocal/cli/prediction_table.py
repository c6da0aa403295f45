"""The inputs and the table of `orthocal predict`."""

import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from orthocal.cli.console import print_to_stderr
from orthocal.cli.flags import parse_assignments
from orthocal.data.inputs import InputSpace
from orthocal.errors import InputError, suggest_name
from orthocal.fit import Fit
from orthocal.results.prediction import MAX_POINT_COUNT
from orthocal.tables import Layout, read_table
from orthocal.tables.units import validate_units
from orthocal.utilities.arrays import ColumnArray


def read_prediction_inputs(
    space: InputSpace, table: Path | None, at: list[str], layout: Layout
) -> dict[str, ColumnArray] | None:
    """Return the input columns to predict at, or None for the measured rows.

    Args:
        space: the fit's inputs.
        table: a file of inputs.
        at: the values of --at.
        layout: the settings for reading `table`.
    """
    if table and at:
        raise InputError("Give either a table of inputs or --at, not both.")
    if (table or at) and not space.names:
        raise InputError(
            "This fit has no inputs, so there is just one prediction. Give no table and no --at."
        )
    if table:
        names = [name for name in space.names if name != space.row_index]
        input_table = read_table(table, names, layout=replace(layout, text=list(space.labels)))
        validate_units(input_table.units, str(table), space.units, "the fitted measurements")
        print_to_stderr(*input_table.notes)
        return input_table.columns
    return _build_input_grid(space, parse_assignments(at, "--at", f"{space.names[0]}=1,2,5")) if at else None


def _build_input_grid(space: InputSpace, texts: dict[str, str]) -> dict[str, ColumnArray]:
    for name in texts.keys() - set(space.names):
        raise InputError(f"--at names {name!r}, which is not an input. {suggest_name(name, space.names)}")
    for name in set(space.names) - texts.keys():
        raise InputError(f"--at gives no values of {name!r}. Repeat it for each of {', '.join(space.names)}.")
    if space.drivers:
        raise InputError("A driven model needs its whole series in order. Give a table in place of --at.")
    axes = [_parse_at_values(name, texts[name], name in space.labels) for name in space.names]
    if math.prod(map(len, axes)) > MAX_POINT_COUNT:
        raise InputError(f"--at gives over {MAX_POINT_COUNT:,} combinations. Ask for fewer values.")
    return {
        name: grid.ravel() for name, grid in zip(space.names, np.meshgrid(*axes, indexing="ij"), strict=True)
    }


def _parse_at_values(name: str, text: str, is_text: bool) -> ColumnArray:
    if is_text:
        return np.array([label.strip() for label in text.split(",")])
    try:
        if ":" not in text:
            return np.array([float(value) for value in text.split(",")])
        low, high, count = text.split(":")
        if 0 < int(count) <= MAX_POINT_COUNT:
            # Rounded, so that a step of 0.1 gives 0.3 and not 0.30000000000000004.
            return np.array(
                [float(f"{value:.15g}") for value in np.linspace(float(low), float(high), int(count))]
            )
    except ValueError:
        pass
    raise InputError(
        f"--at gives {name} as {text!r}. Write numbers as 1,2.5,4 or a range as LOW:HIGH:COUNT, "
        f"with a count up to {MAX_POINT_COUNT:,}."
    )


def build_prediction_columns(
    fit: Fit, x: dict[str, ColumnArray] | None, *, what: str, level: float, draws: int | None
) -> dict[str, ColumnArray]:
    """Return the input columns, then each output's mean, sd and interval.

    Args:
        fit: the calibration to predict from.
        x: the input columns, or None for the measured rows.
        what: as for `Fit.predict`.
        level: the probability of the intervals.
        draws: the maximum number of draws, or None for the default.
    """
    record = fit.record
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # each band's note says the same, without a line of code
        predicted = fit.predict(x, what, draws=draws)
    bands = predicted if isinstance(predicted, dict) else {record.outputs[0].name: predicted}
    print_to_stderr(*dict.fromkeys(band.note for band in bands.values()))
    columns = dict(x or record.input_space.decode_columns(record.x))
    for name, band in bands.items():
        low, high = band.interval(level)
        for statistic, values in {"mean": band.mean, "sd": band.sd, "low": low, "high": high}.items():
            heading = f"{name}_{statistic}"
            while heading in columns:
                heading += "_"
            columns[heading] = values
    return columns
