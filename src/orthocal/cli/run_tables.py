"""Read the tables of finished simulator runs that a study names."""

import glob
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import orthocal as oc
from orthocal.cli import schema
from orthocal.errors import InputError, suggest_name
from orthocal.tables import Layout, Table, read_table
from orthocal.tables.cells import CellError, is_number, read_numbers
from orthocal.tables.units import validate_units
from orthocal.utilities.arrays import ColumnArray


def find_run_files(patterns: Sequence[str], directory: Path) -> list[Path]:
    """Return the distinct files that `patterns` name relative to `directory`. A pattern with * may match none."""
    paths = [
        directory / match
        for pattern in patterns
        for match in (sorted(glob.glob(pattern, root_dir=directory)) if "*" in pattern else [pattern])
    ]
    return list({path.resolve(): path for path in paths}.values())


def read_runs(
    paths: Sequence[Path],
    study: schema.Study,
    *,
    inputs: Sequence[str],
    measured_units: Mapping[str, str],
    directory: Path,
    notes: list[str],
) -> Any:
    """Return `oc.Runs` from tables with one row per run and input, or one row per curve.

    Args:
        paths: the run tables.
        study: the validated settings.
        inputs: the input names.
        measured_units: the units of the measurement file, by column name.
        directory: the base of the study's relative paths.
        notes: the list to which messages about the files are appended.
    """
    model, outputs = study.model, study.data.y
    if model.curves and (len(inputs), len(outputs)) != (1, 1):
        raise InputError("`model.curves` needs one input and one output. Give a row for each point instead.")
    free_names = [name for name, prior in study.parameters.items() if not isinstance(prior, int | float)]
    fixed_names = [name for name in study.parameters if name not in free_names]
    layout = Layout(decimal=study.data.decimal, encoding=study.data.encoding, text=study.data.text)
    required = [*([] if model.curves else inputs), *([model.key] if model.design else free_names)]
    tables = {
        path: read_table(
            path,
            required,
            [] if model.curves else outputs,
            optional=fixed_names,
            others=model.curves,
            layout=layout,
            by_program=True,
        )
        for path in paths
    }
    notes += [note for table in tables.values() for note in table.notes]
    scales = _get_output_scales(model.scale, outputs)
    # `model.scale` is the user's conversion, so a scaled output may have another unit than the measurements.
    _validate_run_units(
        tables, {name: unit for name, unit in measured_units.items() if scales.get(name, 1) == 1}
    )
    grid = _read_common_grid(tables, layout, notes) if model.curves else {}
    fixed_values = {
        name: study.parameters[name]
        for name in fixed_names
        if any(name in table.columns for table in tables.values())
    }
    columns = _concatenate_tables(list(tables.values()), [*required, *(grid or outputs)], fixed_values)
    if model.design:
        design_path = directory / model.design
        design = read_table(design_path, [model.key, *free_names], optional=fixed_names, layout=layout)
        notes += design.notes
        columns |= _join_design(design, columns[model.key], model.key, design_path)
        if model.key not in (*inputs, *study.parameters):
            del columns[model.key]
    if not model.curves:
        return oc.Runs(columns | {name: columns[name] * scales[name] for name in outputs})
    curves = np.column_stack([columns[heading] for heading in grid]) * scales[outputs[0]]
    thetas = {name: columns[name] for name in study.parameters if name in columns}
    return oc.Runs({inputs[0]: np.array(list(grid.values()))}, thetas, {outputs[0]: curves})


def _validate_run_units(tables: Mapping[Path, Table], measured_units: Mapping[str, str]) -> None:
    """Compare each table's units with the measurements', and with those of the first table that states one."""
    first_units: dict[str, tuple[str, Path]] = {}
    for path, table in tables.items():
        validate_units(table.units, str(path), measured_units, "the measurements")
        for name, unit in table.units.items():
            first_unit, first_path = first_units.setdefault(name, (unit, path))
            validate_units({name: unit}, str(path), {name: first_unit}, str(first_path))


def _concatenate_tables(
    tables: Sequence[Table], names: Sequence[str], fixed_values: dict[str, Any]
) -> dict[str, ColumnArray]:
    """Concatenate the columns `names`. A table that lacks a fixed parameter takes it from `fixed_values`."""
    completed_tables = [
        {name: np.full(len(table.rows), value) for name, value in fixed_values.items()} | table.columns
        for table in tables
    ]
    return {
        name: np.concatenate([columns[name] for columns in completed_tables])
        for name in [*names, *fixed_values]
    }


def _join_design(design: Table, keys: ColumnArray, key_name: str, path: Path) -> dict[str, ColumnArray]:
    """Return the row of `design` whose column `key_name` equals each of `keys`."""
    indices_by_key: dict[object, int] = {}
    for index, key in enumerate(design.columns[key_name].tolist()):
        if indices_by_key.setdefault(key, index) != index:
            raise InputError(
                f"{path}, row {design.rows[index]} repeats {key_name} {key}. Keep one row for each."
            )
    if missing_keys := [key for key in keys.tolist() if key not in indices_by_key]:
        raise InputError(f"{path} has no row for {key_name} {missing_keys[0]}, which has results. Add it.")
    row_indices = [indices_by_key[key] for key in keys.tolist()]
    return {name: column[row_indices] for name, column in design.columns.items()}


def _get_output_scales(scale: float | dict[str, float], outputs: Sequence[str]) -> dict[str, float]:
    if not isinstance(scale, dict):
        return dict.fromkeys(outputs, scale)
    for name in scale.keys() - set(outputs):
        raise InputError(
            f"`model.scale` names {name!r}, which is not an output. {suggest_name(name, outputs)}"
        )
    return dict.fromkeys(outputs, 1.0) | scale


def _read_common_grid(tables: Mapping[Path, Table], layout: Layout, notes: list[str]) -> dict[str, float]:
    grids = {path: _read_grid(table, path, layout, notes) for path, table in tables.items()}
    first_path = next(iter(grids))
    for path, grid in grids.items():
        if grid != grids[first_path]:
            raise InputError(f"{path} has other headings than {first_path}. Put all the curves on one grid.")
    return grids[first_path]


def _read_grid(table: Table, path: Path, layout: Layout, notes: list[str]) -> dict[str, float]:
    """Return the input value of each numeric heading."""
    headings = [name for name in table.unread if is_number(name)]
    if not headings:
        raise InputError(f"{path} has no curves. Head each of their columns with its value of the input.")
    for name in headings:
        if name not in table.columns or table.columns[name].dtype.kind != "f":
            message = " ".join(note for note in table.notes if repr(name) in note)
            raise InputError(
                message or f"{path}, column {name!r} holds text. Leave a failed run's cells empty."
            )
    if other_names := [name for name in table.unread if not is_number(name)]:
        notes.append(
            f"{path}: left out, as they are no values of the input: {', '.join(map(repr, other_names[:9]))}."
        )
    try:
        values = read_numbers({"": headings}, layout.decimal)[""]
    except CellError as error:
        raise InputError(f"{path}, the header {error.problem}") from None
    return dict(zip(headings, values.tolist(), strict=True))
