"""The marginal likelihood of a noise covariance, with the model linearised and an unconstrained bias.

The residuals are r = Q δ + Φ β + ε. The columns of Q span the model's gradient and δ has a flat prior. Φ is a
Nyström factor of the bias's kernel, and ε has the candidate covariance times the noise variance. δ, β and that
variance are integrated analytically, and the bias's sd and lengthscale on a grid, so one candidate costs a few
small matrix products.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthocal.bias.basis import select_inducing_points
from orthocal.bias.hyperpriors import HyperPrior
from orthocal.bias.kernels import Correlation, Kernel, Sites
from orthocal.noise.covariance import NoiseCovariance
from orthocal.utilities.arrays import FloatArray, sum_squares

# The grid of the log ratio of bias sd to noise sd. The step is below that ratio's posterior sd.
_LOG_RATIOS = np.arange(-3, 10, 0.5)
# The lengthscale grid starts at this multiple of the pilot's estimate, and ends this far above that or the prior's
# median. The pilot takes correlated noise for bias, so its estimate is a lower limit.
_MIN_LENGTHSCALE_FACTOR = 0.6
_MAX_LENGTHSCALE_FACTOR = 2.5
# The inducing points below resolve no lengthscale shorter than this fraction of the prior's median.
MIN_RELATIVE_LENGTHSCALE = 1 / 12
_MAX_LENGTHSCALE_STEP = 1.8
# For each input of the bias. Detail that these cannot resolve is left to the pilot's solver.
_INDUCING_POINTS_PER_INPUT = 48
_MAX_INDUCING_POINT_COUNT = 128
# A direction of the bias is dropped if its variance is below this fraction of the noise's, at the pilot's ratio.
_NEGLIGIBLE_VARIANCE = 1e-3
# A direction of the gradient is dropped below this relative singular value, which is finite-difference error.
_RANK_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Evidence:
    """A log marginal likelihood, with the posterior mean and covariance of the least-squares fit to reality."""

    log_marginal: float
    mean: FloatArray
    covariance: FloatArray

    def compute_divergence(self, approximation: Evidence) -> float:
        """Return the Kullback-Leibler divergence per parameter from this Gaussian to `approximation`."""
        difference, dimension = self.mean - approximation.mean, len(self.mean)
        ratio = np.linalg.solve(approximation.covariance, self.covariance)
        distance = difference @ np.linalg.solve(approximation.covariance, difference)
        return float(np.trace(ratio) - dimension - np.linalg.slogdet(ratio)[1] + distance) / (
            2 * max(dimension, 1)
        )


def mix_evidence(components: Sequence[Evidence], prior_probabilities: FloatArray) -> Evidence:
    """Return the evidence of the mixture of `components`."""
    log_marginals = np.array([component.log_marginal for component in components])
    with np.errstate(divide="ignore"):
        log_weights = log_marginals + np.log(prior_probabilities)
    means = np.array([component.mean for component in components])
    return _average_evidence(log_weights, means, np.array([component.covariance for component in components]))


def _average_evidence(log_weights: FloatArray, means: FloatArray, covariances: FloatArray) -> Evidence:
    """Return the total of `log_weights` (count,), and the moments of the mixture of these Gaussians."""
    weights = np.exp(log_weights - log_weights.max())
    total = weights.sum()
    mean = weights @ means / total
    deviations = means - mean
    covariance = (np.tensordot(weights, covariances, 1) + (weights * deviations.T) @ deviations) / total
    return Evidence(float(log_weights.max() + np.log(total)), mean, covariance)


@dataclass(frozen=True)
class LinearisedOutput:
    """Some rows of one output. Vectors are stored as rows, with one element for each measurement.

    Attributes:
        residuals: measurements minus the model.
        gradient_basis: Qᵀ, orthonormal.
        bias_factors: Φᵀ for each lengthscale on the grid.
        log_priors: (lengthscales, ratios), of the grid.
        known_sd: the noise sd, or None to integrate it out under a flat prior.
    """

    residuals: FloatArray
    gradient_basis: FloatArray
    bias_factors: Sequence[FloatArray]
    log_priors: FloatArray
    known_sd: float | None

    def compute_evidence(self, covariance: NoiseCovariance) -> Evidence:
        """Return the evidence for noise with this `covariance`."""
        gradients = covariance.whiten_values(self.gradient_basis)
        cholesky = np.linalg.cholesky(gradients @ gradients.T)
        whitener = np.linalg.inv(cholesky)
        regression = _Regression(whitener @ gradients, whitener)
        residuals = regression.split_vectors(covariance.whiten_values(self.residuals))
        terms = [
            self._integrate_bias(regression, residuals, factor, covariance.whiten_values(factor))
            for factor in self.bias_factors
        ]
        log_likelihood, means, covariances = map(np.concatenate, zip(*terms, strict=True))
        log_normaliser = -0.5 * covariance.log_determinant - np.log(np.diag(cholesky)).sum()
        return _average_evidence(
            log_likelihood + self.log_priors.ravel() + log_normaliser, means, covariances
        )

    def _integrate_bias(
        self,
        regression: _Regression,
        residuals: tuple[FloatArray, FloatArray],
        factor: FloatArray,
        whitened_factor: FloatArray,
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the log likelihood, and the fit's mean and covariance, for each ratio at one lengthscale."""
        least_squares, remainder = residuals
        factor_coefficients, factor_remainder = regression.split_vectors(whitened_factor)
        eigenvalues, eigenvectors = np.linalg.eigh(factor_remainder @ factor_remainder.T)
        scores = (factor_remainder @ remainder) @ eigenvectors
        # The least-squares fit to reality is δ + Qᵀ Φ β, so this is its dependence on each eigenvector of β.
        loadings = eigenvectors.T @ (factor @ self.gradient_basis.T - factor_coefficients)
        variances = 1 / (np.exp(-2 * _LOG_RATIOS)[:, None] + np.maximum(eigenvalues, 0))
        total = remainder @ remainder
        squares = np.maximum(total - variances @ scores**2, 1e-14 * total + 1e-300)
        log_likelihood = 0.5 * np.log(variances).sum(axis=1) - len(eigenvalues) * _LOG_RATIOS
        if self.known_sd is None:
            degrees_of_freedom = len(remainder) - len(least_squares) - 1
            log_likelihood -= 0.5 * degrees_of_freedom * np.log(squares)
            noise_variance = squares / (degrees_of_freedom - 2)
        else:
            log_likelihood -= 0.5 * squares / self.known_sd**2
            noise_variance = np.full(len(squares), self.known_sd**2)
        covariances = (
            regression.whitener.T @ regression.whitener + (variances[:, None] * loadings.T) @ loadings
        )
        return (
            log_likelihood,
            least_squares + (variances * scores) @ loadings,
            covariances * noise_variance[:, None, None],
        )

    def scale_bias(self, amplitudes: FloatArray) -> LinearisedOutput:
        """Return the output with a bias whose sd in each row is proportional to `amplitudes`."""
        return replace(self, bias_factors=[factor * amplitudes for factor in self.bias_factors])

    def remove_unresolved_bias(self, bias: FloatArray) -> LinearisedOutput:
        """Subtract the part of an estimated `bias` that the factors cannot represent, which would pass for noise."""
        basis = np.vstack([self.gradient_basis, self.bias_factors[0]])
        basis /= np.sqrt(sum_squares(basis))[:, None]
        resolved = np.linalg.lstsq(basis @ basis.T, basis @ bias, rcond=1e-12)[0] @ basis
        return replace(self, residuals=self.residuals - (bias - resolved))


@dataclass(frozen=True)
class _Regression:
    """Generalised least squares on the gradient. `basis` is `whitener` times the whitened gradient, and orthonormal."""

    basis: FloatArray
    whitener: FloatArray

    def split_vectors(self, whitened: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the coefficients of `whitened` vectors on the gradient, and what the gradient leaves of them."""
        projections = whitened @ self.basis.T
        return projections @ self.whitener, whitened - projections @ self.basis


def build_gradient_basis(gradients: FloatArray) -> FloatArray:
    """Return orthonormal rows that span `gradients` (parameters, rows)."""
    norms = np.sqrt(sum_squares(gradients))
    _, singular_values, directions = np.linalg.svd(
        gradients[norms > 0] / norms[norms > 0, None], full_matrices=False
    )
    return directions[singular_values > _RANK_TOLERANCE]


def build_bias_grid(
    kernel: Kernel, hyperprior: HyperPrior, points: FloatArray, *, lengthscales: FloatArray, ratio: float
) -> tuple[list[FloatArray], FloatArray]:
    """Return the `bias_factors` and `log_priors` of a `LinearisedOutput`.

    Args:
        kernel: of the bias.
        hyperprior: of the output's hyperparameters.
        points: (rows, inputs).
        lengthscales: the pilot's estimate.
        ratio: the pilot's estimate of the bias sd over the noise sd; zero for a model without bias.
    """
    log_ratio_prior = hyperprior.compute_log_ratio_density(_LOG_RATIOS)
    if not ratio:
        return [np.empty((0, len(points)))], log_ratio_prior[None]
    grid = _build_lengthscale_grid(hyperprior, lengthscales)
    max_count = int(np.clip(_INDUCING_POINTS_PER_INPUT * len(lengthscales), 1, _MAX_INDUCING_POINT_COUNT))
    signal_to_noise = max(ratio, 5.0) ** 2 * len(points) / _NEGLIGIBLE_VARIANCE
    inducing_indices = np.arange(len(points))
    if len(points) > max_count:
        inducing_indices = select_inducing_points(
            kernel, grid[0], points, signal_to_noise, min_count=1, max_count=max_count
        )[0]
    correlations = Correlation(
        kernel, Sites.from_points(points[inducing_indices]), Sites.from_points(points)
    )(grid)
    factors = []
    for cross in correlations:
        eigenvalues, eigenvectors = np.linalg.eigh(cross[:, inducing_indices])
        is_kept = eigenvalues / len(inducing_indices) > max(1 / signal_to_noise, 1e-13)
        factors.append((eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T @ cross)
    log_lengthscales = np.log(grid[:, hyperprior.inferred_lengthscale_indices])
    return factors, hyperprior.compute_log_lengthscale_density(log_lengthscales)[:, None] + log_ratio_prior


def _build_lengthscale_grid(hyperprior: HyperPrior, lengthscales: FloatArray) -> FloatArray:
    """Return multiples of the inferred `lengthscales`, at most a factor of about two apart."""
    inferred = hyperprior.inferred_lengthscale_indices
    if not inferred.size:
        return lengthscales[None]
    log_shortfall = np.log(hyperprior.get_median().lengthscales[0] / lengthscales)[inferred].mean()
    low = max(np.log(_MIN_LENGTHSCALE_FACTOR), log_shortfall + np.log(MIN_RELATIVE_LENGTHSCALE))
    high = np.log(_MAX_LENGTHSCALE_FACTOR) + max(log_shortfall, 0)
    count = int(np.ceil((high - low) / np.log(_MAX_LENGTHSCALE_STEP))) + 1
    grid = np.tile(lengthscales, (count, 1))
    grid[:, inferred] *= np.exp(np.linspace(low, high, count))[:, None]
    return grid
