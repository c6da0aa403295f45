"""Leave-one-out cross-validation statistics of an emulator."""

from dataclasses import dataclass

import numpy as np

from orthocal.utilities.arrays import FloatArray

# Enough for a scatter plot, and small enough to save with every fit.
_MAX_SAMPLE_SIZE = 500
# Relative to the largest value. A residual that is only rounding error counts as covered.
_ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True)
class CrossValidation:
    """The accuracy with which an emulator predicts each run from the other runs.

    Attributes:
        rmse: the root-mean-square residual, in the output's units.
        relative_error: `rmse` divided by the sd of the runs about their mean curve.
        coverage: the fraction of values inside their 95% intervals.
        simulated: (sample,) a random sample of the simulator's values, for plots.
        predicted: (sample,) the leave-one-out means of those values.
        predicted_sd: (sample,) their leave-one-out standard deviations.
    """

    rmse: float
    relative_error: float
    coverage: float
    simulated: FloatArray
    predicted: FloatArray
    predicted_sd: FloatArray

    @classmethod
    def from_residuals(
        cls, simulated: FloatArray, residuals: FloatArray, variance: FloatArray
    ) -> CrossValidation:
        """Summarise the leave-one-out `residuals` of `simulated` and their `variance`, each (runs, points)."""
        rmse = float(np.sqrt(np.mean(residuals**2)))
        simulated_sd = float(np.sqrt(np.mean(np.var(simulated, axis=0))))
        sd = np.sqrt(variance)
        tolerance = _ROUNDING_TOLERANCE * np.abs(simulated).max()
        sample_size = min(residuals.size, _MAX_SAMPLE_SIZE)
        indices = np.random.default_rng(0).choice(residuals.size, sample_size, replace=False)
        return cls(
            rmse=rmse,
            relative_error=rmse / simulated_sd if simulated_sd else 0.0,
            coverage=float(np.mean(np.abs(residuals) <= 1.96 * sd + tolerance)),
            simulated=simulated.ravel()[indices],
            predicted=simulated.ravel()[indices] - residuals.ravel()[indices],
            predicted_sd=sd.ravel()[indices],
        )
