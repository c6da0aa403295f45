"""One output's rows of Q, the inverse covariance of its residuals, for independent and for autocorrelated noise.

In the notation of `RowPrecision`, with N the noise's covariance, Q e = N⁻¹ (e − W ê) + Bᵀ K⁻¹ ê. The first term is
the weighted projection residual. Everything is in units of the noise sd.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import override

import numpy as np

from orthocal.bias.basis import Basis
from orthocal.bias.posterior.base import FittedBias, MeasuredRows, PrecisionTerms, RowPrecision
from orthocal.noise.covariance import NoiseCovariance
from orthocal.results.record import Record
from orthocal.utilities.arrays import FloatArray, IntArray, split_into_batches

# The number of values in a temporary array that spans every measured row.
_MAX_BATCH_SIZE = 4_000_000

# From rows of x and indices of thinned draws to one output's model values, (draws, rows).
type ModelEvaluator = Callable[[IntArray, IntArray], FloatArray]


class OutputPrecision(ABC):
    """The rows of Q that belong to one output's left-out measurements."""

    @abstractmethod
    def weight_projection_residual(
        self, draw_indices: IntArray, model_values: FloatArray, evaluate_model: ModelEvaluator
    ) -> FloatArray:
        """Return N⁻¹ (e − W ê) for each draw. `model_values` are at the left-out rows."""

    @abstractmethod
    def expand_slopes(self, coefficients: FloatArray, weighted: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `weighted` projection residuals without their basis component, and the residuals e at the rows.

        Every measured row must be left out.
        """

    @abstractmethod
    def compute_terms(self, draw_index: int) -> PrecisionTerms:
        """Return the terms of Q at the hyperparameters of one draw."""


def build_output_precision(record: Record, output_index: int, row_indices: IntArray) -> OutputPrecision:
    """Return the rows of Q for the measurements of one output in `row_indices`."""
    is_correlated = record.outputs[output_index].measured.noise.autocorrelation is not None
    return (_CorrelatedPrecision if is_correlated else _IndependentPrecision)(
        record, output_index, row_indices
    )


class _IndependentPrecision(OutputPrecision):
    def __init__(self, record: Record, output_index: int, row_indices: IntArray) -> None:
        measurements = record.get_measurements()
        output, replicates = measurements.outputs[output_index], measurements.replicates[output_index]
        point_indices = np.searchsorted(replicates.point_indices, measurements.row_point_indices[row_indices])
        values = output.values[row_indices]
        deviations = values - replicates.mean[point_indices]
        precision = output.noise.compute_precision(row_indices)
        self._rows = record.restore_bias(output_index, measurements).compute_precision_rows(
            MeasuredRows(measurements.x[row_indices], point_indices, values, deviations, precision)
        )

    @override
    def weight_projection_residual(
        self, draw_indices: IntArray, model_values: FloatArray, evaluate_model: ModelEvaluator
    ) -> FloatArray:
        return self._rows.precision * self._rows.compute_projection_residual(draw_indices, model_values)

    @override
    def expand_slopes(self, coefficients: FloatArray, weighted: FloatArray) -> tuple[FloatArray, FloatArray]:
        residuals = self._rows.remove_basis_component(weighted / self._rows.precision)
        return self._rows.precision * residuals, self._rows.interpolate_coefficients(coefficients) + residuals

    @override
    def compute_terms(self, draw_index: int) -> PrecisionTerms:
        return self._rows.compute_terms(draw_index)


class _CorrelatedPrecision(OutputPrecision):
    """A row of N⁻¹ spans the series. B = C G, where G = Wᵀ N⁻¹ and C is the coefficients' noise covariance."""

    def __init__(self, record: Record, output_index: int, row_indices: IntArray) -> None:
        measurements = record.get_measurements()
        bias = record.restore_bias(output_index, measurements)
        self._output, self._draws = measurements.outputs[output_index], bias.draws
        self._covariance = measurements.replicates[output_index].covariance
        self._series_rows = self._output.noise.sort_rows(self._output.measured_rows)
        order = np.argsort(self._series_rows)
        self._series_indices = order[np.searchsorted(self._series_rows, row_indices, sorter=order)]
        self._is_dense = len(bias.draws.inducing_indices) == len(bias.points)
        weights = _compute_interpolation_weights(bias, self._covariance)
        self._interpolation = weights[self._series_indices].T
        self._weighted_interpolation = np.empty(self._interpolation.shape)
        for batch in split_into_batches(weights.shape[1], len(weights), limit=_MAX_BATCH_SIZE):
            self._weighted_interpolation[batch] = self._apply_inverse(weights[:, batch].T)
        self._regression = bias.draws.inducing_noise_covariance @ self._weighted_interpolation
        explained = (self._weighted_interpolation * self._regression).sum(axis=0)
        remainder = self._covariance.inverse_diagonal[self._series_indices] - explained
        self._residual_diagonal = np.maximum(remainder, 0) * (not self._is_dense)
        self._coefficient_rows = _build_coefficient_rows(bias)

    def _apply_inverse(self, values: FloatArray) -> FloatArray:
        """Return N⁻¹ `values` at the left-out rows, for `values` (..., series)."""
        return self._covariance.apply_inverse(values)[..., self._series_indices]

    @override
    def weight_projection_residual(
        self, draw_indices: IntArray, model_values: FloatArray, evaluate_model: ModelEvaluator
    ) -> FloatArray:
        weighted = np.zeros(model_values.shape)
        if self._is_dense:
            return weighted
        measured = self._output.values[self._series_rows]
        for batch in split_into_batches(len(draw_indices), len(measured), limit=_MAX_BATCH_SIZE):
            if len(self._series_indices) == len(measured):
                series_values = model_values[batch][:, np.argsort(self._series_indices)]
            else:
                series_values = evaluate_model(self._series_rows, draw_indices[batch])
            weighted[batch] = self._apply_inverse(measured - series_values)
        return weighted - self._draws.residuals[draw_indices] @ self._weighted_interpolation

    @override
    def expand_slopes(self, coefficients: FloatArray, weighted: FloatArray) -> tuple[FloatArray, FloatArray]:
        weighted = weighted - weighted @ self._interpolation.T @ self._regression
        covariance = self._covariance.to_dense()[np.ix_(self._series_indices, self._series_indices)]
        return weighted, coefficients @ self._interpolation + weighted @ covariance

    @override
    def compute_terms(self, draw_index: int) -> PrecisionTerms:
        terms = self._coefficient_rows.compute_terms(draw_index)

        def solve_residuals(coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
            solved, node_means = terms.solve(coefficients)
            return solved @ self._weighted_interpolation, node_means

        diagonal = (terms.solve(self._regression.T)[0] * self._weighted_interpolation.T).sum(axis=1)
        return replace(
            terms,
            diagonal=self._residual_diagonal + diagonal,
            solve=solve_residuals,
            node_loadings=terms.node_loadings @ self._weighted_interpolation,
        )


def _compute_interpolation_weights(bias: FittedBias, covariance: NoiseCovariance) -> FloatArray:
    """Return W, (series, coefficients)."""
    indices = bias.draws.inducing_indices
    if len(indices) in (0, len(bias.points)):
        return np.eye(len(bias.points), len(indices))
    weights = Basis.from_inducing_points(
        bias.kernel, bias.draws.inducing_lengthscales, bias.points, covariance, indices
    ).interpolation_weights
    assert weights is not None
    return weights


def _build_coefficient_rows(bias: FittedBias) -> RowPrecision:
    """Return the solver's terms for G = I, from one row of unit precision at each inducing point.

    The terms are linear in G. The state-space solver is never selected for autocorrelated noise.
    """
    points = bias.points[bias.draws.inducing_indices]
    indices, zeros, ones = np.arange(len(points)), np.zeros(len(points)), np.ones(len(points))
    dense = replace(bias, draws=replace(bias.draws, inducing_indices=indices), points=points, precision=ones)
    return dense.compute_precision_rows(MeasuredRows(points, indices, zeros, zeros, ones))
