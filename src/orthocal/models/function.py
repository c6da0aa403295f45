"""Calling a Python function or formula with named inputs and parameters."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orthocal.data.inputs import InputSpace, get_named_columns
from orthocal.data.measurements import Measurements
from orthocal.data.output_transform import OutputTransform
from orthocal.errors import InputError, suggest_name
from orthocal.models.argument_types import (
    DEFAULT_TYPES,
    FLOATS_ONLY,
    TypeChoice,
    cast_parameters,
    list_type_choices,
)
from orthocal.models.formula import Formula
from orthocal.models.return_values import OutputShapeError, convert_to_real, require_input_order
from orthocal.utilities.arrays import FloatArray

# What Python and NumPy raise for an argument of the wrong type.
_TYPE_ERRORS = (TypeError, IndexError, AttributeError)


@dataclass(frozen=True)
class FunctionCall:
    """A function of (inputs, **parameters), as a function from named columns and θ to named outputs."""

    function: Callable[..., Any]
    space: InputSpace
    outputs: tuple[str, ...]
    per_point: bool = False  # whether it takes one input at a time
    takes_inputs: bool = True
    types: TypeChoice = DEFAULT_TYPES  # the argument types to try first
    integer_limit: float = np.inf  # above this magnitude integer columns may overflow, so floats come first
    transforms: Mapping[str, OutputTransform] = field(default_factory=dict)  # applied to these outputs

    @property
    def formulas(self) -> dict[str, str]:
        """Each output's formula, if that is what the function is."""
        formulas = self.function.formulas if isinstance(self.function, _FormulaFunction) else {}
        return {name: formula.text for name, formula in formulas.items()}

    @property
    def description(self) -> str:
        """The formula, or the function's name."""
        name = getattr(self.function, "__name__", "<unnamed>")
        return "; ".join(self.formulas.values()) or ("a Python function" if name.startswith("<") else name)

    def __call__(self, inputs: Mapping[str, FloatArray], theta: Mapping[str, Any]) -> dict[str, FloatArray]:
        """Return each output at `inputs`, (points,), or (batch, points) if the parameters are (batch, 1)."""
        preferred = self.types
        if "int" in preferred and any(
            np.abs(inputs[name]).max() > self.integer_limit for name in self.space.dtypes
        ):
            preferred -= {"int"}
        try:
            return self.call_with_types(inputs, theta, preferred)
        except _TYPE_ERRORS:
            choices = list_type_choices(self.space, theta)
            for types in choices:
                if types != preferred & frozenset().union(*choices):
                    with suppress(*_TYPE_ERRORS):
                        return self.call_with_types(inputs, theta, types)
            raise

    def call_with_types(
        self, inputs: Mapping[str, FloatArray], theta: Mapping[str, Any], types: TypeChoice
    ) -> dict[str, FloatArray]:
        """Call the function once, with the arguments that `types` names in their original types, others as floats."""
        point_count = len(next(iter(inputs.values()))) if inputs else 1
        shape = (*np.shape(max(theta.values(), key=np.ndim))[:1], point_count)
        columns = self.space.restore_dtypes({name: column.copy() for name, column in inputs.items()}, types)
        x, theta = self.space.to_user_container(columns), cast_parameters(theta, types)
        if "series" in types:
            import pandas as pd

            x = pd.Series(x, name=self.space.names[0])
        with np.errstate(all="ignore"):
            if not self.per_point:
                result = self.function(x, **theta) if self.takes_inputs else self.function(**theta)
                if type(result) is not np.ndarray:
                    for values in (get_named_columns(result) or {"": result}).values():
                        require_input_order(values, x, inputs)
                return self._apply_transforms(self._parse_outputs(result, shape))
            has_named_columns = get_named_columns(x) is not None
            rows = (
                [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
                if has_named_columns
                else x
            )
            results = [self._parse_outputs(self.function(row, **theta), (1,)) for row in rows]
        return self._apply_transforms(
            {name: np.concatenate([result[name] for result in results]) for name in self.outputs}
        )

    def _apply_transforms(self, values: dict[str, FloatArray]) -> dict[str, FloatArray]:
        return values | {
            name: transform.apply_to(values[name]) for name, transform in self.transforms.items()
        }

    def _parse_outputs(self, result: Any, shape: tuple[int, ...]) -> dict[str, FloatArray]:
        columns = get_named_columns(result)
        if columns is None and len(self.outputs) > 1:
            raise OutputShapeError(
                f"With several outputs the model must return a mapping with {', '.join(self.outputs)}."
            )
        if columns is None or (len(columns) == 1 == len(self.outputs)):
            return {
                self.outputs[0]: _convert_to_shape(
                    result if columns is None else next(iter(columns.values())), shape
                )
            }
        for name in self.outputs:
            if name not in columns:
                raise OutputShapeError(
                    f"The model returns no output named {name!r}. {suggest_name(name, columns)}"
                )
        return {name: _convert_to_shape(columns[name], shape) for name in self.outputs}


def _convert_to_shape(result: Any, shape: tuple[int, ...]) -> FloatArray:
    values = convert_to_real(result)
    if values.shape != shape and values.squeeze().shape != tuple(size for size in shape if size != 1):
        raise OutputShapeError(
            f"The model returned shape {values.shape} for {shape[-1]} inputs. It must return one value for each "
            "row of the x that it is given, which need not be the measured rows. If it can run only on all "
            "the measured rows in order, name the columns that drive it in drivers."
        )
    # Single calls are collected before they are used, and wrappers of compiled code often reuse one buffer.
    return values.astype(float, copy=len(shape) == 1).reshape(shape)


@dataclass(frozen=True)
class _FormulaFunction:
    """One formula for each output, called like a user's function."""

    formulas: dict[str, Formula]

    def __call__(self, inputs: Mapping[str, FloatArray], /, **theta: Any) -> dict[str, FloatArray]:
        values = {**inputs, **cast_parameters(theta, FLOATS_ONLY)}
        shape = np.broadcast_shapes((1,), *map(np.shape, values.values()))
        return {name: np.broadcast_to(formula(values), shape) for name, formula in self.formulas.items()}


def build_function_call(
    model: Any, space: InputSpace, outputs: tuple[str, ...], parameters: Sequence[str]
) -> FunctionCall:
    """Wrap `model`, a function, formula or mapping from output to formula, after validating its `parameters`."""
    if isinstance(model, str | Mapping):
        formulas = _parse_formulas(model, space, outputs, parameters)
        return FunctionCall(
            formulas, InputSpace(space.names, "mapping", space.labels, space.drivers), outputs
        )
    if not callable(model):
        raise InputError(
            f"model is {model!r:.60}. Give a function, a formula, Runs, a Command or a UMBridge."
        )
    return FunctionCall(
        model, space, outputs, takes_inputs=_validate_signature(model, parameters, bool(space.names))
    )


def _parse_formulas(
    model: str | Mapping[str, str], space: InputSpace, outputs: tuple[str, ...], parameters: Sequence[str]
) -> _FormulaFunction:
    texts = {outputs[0]: model} if isinstance(model, str) else model
    if set(texts) != set(outputs) or not all(isinstance(text, str) for text in texts.values()):
        raise InputError(
            f"model needs one formula for each output: a mapping with the keys {', '.join(outputs)}."
        )
    formulas = {name: Formula(texts[name], space.names, parameters) for name in outputs}
    for name, label in sorted(pair for formula in formulas.values() for pair in formula.labels):
        if label not in space.labels.get(name, ()):
            suggestion = suggest_name(label, space.labels.get(name, ()))
            raise InputError(
                f"The formula compares {name} with {label!r}, which it never equals. {suggestion}"
            )
    for name in parameters:
        if not any(name in formula.names for formula in formulas.values()):
            raise InputError(f"params names {name!r}, which the formula does not use. Remove it, or use it.")
    return _FormulaFunction(formulas)


def _validate_signature(function: Callable[..., Any], parameters: Sequence[str], has_inputs: bool) -> bool:
    """Raise `InputError` unless `function` accepts `parameters`. Return whether its first argument is x."""
    try:
        arguments = list(inspect.signature(function).parameters.values())
    except ValueError:  # compiled functions may have no signature
        return True
    is_positional = bool(arguments) and arguments[0].kind <= inspect.Parameter.VAR_POSITIONAL
    takes_inputs = is_positional and arguments[0].name not in parameters
    if has_inputs and not takes_inputs:
        raise InputError(
            "The model's first argument must be the inputs, with the parameters after it by name: "
            f"model(x, {', '.join(parameters)})."
        )
    parameter_arguments = arguments[takes_inputs:]
    named_arguments = [
        argument
        for argument in parameter_arguments
        if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
    ]
    names = [argument.name for argument in named_arguments]
    if not any(argument.kind == argument.VAR_KEYWORD for argument in parameter_arguments):
        for name in parameters:
            if name not in names:
                suggestion = suggest_name(name, names) or "Give it one named argument for each parameter."
                raise InputError(f"params names {name!r}, which the model does not take. {suggestion}")
    for argument in named_arguments:
        if argument.default is argument.empty and argument.name not in parameters:
            raise InputError(
                f"The model needs {argument.name!r}, which params does not name. "
                "Give it a range, or a number to hold it fixed."
            )
    return takes_inputs


def build_transformed_call(
    model: Any, measurements: Measurements, parameter_names: Sequence[str]
) -> FunctionCall:
    """Return the call of `model` whose values are on the scale of `measurements`."""
    call = build_function_call(model, measurements.input_space, measurements.output_names, parameter_names)
    return replace(call, transforms=measurements.transforms)
