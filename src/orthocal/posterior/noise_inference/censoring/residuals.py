"""Residuals for tests of serial correlation, which smooth pseudo-observations would fail."""

from dataclasses import replace

import numpy as np

from orthocal.data.measurements import Measurements
from orthocal.utilities.arrays import FloatArray


def randomise_censored_residuals(
    measurements: Measurements, output_index: int, whitened: FloatArray, noise_sd: float
) -> FloatArray:
    """Return the `whitened` residuals of independent noise, with each censored row drawn beyond its limit."""
    output, replicates = measurements.outputs[output_index], measurements.replicates[output_index]
    censoring = output.noise.censoring
    if censoring is None:
        return whitened
    signal, values = np.zeros(len(measurements.points)), output.values.copy()
    signal[replicates.point_indices] = replicates.mean - whitened / np.sqrt(replicates.precision)
    values[censoring.row_indices] = censoring.sample_latent_values(
        signal[measurements.row_point_indices], noise_sd * output.noise.scale_factors
    )
    completed = replace(output, values=values, noise=replace(output.noise, censoring=None))
    replicates = measurements.replace_outputs([completed]).replicates[0]
    return replicates.covariance.whiten_values(replicates.mean - signal[replicates.point_indices])
