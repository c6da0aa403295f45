"""The interface to one output's bias after the fit, for predictions and leave-one-out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orthocal.bias.draws import BiasDraws
from orthocal.bias.kernels import Kernel
from orthocal.utilities.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class ConditionalDraws:
    """For each draw, the bias's mean and variance given what is stored, and a realisation."""

    means: FloatArray
    variance: FloatArray  # averaged over the draws
    draws: FloatArray

    def add_offset(self, offset: FloatArray) -> ConditionalDraws:
        """Add `offset` to the means and the draws. The draws are updated in place, to bound memory."""
        draws = np.add(self.draws, offset, out=self.draws)
        return ConditionalDraws(draws if self.means is draws else self.means + offset, self.variance, draws)


@dataclass(frozen=True)
class MeasuredRows:
    """A subset of one output's measurements.

    Attributes:
        inputs: (rows, inputs).
        point_indices: each row's index among the output's distinct measured inputs.
        values: the measurements.
        deviations: each measurement minus the weighted mean of its replicates.
        precision: of each measurement, relative to one over the noise variance.
    """

    inputs: FloatArray
    point_indices: IntArray
    values: FloatArray
    deviations: FloatArray
    precision: FloatArray


@dataclass(frozen=True)
class PrecisionTerms:
    """The terms of Q for one value of the hyperparameters, in the notation of `RowPrecision`."""

    diagonal: FloatArray  # of Q, at the selected rows
    # From residuals as the record stores them to Bᵀ K⁻¹ ê at the rows, and to the bias's mean at the nodes.
    solve: Callable[[FloatArray], tuple[FloatArray, FloatArray]]
    node_loadings: FloatArray  # (nodes, rows): the derivative of that mean by each row's residual
    node_covariance: FloatArray  # given the data


class RowPrecision(ABC):
    """Rows of Q, the inverse covariance of one output's residuals under an unconstrained bias, without forming Q.

    Regressing the residuals e on the basis gives coefficients ê = B e, with covariance K, and a projection residual
    that is noise alone. So Q e = τ (e − W ê) + Bᵀ K⁻¹ ê, where τ is each row's precision and W interpolates. No term
    cancels another, which matters when the data have almost no noise. Everything is in units of the noise sd.

    Args:
        rows: the measurements whose rows of Q are needed.
        interpolation: Wᵀ, (coefficients, rows).
        leverage: the diagonal of W B at `rows`.
    """

    def __init__(self, rows: MeasuredRows, interpolation: FloatArray, leverage: FloatArray) -> None:
        self.precision = rows.precision
        self._rows, self._interpolation = rows, interpolation
        self._residual_diagonal = rows.precision * np.maximum(1 - leverage, 0)

    def interpolate_coefficients(self, coefficients: FloatArray) -> FloatArray:
        """Return W ê for `coefficients` ê."""
        return np.asarray(coefficients @ self._interpolation)

    def compute_projection_residual(self, draw_indices: IntArray, model_values: FloatArray) -> FloatArray:
        """Return e − W ê for each draw, given its `model_values` at the rows. By default W B only averages."""
        return np.tile(self._rows.deviations, (len(draw_indices), 1))

    def remove_basis_component(self, residuals: FloatArray) -> FloatArray:
        """Remove from `residuals` at every row what the basis can explain, which an emulator's draws add."""
        return residuals

    @abstractmethod
    def compute_terms(self, draw_index: int) -> PrecisionTerms:
        """Return the terms of Q at the hyperparameters of one draw."""


@dataclass(frozen=True)
class FittedBias(ABC):
    """The posterior of one output's bias. `restore_bias` selects the implementation that matches the solver.

    Attributes:
        points: the output's distinct measured inputs.
        precision: of the mean measurement at each, relative to one over the noise variance.
    """

    kernel: Kernel
    draws: BiasDraws
    points: FloatArray
    precision: FloatArray

    @abstractmethod
    def sample_bias(
        self,
        points: FloatArray,
        draw_indices: IntArray,
        *,
        sweep_indices: IntArray,
        from_prior: bool,
        rng: np.random.Generator,
    ) -> ConditionalDraws:
        """Draw the bias at `points`, once for each of `draw_indices`.

        Args:
            points: (count, inputs).
            draw_indices: into `draws`.
            sweep_indices: for each draw; draws of one sweep have the same hyperparameters up to scale.
            from_prior: ignore the measurements, apart from the hyperparameters that they gave.
            rng: the source of randomness.
        """

    @abstractmethod
    def compute_precision_rows(self, rows: MeasuredRows) -> RowPrecision:
        """Return the rows of the residuals' inverse covariance that belong to `rows`."""
