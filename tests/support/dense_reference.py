"""Theorem 3 of Plumlee (2017) as it is printed, and the projected prior, sharing no code with orthocal."""

import numpy as np


def compute_correlation(left, right, lengthscales, family="matern52"):
    distances = np.abs(left[:, None, :] - right[None, :, :]) / lengthscales
    if family == "gaussian":
        return np.exp(-(distances**2) / 2).prod(axis=-1)
    scaled = distances * (3 if family == "matern32" else 5) ** 0.5
    return ((1 + scaled + (scaled**2 / 3 if family == "matern52" else 0)) * np.exp(-scaled)).prod(axis=-1)


def compute_constrained_correlation(x, nodes, weighted_gradients, lengthscales, family="matern52"):
    """Return r_θ = r − hᵀ H⁻¹ h, for `weighted_gradients` (..., parameters, nodes)."""
    cross_covariance = weighted_gradients @ compute_correlation(nodes, x, lengthscales, family)
    constraint_covariance = (
        weighted_gradients @ compute_correlation(nodes, nodes, lengthscales, family) @ weighted_gradients.mT
    )
    return compute_correlation(x, x, lengthscales, family) - cross_covariance.mT @ np.linalg.solve(
        constraint_covariance, cross_covariance
    )


def compute_projected_correlation(x, gradients, nodes, weights, node_gradients, lengthscales):
    """Return the correlation at `x` of u − g δ, with δ = (∫ g gᵀ dμ)⁻¹ ∫ g u dμ. Gradients are (parameters, points)."""
    weighted = node_gradients * weights
    projection = gradients.T @ np.linalg.pinv(weighted @ node_gradients.T) @ weighted
    operator, sites = np.hstack([np.eye(len(x)), -projection]), np.vstack([x, nodes])
    return operator @ compute_correlation(sites, sites, lengthscales) @ operator.T


def compute_log_density(residuals, covariance):
    return -0.5 * (np.linalg.slogdet(covariance)[1] + residuals @ np.linalg.solve(covariance, residuals))


def compute_gauss_rule(low, high, node_count):
    roots, weights = np.polynomial.legendre.leggauss(node_count)
    return low + (high - low) * (roots + 1) / 2, weights / 2


def compute_distribution_functions(problem, x, datasets, grid):
    """Return one parameter's posterior CDF on `grid` for each row of `datasets`, under the default hyperpriors."""
    nodes, weights = compute_gauss_rule(*problem.domain[0], 40)
    column = grid[:, None]
    step = 1e-6
    ratios = np.exp(np.arange(-4, 9, 0.5))
    gradients = (problem.model(nodes, column + step) - problem.model(nodes, column - step)) / (2 * step)
    residuals = (datasets - problem.model(x, column)[:, None]) / problem.noise_sd / len(x) ** 0.5
    density = 0
    for standard_normal in np.linspace(-4, 4, 17):
        correlation = compute_constrained_correlation(
            x[:, None],
            nodes[:, None],
            (gradients * weights)[:, None],
            0.5 * np.ptp(x) * np.exp(0.8 * standard_normal),
        )
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        variances = 1 + np.maximum(eigenvalues, 0)[..., None] * ratios**2
        sums_of_squares = (residuals @ eigenvectors) ** 2 @ (1 / variances)
        prior = ratios / (1 + (ratios / 5) ** 2) * np.exp(-(standard_normal**2) / 2)
        density += np.vecdot(
            sums_of_squares ** (-(len(x) - 1) / 2), (prior / variances.prod(axis=1) ** 0.5)[:, None]
        )
    return ((np.cumsum(density, axis=0) - density / 2) / density.sum(axis=0)).T
