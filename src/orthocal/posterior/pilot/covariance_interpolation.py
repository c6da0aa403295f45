"""Interpolating the state-space solver's sufficient statistics over the hyperparameters.

The sampler needs hundreds of factorisations, and each would pass over the whole series. A rough bias determines
its hyperparameters precisely, so a validated polynomial through a few dozen factorisations suffices.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from orthocal.bias.solvers.state_space import StateSpaceSolver, compute_shape_coordinates
from orthocal.posterior.density import OutputPosterior, Posterior
from orthocal.posterior.laplace import HyperparameterFit, Linearisation
from orthocal.posterior.polynomials import Monomials, list_degrees, select_lowest_degree
from orthocal.utilities.arrays import FloatArray, sum_squares

# In posterior sds. The rare proposal further out is factorised exactly.
_RADIUS = 5.0

# Every term costs 1.5 exact factorisations, so these limit the cost of a fit.
_MAX_TERM_COUNT = 90
_MIN_DEGREE = 3
_MAX_DEGREE = 10

# Each degree is validated at this many new points, to this error in log density near the mode.
_TEST_POINT_COUNT = 6
_TOLERANCE = 0.02


@dataclass(frozen=True)
class _Interpolant:
    """A polynomial on the unit ball, onto which `to_unit` maps shape coordinates minus `centre`. NaN outside it."""

    centre: FloatArray
    to_unit: FloatArray
    monomials: Monomials
    coefficients: FloatArray

    def __call__(self, shape_coordinates: FloatArray) -> FloatArray:
        unit = (shape_coordinates - self.centre) @ self.to_unit
        statistics = np.asarray(self.monomials(unit) @ self.coefficients)
        statistics[sum_squares(unit) > 1] = np.nan
        return statistics


def attach_interpolants(best: Linearisation, fit: HyperparameterFit, rng: np.random.Generator) -> Posterior:
    """Return the posterior with an interpolant for each output whose log density a polynomial reproduces."""
    outputs = [
        select_lowest_degree(_fit_candidates(best, fit, index, rng), _TOLERANCE) or output
        for index, output in enumerate(best.posterior.outputs)
    ]
    return replace(best.posterior, outputs=tuple(outputs))


def _fit_candidates(
    best: Linearisation, fit: HyperparameterFit, index: int, rng: np.random.Generator
) -> Iterator[tuple[OutputPosterior, float]]:
    """Yield output `index` with interpolants of increasing degree, each with its error in log density."""
    output, mode, covariance_factor = (
        best.posterior.outputs[index],
        fit.modes[index],
        fit.covariance_factors[index],
    )
    solver = output.solver
    assert isinstance(solver, StateSpaceSolver)
    # The overall scale is applied afterwards, so the interpolant may have an axis fewer than the coordinates.
    centre = compute_shape_coordinates(output.hyperprior.to_hyperparameters(mode[None]))
    axes, singular_values, directions = np.linalg.svd(
        compute_shape_coordinates(output.hyperprior.to_hyperparameters(mode + covariance_factor.T)) - centre,
        full_matrices=False,
    )
    dimension = int((singular_values > 1e-9).sum())
    if not dimension:
        return
    to_coordinates = _RADIUS * (covariance_factor @ axes[:, :dimension]).T
    to_unit = directions[:dimension].T / singular_values[:dimension] / _RADIUS
    coordinates = mode[None]
    for degree in list_degrees(dimension, _MIN_DEGREE, _MAX_DEGREE, _MAX_TERM_COUNT):
        monomials = Monomials(dimension, degree)
        new_points = _sample_unit_ball(
            max(0, int(1.5 * len(monomials)) + 2 - len(coordinates)), dimension, rng
        )
        coordinates = np.vstack([coordinates, mode + new_points @ to_coordinates])
        shape_coordinates = compute_shape_coordinates(output.hyperprior.to_hyperparameters(coordinates))
        inverse = np.linalg.pinv(monomials((shape_coordinates - centre) @ to_unit))
        interpolant = _Interpolant(
            centre,
            to_unit,
            monomials,
            inverse @ np.array(list(map(solver.get_sufficient_statistics, shape_coordinates))),
        )
        candidate = replace(output, solver=solver.bind_interpolant(interpolant))
        test_points = mode + 0.8 * _sample_unit_ball(_TEST_POINT_COUNT, dimension, rng) @ to_coordinates
        coordinates = np.vstack([coordinates, test_points])
        exact, interpolated = (
            _compute_log_densities(best, fit, index, variant, coordinates) for variant in (output, candidate)
        )
        error_scale = np.minimum(1 + exact.max() - exact, _RADIUS**2 / 2)
        with np.errstate(invalid="ignore"):
            error = float((np.abs(interpolated - exact) / error_scale).max())
        yield candidate, error


def _sample_unit_ball(point_count: int, dimension: int, rng: np.random.Generator) -> FloatArray:
    """Return points in the unit ball, denser towards its surface to limit a polynomial's oscillation there."""
    directions = rng.standard_normal((point_count, dimension))
    radii = 0.999 * np.sin(np.pi / 2 * (np.arange(point_count) + 1) / max(point_count, 1))
    return np.asarray(directions * (radii / np.sqrt(sum_squares(directions)))[:, None])


def _compute_log_densities(
    best: Linearisation, fit: HyperparameterFit, index: int, output: OutputPosterior, coordinates: FloatArray
) -> FloatArray:
    outputs = [output if k == index else other for k, other in enumerate(best.posterior.outputs)]
    trial = replace(best, posterior=replace(best.posterior, outputs=tuple(outputs)))
    return trial.compute_log_hyperposterior(index, fit.factors, coordinates)
