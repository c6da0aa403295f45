"""The emulator for runs that each return a curve on a common grid. Without inputs, a curve is a single point.

The curves are reduced to principal components. Their scores share one correlation function in θ and have a
full covariance matrix between components (Conti and O'Hagan 2010). One factorisation then serves all
components, and the emulator's error has the shape of the least predictable part of the curves, which need not
be their largest part.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from orthocal.emulation.emulators.cross_validation import CrossValidation
from orthocal.emulation.emulators.curve_predictor import CurvePredictor, ScorePredictor
from orthocal.emulation.emulators.grid_interpolation import GridInterpolator
from orthocal.emulation.emulators.principal_components import compute_principal_components
from orthocal.emulation.gaussian_process.hyperparameters import (
    estimate_variance_scale,
    train_gaussian_process,
)
from orthocal.emulation.gaussian_process.missing_values import (
    find_complete_block,
    find_missing_patterns,
    impute_missing_values,
)
from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray, compute_qr_factor


@dataclass(frozen=True)
class CurveEmulator:
    """A principal-component Gaussian-process emulator of one output.

    Attributes:
        process: the Gaussian process in θ that all scores share.
        grid: (points, inputs) in unit coordinates.
        mean_curve: (points,).
        components: (points, components), scaled for scores of unit variance.
        weights: (runs, components) K⁻¹ scores.
        score_covariance_factor: a factor of the process covariance between the scores.
        truncation_factor: (points, rank) a factor of the covariance that the components omit.
        missing_patterns: (patterns, runs) the runs that have no value at a grid point.
        pattern_indices: (points,) each grid point's row of `missing_patterns`.
        cross_validation: leave-one-out statistics.
    """

    process: GaussianProcess
    grid: FloatArray
    mean_curve: FloatArray
    components: FloatArray
    weights: FloatArray
    score_covariance_factor: FloatArray
    truncation_factor: FloatArray
    missing_patterns: BoolArray
    pattern_indices: IntArray
    cross_validation: CrossValidation

    @classmethod
    def from_runs(cls, grid: FloatArray, theta: FloatArray, values: FloatArray) -> CurveEmulator:
        """Train an emulator.

        Args:
            grid: (points, inputs) in unit coordinates.
            theta: (runs, parameters) in unit coordinates.
            values: (runs, points), with NaN where a run has no value.
        """
        rows, columns = find_complete_block(values)
        process, variance_scale, cross_validation = _train_on_complete_curves(
            theta[rows], values[np.ix_(rows, columns)]
        )
        if len(rows) < len(theta):
            process = replace(process, training_points=theta)
        patterns, pattern_indices = find_missing_patterns(np.isnan(values))
        mean_curve = np.nanmean(values, axis=0)
        imputed = impute_missing_values(process, values - mean_curve, patterns, pattern_indices)
        scores, components, truncation_factor = compute_principal_components(imputed)
        sd_scale = np.sqrt(variance_scale * len(rows) / len(theta))
        return cls(
            process=process,
            grid=grid,
            mean_curve=mean_curve,
            components=components,
            weights=process.compute_weights(scores),
            score_covariance_factor=compute_qr_factor(process.inverse_cholesky @ scores).T * sd_scale,
            truncation_factor=truncation_factor,
            missing_patterns=patterns,
            pattern_indices=pattern_indices,
            cross_validation=cross_validation,
        )

    @property
    def variance(self) -> float:
        """The prior variance of the process, averaged over the grid."""
        return float(np.sum((self.components @ self.score_covariance_factor) ** 2) / len(self.grid))

    @cached_property
    def interpolator(self) -> GridInterpolator:
        """Interpolates the mean curve, the components and the truncation factor, in that column order."""
        return GridInterpolator(
            self.grid, np.column_stack([self.mean_curve, self.components, self.truncation_factor])
        )

    @cached_property
    def score_predictor(self) -> ScorePredictor:
        """Shared by this emulator's predictors, which are evaluated in turn at the same θ."""
        return ScorePredictor(self.process, self.weights)

    def bind_inputs(self, points: FloatArray) -> CurvePredictor:
        """Return the predictor at `points` (points, inputs), in unit coordinates."""
        return CurvePredictor(self, points)


def _train_on_complete_curves(
    theta: FloatArray, curves: FloatArray
) -> tuple[GaussianProcess, float, CrossValidation]:
    """Return the process, its variance scale and its leave-one-out statistics, for `curves` without NaN."""
    centred = curves - curves.mean(axis=0)
    scores, components, _ = compute_principal_components(centred)
    weighted_scores = scores * np.linalg.norm(components, axis=0)
    process = train_gaussian_process(theta, 0, weighted_scores)
    variance_scale = estimate_variance_scale(process, weighted_scores)
    score_residuals, loo_variance = process.compute_loo_residuals(scores)
    truncation_error = centred - scores @ components.T
    process_variance = variance_scale * np.sum(
        (process.inverse_cholesky @ scores @ components.T) ** 2, axis=0
    )
    variance = loo_variance[:, None] * process_variance + np.mean(truncation_error**2, axis=0)
    residuals = score_residuals @ components.T + truncation_error
    return process, variance_scale, CrossValidation.from_residuals(curves, residuals, variance)
