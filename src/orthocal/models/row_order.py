"""Detection of a model whose values depend on the order of the rows.

A model normally receives the distinct inputs, sorted. That misaligns one that reads a per-row array from its
closure or accumulates over the rows. Such a model gets a hidden driver column, the row index, so that every
call has all the measured rows in the user's order.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from orthocal.data.inputs import get_frame_index
from orthocal.data.measurements import Measurements
from orthocal.errors import InputError
from orthocal.loss.measure import Measure
from orthocal.models.direct import DirectModel
from orthocal.models.function import FunctionCall, build_transformed_call
from orthocal.parameters.space import ParameterSpace
from orthocal.problem import Problem
from orthocal.utilities.arrays import FloatArray, select_evenly_spaced

# From θ in standardised coordinates to the model's values (outputs, rows), NaN where it fails.
type RowEvaluator = Callable[[FloatArray], FloatArray]

# Differences below this fraction of an output's range are rounding or solver error.
_RELATIVE_TOLERANCE = 1e-6
# The log likelihood ratio above which the measurements determine the order that a model was written for.
_DECISIVE_LOG_RATIO = 5.0
_CANDIDATE_COUNT = 100
# Hysteresis may appear only at some θ, so the orders are compared at several.
_COMPARISON_COUNT = 5
_MAX_ITERATIONS = 30


def resolve_row_order(model: Any, x: Any, problem: Problem) -> Problem:
    """Return `problem`, with the row index as a driver if `model` needs the rows of `x` as given."""
    measurements, loss = problem.measurements, problem.loss
    frame_index = get_frame_index(x)
    # pandas aligns a Series in the closure by label, so replacing a DataFrame's index reorders rows too.
    is_reordered = measurements.is_reordered or frame_index is not None
    if not (callable(model) and measurements.input_space.names and is_reordered):
        return problem
    indexed = _add_row_index(measurements, frame_index)
    if not _needs_given_order(model, measurements, indexed, problem.parameter_space):
        return problem
    if problem.needs_unmeasured_inputs:
        raise InputError(
            f"The model cannot be run over {loss.measure.description}: its values depend on the order of the "
            "rows of x, as with a per-row array in its closure or a cumulative sum. Use Loss(over='data'), "
            "which passes it all the measured rows in their given order, or make that array a column of x."
        )
    column_count = len(indexed.input_space.names)
    loss = replace(
        loss,
        measure=Measure("the measured rows"),
        derivative_orders=np.zeros((1, column_count), dtype=int),
        derivative_lengths=np.ones(column_count),
    )
    return replace(problem, measurements=indexed, loss=loss)


def _add_row_index(measurements: Measurements, frame_index: FloatArray | None) -> Measurements:
    space, name = measurements.input_space, "row"
    while name in (*space.names, *measurements.output_names):
        name += "_"
    index = np.arange(len(measurements.x)) if frame_index is None else frame_index
    return Measurements(
        replace(space, names=(*space.names, name), drivers=(*space.drivers, name), row_index=name),
        np.column_stack([measurements.x, index]),
        measurements.outputs,
    )


def _needs_given_order(
    model: Any, measurements: Measurements, indexed: Measurements, parameter_space: ParameterSpace
) -> bool:
    call = build_transformed_call(model, measurements, [*parameter_space.names, *parameter_space.fixed])
    candidates = parameter_space.sample_latin_hypercube(_CANDIDATE_COUNT, np.random.default_rng(0))
    direct = DirectModel(call, parameter_space.names, parameter_space.fixed, measurements.points)
    direct.select_types(parameter_space.to_physical(candidates))
    evaluate_sorted = _create_evaluator(direct.call, measurements, parameter_space)
    evaluate_given = _create_evaluator(
        replace(direct.call, space=indexed.input_space), indexed, parameter_space
    )
    sorted_successes, given_successes = 0, 0
    for theta in candidates:
        sorted_values, given_values = evaluate_sorted(theta), evaluate_given(theta)
        is_sorted_valid, is_given_valid = np.isfinite(sorted_values).any(), np.isfinite(given_values).any()
        sorted_successes += is_sorted_valid
        given_successes += is_given_valid
        if (
            is_sorted_valid
            and is_given_valid
            and not _are_equivalent(sorted_values, evaluate_sorted(theta), given_values)
        ):
            break
        if sorted_successes == _COMPARISON_COUNT:
            return False
    else:
        # If neither order works, DirectModel.probe_function tries one row at a time or reports the failure.
        return bool(given_successes and not sorted_successes)

    physical_theta = parameter_space.to_physical(theta[None])
    subset = measurements.points[
        select_evenly_spaced(len(measurements.points), len(measurements.points) // 2 + 1)
    ]
    if not np.isfinite(direct.bind_inputs(subset)(physical_theta)).any():
        return True  # it accepts only the measured number of rows, so it holds an array for them
    # No call can distinguish a solver that relies on sorted inputs from a model of a loading history.
    log_ratio = _maximise_likelihood(evaluate_given, measurements, parameter_space, candidates)
    log_ratio -= _maximise_likelihood(evaluate_sorted, measurements, parameter_space, candidates)
    if abs(log_ratio) > _DECISIVE_LOG_RATIO:
        return log_ratio > 0
    if direct.check_pointwise(physical_theta[0]):
        return False
    raise InputError(
        "The model's values depend on the order of the rows of x, and the measurements fit the given order and "
        "the sorted order about equally. If the model needs the given order, add a column of row numbers to x "
        "and name it in drivers. If it needs sorted inputs, sort x and y by x."
    )


def _create_evaluator(
    call: FunctionCall, measurements: Measurements, parameter_space: ParameterSpace
) -> RowEvaluator:
    evaluate = DirectModel(
        call, parameter_space.names, parameter_space.fixed, measurements.points
    ).bind_inputs(measurements.points)
    return lambda theta: evaluate(parameter_space.to_physical(theta[None]))[0][
        :, measurements.row_point_indices
    ]


def _are_equivalent(reference: FloatArray, repeated: FloatArray, other: FloatArray) -> bool:
    """Whether `other` is as close to `reference` as rounding, or a random model's `repeated` run, explains."""
    reference, repeated, other = np.nan_to_num([reference, repeated, other], posinf=0, neginf=0)
    tolerance = _RELATIVE_TOLERANCE * np.ptp(reference, axis=1) + 1e-12 * np.abs(reference).max(axis=1)
    tolerance += 3 * np.abs(repeated - reference).max(axis=1)
    return bool((np.abs(other - reference).max(axis=1) <= tolerance).all())


def _maximise_likelihood(
    evaluate: RowEvaluator,
    measurements: Measurements,
    parameter_space: ParameterSpace,
    candidates: FloatArray,
) -> float:
    """Return the log likelihood at the least-squares θ, with the residual variance estimated, up to a constant."""
    measured = np.array([output.values for output in measurements.outputs])
    is_measured = ~np.isnan(measured)
    scales = np.array([output.noise.scale_factors for output in measurements.outputs])
    deviations = np.nanstd(measured / scales, axis=1, keepdims=True)
    scales *= np.where(deviations > 0, deviations, 1)

    def compute_residuals(theta: FloatArray) -> FloatArray:
        residuals = ((evaluate(theta) - measured) / scales)[is_measured]
        return np.clip(np.nan_to_num(residuals, nan=1e10), -1e10, 1e10)

    start = min(candidates, key=lambda theta: float(np.linalg.norm(compute_residuals(theta))))
    low, high = parameter_space.bounds
    solution = least_squares(
        compute_residuals, np.clip(start, low, high), bounds=(low, high), max_nfev=_MAX_ITERATIONS
    )
    return float(-is_measured.sum() / 2 * np.log(solution.cost + 1e-300))
