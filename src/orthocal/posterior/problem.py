"""The probability model of a calibration."""

from dataclasses import dataclass

import numpy as np

from orthocal.bias.hyperpriors import HyperPrior
from orthocal.bias.kernels import SMOOTHNESS, Kernel
from orthocal.bias.likelihood import Likelihood
from orthocal.bias.specification import Bias
from orthocal.data.measurements import Measurements, Output, parse_per_output
from orthocal.data.validation import parse_per_input, parse_positive
from orthocal.errors import InputError
from orthocal.loss.definition import LossDefinition
from orthocal.models.base import Model
from orthocal.problem import Problem
from orthocal.utilities.arrays import FloatArray


@dataclass(frozen=True, kw_only=True)
class InferenceProblem(Problem):
    """A problem with its model, the bias's kernel and each output's hyperprior: the whole probability model."""

    model: Model
    kernel: Kernel
    hyperpriors: tuple[HyperPrior, ...]

    @property
    def likelihood(self) -> Likelihood:
        """The density of the measurements."""
        measurement_count, first = (
            sum(prior.measurement_count for prior in self.hyperpriors),
            self.hyperpriors[0],
        )
        return Likelihood(
            measurement_count, first.is_scale_marginalised, measurement_count * first.noise_floor**2
        )

    def compute_residuals(self, point: FloatArray) -> list[FloatArray]:
        """Return each output's mean measurements minus the model, at the standardised θ `point`."""
        values = self.model.bind_inputs(self.measurements.points)(
            self.parameter_space.to_physical(point[None])
        )[0]
        return [
            replicates.mean - output_values[replicates.point_indices]
            for replicates, output_values in zip(self.measurements.replicates, values, strict=True)
        ]


def build_inference_problem(problem: Problem, model: Model) -> InferenceProblem:
    """Attach `model` to `problem`, and select the bias's kernel and the priors of its hyperparameters."""
    measurements, bias, loss = problem.measurements, problem.bias, problem.loss
    space = measurements.input_space
    ranges = _compute_input_ranges(measurements, loss)
    columns = [k for k, name in enumerate(space.names) if name not in space.drivers and ranges[k] > 0]
    columns = [] if not bias.has_process else columns
    kernel = Kernel(
        _select_kernel_family(bias, loss),
        tuple(columns),
        tuple(space.names[k] in space.labels for k in columns),
    )
    lengthscales = _parse_lengthscales(bias, measurements)[columns]
    median_lengthscales = 0.5 * np.sqrt(len(columns)) * np.where(kernel.is_categorical, 1.0, ranges[columns])
    sds = parse_per_output(bias.sd, measurements.output_names, "The bias's sd")
    hyperpriors = []
    for output in measurements.outputs:
        sd = np.nan if sds[output.name] is None else parse_positive(sds[output.name], "The bias's sd")
        sd = 0.0 if not bias.has_process else sd
        # Only if every variance is a multiple of the noise's can its scale be integrated out.
        is_scale_marginalised = (
            len(sds) == 1
            and output.noise.known_sd is None
            and not sd > 0
            and not model.has_error_term
            and not problem.noise_priors
        )
        noise_sd = 1.0 if is_scale_marginalised else output.noise.known_sd or np.nan
        noise_floor = _compute_noise_floor(output)
        max_magnitude = float(np.abs(output.inlier_values).max())
        hyperpriors.append(
            HyperPrior(
                noise_sd,
                sd,
                lengthscales,
                median_lengthscales,
                noise_floor,
                max_magnitude,
                len(output.measured_rows),
                is_scale_marginalised,
                noise_prior=problem.noise_priors.get(output.name),
            )
        )
    return InferenceProblem(
        measurements,
        problem.parameter_space,
        bias,
        loss,
        is_noise_fitted=problem.is_noise_fitted,
        noise_priors=problem.noise_priors,
        model=model,
        kernel=kernel,
        hyperpriors=tuple(hyperpriors),
    )


def _compute_input_ranges(measurements: Measurements, loss: LossDefinition) -> FloatArray:
    """Return each input's measured range or, if it was never varied, its range in the loss."""
    ranges = np.ptp(measurements.points, axis=0)
    if ranges.all() or loss.measure.is_data:
        return np.asarray(ranges)
    loss_ranges = np.ptp(np.vstack([loss.measure.compute_nodes(16)[0], measurements.points[:1]]), axis=0)
    return np.asarray(np.where(ranges > 0, ranges, loss_ranges))


def _parse_lengthscales(bias: Bias, measurements: Measurements) -> FloatArray:
    space = measurements.input_space
    is_bias_input = [name not in space.drivers for name in space.names]
    lengthscales = np.full(len(space.names), np.nan)
    names = [name for name in space.names if name not in space.drivers]
    lengthscales[is_bias_input] = parse_per_input(bias.lengthscale, names, "The bias's lengthscale")
    return lengthscales


def _select_kernel_family(bias: Bias, loss: LossDefinition) -> str:
    if not bias.is_constrained or loss.order <= SMOOTHNESS[bias.kernel]:
        return bias.kernel
    if bias.kernel == Bias().kernel:
        return "gaussian"
    raise InputError(
        f"A {bias.kernel} bias has {SMOOTHNESS[bias.kernel]} derivative, and the loss needs {loss.order}. "
        "Leave the kernel out, or choose a smoother one."
    )


def _compute_noise_floor(output: Output) -> float:
    """Return the noise sd below which differences are rounding error."""
    values = output.inlier_values
    return float(max(1e-9 * values.std(), 1e-15 * np.abs(values).max()) or 1e-15)
