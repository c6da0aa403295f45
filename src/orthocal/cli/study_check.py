"""`orthocal check`: validate a study and estimate its cost, without sampling."""

from collections.abc import Iterator

import numpy as np

from orthocal.calibration import DEFAULT_ESS
from orthocal.cli.noise import format_noise_setting
from orthocal.cli.study import Study
from orthocal.data.measurements import Measurements
from orthocal.model_sources.selection import select_model_source
from orthocal.parameters.space import ParameterSpace
from orthocal.problem import build_problem
from orthocal.utilities.arrays import ColumnArray
from orthocal.utilities.formatting import format_count, format_list


def check_study(study: Study) -> list[str]:
    """Return lines that describe `study` and its cost, or raise `InputError` if it is invalid."""
    arguments = study.build_arguments()
    options = {
        name: arguments[name] for name in ("bias", "loss", "noise_sd", "noise", "transform", "drivers")
    }
    problem = build_problem(arguments["x"], arguments["y"], arguments["params"], **options)
    lines = [
        *_describe_data(problem.measurements),
        *_describe_parameters(problem.parameter_space),
        *(
            f"Prior of the noise sd of {name}: {prior.description}."
            for name, prior in problem.noise_priors.items()
        ),
        f"Bias: {problem.bias.kind}.",
    ]
    if problem.bias.is_constrained:
        lines.append(f"The parameters will be the {problem.loss.description}.")
    options = {name: arguments.get(name) for name in ("x", "jacobian", "budget")}
    with study.open_executor() as executor:
        source = select_model_source(arguments["model"], problem, executor=executor, **options)
        return lines + source.describe_cost(arguments.get("ess", DEFAULT_ESS))


def _describe_parameters(parameter_space: ParameterSpace) -> Iterator[str]:
    yield "Parameters:"
    for name, prior in parameter_space.marginals.items():
        yield f"  {name}: {prior.description}"
    for name, value in parameter_space.fixed.items():
        yield f"  {name}: held at {value:g}"


def _describe_data(measurements: Measurements) -> Iterator[str]:
    space, row_count = measurements.input_space, len(measurements.x)
    yield f"Data: {format_count(row_count, 'row')}."
    for name, column in zip(space.names, measurements.x.T, strict=True):
        values = format_list(space.labels[name][:8]) if name in space.labels else _format_range(column)
        yield f"  {'driver' if name in space.drivers else 'input'} {name}: {values}"
    for output in measurements.outputs:
        missing_count = row_count - len(output.measured_rows)
        missing = f", not measured in {format_count(missing_count, 'row')}" if missing_count else ""
        if censored_count := len(output.censored_rows):
            missing += f", censored in {format_count(censored_count, 'row')}"
        noise = f"noise {output.noise.name}, form {format_noise_setting(output.noise.specification)}"
        noise += "" if output.transform.is_identity else f"; transform {output.transform}"
        yield f"  output {output.name}: {_format_range(output.user_values)}{missing}; {noise}"


def _format_range(column: ColumnArray) -> str:
    return f"{np.nanmin(column):.10g} to {np.nanmax(column):.10g}"
