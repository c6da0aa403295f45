"""The implementations of `BiasSolver`, against dense algebra."""

from copy import deepcopy

import numpy as np
import pytest

from orthocal.bias.basis import Basis
from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.kernels import Kernel, Sites
from orthocal.bias.likelihood import Likelihood, ModelEvaluation, whiten_residuals
from orthocal.bias.solvers.base import WeightedNodes
from orthocal.bias.solvers.bins import Bins
from orthocal.bias.solvers.inducing_points import InducingPointSolver
from orthocal.bias.solvers.state_space import ReducedBasis, StateSpaceSolver
from orthocal.noise.covariance import AutoregressiveCovariance, DiagonalCovariance
from tests.support import dense_reference as dense

KERNEL = Kernel("matern52", (0,), (False,))
POINT_COUNT = 80
POINTS = np.sort(np.random.default_rng(0).random(POINT_COUNT))[:, None]
PRECISION = np.random.default_rng(1).uniform(0.5, 2, POINT_COUNT)
DIAGONAL_COVARIANCE = DiagonalCovariance(PRECISION)
DIAGONAL_MATRIX = np.diag(1 / PRECISION)
NOISE = 0.1 * np.random.default_rng(2).standard_normal(POINT_COUNT) / np.sqrt(PRECISION)
RESIDUALS = 0.3 * np.sin(5 * POINTS[:, 0]) + NOISE
NODES, WEIGHTS = dense.compute_gauss_rule(0, 1, 12)
GRADIENTS = np.array([NODES, np.exp(-NODES)])
POINT_GRADIENTS = np.array([POINTS[:, 0], np.exp(-POINTS[:, 0])])
HYPERPARAMETERS = Hyperparameters(np.array([0.1, 0.2]), np.array([0.5, 0.3]), np.array([[0.4], [0.7]]))


def orthonormalise_rows(rows):
    return np.linalg.qr(rows.T).Q.T


DIRECTIONS = orthonormalise_rows(GRADIENTS * np.sqrt(WEIGHTS))


def build_solver(name, noise_covariance=DIAGONAL_COVARIANCE):
    if name == "state space":
        vectors = orthonormalise_rows(np.array([*POINT_GRADIENTS, RESIDUALS]) * np.sqrt(PRECISION))
        basis = ReducedBasis.from_orthonormal_vectors(vectors, PRECISION)
        return StateSpaceSolver(KERNEL, Bins.from_width(KERNEL, POINTS, PRECISION, 0.0), basis)
    if name == "all points":
        return InducingPointSolver(KERNEL, POINTS, Basis.from_all_points(noise_covariance))
    indices = np.append(np.arange(0, POINT_COUNT - 1, 3), POINT_COUNT - 1)
    return InducingPointSolver(
        KERNEL,
        POINTS,
        Basis.from_inducing_points(KERNEL, np.array([0.4]), POINTS, noise_covariance, indices),
    )


def bind_constraints(solver):
    """Return the solver with nodes, and the constraint directions in the coordinates of its weighted nodes."""
    sites = Sites.from_points(NODES[:, None])
    if isinstance(solver, StateSpaceSolver):
        identity = np.eye(len(DIRECTIONS))
        basis = ReducedBasis.from_orthonormal_vectors(DIRECTIONS, WEIGHTS)
        return solver.bind_nodes(WeightedNodes(sites, identity, basis)), identity
    return solver.bind_nodes(WeightedNodes(sites, np.sqrt(WEIGHTS))), DIRECTIONS


def compute_log_likelihoods(solver, directions, kind, constraint_error_factor=None):
    transform = DIRECTIONS @ np.linalg.pinv(GRADIENTS * np.sqrt(WEIGHTS))
    tangent_directions = transform if kind == "projected" else transform[:0]
    columns = np.vstack([RESIDUALS, -tangent_directions @ POINT_GRADIENTS])
    coefficients = solver.basis.project_values(columns)
    projection_residual = solver.basis.compute_projection_residual(columns, coefficients)
    if constraint_error_factor is None:
        constraint_error_factor = np.empty((len(directions), 0))
    evaluation = ModelEvaluation(
        coefficients=coefficients,
        projection_residual=projection_residual[None],
        node_values=np.zeros(solver.node_count),
        constraint_directions=directions,
        constraint_error_factor=constraint_error_factor,
        constraint_target=np.zeros(len(directions)),
        extra_loss=np.zeros(()),
        tangent_directions=tangent_directions,
    )
    factor = solver.factorise_covariance(HYPERPARAMETERS, POINT_COUNT)
    whitened = whiten_residuals([factor], evaluation.map_arrays(lambda array: array[None, None]))
    return (
        Likelihood(POINT_COUNT, is_scale_marginalised=False).marginalise_latents(whitened).log_density[:, 0]
    )


def compute_dense_log_likelihood(hyperparameters, kind, noise_matrix=DIAGONAL_MATRIX):
    lengthscales = hyperparameters.lengthscales
    if kind == "projected":
        correlation = dense.compute_projected_correlation(
            POINTS, POINT_GRADIENTS, NODES[:, None], WEIGHTS, GRADIENTS, lengthscales
        )
    elif kind == "orthogonal":
        correlation = dense.compute_constrained_correlation(
            POINTS, NODES[:, None], GRADIENTS * WEIGHTS, lengthscales
        )
    else:
        correlation = dense.compute_correlation(POINTS, POINTS, lengthscales)
    covariance = hyperparameters.bias_sd**2 * correlation + hyperparameters.noise_sd**2 * noise_matrix
    return dense.compute_log_density(RESIDUALS, covariance)


# A subset of inducing points approximates the bias. The other two solvers are exact.
SOLVER_TOLERANCES = [("all points", 1e-6), ("state space", 1e-6), ("inducing points", 0.01)]


@pytest.mark.parametrize("kind", ["koh", "orthogonal", "projected"])
@pytest.mark.parametrize(("name", "tolerance"), SOLVER_TOLERANCES)
def test_likelihood_matches_dense_computation(name, tolerance, kind):
    solver, directions = build_solver(name), np.empty((0, 0))
    if kind != "koh":
        solver, directions = bind_constraints(solver)
    actual = compute_log_likelihoods(solver, directions, kind)
    expected = [compute_dense_log_likelihood(HYPERPARAMETERS[index], kind) for index in (0, 1)]
    # Each solver omits a constant that depends on its basis only.
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=tolerance)


@pytest.mark.parametrize("kind", ["koh", "orthogonal"])
@pytest.mark.parametrize(("name", "tolerance"), [("all points", 1e-6), ("inducing points", 0.01)])
def test_likelihood_with_correlated_noise_matches_dense_computation(name, tolerance, kind):
    white_variance, process_sd, times = 0.6 / PRECISION, np.sqrt(0.4 / PRECISION), np.arange(POINT_COUNT) / 2
    noise_matrix = np.diag(white_variance) + np.outer(process_sd, process_sd) * np.exp(
        -np.abs(times[:, None] - times)
    )
    solver = build_solver(name, AutoregressiveCovariance(white_variance, process_sd, times))
    solver, directions = (solver, np.empty((0, 0))) if kind == "koh" else bind_constraints(solver)
    actual = compute_log_likelihoods(solver, directions, kind)
    expected = [compute_dense_log_likelihood(HYPERPARAMETERS[index], kind, noise_matrix) for index in (0, 1)]
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=tolerance)


@pytest.mark.parametrize("error_sd", [0.2, 1e3])
def test_projection_subtracts_the_expected_part_of_an_uncertain_constraint(error_sd):
    error_factor = error_sd * np.array([[1, 0], [0.5, 0.3]])
    sites = np.vstack([POINTS, NODES[:, None]])
    tangents = DIRECTIONS @ np.linalg.pinv(GRADIENTS * np.sqrt(WEIGHTS)) @ POINT_GRADIENTS
    constraints = np.hstack([np.zeros((2, POINT_COUNT)), DIRECTIONS * np.sqrt(WEIGHTS)])
    expected = []
    for values in (HYPERPARAMETERS[0], HYPERPARAMETERS[1]):
        prior = values.bias_sd**2 * dense.compute_correlation(sites, sites, values.lengthscales)
        signal, error = constraints @ prior @ constraints.T, error_factor @ error_factor.T
        gain = tangents.T @ signal @ np.linalg.inv(signal + error)
        operator = np.eye(POINT_COUNT, len(sites)) - gain @ constraints
        covariance = operator @ prior @ operator.T + gain @ error @ gain.T
        expected.append(
            dense.compute_log_density(RESIDUALS, covariance + np.diag(values.noise_sd**2 / PRECISION))
        )
    actual = compute_log_likelihoods(*bind_constraints(build_solver("all points")), "projected", error_factor)
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=1e-6)


@pytest.mark.parametrize(("name", "tolerance"), SOLVER_TOLERANCES)
def test_smoothed_residuals_match_dense_kriging(name, tolerance):
    covariance = 0.5**2 * dense.compute_correlation(POINTS, POINTS, 0.4)
    expected = covariance @ np.linalg.solve(covariance + np.diag(0.1**2 / PRECISION), RESIDUALS)
    assert build_solver(name).smooth_residuals(HYPERPARAMETERS[:1], RESIDUALS) == pytest.approx(
        expected, abs=tolerance
    )


def test_assignment_to_a_copied_factor_leaves_the_original_unchanged():
    factor = bind_constraints(build_solver("all points"))[0].factorise_covariance(
        HYPERPARAMETERS, POINT_COUNT
    )
    copied = deepcopy(factor)
    copied[np.array([0])] = factor[1:]
    for name, array in vars(factor).items():
        np.testing.assert_array_equal(getattr(copied, name), array[[1, 1]])
        assert not np.array_equal(array[0], array[1])
