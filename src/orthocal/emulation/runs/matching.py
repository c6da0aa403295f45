"""Matching a problem to the runs that emulate its model."""

import numpy as np

from orthocal.emulation.axes import Columns
from orthocal.emulation.runs.specification import Runs
from orthocal.emulation.runs.table import RunTable, concatenate_columns, find_unique_column_rows, select_rows
from orthocal.errors import InputError
from orthocal.loss.measure import Measure
from orthocal.problem import Problem
from orthocal.utilities.arrays import FloatArray, find_unique_rows


def require_emulable(problem: Problem) -> None:
    """Raise `InputError` if `problem` cannot be calibrated through an emulator."""
    if problem.loss.is_expected and problem.loss.order:
        raise InputError("The expected loss is defined for L² only. Use order=0, or expected=False.")
    columns = {*problem.measurements.input_space.names, *problem.measurements.output_names}
    if clashes := sorted(columns.intersection(problem.parameter_space.argument_names)):
        raise InputError(f"{clashes[0]!r} names both a parameter and a column of the data. Rename one.")


def match_runs(runs: Runs, problem: Problem) -> RunTable:
    """Return the user's `runs` under the names of `problem`, and on the scale of its measurements."""
    measurements, priors = problem.measurements, problem.parameter_space
    inputs = measurements.input_space.decode_columns(measurements.points)
    table = runs.match_names(inputs, priors.names, priors.fixed, measurements.output_names)
    transformed = table.apply_transforms(measurements.transforms)
    for name, transform in measurements.transforms.items():
        if np.isnan(transformed.outputs[name]).all() and not np.isnan(table.outputs[name]).all():
            raise InputError(
                f"No run has a {transform.domain_description} value of {name!r}, as transform='{transform}' "
                "requires. Correct the runs, or leave transform out."
            )
    return transformed


def require_transformable_curves(table: RunTable, problem: Problem) -> None:
    """Raise `InputError` if no transformed curve has a value at some measured input.

    The emulator would interpolate across that input, and so hide that the model is outside the domain there.
    """
    measurements = problem.measurements
    for output, points in zip(measurements.outputs, measurements.points_by_output, strict=True):
        if output.transform.is_identity or not table.inputs:
            continue
        missing_inputs = select_rows(table.inputs, np.isnan(table.outputs[output.name]).all(axis=0))
        columns = concatenate_columns(measurements.input_space.decode_columns(points), missing_inputs)
        measured_groups, missing_groups = np.split(find_unique_column_rows(columns)[1], [len(points)])
        if (indices := np.flatnonzero(np.isin(measured_groups, missing_groups))).size:
            location = ", ".join(f"{name}={column[indices[0]]}" for name, column in columns.items())
            raise InputError(
                f"No run has a {output.transform.domain_description} value of {output.name!r} where {location}, "
                f"as transform='{output.transform}' requires. Mark that row as not measured, or leave transform out."
            )


def restrict_loss_to_grid(problem: Problem, grids: list[Columns]) -> Problem:
    """Return `problem` with its default loss measure replaced by the runs' grid. `grids` has one per output."""
    if not problem.has_default_measure:
        return problem
    first, *others = (_encode_grid(problem, grid) for grid in grids)
    if not len(first) or any(not np.array_equal(first, other) for other in others):
        return problem.replace_measure(Measure("the measured rows"))
    space = problem.measurements.input_space
    ranges = [
        f"{name} from {column.min():.5g} to {column.max():.5g}"
        for name, column in zip(space.names, first.T, strict=True)
        if name not in space.labels
    ]
    description = f"the runs' grid of {len(first):,} points"
    if ranges:
        description += f" ({', '.join(ranges)})"
    return problem.replace_measure(
        Measure(description, explicit_nodes=(first, np.full(len(first), 1 / len(first))))
    )


def _encode_grid(problem: Problem, grid: Columns) -> FloatArray:
    """Encode `grid` without the levels that were never measured, which have no bias and so no loss term."""
    space = problem.measurements.input_space
    is_known = np.ones(len(grid[space.names[0]]), dtype=bool)
    for name, labels in space.labels.items():
        is_known &= np.isin(grid[name], labels)
    return find_unique_rows(space.encode_inputs(select_rows(grid, is_known)))[0]
