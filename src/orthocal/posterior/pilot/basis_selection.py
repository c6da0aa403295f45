"""Selecting the inducing points for the measurements, and for the nodes of a discrete measure."""

from dataclasses import dataclass

import numpy as np

from orthocal.bias.basis import Basis, select_inducing_points
from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.solvers.base import BiasSolver
from orthocal.errors import InputError
from orthocal.loss.quadrature import QuadratureRule
from orthocal.noise.covariance import DiagonalCovariance
from orthocal.posterior.noise_inference.censoring.residuals import randomise_censored_residuals
from orthocal.posterior.pilot.autocorrelation import has_positive_correlation, has_serial_correlation
from orthocal.posterior.pilot.base import MAX_COARSE_POINT_COUNT, Pilot
from orthocal.posterior.pilot.node_counts import MAX_SITE_COUNT
from orthocal.posterior.pilot.state_space import supports_state_space
from orthocal.posterior.problem import InferenceProblem
from orthocal.utilities.arrays import FloatArray, select_evenly_spaced

# Limits on the inducing points, in which factorisation is cubic: for the first fit, for later fits,
# and for a bias that those do not resolve.
_MAX_INITIAL_INDUCING_POINTS = 300
_MAX_STANDARD_INDUCING_POINTS = 600
_MAX_INDUCING_POINTS = 1500
# Above this many for each input, the state-space solver is faster.
_MAX_SERIES_INDUCING_POINTS = 200

# Limits on the interpolation weights (points × inducing points), which bound memory.
# The second applies where the state-space solver is an alternative.
_MAX_WEIGHT_COUNT = 150_000_000
_MAX_SERIES_WEIGHT_COUNT = 20_000_000

# Up to this many distinct inputs, by the number of inputs, compressing would cost more than it saves.
_MAX_UNCOMPRESSED_POINTS = (800, 48, 150, 300)


@dataclass(frozen=True)
class BasisChoice:
    """The best affordable basis, and whether it resolves the bias."""

    basis: Basis
    is_sufficient: bool


def refine_basis(pilot: Pilot, output_index: int) -> BasisChoice:
    """Return the basis that the `pilot`'s hyperparameters and residuals call for, in one output."""
    basis = pilot.solvers[output_index].basis
    if basis.interpolation_weights is None or not len(basis.inducing_indices):
        return BasisChoice(basis, is_sufficient=True)
    # An estimated autocorrelation never whitens a long series exactly, so what remains is no sign of a finer bias.
    is_independent = isinstance(basis.point_covariance, DiagonalCovariance)
    is_too_coarse = is_independent and _has_correlated_residuals(pilot, output_index)
    return select_basis(
        pilot.problem, output_index, pilot.hyperparameters[output_index], basis, is_too_coarse=is_too_coarse
    )


def select_basis(
    problem: InferenceProblem,
    output_index: int,
    hyperparameters: Hyperparameters,
    current: Basis | None = None,
    *,
    is_too_coarse: bool = False,
) -> BasisChoice:
    """Return the basis that one output's `hyperparameters` need, which is `current` if that suffices.

    `is_too_coarse` requests at least twice as many inducing points as `current` has.
    """
    replicates, kernel = problem.measurements.replicates[output_index], problem.kernel
    point_count = len(replicates.point_indices)
    input_count = len(kernel.columns)
    if not problem.bias.has_process:
        return BasisChoice(Basis.from_no_points(replicates.covariance), is_sufficient=True)
    if point_count <= _MAX_UNCOMPRESSED_POINTS[min(input_count, 3)]:
        return BasisChoice(Basis.from_all_points(replicates.covariance), is_sufficient=True)
    points = problem.measurements.points[replicates.point_indices]
    lengthscales = 0.7 * hyperparameters.lengthscales[0]
    mean_precision = replicates.covariance.apply_inverse(np.ones(point_count)).sum()
    signal_to_noise = float(hyperparameters.bias_sd[0] / hyperparameters.noise_sd[0]) ** 2 * mean_precision
    min_count = 16 * input_count + 2 * len(problem.parameter_space.names)
    if current and is_too_coarse:
        min_count, lengthscales = (
            2 * len(current.inducing_indices),
            np.minimum(lengthscales, 0.5 * current.lengthscales),
        )
    has_state_space = supports_state_space(problem)
    total_point_count = sum(len(other.point_indices) for other in problem.measurements.replicates)
    affordable_count = (
        _MAX_SERIES_WEIGHT_COUNT if has_state_space else _MAX_WEIGHT_COUNT
    ) // total_point_count
    max_count = min(
        _MAX_SERIES_INDUCING_POINTS * input_count if has_state_space else _MAX_STANDARD_INDUCING_POINTS,
        affordable_count,
    )
    max_count = max_count if current else min(max_count, _MAX_INITIAL_INDUCING_POINTS)
    inducing_indices, is_sufficient = select_inducing_points(
        kernel, lengthscales, points, signal_to_noise, min_count=min_count, max_count=max_count
    )
    if current and not is_sufficient:
        max_count = min(_MAX_INDUCING_POINTS, affordable_count)
        if has_state_space or len(current.inducing_indices) >= max_count:
            return BasisChoice(current, is_sufficient=False)
        # Further inducing points cost so much that they get a smaller margin.
        inducing_indices, is_sufficient = select_inducing_points(
            kernel,
            lengthscales / 0.7,
            points,
            2 * signal_to_noise,
            min_count=max(min_count, len(inducing_indices)),
            max_count=max_count,
        )
    if len(inducing_indices) > 0.7 * point_count:
        return BasisChoice(Basis.from_all_points(replicates.covariance), is_sufficient=True)
    if (
        current
        and len(inducing_indices) <= 1.1 * len(current.inducing_indices)
        and _matches_lengthscales(current, lengthscales)
    ):
        return BasisChoice(current, is_sufficient=is_sufficient)
    return BasisChoice(
        Basis.from_inducing_points(kernel, lengthscales, points, replicates.covariance, inducing_indices),
        is_sufficient=is_sufficient,
    )


def _matches_lengthscales(basis: Basis, lengthscales: FloatArray) -> bool:
    """Return whether `basis`, which was selected for other lengthscales, is adequate for `lengthscales`."""
    changes = np.log2(lengthscales / basis.lengthscales)
    # With many inputs most inducing points would be wasted on the irrelevant ones.
    is_anisotropic = (
        len(basis.precision) > MAX_COARSE_POINT_COUNT and changes.size > 1 and np.ptp(changes) > 1.5
    )
    return bool((changes > -1).all() and not is_anisotropic)


def _has_correlated_residuals(pilot: Pilot, output_index: int) -> bool:
    """Return whether neighbouring projection residuals correlate, as an unresolved bias makes them."""
    problem, basis = pilot.problem, pilot.solvers[output_index].basis
    residuals, noise_floor = (
        problem.compute_residuals(pilot.point)[output_index],
        problem.hyperpriors[output_index].noise_floor,
    )
    projection_residual = basis.compute_projection_residual(residuals, basis.project_values(residuals))
    projection_residual = randomise_censored_residuals(
        problem.measurements, output_index, projection_residual, pilot.noise_sd[output_index]
    )
    points = problem.measurements.points[problem.measurements.replicates[output_index].point_indices]
    scaled = points[:, list(problem.kernel.columns)] / basis.lengthscales
    if scaled.shape[1] > 1:
        from scipy.spatial import KDTree

        indices = select_evenly_spaced(len(scaled), 5000)
        return has_positive_correlation(
            projection_residual[indices],
            projection_residual[KDTree(scaled).query(scaled[indices], k=2)[1][:, 1]],
            noise_floor,
        )
    return has_serial_correlation(
        projection_residual[np.argsort(scaled.sum(axis=1), kind="stable")], noise_floor, min_block_count=250
    )


def compress_rule(
    rule: QuadratureRule, solver: BiasSolver, hyperparameters: Hyperparameters
) -> QuadratureRule:
    """Return `rule` projected onto inducing points if it has many nodes, and otherwise unchanged."""
    kernel, basis = solver.kernel, solver.basis
    if rule.measured_indices is not None and basis.interpolation_weights is not None:
        weight_ratios = rule.weight_factor**2 / basis.precision
        is_diagonal = isinstance(basis.point_covariance, DiagonalCovariance)
        if not is_diagonal or np.ptp(weight_ratios) > 1e-9 * weight_ratios[0]:
            basis = Basis.from_inducing_points(
                kernel,
                basis.lengthscales,
                rule.points,
                DiagonalCovariance(rule.weight_factor**2),
                basis.inducing_indices,
            )
        return rule.project_onto(basis)
    if rule.stencil is not None and len(rule.sites) > MAX_SITE_COUNT:
        raise InputError(
            f"This Sobolev loss reads the bias at {len(rule.sites)} points, and the limit is {MAX_SITE_COUNT}. "
            "Give fewer Points, or give over a range or distribution."
        )
    if rule.measured_indices is not None or rule.stencil is not None or len(rule.sites) <= 200:
        return rule
    lengthscales = 0.7 * hyperparameters.lengthscales[0]
    signal_to_noise = (
        100 * float(hyperparameters.bias_sd[0] / hyperparameters.noise_sd[0]) ** 2 * basis.precision.sum()
    )
    max_count = min(_MAX_STANDARD_INDUCING_POINTS, _MAX_WEIGHT_COUNT // len(rule.points))
    inducing_indices, is_sufficient = select_inducing_points(
        kernel, lengthscales, rule.points, signal_to_noise, min_count=32, max_count=max_count
    )
    if not is_sufficient and len(rule.sites) < 2 * _MAX_STANDARD_INDUCING_POINTS:
        return rule
    return rule.project_onto(
        Basis.from_inducing_points(
            kernel, lengthscales, rule.points, DiagonalCovariance(rule.weight_factor**2), inducing_indices
        )
    )
