"""Leave-one-out predictions of transformed outputs, converted to the user's units."""

import numpy as np

from orthocal.data.measurements import Measurements
from orthocal.diagnostics.leave_one_out.scores import Predictions, estimate_total
from orthocal.utilities.arrays import FloatArray, IntArray

# Gauss-Hermite nodes. They give a log-normal's mean and sd to 1e-6 up to a log sd of 2.
_NODE_COUNT = 32


def select_user_values(
    measurements: Measurements, row_indices: IntArray, output_indices: IntArray
) -> FloatArray:
    """Return the measurements in `row_indices` of the outputs in `output_indices`, as the user gave them."""
    return np.array([output.user_values[row_indices] for output in measurements.outputs])[
        output_indices, np.arange(len(row_indices))
    ]


def convert_predictions(
    predictions: Predictions, measurements: Measurements, row_indices: IntArray, output_indices: IntArray
) -> Predictions:
    """Return `predictions` in the user's units, with the transform's Jacobian in each density.

    Quantiles and densities convert exactly. The mean and sd are those of a back-transformed normal distribution.
    """
    if not measurements.transforms:
        return predictions
    mean, sd, low, high, log_density = np.array(
        [predictions.mean, predictions.sd, predictions.low, predictions.high, predictions.log_density]
    )
    errors = dict(predictions.mean_absolute_error)
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODE_COUNT)
    for index, output in enumerate(measurements.outputs):
        is_selected = output_indices == index
        if output.transform.is_identity or not is_selected.any():
            continue
        rows, to_user_units = row_indices[is_selected], output.transform.to_user_units
        values = to_user_units(mean[is_selected] + sd[is_selected] * nodes[:, None])
        mean[is_selected] = np.average(values, axis=0, weights=weights)
        sd[is_selected] = np.sqrt(np.average((values - mean[is_selected]) ** 2, axis=0, weights=weights))
        low[is_selected], high[is_selected] = (
            to_user_units(low[is_selected]),
            to_user_units(high[is_selected]),
        )
        log_density[is_selected] -= np.log(output.compute_inverse_slopes()[rows])
        # The median minimises the absolute error, and a heavy tail does not inflate it as it does the mean.
        median = to_user_units(predictions.mean[is_selected])
        errors[output.name] = float(np.abs(median - output.user_values[rows]).mean())
    measured = select_user_values(measurements, row_indices, output_indices)
    # Under a square root, an interval that is entirely negative becomes one that contains a zero.
    coverage = float(((low <= measured) & (measured <= high)).mean())
    count = sum(len(output.uncensored_rows) for output in measurements.outputs)
    return Predictions(
        mean, sd, low, high, log_density, errors, coverage, *estimate_total(log_density, count)
    )
