"""The exact posterior of a model that is linear in θ, by textbook dense algebra. It shares no code with orthocal.

The constrained covariance is that of Plumlee's (2017) Theorem 3, and θ's prior is flat. The hyperparameters are
integrated out by importance sampling.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, stats
from scipy.special import roots_legendre, softmax


def matern52(left, right, lengthscales):
    result = 1.0
    for a, b, lengthscale in zip(left.T, right.T, lengthscales, strict=True):
        s = np.sqrt(5) * np.abs(a[:, None] - b) / lengthscale
        result = result * (1 + s + s**2 / 3) * np.exp(-s)
    return result


def multiply_correlation(left, right, lengthscales, columns):
    """The correlation matrix times `columns`, in blocks of rows to limit memory."""
    return np.vstack(
        [matern52(left[k : k + 16], right, lengthscales) @ columns for k in range(0, len(left), 16)]
    )


def build_quadrature(domain, count, is_smooth=True):
    """About `count` nodes in a box, and their weights: Gauss-Legendre if smooth in few inputs, or Sobol."""
    low, high = np.array(domain).T
    if len(domain) > 3 or not is_smooth:
        return low + (high - low) * stats.qmc.Sobol(len(domain), rng=7).random(count), np.ones(count)
    roots, weights = roots_legendre(round(count ** (1 / len(domain))))
    unit, weights = (
        np.reshape(np.meshgrid(*[array] * len(domain)), (len(domain), -1)) for array in (roots, weights)
    )
    return low + (high - low) * (unit.T + 1) / 2, weights.prod(axis=0)


@dataclass
class Dense:
    """`columns(x)` is the model's design matrix. Without `nodes`, θ is that of Kennedy and O'Hagan."""

    columns: object
    x: np.ndarray  # (rows, inputs)
    y: np.ndarray
    nodes: np.ndarray | None = None
    weights: np.ndarray | None = None
    noise_sd: np.ndarray | None = None  # for each row, if it is known

    def compute_constrained_correlation(self, points, lengthscales):
        """The bias's correlation between `points`, given that it is orthogonal to the model's columns."""
        correlation = matern52(points, points, lengthscales)
        if self.nodes is None:
            return correlation
        weighted = self.columns(self.nodes) * (1 if self.weights is None else self.weights[:, None])
        cross = multiply_correlation(points, self.nodes, lengthscales, weighted)
        gram = weighted.T @ multiply_correlation(self.nodes, self.nodes, lengthscales, weighted)
        return correlation - cross @ np.linalg.solve(gram, cross.T)

    def condition_on_hyperparameters(self, ratio, lengthscales, prediction_points):
        """The log evidence, the noise variance, and the mean and variance of θ or of reality at the points `at`."""
        count, noise_scales = len(self.y), np.ones(len(self.y)) if self.noise_sd is None else self.noise_sd
        covariance = ratio**2 * self.compute_constrained_correlation(
            self.x if prediction_points is None else np.vstack([self.x, prediction_points]), lengthscales
        )
        cholesky_factor = linalg.cholesky(covariance[:count, :count] + np.diag(noise_scales**2), lower=True)
        design, y, cross = (
            linalg.solve_triangular(cholesky_factor, array, lower=True)
            for array in (self.columns(self.x), self.y, covariance[:count, count:])
        )
        posterior_covariance = np.linalg.inv(design.T @ design)
        mean = posterior_covariance @ design.T @ y
        residuals, degrees_of_freedom = y - design @ mean, count - len(mean) - 1
        log_evidence = (
            0.5 * np.linalg.slogdet(posterior_covariance)[1] - np.log(np.diag(cholesky_factor)).sum()
        )
        log_evidence -= 0.5 * (
            degrees_of_freedom * np.log(residuals @ residuals)
            if self.noise_sd is None
            else residuals @ residuals
        )
        noise_variance = residuals @ residuals / (degrees_of_freedom - 2) if self.noise_sd is None else 1.0
        if prediction_points is not None:
            residual_design = self.columns(prediction_points) - cross.T @ design
            mean = self.columns(prediction_points) @ mean + cross.T @ residuals
            posterior_covariance = (
                covariance[count:, count:]
                - cross.T @ cross
                + residual_design @ posterior_covariance @ residual_design.T
            )
        return log_evidence, noise_variance, mean, noise_variance * np.diag(posterior_covariance)

    def compute_log_prior(self, ratio, lengthscales):
        """The default priors, as a density of the logarithms."""
        median_lengthscales = 0.5 * np.sqrt(len(lengthscales)) * np.ptp(self.x, axis=0)
        noise = 1.0 if self.noise_sd is None else stats.gmean(self.noise_sd)
        log_ratio_density = np.log(ratio) + stats.halfcauchy(scale=5).logpdf(ratio / noise)
        return (
            log_ratio_density
            + stats.norm(np.log(median_lengthscales), 0.8).logpdf(np.log(lengthscales)).sum()
        )

    def compute_moments(self, fit, count=32, predict_at=None):
        """The mean and sd of θ (or of reality at `predict_at`), and the noise sd over `noise_sd`.

        The fit gives any fixed hyperparameters, and otherwise only sets the importance proposal.
        """
        bias = fit.record.outputs[0].bias
        log_hyperparameters = np.log(
            np.column_stack(
                [bias.bias_sd / (bias.noise_sd if self.noise_sd is None else 1), bias.lengthscales]
            )
        )
        log_weights = np.zeros(1)
        if fit.hyperparameters:
            proposal = stats.multivariate_normal(
                log_hyperparameters.mean(axis=0), 1.3 * np.cov(log_hyperparameters.T)
            )
            log_hyperparameters = stats.qmc.MultivariateNormalQMC(proposal.mean, proposal.cov, rng=0).random(
                count
            )
            log_weights = [
                self.compute_log_prior(ratio, lengthscales)
                for ratio, *lengthscales in np.exp(log_hyperparameters)
            ] - proposal.logpdf(log_hyperparameters)
        conditionals = [
            self.condition_on_hyperparameters(ratio, lengthscales, predict_at)
            for ratio, *lengthscales in np.exp(log_hyperparameters[: len(log_weights)])
        ]
        log_evidence, noise_variances, means, variances = map(np.array, zip(*conditionals, strict=True))
        weights = softmax(log_evidence + log_weights)
        assert 1 / (weights @ weights) > 0.4 * len(weights), (
            "The fit's hyperparameters are far from the exact ones."
        )
        mean = weights @ means
        return mean, np.sqrt(weights @ (variances + (means - mean) ** 2)), np.sqrt(weights @ noise_variances)
