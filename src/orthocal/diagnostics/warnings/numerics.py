"""Warnings about the sampler's convergence, the bias's resolution and the model's smoothness."""

from collections.abc import Iterator

import numpy as np

from orthocal.diagnostics.identifiability import is_rough
from orthocal.diagnostics.residuals import compute_median_noise_sd
from orthocal.models.base import Model
from orthocal.results.record import FitWarning, Record
from orthocal.utilities.arrays import select_evenly_spaced
from orthocal.utilities.formatting import format_list

# Bounds the cost of the model runs in the jitter check.
_MAX_ROWS = 200


def find_convergence_warnings(record: Record) -> Iterator[FitWarning]:
    """Yield a warning if the sampler missed its targets, and one if the bias is unresolved."""
    if not record.is_converged:
        name, worst = max(record.diagnostics.items(), key=lambda item: item[1].shortfall)
        yield FitWarning(
            "not-converged",
            f"The sampler did not converge: {name} has an ESS of {worst.ess:.0f} (target {worst.target_ess:.0f}) "
            f"and an R-hat of {worst.rhat:.3f}. Do not rely on the intervals. Narrow the priors, or hold fixed "
            "any parameter that is not identifiable from the data.",
        )
    if not record.numerics.is_resolved:
        yield FitWarning(
            "unresolved-bias",
            "The bias has finer detail than the inducing points resolve with this many rows and inputs. That "
            "detail was counted as noise, so the noise sd is too large, and predictions miss it. Fit a part of the "
            "range or of the rows, or omit inputs that have no effect.",
        )


def find_model_warnings(record: Record, model: Model) -> Iterator[FitWarning]:
    """Yield a warning if `model` is stochastic or not smooth in its parameters."""
    if model.is_smooth:
        return
    if record.numerics.is_stochastic:
        yield FitWarning(
            "random-model",
            "The model returned different values for the same arguments. Its gradient and likelihood are then "
            "invalid, so do not rely on the intervals. Fix its seed inside the function, or give a budget "
            "so that an emulator averages over it.",
        )
    elif is_rough(record).any() or _has_jitter(record, model):
        names = format_list(np.array(record.parameter_names)[is_rough(record)]) or "its parameters"
        yield FitWarning(
            "rough-model",
            f"The model is not smooth in {names}: its discontinuities or "
            "numerical noise affect the estimates. Tighten its solver's tolerance, keep more digits in its "
            "output or smooth any switch; or give a budget, so that an emulator smooths it.",
        )


def _has_jitter(record: Record, model: Model) -> bool:
    """Return whether the model's numerical noise exceeds the measurement noise on a short posterior segment.

    A high-frequency error has an accurate gradient, given a small enough step, so only such a line can show it.
    """
    theta = record.theta
    # Equal steps could alias a periodic error, which would then look smooth.
    steps = np.sqrt(np.arange(8, 17))
    line = theta[0] + 0.16 * ((steps - steps[0]) / np.ptp(steps))[:, None] * (theta[-1] - theta[0])
    rows = (
        np.arange(len(record.x))
        if record.input_space.drivers
        else select_evenly_spaced(len(record.x), _MAX_ROWS)
    )
    noise = [
        compute_median_noise_sd(output) * output.measured.noise.scale_factors[rows]
        for output in record.outputs
    ]
    is_measured = np.array([~np.isnan(output.measured.values[rows]) for output in record.outputs])
    values = (model.bind_inputs(record.x[rows])(line) / noise)[:, is_measured]
    if not np.isfinite(values).all():
        return False
    # Fourth divided differences remove a smooth trend. At unit length they keep the jitter's variance.
    differences = np.eye(len(steps))
    for order in range(1, 5):
        differences = np.diff(differences, axis=0) / (steps[order:] - steps[:-order])[:, None]
    jitter_variance = np.mean(((differences @ values) ** 2).sum(axis=1) / (differences**2).sum(axis=1))
    trend = (np.diff(values, axis=0) ** 2).sum(axis=1).mean()
    return bool(jitter_variance * len(record.x) / len(rows) > 1 and jitter_variance > 0.01 * trend)
