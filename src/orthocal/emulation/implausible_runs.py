"""Exclusion from the emulator of runs that fit far worse than the rest, as in history matching.

A simulator often has extreme values in a corner of the priors. A stationary Gaussian process takes its variance
and lengthscales from the few runs there, or treats them as noise, which inflates its variance everywhere.
"""

import numpy as np

from orthocal.emulation.emulators.multi_output import MIN_RUN_COUNT
from orthocal.emulation.model import EmulatedModel
from orthocal.emulation.runs.table import RunTable
from orthocal.problem import Problem
from orthocal.utilities.arrays import BoolArray, FloatArray, select_evenly_spaced

# Implausibility.
# An implausible run's RMS residual exceeds the median over the priors by this factor.
_IMPLAUSIBILITY_THRESHOLD = 3.0
# This factor applies instead if the emulator of the remaining runs has a nugget above `_MAX_NUGGET`.
_STRICT_THRESHOLD = 1.5
_MAX_NUGGET = 1e-3

# Acceptance of an exclusion.
# It must reduce the emulator's error over the better half of the priors to this fraction.
_MAX_ERROR_RATIO = 0.7
# It must leave enough runs to train the emulator.
_MIN_RUNS_PER_PARAMETER = 6

# Cost.
# Each trial retrains the emulator, which for more curves would dominate the fit's time.
_MAX_CURVE_COUNT = 2000
# The prior draws and the measured inputs over which residuals are estimated.
_PRIOR_DRAW_COUNT = 256
_MAX_POINT_COUNT = 40


def _compute_rms_residual_and_sd(
    model: EmulatedModel, problem: Problem, theta: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return, at each θ, the RMS over the measured inputs of emulator − measurements and of the emulator's sd."""
    unit_theta, squares, variance = (
        model.to_unit_parameters(theta),
        np.zeros(len(theta)),
        np.zeros(len(theta)),
    )
    rows = [
        select_evenly_spaced(len(points), _MAX_POINT_COUNT)
        for points in problem.measurements.points_by_output
    ]
    predictors = model.bind_predictors(
        [
            points[row_indices]
            for points, row_indices in zip(problem.measurements.points_by_output, rows, strict=True)
        ]
    )
    for predictor, replicates, row_indices, weight in zip(
        predictors, problem.measurements.replicates, rows, problem.loss.output_weights, strict=True
    ):
        weights = np.full(len(row_indices), weight / len(row_indices))
        squares += (predictor.compute_mean(unit_theta) - replicates.mean[row_indices]) ** 2 @ weights
        variance += predictor.compute_total_variance(unit_theta, weights)[:, 0]
    return np.sqrt(squares), np.sqrt(np.maximum(variance, 0))


def exclude_implausible_runs(
    unfiltered_model: EmulatedModel, table: RunTable, problem: Problem
) -> tuple[EmulatedModel, BoolArray]:
    """Return the model to calibrate, and a mask (runs,) of the runs of `table` that it excludes.

    Scattered runs are never excluded, because only a whole curve shows that θ fits badly.
    """
    best = unfiltered_model, np.zeros(len(table), dtype=bool)
    if not table.has_curves or len(table) * len(table.outputs) > _MAX_CURVE_COUNT:
        return best
    best = _exclude_runs_above(_IMPLAUSIBILITY_THRESHOLD, unfiltered_model, table, problem) or best
    if any(output.process.nugget > _MAX_NUGGET for output in best[0].emulator.outputs.values()):
        return _exclude_runs_above(_STRICT_THRESHOLD, unfiltered_model, table, problem) or best
    return best


def _exclude_runs_above(
    threshold: float, unfiltered_model: EmulatedModel, table: RunTable, problem: Problem
) -> tuple[EmulatedModel, BoolArray] | None:
    """Return None if no run exceeds `threshold`, or if exclusion hardly improves the emulator."""
    priors, is_implausible = problem.parameter_space, np.zeros(len(table), dtype=bool)
    theta = np.column_stack([table.theta[name] for name in priors.names])
    prior_draws = priors.to_physical(
        priors.transform_unit_cube(np.random.default_rng(0).random((_PRIOR_DRAW_COUNT, theta.shape[1])))
    )
    residuals, emulator_sd = _compute_rms_residual_and_sd(unfiltered_model, problem, prior_draws)
    median_residual = np.median(residuals)
    is_implausible[~table.is_failed] = (
        _compute_rms_residual_and_sd(unfiltered_model, problem, theta[~table.is_failed])[0]
        > threshold * median_residual
    )
    while is_implausible.any() and _has_enough_runs(table, ~is_implausible):
        emulator = unfiltered_model.emulator.retrain_outputs(table.select_runs(~is_implausible))
        model = EmulatedModel(
            emulator, unfiltered_model.input_space, unfiltered_model.free_names, unfiltered_model.fixed_values
        )
        # Retain a run that is the only evidence of a poor fit in its region, as beyond a discontinuity.
        is_still_implausible = (
            _compute_rms_residual_and_sd(model, problem, theta[is_implausible])[0]
            > (median_residual + residuals.min()) / 2
        )
        if is_still_implausible.all():
            remaining_sd = _compute_rms_residual_and_sd(
                model, problem, prior_draws[residuals <= median_residual]
            )[1]
            is_better = (
                remaining_sd.mean() < _MAX_ERROR_RATIO * emulator_sd[residuals <= median_residual].mean()
            )
            return (model, is_implausible) if is_better else None
        is_implausible[is_implausible] = is_still_implausible
    return None


def _has_enough_runs(table: RunTable, is_retained: BoolArray) -> bool:
    """Return whether the retained runs can emulate every grid point that all the runs can."""
    min_run_count = MIN_RUN_COUNT + _MIN_RUNS_PER_PARAMETER * len(table.theta)
    return all(
        (
            np.isfinite(values[is_retained]).sum(axis=0)
            >= np.minimum(min_run_count, np.isfinite(values).sum(axis=0))
        ).all()
        for values in table.outputs.values()
    )
