"""The arguments of a calibration other than its model, validated and with every default filled in."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from orthocal.bias.specification import Bias
from orthocal.data.measurements import Measurements, parse_per_output, read_measurements, require_enough_rows
from orthocal.data.noise_prior import NoisePrior, is_distribution, parse_noise_prior
from orthocal.data.noise_settings import apply_noise_settings
from orthocal.errors import InputError
from orthocal.limits import require_within_limits
from orthocal.loss.definition import LossDefinition, build_loss_definition
from orthocal.loss.measure import Measure
from orthocal.loss.specification import Loss
from orthocal.parameters.space import ParameterSpace, parse_params
from orthocal.utilities.arrays import FloatArray


@dataclass(frozen=True)
class Problem:
    """The measurements, priors, bias and loss of a calibration.

    Attributes:
        has_default_measure: whether the loss's measure is a default, which a run table's grid may replace.
        is_noise_fitted: whether the form of each output's noise has been inferred already.
        noise_priors: by output name, the priors that the user gave for the noise sds. The pilot fit adds its
            correction for censored rows.
    """

    measurements: Measurements
    parameter_space: ParameterSpace
    bias: Bias
    loss: LossDefinition
    has_default_measure: bool = False
    is_noise_fitted: bool = False
    noise_priors: dict[str, NoisePrior] = field(default_factory=dict)

    @property
    def needs_unmeasured_inputs(self) -> bool:
        """Whether the constraint evaluates the model at inputs other than the measured rows."""
        return self.bias.is_constrained and not self.loss.measure.is_data

    def compute_loss_nodes(self, count: int) -> FloatArray:
        """Return the further inputs at which the loss needs the model, about `count` per cell of its measure."""
        return (
            self.loss.measure.compute_nodes(count)[0]
            if self.needs_unmeasured_inputs
            else self.measurements.points[:0]
        )

    def replace_measure(self, measure: Measure) -> Self:
        """Return the problem with its loss over `measure`, which nothing replaces afterwards."""
        return replace(self, loss=replace(self.loss, measure=measure), has_default_measure=False)


def build_problem(
    x: Any,
    y: Any,
    params: Any,
    *,
    bias: str | Bias = "orthogonal",
    loss: Loss | None = None,
    noise_sd: Any = None,
    noise: Any = None,
    transform: Any = None,
    drivers: Any = None,
) -> Problem:
    """Validate the arguments of `calibrate` that have these names, and raise `InputError` for the first bad one."""
    if not isinstance(loss, Loss | None):
        raise InputError(f"loss is {loss!r}. Give a Loss, as in loss=oc.Loss(over=(0, 1)).")
    measurements = apply_noise_settings(read_measurements(x, y, noise_sd, drivers, transform, noise), noise)
    noise_settings = parse_per_output(noise_sd, measurements.output_names, "noise_sd")
    noise_priors = {
        name: parse_noise_prior(setting)
        for name, setting in noise_settings.items()
        if is_distribution(setting)
    }
    parameter_space = parse_params(params)
    require_enough_rows(measurements, len(parameter_space.names))
    bias = bias if isinstance(bias, Bias) else Bias(bias)
    loss = loss or Loss()
    require_within_limits(measurements, len(parameter_space.names), bias)
    definition = build_loss_definition(loss, measurements)
    has_default_measure = loss.over is None and not definition.measure.is_data and not definition.order
    return Problem(
        measurements, parameter_space, bias, definition, has_default_measure, noise_priors=noise_priors
    )


def read_seed(seed: Any) -> int:
    """Return `seed` as an integer, drawing one from None or a Generator so that the fit can be reproduced."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**31))
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise InputError(f"seed is {seed!r}. Give a whole number that is not negative.")
    return int(seed)
