"""The state-space solver's bias after the fit: draws at new inputs, and the terms of leave-one-out."""

from typing import override

import numpy as np
from scipy import sparse

from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.kernels import Sites, compute_prior_variances
from orthocal.bias.posterior.base import (
    ConditionalDraws,
    FittedBias,
    MeasuredRows,
    PrecisionTerms,
    RowPrecision,
)
from orthocal.bias.posterior.draw_groups import group_similar_draws, select_hyperparameters
from orthocal.bias.solvers.bins import Bins
from orthocal.bias.solvers.markov import MarkovCorrelation
from orthocal.bias.solvers.state_space import StateSpaceKriging
from orthocal.utilities.arrays import FloatArray, IntArray, find_unique_rows, split_into_batches

# Each value of the hyperparameters costs a few passes over the series, so a group of similar draws shares one.
# The budget limits the number of groups times the number of sites.
_SITE_BUDGET = 200_000
_MAX_GROUP_COUNT = 24

# The relative variance that keeps the noise-free prior covariance positive definite.
_JITTER = 1e-13


class StateSpaceBias(FittedBias):
    """A bias that is stored by the residuals' coefficients in a reduced basis."""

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
        draws = _sample_series(self, points, draw_indices, from_prior=from_prior, rng=rng)
        return ConditionalDraws(draws, np.zeros(len(points)), draws)

    @override
    def compute_precision_rows(self, rows: MeasuredRows) -> RowPrecision:
        return _StateSpacePrecision(self, rows)


def _sample_series(
    bias: FittedBias,
    points: FloatArray,
    draw_indices: IntArray,
    *,
    from_prior: bool,
    rng: np.random.Generator,
) -> FloatArray:
    """Return the bias (draws, points): prior draws, corrected to agree with the residuals and the nodes."""
    series = _StoredSeries(bias, is_binned=True)
    known_sites = Sites.from_points(series.bins.points) + series.nodes
    new_sites = Sites.from_points(points)
    sites, site_indices = _find_unique_sites(new_sites if from_prior else known_sites + new_sites)
    group_count = int(np.clip(_SITE_BUDGET // len(sites), 1, _MAX_GROUP_COUNT))
    draws = np.empty((len(draw_indices), len(points)))
    for group in group_similar_draws(bias.draws, draw_indices, group_count):
        hyperparameters = select_hyperparameters(bias.draws, draw_indices[group[[len(group) // 2]]])
        lengthscales = hyperparameters.lengthscales[0]
        correlation = MarkovCorrelation(bias.kernel, sites, lengthscales)
        factor = correlation.compute_cholesky(
            _JITTER * compute_prior_variances(bias.kernel, sites, lengthscales)
        )
        correction = None
        if not from_prior:
            known_indices = site_indices[: len(known_sites)]
            correction = _MatheronCorrection(series, hyperparameters, correlation, known_indices, len(sites))
        for batch in split_into_batches(len(group), len(sites), limit=2_000_000):
            batch_indices = draw_indices[group[batch]]
            values = factor(_sample_centred_normals(len(batch_indices), len(sites), rng))
            if correction:
                values += correction(values, batch_indices, rng)
            draws[group[batch]] = hyperparameters.bias_sd * values.T[site_indices[-len(points) :]].T
    return draws


class _StateSpacePrecision(RowPrecision):
    """Every distinct input has a coefficient of its own, stored as a combination of the reduced basis."""

    def __init__(self, bias: FittedBias, rows: MeasuredRows) -> None:
        self._series = _StoredSeries(bias, is_binned=False)
        self._replicate_fractions = rows.precision / bias.precision[rows.point_indices]
        super().__init__(rows, self._series.basis_vectors[:, rows.point_indices], self._replicate_fractions)

    @override
    def compute_terms(self, draw_index: int) -> PrecisionTerms:
        series, indices, fractions = self._series, self._rows.point_indices, self._replicate_fractions
        hyperparameters = select_hyperparameters(series.draws, np.array([draw_index]))
        predictor = series.build_predictor(hyperparameters)
        bias_variance = float(hyperparameters.bias_sd[0]) ** 2
        noise_variance = hyperparameters.noise_sd[0] ** 2
        cross, prior = (
            bias_variance * matrix
            for matrix in predictor.compute_prior_covariance(series.nodes, series.functionals)
        )
        diagonal = predictor.whitener.sum_column_squares() / bias_variance
        solved, loadings = (
            predictor.apply_precision(matrix) / bias_variance for matrix in (series.basis_vectors, cross)
        )
        to_rows = noise_variance * solved[:, indices] * fractions
        to_nodes = solved @ cross.T
        return PrecisionTerms(
            self._residual_diagonal + noise_variance * diagonal[indices] * fractions**2,
            lambda coefficients: (coefficients @ to_rows, coefficients @ to_nodes),
            loadings[:, indices] * fractions,
            (prior - loadings @ cross.T) / noise_variance,
        )


class _StoredSeries:
    """One output's stored bias, with its reduced basis at the fit's bin points, or unbinned."""

    def __init__(self, bias: FittedBias, *, is_binned: bool) -> None:
        self._kernel = bias.kernel
        self.draws = bias.draws
        state = self.draws.reduced_basis
        assert state is not None
        self.bins = Bins.from_width(
            bias.kernel, bias.points, bias.precision, state.bin_width if is_binned else 0.0
        )
        self.basis_vectors = self.bins.reduce_values(state.basis_vectors)
        self.nodes, self.functionals = self.bins.transfer_functionals(
            self.draws.nodes, state.node_functionals
        )

    def build_predictor(self, hyperparameters: Hyperparameters) -> StateSpaceKriging:
        return StateSpaceKriging(self._kernel, self.bins, hyperparameters)


class _MatheronCorrection:
    """The term that conditions prior draws on the stored values (Matheron's rule), divided by the bias's sd."""

    def __init__(
        self,
        series: _StoredSeries,
        hyperparameters: Hyperparameters,
        correlation: MarkovCorrelation,
        known_indices: IntArray,
        site_count: int,
    ) -> None:
        self._series = series
        self._bias_sd = hyperparameters.bias_sd
        self._correlation = correlation
        self._kriging = series.build_predictor(hyperparameters)
        point_indices, node_indices = np.split(known_indices, [len(series.bins.points)])
        self._point_selection = _build_selection_matrix(point_indices, site_count)
        self._node_selection = _build_selection_matrix(node_indices, site_count)
        self._functionals = series.functionals @ self._node_selection
        functional_covariance = correlation(self._functionals)
        self._cross = functional_covariance @ self._point_selection.T
        self._regression = self._kriging.apply_precision(self._cross)
        conditional_covariance = (
            functional_covariance @ self._functionals.T - self._regression @ self._cross.T
        )
        self._gain = np.linalg.pinv(conditional_covariance, rcond=1e-12, hermitian=True)

    def __call__(
        self, prior_draws: FloatArray, draw_indices: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        draws, basis_vectors = self._series.draws, self._series.basis_vectors
        noise = np.sqrt(self._kriging.noise_variance) * _sample_centred_normals(
            len(draw_indices), len(self._kriging.noise_variance), rng
        )
        point_residuals = (
            draws.residuals[draw_indices] / self._bias_sd @ basis_vectors
            - prior_draws @ self._point_selection.T
            - noise
        )
        node_residuals = draws.node_values[draw_indices] / self._bias_sd - prior_draws @ self._functionals.T
        node_weights = (node_residuals - point_residuals @ self._regression.T) @ self._gain
        weights = self._kriging.apply_precision(point_residuals) - node_weights @ self._regression
        return self._correlation(weights @ self._point_selection + node_weights @ self._functionals)


def _build_selection_matrix(indices: IntArray, site_count: int) -> sparse.csr_array:
    return sparse.csr_array(
        (np.ones(len(indices)), indices, np.arange(len(indices) + 1)), shape=(len(indices), site_count)
    )


def _find_unique_sites(sites: Sites) -> tuple[Sites, IntArray]:
    rows, indices = find_unique_rows(np.hstack([sites.points, sites.derivative_orders]))
    points, orders = np.split(rows, 2, axis=1)
    return Sites(points, orders.astype(np.int8)), indices


def _sample_centred_normals(draw_count: int, site_count: int, rng: np.random.Generator) -> FloatArray:
    """Return standard normal rows whose mean is zero, so that the draws' mean has no Monte Carlo error."""
    normals = rng.standard_normal((site_count, draw_count)).T
    if draw_count > 1:
        normals -= normals.mean(axis=0)
        normals *= np.sqrt(draw_count / (draw_count - 1))
    return normals
