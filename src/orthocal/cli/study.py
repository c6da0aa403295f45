"""A study with its files read: the arguments of `calibrate`."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import orthocal as oc
from orthocal.cli import schema
from orthocal.cli.distributions import is_distribution_text, parse_distribution
from orthocal.cli.models import build_model, load_function
from orthocal.cli.noise import build_noise_argument
from orthocal.cli.run_tables import find_run_files, read_runs
from orthocal.errors import InputError, suggest_name
from orthocal.fit import Fit
from orthocal.models.formula import CONSTANTS, Formula, list_formula_names
from orthocal.tables import Layout, MissingColumnError, Table, read_table
from orthocal.tables.units import validate_units
from orthocal.utilities.arrays import BoolArray, ColumnArray, FloatArray


class Study:
    """Validated `settings`, whose paths are relative to `directory`. Files are read when first needed."""

    def __init__(self, settings: schema.Study, directory: Path) -> None:
        self.settings = settings
        self.directory = directory
        self.notes: list[str] = []

    @property
    def output_directory(self) -> Path | None:
        """The output directory."""
        return self.directory / self.settings.out if self.settings.out else None

    @cached_property
    def priors(self) -> dict[str, Any]:
        return {
            name: parse_measure(prior, f"parameters.{name}")
            for name, prior in self.settings.parameters.items()
        }

    def _get_formula_names(self, known_names: Collection[str] = ()) -> list[str]:
        """Return the formulas' variable names that are not parameters."""
        formula = self.settings.model.formula or {}
        texts = [formula] if isinstance(formula, str) else formula.values()
        names = dict.fromkeys(name for text in texts for name in list_formula_names(text, known_names))
        return [name for name in names if name not in self.settings.parameters]

    @cached_property
    def inputs(self) -> list[str]:
        """The columns that the model receives, drivers included."""
        data = self.settings.data
        inputs = list(dict.fromkeys([*(self._infer_inputs() if data.x is None else data.x), *data.drivers]))
        for name in set(inputs) & {*data.y, *self.settings.parameters}:
            role = "an output" if name in data.y else "a parameter"
            raise InputError(f"{name!r} is both an input and {role}. It can be only one of them.")
        return inputs

    def _infer_inputs(self) -> list[str]:
        """Return the formulas' variables, or else the table's only other column."""
        data = self.settings.data
        if self.settings.model.formula is not None:
            return self._get_formula_names()
        used_columns = [*data.y, *data.drivers, *self._noise_columns, *filter(None, [data.measured])]
        headings = read_table(self._file, outputs=used_columns, censorable=data.y, layout=self._layout).unread
        if len(headings) > 1:
            raise InputError(
                f"`data.x` (--x) is missing. Name the inputs among {', '.join(map(repr, headings[:20]))}, "
                "or set x = [] in a study if there are none."
            )
        return headings

    @property
    def _file(self) -> Path:
        if self.settings.data.file is None:
            raise InputError("`data.file` is missing. Name the table of measurements.")
        return self.directory / self.settings.data.file

    @property
    def _layout(self) -> Layout:
        data = self.settings.data
        return Layout(data.sheet, data.decimal, data.encoding, data.text)

    @cached_property
    def _noise_columns(self) -> list[str]:
        noise = self.settings.data.noise_sd
        texts = [
            text for text in (noise.values() if isinstance(noise, dict) else [noise]) if isinstance(text, str)
        ]
        return [
            name
            for text in texts
            if text != "relative" and not is_distribution_text(text)
            for name in list_formula_names(_convert_to_formula(text))
        ]

    @cached_property
    def table(self) -> Table:
        data = self.settings.data
        auxiliary_names = [
            name for name in (*self._noise_columns, data.measured) if name and name not in self.inputs
        ]
        shadowed_constants = set(self._get_formula_names(CONSTANTS)) & set(CONSTANTS) - set(self.inputs)
        try:
            table = read_table(
                self._file, self.inputs, [*data.y, *auxiliary_names], censorable=data.y, layout=self._layout
            )
        except MissingColumnError as error:
            if data.x is None and error.column in self._get_formula_names():
                raise InputError(
                    f"{error} The formula uses {error.column!r}, so it must be a column or else a parameter "
                    f"({', '.join(self.settings.parameters)})."
                ) from None
            raise
        for name in shadowed_constants & {*table.unread, *table.columns}:
            raise InputError(
                f"{name!r} in the formula could be the constant or the column of that name. Write `{name}` in "
                f"backticks for the column, or {'exp(1)' if name == 'e' else 'acos(-1)'} for the constant."
            )
        self.notes += table.notes
        return table

    @property
    def x(self) -> Any:
        """The inputs, as a Series if a function has a single input, and otherwise as a mapping."""
        columns = {name: self.table.columns[name] for name in self.inputs}
        if len(columns) == 1 and self.settings.model.function:
            from pandas import Series

            return Series(columns[self.inputs[0]], name=self.inputs[0])
        return columns or None

    @cached_property
    def y(self) -> dict[str, FloatArray]:
        data, columns = self.settings.data, self.table.columns
        if data.measured is None:
            return {name: columns[name] for name in data.y}
        flags = columns[data.measured]
        self._reject_rows(
            ~np.isin(flags, (0, 1)), f"column {data.measured!r} must be 1 (measured) or 0 (not)."
        )
        return {name: np.where(flags == 1, columns[name], np.nan) for name in data.y}

    def _format_censored_rows(self, name: str) -> ColumnArray:
        """Return the output `name` with each censored row as text, such as "<0.05"."""
        values, signs = self.y[name], self.table.censoring_signs.get(name)
        if signs is None:
            return values
        cells = values.astype(object)
        for row in np.flatnonzero((signs != 0) & ~np.isnan(values)):
            cells[row] = f"{'<' if signs[row] < 0 else '>'}{cells[row]!r}"
        return cells

    def _reject_rows(self, is_invalid: BoolArray, message: str) -> None:
        if is_invalid.any():
            raise InputError(f"{self._file}, row {self.table.rows[is_invalid.argmax()]}, {message}")

    def _read_noise_sd(self, noise: float | str | dict[str, float | str] | None, outputs: list[str]) -> Any:
        if isinstance(noise, dict):
            for name in noise.keys() - set(outputs):
                raise InputError(
                    f"`data.noise_sd` names {name!r}, not an output. {suggest_name(name, outputs)}"
                )
            return {name: self._read_noise_sd(setting, [name]) for name, setting in noise.items()}
        if not isinstance(noise, str) or noise == "relative":
            return noise
        if is_distribution_text(noise):
            return parse_distribution(noise, "data.noise_sd")
        self._require_untransformed_outputs(noise, outputs)
        if noise in self.table.units:  # a column of standard deviations has the unit of its outputs
            for name in self.table.units.keys() & set(outputs):
                expected_units = {noise: self.table.units[name]}
                validate_units(self.table.units, str(self._file), expected_units, f"the output {name!r}")
        sds = Formula(_convert_to_formula(noise), list(self.table.columns), [])(self.table.columns)
        measured = np.any([~np.isnan(self.y[name]) for name in outputs], axis=0)
        self._reject_rows(measured & ~(sds > 0), f"noise sd {noise!r} must be a number above 0.")
        return np.where(measured, sds, 1.0)  # rows that were not measured need none

    def _require_untransformed_outputs(self, noise_column: str, outputs: list[str]) -> None:
        """Raise `InputError` if `noise_column` has a unit, and so is not on the scale of a transformed output."""
        setting, unit = self.settings.data.transform, self.table.units.get(noise_column)
        for name in outputs:
            transform = setting.get(name) if isinstance(setting, dict) else setting
            if unit and transform not in (None, "none"):
                raise InputError(
                    f"The column {noise_column!r} is in {unit!r}, but with transform = {transform!r}, "
                    f"`data.noise_sd` is the sd of {transform}({name}). Convert it, or leave transform out."
                )

    def _read_loss_measure(self) -> Any:
        loss = self.settings.loss
        if loss.points is not None:
            return self._read_loss_points(self.directory / loss.points, loss.point_weights)
        if isinstance(loss.over, dict):
            return {name: parse_measure(measure, f"loss.over.{name}") for name, measure in loss.over.items()}
        return loss.over if loss.over in (None, "data") else parse_measure(loss.over, "loss.over")

    def _read_loss_points(self, path: Path, weights: str | None) -> Any:
        layout = replace(self._layout, sheet=None)
        table = read_table(path, [*self.inputs, *filter(None, [weights])], layout=layout)
        validate_units(table.units, str(path), self.table.units, str(self._file))
        self.notes += table.notes
        nodes = {name: table.columns[name] for name in self.inputs}
        return oc.Points(nodes, table.columns[weights] if weights else None)

    def load_runs(self) -> Any:
        """Return the finished runs that the study names, or None if there are none yet."""
        files = find_run_files(self.settings.model.runs or self.settings.budget.start or [], self.directory)
        if not files:
            return None
        units = self.table.units if self.settings.data.file else {}
        return read_runs(
            files,
            self.settings,
            inputs=self.inputs,
            measured_units=units,
            directory=self.directory,
            notes=self.notes,
        )

    def attach_units(self, fit: Fit) -> Fit:
        """Store the units of the input columns in `fit.record`, for `predict` to verify, and return `fit`."""
        units = {name: unit for name, unit in self.table.units.items() if name in self.inputs}
        fit.record = replace(fit.record, input_space=replace(fit.record.input_space, units=units))
        return fit

    def load_model(self) -> Any:
        """Return the `model` argument of `calibrate`."""
        if self.settings.model.runs is None:
            return build_model(self.settings.model, self.directory)
        if (runs := self.load_runs()) is None:
            raise InputError(
                f"No file matches `model.runs` ({', '.join(self.settings.model.runs)}). "
                "`orthocal design` writes the first runs to make."
            )
        return runs

    def _build_budget(self, runs: int) -> Any:
        from orthocal.execution.runner import DEFAULT_JOURNAL

        budget = self.settings.budget
        journal = budget.journal is not False and self.directory / (budget.journal or DEFAULT_JOURNAL)
        return oc.Budget(
            runs,
            batch=budget.batch,
            journal=journal,
            start=self.load_runs(),
            workers=budget.workers,
            timeout=budget.timeout,
            version=self.settings.model.version,
        )

    def build_shared_arguments(self) -> dict[str, Any]:
        """Return the arguments that `calibrate` and `design` share."""
        settings = self.settings
        return {
            "x": self.x,
            "y": {name: self._format_censored_rows(name) for name in self.y},
            "bias": oc.Bias(
                settings.bias.kind, **settings.bias.model_dump(exclude={"kind"}, exclude_none=True)
            ),
            "loss": oc.Loss(
                self._read_loss_measure(),
                **settings.loss.model_dump(exclude={"over", "points", "point_weights"}),
            ),
            "noise_sd": self._read_noise_sd(settings.data.noise_sd, settings.data.y),
            "noise": build_noise_argument(settings.data.noise, settings.data.y),
            "transform": settings.data.transform,
            "drivers": settings.data.drivers or None,
            "seed": settings.seed,
        }

    def build_arguments(self) -> dict[str, Any]:
        """Return the arguments of `calibrate`, except `executor`."""
        settings = self.settings
        optional = {
            "ess": settings.ess,
            "jacobian": load_function(settings.model.jacobian, self.directory)
            if settings.model.jacobian
            else None,
            "budget": self._build_budget(settings.budget.runs) if settings.budget.runs else None,
        }
        given = {name: value for name, value in optional.items() if value is not None}
        return {"params": self.priors, **self.build_shared_arguments(), "model": self.load_model(), **given}

    @contextmanager
    def open_executor(self) -> Iterator[Any]:
        """Yield a client of the study's Dask scheduler, or None to use the local cores."""
        address = self.settings.budget.scheduler
        if address is None:
            yield None
            return
        try:
            from distributed import Client
        except ImportError:
            raise InputError("A scheduler needs Dask: pip install 'orthocal[cluster]'.") from None
        try:
            client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address} ({error}). Check `budget.scheduler`."
            ) from None
        with client:
            yield client


def parse_measure(setting: Any, key: str) -> Any:
    """Convert the bounds, distribution, levels or number at `key` to the form that `calibrate` takes."""
    if isinstance(setting, str):
        return parse_distribution(setting, key)
    if isinstance(setting, dict):
        return oc.Levels(setting.get("levels", []))
    return tuple(setting) if isinstance(setting, list) else setting


def _convert_to_formula(noise: str) -> str:
    """Return `noise` as a formula: a quoted column name, unless it multiplies or calls a function."""
    return noise if re.search(r"[*^`]|^\w+\(.*\)$", noise) else f"`{noise}`"
