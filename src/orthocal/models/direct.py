"""A model that is cheap enough to call directly, batched over θ where that is safe."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from orthocal.data.inputs import get_named_columns
from orthocal.errors import InputError, SimulatorError
from orthocal.models.argument_types import FLOATS_ONLY, TypeChoice, list_type_choices
from orthocal.models.base import BatchFunction, Model
from orthocal.models.function import FunctionCall
from orthocal.models.return_values import InvalidOutputError, OutputShapeError, convert_to_real
from orthocal.utilities.arrays import FloatArray, find_unique_rows, select_evenly_spaced, split_into_batches
from orthocal.utilities.serialization import make_portable

# Probing, limited so that it costs little beside sampling.
_MAX_TRIAL_POINTS = 200
_TYPE_TRIAL_COUNT = 4
# An adaptive solver's output may change by this fraction of its range with the inputs that it receives.
_SOLVER_TOLERANCE = 0.01

# Jacobian validation. The steps are fractions of the distance to another θ; two show whether differences converge.
_TRIAL_STEPS = np.array([0, 1e-4, 1e-3])
_DIFFERENCE_TOLERANCE = 0.01
_JACOBIAN_TOLERANCE = 0.1

# Sending a task to a cluster takes milliseconds, longer than many models take to run.
_MAX_TASK_COUNT = 128


class DirectModel(Model):
    """A Python function or formula. Call `probe_function` first, to detect its calling convention."""

    def __init__(
        self,
        call: FunctionCall,
        names: Sequence[str],
        fixed: Mapping[str, float],
        measured: FloatArray,
        jacobian: Callable[..., Any] | None = None,
        executor: Executor | None = None,
    ) -> None:
        super().__init__()
        self.call = call
        self._parameter_names = tuple(names)
        self._fixed_values = dict(fixed)
        self._measured_points = measured
        self.description = call.description
        self.formulas = call.formulas
        self.executor = executor
        self._jacobian = jacobian
        self.is_batched = False
        self.is_pointwise = not call.space.drivers
        # An ODE solver may start from the first input that it receives, so every call includes the extremes.
        self._extreme_points = measured[
            np.union1d(measured.argmin(axis=0), measured.argmax(axis=0)).astype(int)
        ]

    def bind_inputs(self, points: FloatArray) -> BatchFunction:
        """Return a function from θ to the values at `points`, (batch, outputs, points), NaN where the model fails."""
        return self._bind_call(self.call, points, is_batched=self.is_batched)

    def bind_jacobian(self, points: FloatArray) -> BatchFunction | None:
        """Return a function from θ to the user's gradients, (batch, parameters, outputs, points), or None."""
        if self._jacobian is None:
            return None
        labels = tuple(f"{name}/{output}" for name in self._parameter_names for output in self.call.outputs)
        flattened = partial(_flatten_jacobian, self._jacobian, self._parameter_names, self.call.outputs)
        values = self._bind_call(
            replace(self.call, function=flattened, outputs=labels, transforms={}), points, is_batched=False
        )
        evaluate = self.bind_inputs(points)

        def compute_gradients(theta: FloatArray) -> FloatArray:
            gradients = values(theta).reshape(len(theta), len(self._parameter_names), -1, len(points))
            return self._apply_chain_rule(gradients, evaluate(theta)) if self.call.transforms else gradients

        return compute_gradients

    def _apply_chain_rule(self, gradients: FloatArray, transformed_values: FloatArray) -> FloatArray:
        """Convert the user's `gradients`, in place, to those of the model's `transformed_values`."""
        for name, transform in self.call.transforms.items():
            index = self.call.outputs.index(name)
            slopes, output_gradients = (
                transform.compute_inverse_slope(transformed_values[:, None, index]),
                gradients[:, :, index],
            )
            # A value that is zero for every θ has a zero gradient under a square root too.
            with np.errstate(divide="ignore", invalid="ignore"):
                np.divide(output_gradients, slopes, out=output_gradients, where=output_gradients != 0)
        return gradients

    def _bind_call(self, call: FunctionCall, points: FloatArray, *, is_batched: bool) -> BatchFunction:
        if call.space.drivers or points is self._measured_points:
            return partial(
                self._evaluate_batch, call, call.space.decode_columns(points), is_batched=is_batched
            )
        unique_points, point_indices = find_unique_rows(
            np.vstack([points, self._extreme_points if self.is_pointwise else self._measured_points])
        )
        inputs = call.space.decode_columns(unique_points)
        return lambda theta: self._evaluate_batch(call, inputs, theta, is_batched=is_batched).take(
            point_indices[: len(points)], axis=-1
        )

    def _evaluate_batch(
        self, call: FunctionCall, inputs: dict[str, FloatArray], theta: FloatArray, *, is_batched: bool
    ) -> FloatArray:
        point_count = len(next(iter(inputs.values()))) if inputs else 1
        values = np.empty((len(theta), len(call.outputs), point_count))
        for batch in split_into_batches(len(theta), point_count, limit=100_000):
            if not (is_batched and self._try_vectorised_call(call, inputs, theta[batch], values[batch])):
                self._evaluate_individually(call, inputs, theta[batch], values[batch])
        return values

    def _try_vectorised_call(
        self, call: FunctionCall, inputs: dict[str, FloatArray], theta: FloatArray, values: FloatArray
    ) -> bool:
        try:
            result = call(inputs, self._name_parameters(theta.T[..., None].copy()))
        except Exception:  # one invalid θ fails the whole batch; individual calls identify it
            return False
        for index, name in enumerate(call.outputs):
            values[:, index] = result[name]
        return True

    def _evaluate_individually(
        self, call: FunctionCall, inputs: dict[str, FloatArray], theta: FloatArray, values: FloatArray
    ) -> None:
        named_thetas = list(map(self._name_parameters, theta))
        run_task = make_portable(partial(_try_calls, call, inputs), self.executor)
        tasks = [
            named_thetas[batch]
            for batch in split_into_batches(
                len(named_thetas), 1, limit=-(-len(named_thetas) // _MAX_TASK_COUNT)
            )
        ]
        results = chain.from_iterable((self.executor.map if self.executor else map)(run_task, tasks))
        for row, point, result in zip(values, theta, results, strict=True):
            if isinstance(result, Exception):
                row[:] = np.nan
                self.failures.example_message = self.failures.example_message or self._describe_failure(
                    point, result
                )
            else:
                row[:] = [result[name] for name in call.outputs]

    def _name_parameters(self, theta: FloatArray) -> dict[str, Any]:
        return dict(zip(self._parameter_names, theta, strict=True)) | self._fixed_values

    def _describe_failure(self, theta: FloatArray, error: Exception | str) -> str:
        location = ", ".join(
            f"{name}={value:.6g}" for name, value in zip(self._parameter_names, theta, strict=True)
        )
        return f"at {location} it " + (
            error if isinstance(error, str) else f"raised {type(error).__name__}: {error}"
        )

    def probe_function(self, candidates: FloatArray, required_indices: Sequence[FloatArray]) -> FloatArray:
        """Detect the calling convention, and return a θ at which the model's values are finite.

        Args:
            candidates: (count, parameters) physical θ to try, in order.
            required_indices: for each output, the measured points at which its values must be finite.
        """
        self.select_types(candidates)
        theta = self._find_valid_theta(candidates, required_indices)
        if self.call.per_point:
            self.select_types(np.vstack([theta, candidates[1:]]))
        reference = self.bind_inputs(self._measured_points)(theta[None])
        self.is_stochastic = not np.array_equal(
            reference, self.bind_inputs(self._measured_points)(theta[None]), equal_nan=True
        )
        subset = select_evenly_spaced(
            len(self._measured_points), min(_MAX_TRIAL_POINTS, len(self._measured_points) // 2 + 1)
        )
        if self.is_pointwise and not self.is_stochastic and self.call.space.names:
            self.is_pointwise = self._matches_reference(
                self._measured_points[subset], theta, reference[..., subset]
            )
        trial_points = self._measured_points[subset] if self.is_pointwise else self._measured_points
        self.is_batched = self._supports_broadcasting(trial_points, np.vstack([theta, candidates[-6:]]))
        if gradients := self.bind_jacobian(self._measured_points):
            self._validate_jacobian(gradients, theta, candidates[-1])
        return theta

    def select_types(self, candidates: FloatArray) -> None:
        """Restore as many argument types as leave the model's values the same as with floats."""
        choices = list_type_choices(self.call.space, self._fixed_values)
        if choices[0] == FLOATS_ONLY and len(choices) == 1:
            return
        inputs = self.call.space.decode_columns(self._measured_points)
        candidates = candidates[:_TYPE_TRIAL_COUNT]

        def evaluate_with_types(types: TypeChoice) -> FloatArray:
            values = np.full((len(candidates), len(self.call.outputs), len(self._measured_points)), np.nan)
            for row, theta in zip(values, candidates, strict=True):
                result = _try_call(
                    partial(self.call.call_with_types, types=types), inputs, self._name_parameters(theta)
                )
                row[:] = np.nan if isinstance(result, Exception) else list(result.values())
            return values

        reference = evaluate_with_types(FLOATS_ONLY)
        is_finite = np.isfinite(reference)
        limit = max((np.abs(inputs[name]).max() for name in self.call.space.dtypes), default=0)
        for types in choices:
            values = reference if types == FLOATS_ONLY else evaluate_with_types(types)
            if np.isfinite(values).any() and np.allclose(values[is_finite], reference[is_finite], 1e-12, 0):
                self.call = replace(
                    self.call, types=types, integer_limit=limit if is_finite.any() else np.inf
                )
                return

    def check_pointwise(self, theta: FloatArray) -> bool:
        """Return whether the values at half of the measured inputs are independent of the other half."""
        subset = select_evenly_spaced(
            len(self._measured_points), min(_MAX_TRIAL_POINTS, len(self._measured_points) // 2 + 1)
        )
        return self._matches_reference(
            self._measured_points[subset],
            theta,
            self.bind_inputs(self._measured_points)(theta[None])[..., subset],
        )

    def _find_valid_theta(self, candidates: FloatArray, required_indices: Sequence[FloatArray]) -> FloatArray:
        inputs = self.call.space.decode_columns(self._measured_points)
        failures: list[tuple[FloatArray, Exception | str]] = []
        for theta in candidates:
            result = _try_call(self.call, inputs, self._name_parameters(theta))
            if isinstance(result, Exception) and inputs and not self.call.per_point:
                per_point = replace(self.call, per_point=True)
                per_point_result = _try_call(per_point, inputs, self._name_parameters(theta))
                if not isinstance(per_point_result, Exception) and not self._accepts_arrays(candidates[-8:]):
                    self.call, result = per_point, per_point_result
            if isinstance(result, OutputShapeError) and len(failures) >= 8:
                break
            failure = (
                result
                if isinstance(result, Exception)
                else self._describe_nonfinite_value(result, required_indices)
            )
            if failure is None:
                return np.asarray(theta)
            failures.append((theta, failure))
        theta, failure = failures[0]
        if isinstance(failure, OutputShapeError):
            raise InputError(str(failure))
        raise SimulatorError(
            f"The model failed at all {len(failures)} values of the parameters that were tried: "
            f"{self._describe_failure(theta, failure)}. Correct the model, or narrow params to where it works."
        ) from (failure if isinstance(failure, Exception) else None)

    def _accepts_arrays(self, candidates: FloatArray) -> bool:
        inputs = self.call.space.decode_columns(self._measured_points)
        return any(
            not isinstance(_try_call(self.call, inputs, self._name_parameters(theta)), Exception)
            for theta in candidates
        )

    def _describe_nonfinite_value(
        self, result: dict[str, FloatArray], required_indices: Sequence[FloatArray]
    ) -> str | None:
        for name, indices in zip(self.call.outputs, required_indices, strict=True):
            nonfinite_indices = indices[~np.isfinite(result[name][indices])]
            if nonfinite_indices.size:
                inputs = self.call.space.decode_columns(self._measured_points[nonfinite_indices[:1]])
                location = ", ".join(f"{key}={column[0]}" for key, column in inputs.items())
                location = f" where {location}" if location else ""
                if transform := self.call.transforms.get(name):
                    return (
                        f"returned a value for {name}{location} that is not finite and "
                        f"{transform.domain_description}, as transform='{transform}' requires"
                    )
                return f"returned {result[name][nonfinite_indices[0]]} for {name}{location}"
        return None

    def _matches_reference(self, points: FloatArray, theta: FloatArray, reference: FloatArray) -> bool:
        """Return whether one call at `points` reproduces `reference`, the values at the leading rows."""
        unique_points, point_indices = find_unique_rows(np.vstack([points, self._extreme_points]))
        result = _try_call(
            self.call, self.call.space.decode_columns(unique_points), self._name_parameters(theta)
        )
        if isinstance(result, Exception):
            return False
        values = np.array([result[name][point_indices[: reference.shape[-1]]] for name in self.call.outputs])
        values, reference = np.nan_to_num(values), np.nan_to_num(reference[0])
        tolerance = _SOLVER_TOLERANCE * np.ptp(reference, axis=-1, keepdims=True) + 1e-9 * np.abs(reference)
        return bool((np.abs(values - reference) <= tolerance).all())

    def require_pointwise(self, points: FloatArray, theta: FloatArray, purpose: str, remedy: str) -> None:
        """Raise `InputError` if passing new `points` changes the model's values at the measured inputs."""
        if self.call.space.row_index:
            raise InputError(
                f"The model cannot be run {purpose}: its values depend on the order of the rows, so it runs only "
                "on all the measured rows in their given order. Call predict() without x and select rows from "
                "the result."
            )
        if self.is_stochastic or self.call.space.drivers or not self.call.space.names:
            return
        subset = self._measured_points[select_evenly_spaced(len(self._measured_points), _MAX_TRIAL_POINTS)]
        if not (
            self.is_pointwise
            and self._matches_reference(
                np.vstack([subset, points]), theta, self.bind_inputs(subset)(theta[None])
            )
        ):
            raise InputError(
                f"The model cannot be run {purpose}: it fails there, or its values at the measured inputs change "
                "with the other inputs that it is given (as with a per-row array in its closure, a cumulative sum, "
                f"an input that must be an integer, or a solver that starts from the first input). {remedy}"
            )

    def _supports_broadcasting(self, points: FloatArray, theta: FloatArray) -> bool:
        """Return whether one call with columns of parameters agrees with individual calls."""
        if self.call.per_point or self.is_stochastic:
            return False
        inputs = self.call.space.decode_columns(points)
        previous_message = self.failures.example_message
        individual_values = self._evaluate_batch(self.call, inputs, theta, is_batched=False)
        self.failures.example_message = previous_message
        is_valid = np.isfinite(individual_values).any(axis=(1, 2))
        vectorised_values = np.empty_like(individual_values[is_valid])
        if is_valid.sum() < 2 or not self._try_vectorised_call(
            self.call, inputs, theta[is_valid], vectorised_values
        ):
            return False
        magnitude = np.abs(np.nan_to_num(individual_values[is_valid], posinf=0, neginf=0)).max(
            axis=-1, keepdims=True
        )
        return bool(
            np.isclose(
                vectorised_values, individual_values[is_valid], rtol=0, atol=1e-12 * magnitude, equal_nan=True
            ).all()
        )

    def _validate_jacobian(
        self, gradients: BatchFunction, theta: FloatArray, other_theta: FloatArray
    ) -> None:
        """Compare the user's derivatives with finite differences: a wrong one would silently change the posterior."""
        previous_message, self.failures.example_message = self.failures.example_message, ""
        analytic_gradients = gradients(theta[None])[0]
        if not np.isfinite(analytic_gradients).any():
            reason = self.failures.example_message or self._describe_failure(theta, "returned NaN")
            raise InputError(
                f"jacobian failed: {reason}. It is called like the model, and returns a mapping from each "
                "parameter to its derivative at each input."
            )
        self.failures.example_message = previous_message
        for index, name in enumerate(self._parameter_names):
            trials = np.tile(theta, (len(_TRIAL_STEPS), 1))
            trials[:, index] += _TRIAL_STEPS * (other_theta[index] - theta[index])
            values = self.bind_inputs(self._measured_points)(trials)
            with np.errstate(all="ignore"):
                slopes = (values[1:] - values[0]) / (trials[1:, index] - theta[index])[:, None, None]
                slopes, expected = np.nan_to_num(slopes), np.nan_to_num(analytic_gradients[index])
                magnitude = np.linalg.norm(slopes[0])
                is_converged = (
                    magnitude > 0
                    and np.linalg.norm(slopes[1] - slopes[0]) < _DIFFERENCE_TOLERANCE * magnitude
                )
                if is_converged and np.linalg.norm(slopes[0] - expected) > _JACOBIAN_TOLERANCE * magnitude:
                    raise InputError(
                        f"jacobian is wrong for {name!r}: {self._describe_failure(theta, 'disagrees')} "
                        "with differences of the model. Correct it, or leave jacobian out."
                    )


def _try_calls(call: FunctionCall, inputs: dict[str, FloatArray], thetas: list[dict[str, Any]]) -> list[Any]:
    return [_try_call(call, inputs, theta) for theta in thetas]


def _try_call(
    call: Callable[..., dict[str, FloatArray]], inputs: dict[str, FloatArray], theta: dict[str, Any]
) -> dict[str, FloatArray] | Exception:
    try:
        return call(inputs, theta)
    except InvalidOutputError:
        raise
    except Exception as error:  # any exception from the user's code gives this θ zero density
        return error


def _flatten_jacobian(
    jacobian: Callable[..., Any], names: Sequence[str], outputs: Sequence[str], /, *x: Any, **theta: Any
) -> dict[str, FloatArray]:
    """Call `jacobian`, and return its derivatives under the keys "parameter/output"."""
    result = jacobian(*x, **theta)
    derivatives = {
        f"{name}/{output}": result[name] if get_named_columns(result[name]) is None else result[name][output]
        for name in names
        for output in outputs
    }
    try:
        arrays = [convert_to_real(values) for values in derivatives.values()]
    except InvalidOutputError as error:
        raise InvalidOutputError(str(error).replace("The model", "The jacobian", 1)) from None
    return dict(zip(derivatives, np.broadcast_arrays(*arrays), strict=True))
