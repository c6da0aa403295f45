"""The inducing-point solver's bias after the fit: draws at new inputs, and the terms of leave-one-out."""

from dataclasses import dataclass
from typing import override

import numpy as np
from scipy.linalg import solve_triangular

from orthocal.bias.basis import Basis
from orthocal.bias.draws import BiasDraws
from orthocal.bias.factorisation import Hyperparameters, JointCovariance, Kriging
from orthocal.bias.kernels import Kernel, Sites
from orthocal.bias.posterior.anchors import select_anchor_points
from orthocal.bias.posterior.base import (
    ConditionalDraws,
    FittedBias,
    MeasuredRows,
    PrecisionTerms,
    RowPrecision,
)
from orthocal.bias.posterior.draw_groups import group_similar_draws
from orthocal.noise.covariance import DiagonalCovariance
from orthocal.utilities.arrays import FloatArray, IntArray, split_into_batches, sum_squares

# Up to this many inputs are drawn jointly and exactly; more are interpolated from about this many.
MAX_JOINT_POINT_COUNT = 256

# Interpolation from anchor points.
# A little below the median lengthscale, interpolation also resolves the rougher draws.
_ANCHOR_LENGTHSCALE_QUANTILE = 0.3
# Limits the cost of selecting the anchors.
_MAX_CANDIDATE_COUNT = 3000
# The anchors resolve the bias as if it had been measured this many times.
_EQUIVALENT_MEASUREMENT_COUNT = 1e7
# An interpolation error below this fraction of the noise sd is not sampled.
_NEGLIGIBLE_ERROR = 1e-3

# Factorisations for one prediction.
# About this many matrix elements are factorised in a second.
_FACTORISATION_BUDGET = 3e7
# However large the matrices are, this many values represent the hyperparameters' uncertainty.
_MIN_SWEEP_COUNT = 12


class InducingPointBias(FittedBias):
    """A bias that is stored by its values at the inducing points and the nodes."""

    @override
    def sample_bias(
        self,
        points: FloatArray,
        draw_indices: IntArray,
        *,
        sweep_indices: IntArray,
        from_prior: bool,
        rng: np.random.Generator,
    ) -> ConditionalDraws:
        inducing_points = None if from_prior else self.points[self.draws.inducing_indices]
        sampler = _BiasSampler(self.kernel, self.draws, inducing_points, draw_indices, sweep_indices)
        if len(points) <= MAX_JOINT_POINT_COUNT:
            return sampler.sample_jointly(points, rng)
        return sampler.sample_from_anchors(points, rng)

    @override
    def compute_precision_rows(self, rows: MeasuredRows) -> RowPrecision:
        return _InducingPointPrecision(self, rows)


class _InducingPointPrecision(RowPrecision):
    def __init__(self, bias: FittedBias, rows: MeasuredRows) -> None:
        self._draws = bias.draws
        inducing_points = bias.points[bias.draws.inducing_indices]
        self._is_dense = len(inducing_points) == len(bias.points)
        interpolation = self._compute_interpolation(bias.kernel, inducing_points, rows)
        self._regression = bias.draws.inducing_noise_covariance @ interpolation * rows.precision
        self._covariance = JointCovariance(
            bias.kernel, inducing_points, bias.draws.inducing_noise_covariance, bias.draws.nodes
        )
        if self._is_dense:
            leverage = rows.precision / bias.precision[rows.point_indices]
        else:
            leverage = (interpolation * self._regression).sum(axis=0)
        super().__init__(rows, interpolation, leverage)

    def _compute_interpolation(
        self, kernel: Kernel, inducing_points: FloatArray, rows: MeasuredRows
    ) -> FloatArray:
        inducing_count = len(inducing_points)
        if self._is_dense or not inducing_count:
            return np.asarray(np.arange(inducing_count)[:, None] == rows.point_indices, dtype=float)
        points = np.vstack([inducing_points, rows.inputs])
        basis = Basis.from_inducing_points(
            kernel,
            self._draws.inducing_lengthscales,
            points,
            DiagonalCovariance(np.ones(len(points))),
            np.arange(inducing_count),
        )
        return basis.interpolate_coefficients(np.eye(inducing_count))[:, inducing_count:]

    @override
    def compute_projection_residual(self, draw_indices: IntArray, model_values: FloatArray) -> FloatArray:
        if self._is_dense:
            return super().compute_projection_residual(draw_indices, model_values)
        return np.asarray(
            self._rows.values
            - model_values
            - self.interpolate_coefficients(self._draws.residuals[draw_indices])
        )

    @override
    def remove_basis_component(self, residuals: FloatArray) -> FloatArray:
        return (
            residuals
            if self._is_dense
            else residuals - self.interpolate_coefficients(residuals @ self._regression.T)
        )

    @override
    def compute_terms(self, draw_index: int) -> PrecisionTerms:
        draws = self._draws
        ratio = draws.bias_sd[[draw_index]] / draws.noise_sd[draw_index]
        inducing_count = len(draws.inducing_indices)
        factor = self._covariance.compute_cholesky(
            Hyperparameters(np.ones(1), ratio, draws.lengthscales[[draw_index]])
        )[0]
        node_loadings, innovation_factor = (
            factor[inducing_count:, :inducing_count],
            factor[inducing_count:, inducing_count:],
        )

        def whiten_columns(columns: FloatArray) -> FloatArray:
            return np.asarray(
                solve_triangular(
                    factor[:inducing_count, :inducing_count], columns, lower=True, check_finite=False
                )
            )

        def solve_residuals(coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
            whitened = whiten_columns(coefficients.T).T
            return whitened @ whitened_rows, whitened @ node_loadings.T

        whitened_rows = whiten_columns(self._regression)
        return PrecisionTerms(
            self._residual_diagonal + sum_squares(whitened_rows.T),
            solve_residuals,
            node_loadings @ whitened_rows,
            innovation_factor @ innovation_factor.T,
        )


@dataclass(frozen=True)
class _BiasSampler:
    """Draws the bias once for each of `draw_indices`; from its prior if `inducing_points` is None."""

    kernel: Kernel
    draws: BiasDraws
    inducing_points: FloatArray | None
    draw_indices: IntArray
    sweep_indices: IntArray

    def sample_jointly(self, points: FloatArray, rng: np.random.Generator) -> ConditionalDraws:
        """Draw exactly, with one Cholesky factor of the stored and new sites for each group of draws."""
        covariance, values = self._build_joint_covariance(points)
        known_count = values.shape[1]
        known, new = slice(known_count), slice(known_count, None)
        scale = self.draws.noise_sd[self.draw_indices, None]
        groups, hyperparameters = self._group_draws(covariance.size)
        means = np.zeros((len(self.draw_indices), len(points)))
        variance = np.zeros(len(points))
        innovations = rng.standard_normal(means.shape) * scale
        for batch in split_into_batches(len(groups), covariance.size**2):
            for group, factor in zip(
                groups[batch], covariance.compute_cholesky(hyperparameters[batch]), strict=True
            ):
                whitened = solve_triangular(
                    factor[known, known], values[group].T, lower=True, check_finite=False
                )
                means[group] = (factor[new, known] @ whitened).T
                innovations[group] = innovations[group] @ factor[new, new].T
                variance += sum_squares(factor[new, new]) * (scale[group] ** 2).sum()
        return ConditionalDraws(means, variance / len(self.draw_indices), means + innovations)

    def sample_from_anchors(self, points: FloatArray, rng: np.random.Generator) -> ConditionalDraws:
        """Draw jointly at anchor points, interpolate to `points`, and add independent interpolation errors."""
        lengthscales = np.quantile(
            self.draws.lengthscales[self.draw_indices], _ANCHOR_LENGTHSCALE_QUANTILE, axis=0
        )
        ratio = float(np.median(self.draws.bias_sd / self.draws.noise_sd))
        anchors = self._select_anchors(points, lengthscales, ratio, rng)
        anchor_values = self.sample_jointly(anchors, rng).draws
        kriging = Kriging(
            self._build_prior_covariance(anchors), Hyperparameters(np.ones(1), np.ones(1), lengthscales[None])
        )
        whitened = kriging.whiten_values(anchor_values)
        bias_sd = self.draws.bias_sd[self.draw_indices, None]
        values = np.empty((len(self.draw_indices), len(points)))
        for batch in split_into_batches(len(points), len(anchors), limit=100_000):
            sites = Sites.from_points(points[batch])
            loadings = kriging.compute_loadings(kriging.build_cross_correlation(sites))
            values[:, batch] = whitened @ loadings.T
            error_sd = np.sqrt(kriging.compute_variance(sites, loadings))
            if error_sd.max() * ratio > _NEGLIGIBLE_ERROR:
                values[:, batch] += bias_sd * error_sd * rng.standard_normal((len(values), len(sites)))
        return ConditionalDraws(values, np.zeros(len(points)), values)

    def _select_anchors(
        self, points: FloatArray, lengthscales: FloatArray, ratio: float, rng: np.random.Generator
    ) -> FloatArray:
        inducing_points = points[:0] if self.inducing_points is None else self.inducing_points
        indices = rng.permutation(len(points))[: _MAX_CANDIDATE_COUNT - len(inducing_points)]
        return select_anchor_points(
            self.kernel,
            lengthscales,
            np.vstack([inducing_points, points[indices]]),
            inducing_points,
            signal_to_noise=_EQUIVALENT_MEASUREMENT_COUNT * ratio**2,
            max_count=len(inducing_points) + MAX_JOINT_POINT_COUNT,
        )

    def _build_prior_covariance(self, points: FloatArray) -> JointCovariance:
        return JointCovariance(self.kernel, points[:0], np.empty((0, 0)), Sites.from_points(points))

    def _build_joint_covariance(self, points: FloatArray) -> tuple[JointCovariance, FloatArray]:
        """Return the covariance of the stored sites and `points`, and the stored values (draws, stored sites)."""
        draws, indices = self.draws, self.draw_indices
        if self.inducing_points is None:
            return self._build_prior_covariance(points), np.empty((len(indices), 0))
        sites = draws.nodes + Sites.from_points(points)
        covariance = JointCovariance(
            self.kernel, self.inducing_points, draws.inducing_noise_covariance, sites
        )
        return covariance, np.hstack([draws.residuals[indices], draws.node_values[indices]])

    def _group_draws(self, site_count: int) -> tuple[list[IntArray], Hyperparameters]:
        """Return the groups that share a factorisation, and each group's hyperparameters for a unit noise sd."""
        sweep_starts = np.flatnonzero(np.diff(self.sweep_indices, prepend=-1))
        groups = np.split(np.arange(len(self.draw_indices)), sweep_starts[1:])
        max_group_count = get_max_sweep_count(site_count)
        if len(groups) > 2 * max_group_count:
            groups = group_similar_draws(self.draws, self.draw_indices, max_group_count)
        indices = self.draw_indices[[group[len(group) // 2] for group in groups]]
        ratios = (self.draws.bias_sd / self.draws.noise_sd)[indices]
        return groups, Hyperparameters(np.ones(len(indices)), ratios, self.draws.lengthscales[indices])


def get_max_sweep_count(site_count: int) -> int:
    """Return the number of factorisations over `site_count` sites that take about a second."""
    return max(_MIN_SWEEP_COUNT, int(_FACTORISATION_BUDGET / site_count**2))
