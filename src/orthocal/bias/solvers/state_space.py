"""The solver for a rough bias along a long series, which no affordable number of inducing points would resolve.

The model is compressed instead of the bias. Over the posterior its residuals stay within a reduced basis, and so
does its gradient at the nodes. The likelihood then needs only the basis vectors' inner products under the exact
covariance, which `markov` computes.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, override

import numpy as np

from orthocal.bias.basis import Basis
from orthocal.bias.draws import BiasDraws, ReducedBasisState
from orthocal.bias.factorisation import CovarianceFactor, Hyperparameters
from orthocal.bias.kernels import Kernel, Sites
from orthocal.bias.solvers.base import BiasSolver, WeightedNodes
from orthocal.bias.solvers.bins import Bins
from orthocal.bias.solvers.markov import MarkovCorrelation
from orthocal.noise.covariance import DiagonalCovariance
from orthocal.utilities.arrays import FloatArray

# The array elements that the cache of sufficient statistics may hold (160 MB). Clearing it changes no result.
_MAX_CACHE_SIZE = 20_000_000


@dataclass(frozen=True)
class ReducedBasis(Basis):
    """A basis whose coefficients multiply a few basis vectors, instead of being values at inducing points."""

    spans_gradients = True

    @classmethod
    def from_orthonormal_vectors(cls, orthonormal: FloatArray, precision: FloatArray) -> ReducedBasis:
        """Return the basis for `orthonormal` rows (vectors, points), which include the factor `sqrt(precision)`."""
        count = len(orthonormal)
        weights = (orthonormal / np.sqrt(precision)).T
        return cls(np.arange(count), DiagonalCovariance(precision), weights, np.eye(count), np.empty(0))

    @property
    def basis_vectors(self) -> FloatArray:
        """The unweighted basis vectors, (vectors, points)."""
        assert self.interpolation_weights is not None
        return self.interpolation_weights.T


class StateSpaceKriging:
    """The bias along a series conditional on its residuals, for one value of the hyperparameters.

    Covariances are divided by the bias's variance, except in `compute_covariance`.
    """

    def __init__(self, kernel: Kernel, bins: Bins, hyperparameters: Hyperparameters) -> None:
        self._kernel = kernel
        self._bins = bins
        self._sites = Sites.from_points(bins.points)
        self._lengthscales = hyperparameters.lengthscales[0]
        self._variance = float(hyperparameters.bias_sd[0]) ** 2
        self.noise_variance = float(hyperparameters.noise_sd[0]) ** 2 / self._variance / bins.precision
        self._correlation = MarkovCorrelation(kernel, self._sites, self._lengthscales)
        self.whitener = self._correlation.compute_cholesky(self.noise_variance).compute_inverse()

    def apply_precision(self, residuals: FloatArray) -> FloatArray:
        """Multiply `residuals` (count, bin points) by the inverse of their covariance."""
        return self.whitener(self.whitener(residuals), transposed=True)

    def _apply_correlation(
        self, sites: Sites, point_weights: FloatArray, site_weights: FloatArray
    ) -> list[FloatArray]:
        """Return the covariances of functionals with the bias at the bin points and at `sites`."""
        if sites.equal_points(self._bins.points):
            return [self._correlation(point_weights + site_weights)] * 2
        correlation = MarkovCorrelation(self._kernel, self._sites + sites, self._lengthscales)
        return np.split(correlation(np.hstack([point_weights, site_weights])), [len(self._sites)], axis=1)

    def compute_prior_covariance(
        self, sites: Sites, functionals: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the covariance of `functionals` (count, sites) with the bias at the bin points, and mutually."""
        cross, site_covariance = self._apply_correlation(
            sites, np.zeros((len(functionals), len(self._sites))), functionals
        )
        return cross, site_covariance @ functionals.T

    def compute_mean(self, sites: Sites, residuals: FloatArray) -> FloatArray:
        """Return the conditional mean at `sites`, given `residuals` at every measured point."""
        weights = self.apply_precision(self._bins.reduce_values(residuals[None]))
        if sites.equal_points(self._bins.measured_points):
            return self._bins.expand_values(self._correlation(weights)[0])
        return np.asarray(self._apply_correlation(sites, weights, np.zeros((1, len(sites))))[1][0])

    def compute_covariance(self, sites: Sites, functionals: FloatArray) -> FloatArray:
        """Return the conditional covariance of `functionals` (count, sites), in physical units."""
        cross, prior = self.compute_prior_covariance(sites, functionals)
        whitened = self.whitener(cross)
        return np.asarray(self._variance * (prior - whitened @ whitened.T))


class StateSpaceSolver(BiasSolver):
    """Solves the bias exactly on `bins`, for residuals within a reduced basis and a few functionals of the nodes.

    Up to scale, its factors depend only on the shape coordinates: see `compute_shape_coordinates`.
    """

    basis: ReducedBasis

    def __init__(
        self, kernel: Kernel, bins: Bins, basis: ReducedBasis, nodes: WeightedNodes | None = None
    ) -> None:
        super().__init__(kernel, bins.measured_points, basis, nodes)
        self.bins = bins
        self._interpolant: Callable[[FloatArray], FloatArray] | None = None
        self._statistics_cache: dict[bytes, FloatArray] = {}

    @cached_property
    def functionals(self) -> FloatArray:
        """The map (functionals, nodes) from the bias at the nodes to its coefficients in their reduced basis."""
        basis = self.nodes.basis if self.nodes else None
        if basis is None or basis.interpolation_weights is None:
            return np.empty((0, 0))
        return basis.interpolation_weights.T * basis.precision

    @property
    @override
    def matrix_size(self) -> int:
        return len(self.basis.inducing_indices) + 2 * len(self.functionals)

    @property
    @override
    def support_size(self) -> int:
        return len(self.bins.points)

    @property
    @override
    def coefficient_log_determinant(self) -> float:
        return -float(np.log(self.bins.precision).sum())

    @override
    def bind_nodes(self, nodes: WeightedNodes) -> Self:
        return type(self)(self.kernel, self.bins, self.basis, nodes)

    def bind_interpolant(self, interpolant: Callable[[FloatArray], FloatArray]) -> Self:
        """Return a solver that uses `interpolant` instead of `get_sufficient_statistics`, except where it is NaN."""
        solver = copy(self)
        solver._interpolant = interpolant
        return solver

    @override
    def build_predictor(self, hyperparameters: Hyperparameters) -> StateSpaceKriging:
        return StateSpaceKriging(self.kernel, self.bins, hyperparameters)

    @override
    def reduce_residuals(self, residuals: FloatArray) -> FloatArray:
        return residuals

    @override
    def smooth_residuals(self, hyperparameters: Hyperparameters, residuals: FloatArray) -> FloatArray:
        return self.build_predictor(hyperparameters).compute_mean(Sites.from_points(self.points), residuals)

    @override
    def export_draws(
        self,
        hyperparameters: Hyperparameters,
        residuals: FloatArray,
        node_values: FloatArray,
        constraints: FloatArray,
    ) -> BiasDraws:
        draws = super().export_draws(hyperparameters, residuals, node_values, constraints)
        state = ReducedBasisState(self.basis.basis_vectors, self.functionals, self.bins.width)
        return replace(
            draws,
            inducing_indices=draws.inducing_indices[:0],
            inducing_noise_covariance=np.empty((0, 0)),
            reduced_basis=state,
        )

    def get_sufficient_statistics(self, shape_coordinates: FloatArray) -> FloatArray:
        """Return the log normaliser followed by a flattened Gram matrix, for a unit noise sd.

        Both are smooth functions of `shape_coordinates` (1 + inputs of the bias,).
        """
        key = shape_coordinates.tobytes()
        if key not in self._statistics_cache:
            if len(self._statistics_cache) * self.matrix_size**2 > _MAX_CACHE_SIZE:
                self._statistics_cache.clear()
            self._statistics_cache[key] = self._compute_sufficient_statistics(shape_coordinates)
        return self._statistics_cache[key]

    @cached_property
    def _binned_basis(self) -> tuple[FloatArray, FloatArray, tuple[Sites, FloatArray] | None]:
        """The basis vectors at the bin points, the Gram matrix of their within-bin residual, and the functionals."""
        vectors = self.bins.reduce_values(self.basis.basis_vectors)
        bin_residuals = (self.basis.basis_vectors - self.bins.expand_values(vectors)) * np.sqrt(
            self.basis.precision
        )
        return (
            vectors,
            bin_residuals @ bin_residuals.T,
            self.bins.transfer_functionals(self.nodes.sites, self.functionals) if self.nodes else None,
        )

    def _compute_sufficient_statistics(self, shape_coordinates: FloatArray) -> FloatArray:
        ratio = np.exp(shape_coordinates[:1])
        functional_count = len(self.functionals)
        kriging = self.build_predictor(
            Hyperparameters(np.ones(1), ratio, np.exp(shape_coordinates[None, 1:]))
        )
        vectors, within_bins, nodes = self._binned_basis
        whitened = kriging.whitener(vectors) / ratio
        gram = np.zeros((self.matrix_size, self.matrix_size))
        gram[: len(vectors), : len(vectors)] = within_bins
        if nodes:
            cross, prior = kriging.compute_prior_covariance(*nodes)
            data_loadings = kriging.whitener(cross)
            gram[-functional_count:, -functional_count:] = ratio**2 * (
                prior - data_loadings @ data_loadings.T
            )
            whitened = np.vstack([whitened, ratio * data_loadings])
        gram[: len(whitened), : len(whitened)] += whitened @ whitened.T
        return np.append(
            kriging.whitener.compute_log_determinant() - len(self.bins.points) * shape_coordinates[0], gram
        )

    @override
    def factorise_covariance(
        self, hyperparameters: Hyperparameters, measurement_count: int
    ) -> CovarianceFactor:
        shape_coordinates = compute_shape_coordinates(hyperparameters)
        statistics = (
            self._interpolant(shape_coordinates)
            if self._interpolant
            else np.full((len(shape_coordinates), 1 + self.matrix_size**2), np.nan)
        )
        for index in np.flatnonzero(np.isnan(statistics[:, 0])):
            statistics[index] = self.get_sufficient_statistics(shape_coordinates[index])
        whitener, node_rows = _factorise_gram_matrices(
            statistics[:, 1:].reshape(-1, self.matrix_size, self.matrix_size),
            len(self.basis.inducing_indices),
        )
        scale = hyperparameters.noise_sd[:, None, None]
        log_normaliser = statistics[:, 0] - measurement_count * np.log(hyperparameters.noise_sd)
        return CovarianceFactor(
            whitener / scale, node_rows * scale, hyperparameters.noise_sd.copy(), log_normaliser
        )


def compute_shape_coordinates(hyperparameters: Hyperparameters) -> FloatArray:
    """Return log(bias sd / noise sd) and the log lengthscales, (batch, 1 + inputs of the bias)."""
    return np.asarray(
        np.log(
            np.column_stack(
                [hyperparameters.bias_sd / hyperparameters.noise_sd, hyperparameters.lengthscales]
            )
        )
    )


def _factorise_gram_matrices(gram_matrices: FloatArray, vector_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the `whitener` and `node_rows` of a `CovarianceFactor`.

    The nodes load on the whitened basis vectors, on the directions of the whitened data that are orthogonal to
    those, and on innovations that are independent of the data.
    """
    end = (gram_matrices.shape[-1] + vector_count) // 2
    data, nodes, innovations = slice(vector_count), slice(vector_count, end), slice(end, None)
    data_factor = _compute_eigen_factor(gram_matrices[:, data, data])
    data_loadings = np.linalg.solve(data_factor, gram_matrices[:, data, nodes]).mT
    orthogonal_factor = _compute_eigen_factor(
        gram_matrices[:, nodes, nodes] - data_loadings @ data_loadings.mT
    )
    whitener = np.concatenate(
        [data_factor, np.zeros((len(data_factor), vector_count, end - vector_count))], axis=-1
    )
    return whitener, np.concatenate(
        [data_loadings, orthogonal_factor, _compute_eigen_factor(gram_matrices[:, innovations, innovations])],
        axis=-1,
    )


def _compute_eigen_factor(matrices: FloatArray) -> FloatArray:
    """Return a factor `L` with `L @ L.T` equal to each matrix, which rounding may have left slightly indefinite."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    floor = 1e-16 * np.abs(eigenvalues).max(axis=-1, keepdims=True, initial=1e-280)
    return np.asarray(eigenvectors * np.sqrt(np.maximum(eigenvalues, floor))[:, None])
