"""The pilot fit for the state-space solver: a long series whose bias is too rough for inducing points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.solvers.bins import Bins, compute_max_bin_width, validate_bin_width
from orthocal.bias.solvers.markov import is_markov
from orthocal.bias.solvers.state_space import StateSpaceSolver
from orthocal.loss.measure import Measure
from orthocal.posterior.density import build_posterior
from orthocal.posterior.laplace import HyperparameterFit
from orthocal.posterior.modes import MAX_MODE_COUNT, find_modes
from orthocal.posterior.pilot.autocorrelation import has_serial_correlation
from orthocal.posterior.pilot.base import Pilot, PosteriorModes
from orthocal.posterior.pilot.covariance_interpolation import attach_interpolants
from orthocal.posterior.pilot.reduced_basis import ReducedBasisBuilder
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.response import NodeResponse
from orthocal.posterior.search import SearchResult
from orthocal.sampling.mixture import Mixture

# The reduced basis and the modes usually agree after two or three updates.
_MAX_BASIS_UPDATES = 12
# The limits on the nodes over all cells and derivatives. Their cost is linear, so they can match the measurements.
_MIN_SITE_LIMIT, _MAX_SITE_LIMIT = 2**15, 2**18


@dataclass(frozen=True)
class StateSpacePilot(Pilot):
    """Solves the bias exactly on bins of the measurements, and compresses the model to a reduced basis."""

    solvers: Sequence[StateSpaceSolver]

    # The node counts reach the number of measurements, so no feature that the data show falls between nodes.
    needs_concentrated_nodes = False

    @override
    def get_node_counts(self, measure: Measure) -> list[int]:
        """Return powers of two, from one node per shortest lengthscale to about one per measurement."""
        kernel, points = self.problem.kernel, self.problem.measurements.points
        column = kernel.columns.index(kernel.series_column)
        lengthscale_count = np.ptp(points[:, kernel.series_column]) / self.lengthscales[:, column].min()
        site_limit = np.clip(4 * len(points), _MIN_SITE_LIMIT, _MAX_SITE_LIMIT)
        max_power = int(np.log2(site_limit / (len(measure.cells) * len(self.problem.loss.derivative_orders))))
        min_power = int(np.log2(max(lengthscale_count, 32, 2 * len(self.point) + 4)))
        return [2**power for power in range(min(min_power, max_power), max_power + 1)]

    @override
    def approximate_posterior(
        self, search: SearchResult, nodes: NodeResponse | None, rng: np.random.Generator
    ) -> tuple[Pilot, PosteriorModes]:
        """Alternate between finding the modes in a reduced basis, and rebuilding that basis about the modes."""
        minima, fit = search.minima[:MAX_MODE_COUNT], self.fit
        builder = ReducedBasisBuilder(self.problem, self.noise_sd, search.differencing, nodes)
        builder.reset_basis(
            minima[:1], self.estimate_bias(minima[0]).evaluate_at(nodes.rules) if nodes else None
        )
        builder.add_points(minima)
        for _ in range(_MAX_BASIS_UPDATES):
            solvers = builder.build_solvers([solver.bins for solver in self.solvers])
            posterior = build_posterior(self.problem, solvers, search.differencing, builder.build_nodes())
            modes = find_modes(posterior, replace(self, fit=fit), search)
            fit, limits = modes.fit, modes.best.posterior.parameter_space.limits
            mixture = Mixture(
                np.ones(len(modes.gaussians)), *map(np.array, zip(*modes.gaussians, strict=True))
            )
            is_covered = builder.covers_modes(mixture, limits, rng)
            if is_covered:
                break
            centres = np.clip(mixture.means, *search.differencing.bounds)
            search = replace(search, minima=centres, losses=np.zeros(len(centres)))
            bias = self.estimate_bias(centres[0]).evaluate_at(nodes.rules) if nodes else None
            builder.reset_basis(np.vstack([centres, minima[:1]]), bias)
            builder.add_points(minima)
            builder.extend_to_modes(mixture, limits, rng)
        best = replace(modes.best, posterior=attach_interpolants(modes.best, fit, rng))
        return replace(self, fit=fit, is_resolved=is_covered), replace(modes, best=best)


def supports_state_space(problem: InferenceProblem) -> bool:
    """Return whether the state-space solver applies.

    A model's error term would leave any reduced basis, and the bins need independent noise.
    """
    measurements = problem.measurements
    if problem.model.has_error_term or any(output.noise.autocorrelation for output in measurements.outputs):
        return False
    return is_markov(problem.kernel, measurements.points)


def fit_state_space_pilot(
    problem: InferenceProblem,
    search: SearchResult,
    estimates: Sequence[Hyperparameters],
    previous_fit: HyperparameterFit,
) -> StateSpacePilot:
    """Narrow each output's bins until its bias is linear within them, or no binning remains.

    Args:
        problem: the calibration.
        search: the least-squares minima.
        estimates: each output's hyperparameters so far, which set the first bin widths.
        previous_fit: a starting point for the hyperparameters.
    """
    measurements, kernel = problem.measurements, problem.kernel
    builder = ReducedBasisBuilder(
        problem, np.concatenate([estimate.noise_sd for estimate in estimates]), search.differencing
    )
    builder.reset_basis(search.minima[:1])
    series = [
        (measurements.points[replicates.point_indices], replicates.precision)
        for replicates in measurements.replicates
    ]
    widths = [
        compute_max_bin_width(kernel, *data, estimate)
        for data, estimate in zip(series, estimates, strict=True)
    ]
    while True:
        bins = [Bins.from_width(kernel, *data, width) for data, width in zip(series, widths, strict=True)]
        pilot = StateSpacePilot.from_solvers(problem, builder.build_solvers(bins), search, previous_fit)
        required_widths = [_compute_required_width(pilot, index) for index in range(len(bins))]
        if required_widths == widths:
            return pilot
        previous_fit, widths = pilot.fit, required_widths


def _compute_required_width(pilot: StateSpacePilot, output_index: int) -> float:
    """Return the bin width that one output needs, which is its current width if that suffices."""
    solver, hyperparameters = pilot.solvers[output_index], pilot.hyperparameters[output_index]
    bins = solver.bins
    if not bins.width:
        return 0.0
    width = compute_max_bin_width(
        solver.kernel, bins.measured_points, bins.measured_precision, hyperparameters
    )
    residuals = pilot.problem.compute_residuals(pilot.point)[output_index]
    noise = (residuals - solver.smooth_residuals(hyperparameters, residuals)) * np.sqrt(
        bins.measured_precision
    )
    bin_order = np.argsort(bins.weights.indices[::2], kind="stable")
    noise_floor = pilot.problem.hyperpriors[output_index].noise_floor
    if has_serial_correlation(noise[bin_order], noise_floor, min_block_count=2 * len(bins.points)):
        width = min(width, bins.width / 4)
    if width >= bins.width:
        return bins.width
    return validate_bin_width(solver.kernel, bins.measured_points, 0.6 * width) if width else 0.0
