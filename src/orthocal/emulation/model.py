"""The `Model` interface of an emulator."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from orthocal.data.inputs import InputSpace
from orthocal.emulation.axes import to_unit_coordinates
from orthocal.emulation.coverage import describe_input_extrapolation
from orthocal.emulation.emulators.curves import CurveEmulator
from orthocal.emulation.emulators.multi_output import Emulator
from orthocal.emulation.emulators.predictor import Predictor
from orthocal.emulation.record import ErrorBasis
from orthocal.errors import InputError
from orthocal.models.base import BatchFunction, Model
from orthocal.utilities.arrays import FloatArray


class EmulatedModel(Model):
    """The emulator's mean. Predictions add its error, in the `error_bases` in which the fit sampled it."""

    description = "an emulator of the runs"
    has_error_term = True
    is_smooth = True

    def __init__(
        self,
        emulator: Emulator,
        space: InputSpace,
        free: Sequence[str],
        fixed: Mapping[str, float],
        *,
        error_bases: tuple[ErrorBasis, ...] = (),
        unfiltered_emulator: Emulator | None = None,
    ) -> None:
        super().__init__()
        self.emulator, self.error_bases, self._unfiltered_emulator = (
            emulator,
            error_bases,
            unfiltered_emulator,
        )
        self.input_space, self.free_names, self.fixed_values = space, tuple(free), dict(fixed)
        self.parameter_columns = [
            [axis.name for axis in emulator.parameter_axes].index(name) for name in free
        ]

    def get_prior_range_model(self) -> Model:
        return (
            EmulatedModel(self._unfiltered_emulator, self.input_space, self.free_names, self.fixed_values)
            if self._unfiltered_emulator
            else self
        )

    def to_unit_parameters(self, theta: FloatArray) -> FloatArray:
        """Convert `theta` (batch, free parameters) to the emulator's unit coordinates, with the fixed parameters."""
        fixed_columns = {name: np.full(len(theta), value) for name, value in self.fixed_values.items()}
        return to_unit_coordinates(
            self.emulator.parameter_axes, dict(zip(self.free_names, theta.T, strict=True)) | fixed_columns
        )

    def to_unit_inputs(self, points: FloatArray) -> FloatArray:
        return to_unit_coordinates(
            self.emulator.input_axes, self.input_space.decode_columns(points), len(points)
        )

    def compute_unit_derivatives(self, theta: FloatArray) -> FloatArray:
        """Return the derivative (batch, free parameters) of each unit coordinate at `theta`."""
        axes = [self.emulator.parameter_axes[column] for column in self.parameter_columns]
        return np.column_stack(
            [axis.compute_unit_derivative(values) for axis, values in zip(axes, theta.T, strict=True)]
        )

    def bind_predictors(self, points: Sequence[FloatArray]) -> list[Predictor]:
        """Return each output's predictor at the corresponding element of `points`."""
        outputs = self.emulator.outputs.values()
        return [
            output.bind_inputs(self.to_unit_inputs(output_points))
            for output, output_points in zip(outputs, points, strict=True)
        ]

    def bind_inputs(self, points: FloatArray) -> BatchFunction:
        predictors = self.bind_predictors([points] * len(self.emulator.outputs))

        def compute_values(theta: FloatArray) -> FloatArray:
            unit_theta = self.to_unit_parameters(theta)
            return _stack_outputs([predictor.compute_mean(unit_theta) for predictor in predictors], axis=1)

        return compute_values

    def bind_jacobian(self, points: FloatArray) -> BatchFunction:
        predictors = self.bind_predictors([points] * len(self.emulator.outputs))

        def compute_gradients(theta: FloatArray) -> FloatArray:
            unit_theta = self.to_unit_parameters(theta)
            unit_gradients = _stack_outputs(
                [predictor.compute_gradient(unit_theta).mT for predictor in predictors], axis=2
            )
            return (
                unit_gradients[:, self.parameter_columns]
                * self.compute_unit_derivatives(theta)[:, :, None, None]
            )

        return compute_gradients

    def sample_predictions(
        self, points: FloatArray, theta: FloatArray, model_error: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        draws = self.bind_inputs(points)(theta)
        unit_theta, unit_points = self.to_unit_parameters(theta), self.to_unit_inputs(points)
        start = 0
        for index, (output, basis) in enumerate(
            zip(self.emulator.outputs.values(), self.error_bases, strict=False)
        ):
            stop = start + sum(matrix.shape[1] for matrix in basis.directions)
            covariance_theta = unit_theta
            if basis.reference_theta is not None:
                covariance_theta = np.broadcast_to(basis.reference_theta, unit_theta.shape)
            draws[:, index] += output.bind_inputs(basis.points).sample_errors(
                basis.directions,
                unit_points,
                theta=covariance_theta,
                latents=model_error[:, start:stop],
                rng=rng,
            )
            start = stop
        return draws

    def require_pointwise(self, points: FloatArray, theta: FloatArray, purpose: str, remedy: str) -> None:
        if self.input_space.drivers and isinstance(next(iter(self.emulator.outputs.values())), CurveEmulator):
            raise InputError(
                "The runs followed the measured drivers, so their emulator cannot predict under others. "
                "Predict at the measured rows, or run the simulator at the parameters in fit.draws."
            )
        if sentence := self.describe_extrapolation(points):
            warnings.warn(sentence, stacklevel=2)

    def describe_extrapolation(self, points: FloatArray) -> str:
        columns = self.input_space.decode_columns(points)
        sentences = [
            describe_input_extrapolation(self.emulator, name, columns, "The inputs")
            for name in self.emulator.outputs
        ]
        sentence = next(filter(None, sentences), None)
        return f"{sentence} The emulator is extrapolating." if sentence else ""


def _stack_outputs(arrays: list[FloatArray], axis: int) -> FloatArray:
    return np.expand_dims(arrays[0], axis) if len(arrays) == 1 else np.stack(arrays, axis)
