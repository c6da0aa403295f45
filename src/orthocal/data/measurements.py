"""The measurements: outputs, their noise models, missing values and replicates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from orthocal.data.containers import convert_labelled_series, get_unit_attribute, require_aligned
from orthocal.data.detection_limits import apply_detection_limits, build_censoring, read_censored_column
from orthocal.data.inputs import (
    InputSpace,
    convert_to_floats,
    get_indexed_columns,
    get_named_columns,
    read_inputs,
)
from orthocal.data.noise_prior import is_distribution
from orthocal.data.output_transform import OutputTransform
from orthocal.errors import InputError, suggest_name
from orthocal.noise.base import NoiseModel
from orthocal.noise.censoring import Censoring
from orthocal.noise.covariance import DiagonalCovariance, NoiseCovariance
from orthocal.noise.gaussian import InferredNoise, KnownNoise, RelativeNoise
from orthocal.utilities.arrays import FloatArray, IntArray, find_unique_rows


@dataclass(frozen=True)
class Output:
    """One measured quantity. `values` and `noise` are on the scale of `transform`."""

    name: str
    values: (
        FloatArray  # one for each row of x; NaN where not measured, and a pseudo-observation where censored
    )
    noise: NoiseModel
    transform: OutputTransform = OutputTransform.NONE
    untransformed_values: FloatArray | None = None  # stored if `values` are transformed or censored

    @property
    def user_values(self) -> FloatArray:
        """The measurements as the user gave them, with its limit in each censored row."""
        return self.values if self.untransformed_values is None else self.untransformed_values

    @property
    def transformed_name(self) -> str:
        """The name of the quantity in `values`, such as "log(y)"."""
        return self.transform.format_name(self.name)

    def compute_inverse_slopes(self) -> FloatArray:
        """Return, for each row, the change in the user's units per unit change in `values`.

        At a zero under a square root the derivative vanishes, which would make a density in the user's units
        infinite. The secant to the smallest positive measurement replaces it.
        """
        values = self.transform.apply_to(self.user_values) if self.noise.censoring else self.values
        slopes = self.transform.compute_inverse_slope(values)
        is_positive = slopes > 0
        return np.where(slopes == 0, slopes[is_positive].min() / 2 if is_positive.any() else 1.0, slopes)

    @property
    def measured_rows(self) -> IntArray:
        """The rows that were measured."""
        return np.flatnonzero(~np.isnan(self.values))

    @property
    def censored_rows(self) -> IntArray:
        """The measured rows that are beyond a detection limit."""
        return self.noise.censoring.row_indices if self.noise.censoring else np.arange(0)

    @property
    def censoring_signs(self) -> FloatArray:
        """For each row, −1 if it is below a detection limit, 1 if it is above one, and otherwise 0."""
        signs = np.zeros(len(self.values))
        if self.noise.censoring:
            signs[self.censored_rows] = self.noise.censoring.signs
        return signs

    @property
    def uncensored_rows(self) -> IntArray:
        """The measured rows that have a value."""
        return np.setdiff1d(self.measured_rows, self.censored_rows, assume_unique=True)

    @property
    def inlier_values(self) -> FloatArray:
        """The measurements that are not down-weighted, which set the output's scale."""
        values = self.values.copy()
        if self.noise.censoring:
            values[self.censored_rows] = self.noise.censoring.limits
        values[self.noise.outliers.row_indices] = np.nan
        return values[~np.isnan(values)]


@dataclass(frozen=True)
class Replicates:
    """Sufficient statistics of one output: a weighted mean per distinct input, and the within-input sum of squares.

    Means are not sufficient for autocorrelated noise. Each row then has its own entry, in the order of the series.
    """

    point_indices: IntArray  # into `Measurements.points`
    mean: FloatArray
    covariance: NoiseCovariance  # of the means' noise, relative to the variance of a typical measurement
    counts: IntArray
    sum_of_squares: float

    @property
    def precision(self) -> FloatArray:
        """One over each mean's relative noise variance."""
        return self.covariance.precision


@dataclass(frozen=True)
class Measurements:
    """The encoded inputs `x`, (rows, inputs), and the measured outputs."""

    input_space: InputSpace
    x: FloatArray
    outputs: tuple[Output, ...]

    @cached_property
    def _unique_points(self) -> tuple[FloatArray, IntArray]:
        return (self.x, np.arange(len(self.x))) if self.input_space.drivers else find_unique_rows(self.x)

    @property
    def points(self) -> FloatArray:
        """The model's evaluation points: the sorted distinct inputs, or with drivers every row in order."""
        return self._unique_points[0]

    @property
    def row_point_indices(self) -> IntArray:
        """Each row's index in `points`."""
        return self._unique_points[1]

    @property
    def is_reordered(self) -> bool:
        """Whether `points` differs from the rows of x, by sorting or by merging repeats."""
        return bool(self.input_space.names) and not np.array_equal(self.points, self.x)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs' names, in order."""
        return tuple(output.name for output in self.outputs)

    @property
    def transforms(self) -> dict[str, OutputTransform]:
        """The transform of each output that has one, by name."""
        return {output.name: output.transform for output in self.outputs if not output.transform.is_identity}

    @property
    def has_censored_rows(self) -> bool:
        """Whether any output has a row beyond a detection limit."""
        return any(output.noise.censoring for output in self.outputs)

    @property
    def points_by_output(self) -> list[FloatArray]:
        """Each output's distinct measured inputs."""
        return [self.points[replicates.point_indices] for replicates in self.replicates]

    @cached_property
    def replicates(self) -> tuple[Replicates, ...]:
        """The sufficient statistics of each output."""
        return tuple(_aggregate_replicates(output, self.row_point_indices) for output in self.outputs)

    def replace_outputs(self, outputs: Sequence[Output]) -> Measurements:
        """Return the same inputs with other `outputs`, without sorting the inputs again."""
        measurements = Measurements(self.input_space, self.x, tuple(outputs))
        vars(measurements)["_unique_points"] = self._unique_points
        return measurements


def read_measurements(
    x: Any,
    y: Any,
    noise_sd: Any = None,
    drivers: str | Sequence[str] | None = None,
    transform: Any = None,
    noise: Any = None,
) -> Measurements:
    """Validate and encode the arguments of `calibrate` that have these names. `noise` gives only the limits."""
    space, matrix = read_inputs(x, drivers)
    columns, signs = _read_output_columns(y)
    row_count = len(matrix) if space.names else max(map(len, columns.values()))
    for name, values in columns.items():
        if not space.names:
            columns[name] = np.pad(values, (0, row_count - len(values)), constant_values=np.nan)
            signs[name] = np.pad(signs[name], (0, row_count - len(values)))
        elif len(values) != row_count:
            raise InputError(
                f"x has {row_count} rows but {_format_output_name(name, columns)} has {len(values)}. "
                "Give one value for each row of x, with NaN where nothing was measured."
            )
    noise_settings = parse_per_output(noise_sd, list(columns), "noise_sd")
    transforms = _parse_transforms(transform, list(columns))
    _require_consistent_metadata(x, y, noise_settings, transforms)
    forms = (
        parse_per_output(noise, list(columns), "noise")
        if isinstance(noise, Mapping)
        else dict.fromkeys(columns, noise)
    )
    outputs = []
    for name in columns:
        argument_name = _format_output_name(name, columns)
        values, row_signs = apply_detection_limits(columns[name], signs[name], forms[name])
        censoring = build_censoring(values, row_signs, transforms[name], argument_name)
        output = _transform_output(
            _build_output(name, values, argument_name), transforms[name], argument_name
        )
        output = _attach_noise(output, noise_settings[name], argument_name)
        outputs.append(_attach_censoring(output, censoring, argument_name))
    return Measurements(space, matrix if space.names else np.empty((row_count, 0)), tuple(outputs))


def _parse_transforms(transform: Any, names: Sequence[str]) -> dict[str, OutputTransform]:
    is_by_output = isinstance(transform, Mapping)
    settings = (
        parse_per_output(transform, names, "transform") if is_by_output else dict.fromkeys(names, transform)
    )
    for setting in settings.values():
        if setting is not None and not (isinstance(setting, str) and setting in OutputTransform):
            raise InputError(
                f"transform is {setting!r}. Give 'log', 'sqrt', 'none', or a mapping of these by output."
            )
    return {name: OutputTransform(setting or "none") for name, setting in settings.items()}


def _require_consistent_metadata(
    x: Any, y: Any, noise_settings: Mapping[str, Any], transforms: Mapping[str, OutputTransform]
) -> None:
    """Raise `InputError` if row indices or unit attributes contradict each other."""
    inputs, outputs = get_indexed_columns(x, "x"), get_indexed_columns(y, "y")
    # Without inputs, the outputs are independent samples and need no common index.
    if x is not None:
        require_aligned(inputs | outputs)
    for (argument_name, values), (name, noise_sd) in zip(
        outputs.items(), noise_settings.items(), strict=True
    ):
        require_aligned(inputs | {argument_name: values, "noise_sd": noise_sd})
        unit, noise_unit = get_unit_attribute(values), get_unit_attribute(noise_sd)
        if noise_unit and not transforms[name].is_identity:
            raise InputError(
                f"noise_sd is in {noise_unit!r}, but with transform='{transforms[name]}' it is the sd of "
                f"{transforms[name].format_name(name)}. Convert it to that scale, or leave transform out."
            )
        if unit and noise_unit and unit != noise_unit:
            raise InputError(
                f"noise_sd is in {noise_unit!r}, but {argument_name} is in {unit!r}. Convert it."
            )


def parse_per_output(setting: Any, names: Sequence[str], argument: str) -> dict[str, Any]:
    """Return a value for each output in `names`, from a common `setting` or a mapping (None where omitted)."""
    by_label = convert_labelled_series(setting)
    # Other text labels are the names of rows.
    is_by_output = isinstance(by_label, dict) and not by_label.keys().isdisjoint(names)
    settings = get_named_columns(by_label if is_by_output else setting, argument)
    if settings is None:
        return dict.fromkeys(names, setting)
    for name in settings:
        if name not in names:
            raise InputError(
                f"{argument} names {name!r}, which is not an output. {suggest_name(name, names)}"
            )
    return {name: settings.get(name) for name in names}


def require_enough_rows(measurements: Measurements, parameter_count: int) -> None:
    """Raise `InputError` if there are too few measurements to estimate the parameters and the noise."""
    counts = {output.name: len(output.uncensored_rows) for output in measurements.outputs}
    inferred_noise_outputs = [output.name for output in measurements.outputs if output.noise.known_sd is None]
    required_count = parameter_count + 2 * len(inferred_noise_outputs)
    noun = "uncensored measurement(s)" if measurements.has_censored_rows else "measurement(s)"
    if sum(counts.values()) < required_count:
        raise InputError(
            f"Too few rows: y has {sum(counts.values())} {noun}, and {parameter_count} parameter(s)"
            f"{' with unknown noise' if inferred_noise_outputs else ''} need at least {required_count}. "
            f"Measure more{', give noise_sd' if inferred_noise_outputs else ''}, or hold a parameter fixed."
        )
    for name in inferred_noise_outputs:
        if counts[name] < 3:
            raise InputError(
                f"Too few rows: output {name!r} has {counts[name]} {noun}, and inferring its noise "
                f"needs 3. Give it, as in noise_sd={{{name!r}: 0.1}}."
            )


def _read_output_columns(y: Any) -> tuple[dict[str, FloatArray], dict[str, FloatArray]]:
    """Return the values of each output, and the signs of its censored rows."""
    columns = get_named_columns(y, "y")
    if columns is None:
        name = getattr(y, "name", None)
        if getattr(y, "ndim", 1) == 2 and y.shape[1] > 1:
            raise InputError(
                f"y has shape {y.shape}. For several outputs, give a mapping from name to column."
            )
        columns = {name if isinstance(name, str) else "y": y}
    if not columns:
        raise InputError("y has no columns. Give at least one measured output.")
    pairs = {
        name: read_censored_column(values, _format_output_name(name, columns))
        for name, values in columns.items()
    }
    return {name: pair[0] for name, pair in pairs.items()}, {name: pair[1] for name, pair in pairs.items()}


def _format_output_name(name: str, columns: Mapping[str, Any]) -> str:
    return "y" if list(columns) == ["y"] else f"y column {name!r}"


def _build_output(name: str, values: FloatArray, argument_name: str) -> Output:
    infinite_rows = np.flatnonzero(np.isinf(values))
    if infinite_rows.size:
        raise InputError(
            f"{argument_name} row {infinite_rows[0]} is infinite. Correct it, or use NaN for 'not measured'."
        )
    if np.isnan(values).all():
        raise InputError(
            f"Too few rows: {argument_name} has no measurements. Give some, or leave this output out."
        )
    return Output(name, values, InferredNoise(np.ones(len(values))))


def _transform_output(output: Output, transform: OutputTransform, argument_name: str) -> Output:
    if transform.is_identity:
        return output
    values = transform.apply_to(output.values)
    invalid_rows = np.flatnonzero(~np.isfinite(values) & ~np.isnan(output.values))
    if invalid_rows.size:
        row = invalid_rows[0]
        alternative = (
            "use transform='sqrt', which accepts zero"
            if np.nanmin(output.values) == 0
            else "leave transform out"
        )
        raise InputError(
            f"{argument_name} row {row} is {output.values[row]:g}, but transform='{transform}' needs "
            f"{transform.domain_description} measurements (invalid rows: {invalid_rows.size:,}). "
            f"Correct it, mark it as not measured (NaN, or an empty cell), or {alternative}."
        )
    return replace(output, values=values, transform=transform, untransformed_values=output.values)


def _attach_noise(output: Output, noise_sd: Any, argument_name: str) -> Output:
    values = output.values
    # A distribution is the prior of an inferred sd, which `build_problem` reads.
    if noise_sd is None or is_distribution(noise_sd):
        return output
    if callable(noise_sd):
        raise InputError(
            "noise_sd is a function. Give None to infer it, a number, one number for each row, 'relative', "
            "or a SciPy distribution as its prior."
        )
    if not isinstance(noise_sd, str):
        return _attach_known_noise(output, convert_to_floats(noise_sd, "noise_sd"))
    if noise_sd != "relative":
        raise InputError(
            f"noise_sd is {noise_sd!r}. Give None, a number, one number for each row, or 'relative'."
        )
    if not output.transform.is_identity:
        raise InputError(
            f"noise_sd='relative' contradicts transform='{output.transform}' for {argument_name}: the transform "
            "already makes the noise grow with the signal. Leave one out."
        )
    if not np.nan_to_num(values).any():
        raise InputError(
            f"noise_sd='relative' needs a signal, but {argument_name} is all zero. Leave noise_sd out."
        )
    return replace(output, noise=RelativeNoise.from_signal(values, values))


def _attach_censoring(output: Output, censoring: Censoring | None, argument_name: str) -> Output:
    if censoring is None:
        return output
    if output.noise.depends_on_signal:
        raise InputError(
            f"noise_sd='relative' is not supported with the censored rows of {argument_name}. "
            "Use transform='log' instead, or leave noise_sd out."
        )
    noise = replace(output.noise, censoring=censoring)
    return replace(output, noise=noise, untransformed_values=output.user_values)


def _attach_known_noise(output: Output, sds: FloatArray) -> Output:
    row_count, rows = len(output.values), output.measured_rows
    if len(sds) not in (1, row_count):
        raise InputError(
            f"noise_sd has {len(sds)} values for {row_count} rows. Give one number, or one for each row."
        )
    argument_name = "noise_sd" if len(sds) == 1 else "noise_sd row {}"
    sds = np.broadcast_to(sds, row_count)
    invalid_rows = rows[~(np.isfinite(sds[rows]) & (sds[rows] > 0))]
    if invalid_rows.size:
        raise InputError(
            f"{argument_name.format(invalid_rows[0])} is {sds[invalid_rows[0]]}. "
            "Give a positive standard deviation, or leave noise_sd "
            "out to infer it, which also suits data without noise."
        )
    return replace(output, noise=KnownNoise.from_row_sds(output.values, sds))


def _aggregate_replicates(output: Output, row_point_indices: IntArray) -> Replicates:
    rows = output.noise.sort_rows(output.measured_rows)
    if output.noise.autocorrelation:
        covariance, counts = output.noise.build_covariance(rows), np.ones(len(rows), dtype=np.intp)
        return Replicates(row_point_indices[rows], output.values[rows], covariance, counts, 0.0)
    point_indices, group_indices, counts = np.unique(
        row_point_indices[rows], return_inverse=True, return_counts=True
    )
    values, weights = output.values[rows], output.noise.compute_precision(rows)
    precision = np.bincount(group_indices, weights)
    mean = np.bincount(group_indices, weights * values) / precision
    return Replicates(
        point_indices,
        mean,
        DiagonalCovariance(precision),
        counts,
        float(weights @ (values - mean[group_indices]) ** 2),
    )
