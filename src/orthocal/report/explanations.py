"""The sentences of a summary: what θ means, how wrong the model is, and what is unusual about this fit."""

from collections.abc import Iterator

import numpy as np

from orthocal.data.inputs import format_input_row
from orthocal.diagnostics.identifiability import Mode, Redundancy
from orthocal.diagnostics.residuals import BiasSize, compute_bias_size, compute_residuals
from orthocal.results.bound_values import format_parameter_value, snap_to_bounds
from orthocal.results.record import OutputRecord, Record
from orthocal.utilities.arrays import FloatArray
from orthocal.utilities.formatting import (
    format_count,
    format_fixed_values,
    format_list,
    format_magnitude,
    format_percent,
)

# Thresholds for what the summary mentions.
_MIN_LEAST_SQUARES_SHIFT = 0.5  # distance from the posterior median, in posterior sds
_MIN_REPORTED_CORRELATION = 0.99
_MAX_DESCRIBED_COUNT = 4  # longer lists of outputs or bounds are condensed


def describe_parameters(record: Record, redundancy: Redundancy, modes: list[Mode]) -> Iterator[str]:
    """Yield sentences on how the parameters are defined."""
    yield _describe_definition(record)
    if names := format_transformed_names(record):
        yield (
            f"The fit, the bias and the noise sd are on the scale of {names}. Predictions are in the units of the "
            "measurements."
        )
    if len(modes) == 1:
        yield from _describe_least_squares(record, redundancy)
    if len(record.outputs) > 1 and record.bias_kind.is_constrained:
        weights = ", ".join(f"{output.name} {output.loss_weight:.4g}" for output in record.outputs)
        yield f"The outputs' weights in that fit are {weights}. Other weights define other values."
    if record.fixed_values:
        yield f"Held fixed: {', '.join(format_fixed_values(record.fixed_values))}."


def format_transformed_names(record: Record) -> str:
    """Return the transformed outputs as a list such as "log(u) and sqrt(v)", or "" if there are none."""
    transforms = record.get_measurements().transforms
    names = [transform.format_name(name) for name, transform in transforms.items()]
    return format_list(names, 6) if names else ""


def _describe_definition(record: Record) -> str:
    is_single = len(record.parameter_names) == 1
    is_many = len(record.parameter_names) > 6
    names = (
        f"the {len(record.parameter_names)} parameters" if is_many else format_list(record.parameter_names)
    )
    if record.bias_kind.is_constrained:
        subject = names.replace("the ", "The ", 1) if is_many else names
        what = "value that brings" if is_single else "values that bring"
        return (
            f"{subject} {'is' if is_single else 'are'} the {record.loss_description}: the {what} the model closest to "
            f"reality there, {'not a physical constant' if is_single else 'not physical constants'}."
        )
    if record.bias_kind.has_process:
        return (
            f"With a free (Kennedy-O'Hagan) bias, nothing defines {names} as a best fit: the bias can make up for "
            "a change in the model, so the estimate rests on the bias's prior, and more data will not settle it."
        )
    return (
        f"With no bias, {names} {'is' if is_single else 'are'} the least-squares fit to the measured rows, weighed "
        "with the prior. The intervals take the model to be exact, and every misfit to be noise."
    )


def _describe_least_squares(record: Record, redundancy: Redundancy) -> Iterator[str]:
    theta = snap_to_bounds(record.transform, record.theta)
    fitted = snap_to_bounds(
        record.transform, np.array([parameter.least_squares for parameter in record.parameters])
    )
    identified = [index for index, name in enumerate(record.parameter_names) if name not in redundancy.names]
    sd = theta.std(axis=0)
    distances = np.abs(fitted - np.median(theta, axis=0))
    thresholds = np.maximum(
        _MIN_LEAST_SQUARES_SHIFT * sd, 1e-9 * record.transform.compute_derivative(np.abs(fitted))
    )
    if (distances > thresholds)[identified].any():
        values = ", ".join(
            f"{record.parameter_names[index]} = {format_parameter_value(record, index, fitted[index], sd[index])}"
            for index in identified
        )
        has_outliers = any(output.measured.noise.outliers.row_indices.size for output in record.outputs)
        rows = "without the outliers" if has_outliers else "at the measured rows"
        yield f"Plain least squares {rows} gives {values}."


def describe_bias(record: Record, redundancy: Redundancy) -> Iterator[str]:
    """Yield sentences on the size of the bias relative to the noise."""
    sizes = [(output, compute_bias_size(record, output)) for output in record.outputs]
    remaining_sizes = []
    if len(sizes) > _MAX_DESCRIBED_COUNT:
        sizes.sort(key=lambda pair: -pair[1].rms / pair[1].noise_sd)
        sizes, remaining_sizes = sizes[: _MAX_DESCRIBED_COUNT - 1], sizes[_MAX_DESCRIBED_COUNT - 1 :]
    for output, bias_size in sizes:
        yield (
            _describe_residuals(output, bias_size)
            if not record.bias_kind.has_process
            else _describe_bias_size(record, output, bias_size)
        )
    if remaining_sizes and record.bias_kind.has_process:
        ratio = remaining_sizes[0][1].rms / remaining_sizes[0][1].noise_sd
        yield (
            f"In the other {len(remaining_sizes)} outputs the bias is at most {format_magnitude(ratio)} "
            "times the noise."
        )
    if record.bias_kind.is_constrained:
        yield from _describe_bias_freedom(record, redundancy)


def _describe_residuals(output: OutputRecord, bias_size: BiasSize) -> str:
    outlier_rows = output.measured.noise.outliers.row_indices
    residuals = np.delete(
        output.measured.values - output.fitted_model, np.union1d(outlier_rows, output.measured.censored_rows)
    )
    rms = float(np.sqrt(np.nanmean(residuals**2)))
    name, exclusion = output.measured.transformed_name, " without the outliers" if outlier_rows.size else ""
    noise = output.measured.noise.describe_estimate(bias_size.noise_sd)
    return (
        f"The model misses {name} by {format_magnitude(rms)} (root mean square{exclusion}), all taken for "
        f"noise ({noise})."
    )


def _describe_bias_size(record: Record, output: OutputRecord, bias_size: BiasSize) -> str:
    name, noise = (
        output.measured.transformed_name,
        output.measured.noise.describe_estimate(bias_size.noise_sd),
    )
    if not bias_size.is_detected:
        exact = ": these data cannot tell the model from an exact one" if len(record.outputs) == 1 else ""
        return f"No bias shows above the noise ({noise}) in {name}{exact}."
    ratio = format_magnitude(bias_size.rms / bias_size.noise_sd)
    noise_comparison = (
        "" if compute_residuals(output).is_noise_free else f", {ratio} times the noise ({noise})"
    )
    largest_error = (
        f"{format_magnitude(abs(bias_size.largest))} too {'low' if bias_size.largest > 0 else 'high'}"
    )
    if not record.input_space.names:
        return f"The model is {largest_error} in {name}{noise_comparison}."
    return (
        f"The model's bias in {name} is {format_magnitude(bias_size.rms)} (root mean square at "
        f"the measurements){noise_comparison}. "
        f"At worst the model is {largest_error} at {format_input_row(record.input_space, record.x, bias_size.row)}."
    )


def _describe_bias_freedom(record: Record, redundancy: Redundancy) -> Iterator[str]:
    value_count = sum(len(replicates.point_indices) for replicates in record.get_measurements().replicates)
    degrees_of_freedom = value_count - redundancy.rank
    if degrees_of_freedom > max(2, redundancy.rank // 2):
        return
    constraints = (
        f"{format_count(redundancy.rank, 'constraint')} on "
        f"{format_count(value_count, 'distinct measured value')}"
    )
    leave = "leaves" if redundancy.rank == 1 else "leave"
    if degrees_of_freedom > 0:
        yield (
            f"There is little room for a bias: {constraints} {leave} it "
            f"{format_count(degrees_of_freedom, 'direction')}. The "
            "parameters absorb every other error of the model, so a close fit is no evidence that it is right."
        )
    else:
        yield (
            f"There is no room for a bias: {constraints} {leave} it no direction. The parameters absorb every "
            "error of the model, so these data cannot show whether it is right."
        )


def describe_caveats(record: Record, redundancy: Redundancy, modes: list[Mode]) -> Iterator[str]:
    """Yield sentences on bounds, identifiability, modes, the data and model failures."""
    yield from _describe_bounds(record)
    yield from _describe_redundancy(redundancy)
    yield from (
        _describe_modes(record, modes) if len(modes) > 1 else _describe_correlations(record, redundancy)
    )
    yield from _describe_data(record)
    failures = record.numerics.failures
    if failures.failure_count:
        example = f" For example, {failures.example_message.rstrip('.')}." if failures.example_message else ""
        yield (
            f"The model failed or returned NaN for {failures.failure_count:,} of the "
            f"{failures.evaluation_count:,} parameter values "
            f"tried ({format_percent(failures.failure_count / failures.evaluation_count)}), and those were "
            f"ruled out.{example}"
        )


def _describe_bounds(record: Record) -> Iterator[str]:
    active_bounds = [
        (
            parameter,
            ("lower", "upper")[side],
            record.transform.support[side, index],
            format_percent(min(probability, 0.999)),
        )
        for index, parameter in enumerate(record.parameters)
        for side, probability in enumerate(parameter.bound_probabilities)
        if probability >= 0.005
    ]
    interpretation = "that is the chance that the model would fit better past it."
    if len(active_bounds) >= _MAX_DESCRIBED_COUNT:
        listing = ", ".join(
            f"{parameter.name} {probability} ({side})" for parameter, side, _, probability in active_bounds
        )
        yield f"The probability of being on a bound is {listing}: {interpretation}"
        return
    for parameter, side, bound, probability in active_bounds:
        value = format_parameter_value(record, record.parameter_names.index(parameter.name), bound, 0)
        yield f"{parameter.name} is on its {side} bound, {value}, with probability {probability}: {interpretation}"


def _describe_redundancy(redundancy: Redundancy) -> Iterator[str]:
    if redundancy.without_effect:
        has, its = ("has", "its") if len(redundancy.without_effect) == 1 else ("have", "their")
        yield (
            f"{format_list(redundancy.without_effect)} {has} no effect on the model near the best fit, so the table "
            f"shows {its} prior, excluding any values that fit worse."
        )
    for group in redundancy.groups:
        yield (
            f"{format_list(group)} act only together: a change in one can be undone by changing the "
            f"{'other' if len(group) == 2 else 'others'}. The data fix their combination, and the prior sets each "
            "one's own interval. Use the draws jointly, or hold one fixed."
        )


def _describe_correlations(record: Record, redundancy: Redundancy) -> Iterator[str]:
    theta = snap_to_bounds(record.transform, record.theta)
    free = [
        index
        for index, name in enumerate(record.parameter_names)
        if name not in redundancy.names and np.ptp(theta[:, index])
    ]
    if len(free) < 2:
        return
    correlation = np.triu(np.corrcoef(theta[:, free].T), 1)
    pairs = [
        f"{record.parameter_names[free[i]]} with {record.parameter_names[free[j]]} ({correlation[i, j]:+.3f})"
        for i, j in np.argwhere(np.abs(correlation) > _MIN_REPORTED_CORRELATION)
    ]
    if pairs:
        yield (
            f"The data fix a combination far better than each parameter in it: note the correlation of "
            f"{format_list(pairs, 4)}. Use the draws jointly, not the separate intervals."
        )


def _describe_modes(record: Record, modes: list[Mode]) -> Iterator[str]:
    parts = [
        f"{format_percent(mode.probability)} near {_format_mode_centre(record, mode.draws)}" for mode in modes
    ]
    yield (
        f"The posterior has {len(modes)} separate modes that the data do not decide between, and all are kept: "
        f"{'; '.join(parts)}. The table spans them, so its mean may be a value that fits badly. Narrow the prior "
        "to choose one."
    )


def _format_mode_centre(record: Record, draws: FloatArray) -> str:
    return ", ".join(
        f"{record.parameter_names[index]} = {format_parameter_value(record, index, np.median(column), column.std())}"
        for index, column in enumerate(draws.T)
    )


def _describe_data(record: Record) -> Iterator[str]:
    noise_free = [output.name for output in record.outputs if compute_residuals(output).is_noise_free]
    if noise_free:
        yield (
            f"The measurements of {format_list(noise_free)} show no noise beyond rounding, so the noise sd is only an "
            "upper limit. Any uncertainty that remains comes from the gaps between them."
        )
    is_measured = np.array([~np.isnan(output.measured.values) for output in record.outputs])
    if not record.input_space.names:
        return
    rows = np.flatnonzero(is_measured.any(axis=0))
    if not np.ptp(record.x[rows], axis=0).any():
        yield (
            f"There is just one distinct input, {format_input_row(record.input_space, record.x, rows[0])}. "
            "The data say nothing of "
            "how reality changes with the input, so they cannot test the model's shape."
        )
    missing_counts = (~is_measured).sum(axis=1).tolist()
    missing_descriptions = [
        f"{format_count(count, 'row')} of {output.name}"
        for output, count in zip(record.outputs, missing_counts, strict=True)
        if count
    ]
    if missing_descriptions:
        yield (
            f"Not measured, and so left out of the comparison: {format_list(missing_descriptions)} (of "
            f"{len(record.x):,})."
        )


def describe_computation(record: Record) -> Iterator[str]:
    """Yield sentences on the chains, the seed and the quadrature."""
    chain_count, draw_count = record.draws[record.parameter_names[0]].shape
    verdict = "converged" if record.is_converged else "did not converge"
    yield f"{chain_count} chains of {draw_count:,} draws {verdict} (seed {record.seed})."
    numerics = record.numerics
    if record.bias_kind.is_constrained and len(record.loss_nodes):
        shift = "under 0.01" if numerics.node_shift < 0.01 else f"{numerics.node_shift:.2f}"
        checked = f"; far more would move the estimates by {shift} sd" if numerics.node_shift else ""
        yield f"The loss was summed over {format_count(numerics.node_count, 'node')}{checked}."
