"""Factorisations of one output's covariance, which depend on the hyperparameters but not on θ."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular

from orthocal.bias.kernels import Correlation, Kernel, Sites, compute_prior_variances
from orthocal.utilities.arrays import FloatArray, IntArray, split_into_batches, sum_squares

# Close nodes make the covariance numerically singular, so its diagonal grows by this fraction for each site.
_JITTER_PER_SITE = 2e-15
# The factor on the jitter after each failed factorisation.
_JITTER_GROWTH = 100


@dataclass(frozen=True)
class Hyperparameters:
    """A batch of hyperparameter values for one output."""

    noise_sd: FloatArray  # (batch,)
    bias_sd: FloatArray  # (batch,)
    lengthscales: FloatArray  # (batch, inputs of the bias)

    def __getitem__(self, index: slice | IntArray) -> Hyperparameters:
        return Hyperparameters(self.noise_sd[index], self.bias_sd[index], self.lengthscales[index])


@dataclass
class CovarianceFactor:
    """A batch of factors of the joint covariance of the residuals' coefficients and the bias at the nodes.

    It is mutable and is indexed like an array: a slice is a view, and item assignment writes in place. A sampler
    assigns accepted proposals to its own deep copy, which avoids copying every chain's matrices at each step.

    Attributes:
        whitener: (batch, coefficients, whitened). `coefficients @ whitener` are independent with unit variance.
        node_rows: (batch, nodes, whitened + nodes). Maps independent standard normals to the weighted node bias.
        noise_sd: (batch,).
        log_normaliser: (batch,), minus half the log determinant of the measurements' covariance.
    """

    whitener: FloatArray
    node_rows: FloatArray
    noise_sd: FloatArray
    log_normaliser: FloatArray

    def __getitem__(self, index: slice | IntArray) -> CovarianceFactor:
        return CovarianceFactor(
            self.whitener[index], self.node_rows[index], self.noise_sd[index], self.log_normaliser[index]
        )

    def __setitem__(self, index: IntArray, other: CovarianceFactor) -> None:
        for name, array in vars(self).items():
            array[index] = getattr(other, name)


class JointCovariance:
    """The joint covariance of one output's residuals at `inducing_points` and its bias at `nodes`.

    `noise_covariance` is that of the residuals' noise, divided by the noise variance.
    """

    def __init__(
        self,
        kernel: Kernel,
        inducing_points: FloatArray,
        noise_covariance: FloatArray,
        nodes: Sites | None = None,
    ) -> None:
        self.kernel = kernel
        self.sites = (
            Sites.from_points(inducing_points)
            if nodes is None
            else Sites.from_points(inducing_points) + nodes
        )
        self._noise_covariance = noise_covariance
        self._correlation = Correlation(kernel, self.sites)

    @property
    def size(self) -> int:
        """The row count of the matrix."""
        return len(self.sites)

    def compute_cholesky(self, hyperparameters: Hyperparameters) -> FloatArray:
        """Return the lower Cholesky factors, (batch, sites, sites)."""
        jitter = _JITTER_PER_SITE * len(self.sites)
        matrices = self._build_matrices(hyperparameters, jitter)
        for index, matrix in enumerate(matrices if len(self.sites) else ()):
            increased_jitter = jitter
            while lapack.dpotrf(matrix.T, overwrite_a=True, clean=True)[1]:
                increased_jitter *= _JITTER_GROWTH
                matrix[:] = self._build_matrices(hyperparameters[index : index + 1], increased_jitter)[0]
        return matrices

    def _build_matrices(self, hyperparameters: Hyperparameters, jitter: float) -> FloatArray:
        inducing_count = len(self._noise_covariance)
        matrices = self._correlation(hyperparameters.lengthscales)
        matrices *= hyperparameters.bias_sd[:, None, None] ** 2
        matrices[:, :inducing_count, :inducing_count] += (
            hyperparameters.noise_sd[:, None, None] ** 2 * self._noise_covariance
        )
        np.einsum("bii->bi", matrices)[:] *= 1 + jitter
        return matrices

    def compute_factor(
        self, hyperparameters: Hyperparameters, measurement_count: int, weight_factor: FloatArray
    ) -> CovarianceFactor:
        """Return a factor for each value, with the nodes weighted by `weight_factor` (a vector or a matrix)."""
        inducing_count = len(self._noise_covariance)
        cholesky_factors = self.compute_cholesky(hyperparameters)
        whitener = np.empty((len(cholesky_factors), inducing_count, inducing_count))
        if inducing_count:
            for index, factor in enumerate(cholesky_factors):
                whitener[index] = lapack.dtrtri(factor[:inducing_count, :inducing_count].T)[0]
        if weight_factor.ndim == 2:
            node_rows = weight_factor @ cholesky_factors[:, inducing_count:]
        else:
            node_rows = weight_factor[:, None] * cholesky_factors[:, inducing_count:]
        log_diagonal = np.log(np.einsum("bii->bi", cholesky_factors)[:, :inducing_count]).sum(axis=1)
        noise_sd = hyperparameters.noise_sd
        log_normaliser = -log_diagonal - (measurement_count - inducing_count) * np.log(noise_sd)
        return CovarianceFactor(whitener, node_rows, noise_sd.copy(), log_normaliser)


class Kriging:
    """The bias conditional on values at the sites of `covariance`, for one value of the hyperparameters."""

    def __init__(self, covariance: JointCovariance, hyperparameters: Hyperparameters) -> None:
        self._covariance = covariance
        self._lengthscales = hyperparameters.lengthscales
        self._variance = float(hyperparameters.bias_sd[0]) ** 2
        self._cholesky_factor = covariance.compute_cholesky(hyperparameters)[0]

    def whiten_values(self, values: FloatArray) -> FloatArray:
        """Return `values` (..., known sites) as independent variables of unit variance."""
        return np.asarray(solve_triangular(self._cholesky_factor, values.T, lower=True, check_finite=False).T)

    def build_cross_correlation(self, sites: Sites) -> Correlation:
        """Return the correlation of `sites` with the known sites, for `compute_loadings`."""
        return Correlation(self._covariance.kernel, sites, self._covariance.sites)

    def compute_loadings(self, cross: Correlation) -> FloatArray:
        """Return the matrix (new sites, known sites) that maps whitened values to the conditional mean."""
        return self.whiten_values(self._variance * cross(self._lengthscales)[0])

    def compute_mean(self, sites: Sites, values: FloatArray) -> FloatArray:
        """Return the conditional mean at `sites`, given `values` (known sites,)."""
        weights = self._variance * solve_triangular(
            self._cholesky_factor, self.whiten_values(values), lower=True, trans="T"
        )
        batches = split_into_batches(len(sites), len(weights), limit=100_000)
        return np.concatenate(
            [self.build_cross_correlation(sites[batch])(self._lengthscales)[0] @ weights for batch in batches]
        )

    def smooth_values(self, values: FloatArray) -> FloatArray:
        """Return the conditional mean at the known sites, given `values` there."""
        return self.compute_mean(self._covariance.sites, values) if len(values) else values

    def compute_variance(self, sites: Sites, loadings: FloatArray) -> FloatArray:
        """Return the conditional variance at `sites`, given their `loadings`."""
        prior = self._variance * compute_prior_variances(
            self._covariance.kernel, sites, self._lengthscales[0]
        )
        return np.asarray(np.maximum(prior - sum_squares(loadings), 0))

    def compute_covariance(self, sites: Sites, functionals: FloatArray) -> FloatArray:
        """Return the conditional covariance of linear `functionals` (count, sites) of the bias."""
        all_sites, known_count = self._covariance.sites + sites, self._covariance.size
        cross_correlation = np.zeros((len(functionals), len(all_sites)))
        for batch in split_into_batches(len(sites), len(all_sites), limit=100_000):
            cross_correlation += (
                functionals[:, batch]
                @ Correlation(self._covariance.kernel, sites[batch], all_sites)(self._lengthscales)[0]
            )
        prior = cross_correlation[:, known_count:] @ functionals.T
        loadings = self.whiten_values(self._variance * cross_correlation[:, :known_count])
        return np.asarray(self._variance * prior - loadings @ loadings.T)
