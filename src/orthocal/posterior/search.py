"""Finding the least-squares fit, and the minima of the loss."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from orthocal.errors import SimulatorError
from orthocal.loss.minimisation import compute_losses, find_local_minima, select_start_points
from orthocal.models.finite_differences import FiniteDifferences, select_finite_differences
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.response import NodeResponse
from orthocal.utilities.arrays import FloatArray, select_evenly_spaced, split_into_batches

# The global search uses at most this many inputs for each output, which bounds its cost.
_MAX_SEARCH_ROW_COUNT = 1000


@dataclass(frozen=True)
class SearchResult:
    """Local minima and the space-filling points from which the search started, both in order of loss."""

    minima: FloatArray
    losses: FloatArray
    design_points: FloatArray
    differencing: FiniteDifferences


class WeightedResiduals:
    """The weighted least-squares residuals, at no more than `max_row_count` inputs for each output."""

    def __init__(self, problem: InferenceProblem, max_row_count: int) -> None:
        measurements = problem.measurements
        self._transform = problem.parameter_space.transform
        selected_rows = [
            select_evenly_spaced(len(replicates.point_indices), max_row_count)
            for replicates in measurements.replicates
        ]
        point_indices = [
            replicates.point_indices[rows]
            for replicates, rows in zip(measurements.replicates, selected_rows, strict=True)
        ]
        points = measurements.points
        if problem.model.is_pointwise and sum(map(len, point_indices)) < len(points) / 2:
            needed = np.unique(np.concatenate(point_indices))
            points, point_indices = (
                points[needed],
                [np.searchsorted(needed, indices) for indices in point_indices],
            )
        self._model, self._point_count = problem.model.bind_inputs(points), len(points)
        self._flat_indices = np.concatenate(
            [indices + k * len(points) for k, indices in enumerate(point_indices)]
        )
        means, sqrt_weights = [], []
        for k, (output, replicates) in enumerate(
            zip(measurements.outputs, measurements.replicates, strict=True)
        ):
            weight = output.noise.known_sd**-2 if output.noise.known_sd else problem.loss.output_weights[k]
            means.append(replicates.mean[selected_rows[k]])
            sqrt_weights.append(np.sqrt(weight * replicates.precision[selected_rows[k]]))
        self._means, self._sqrt_weights = np.concatenate(means), np.concatenate(sqrt_weights)

    def __call__(self, points: FloatArray) -> FloatArray:
        """Return the residuals at the standardised `points`, (batch, residuals)."""
        theta = self._transform.to_physical(points)
        values = [
            self._model(theta[part]).reshape(part.stop - part.start, -1).take(self._flat_indices, axis=1)
            for part in split_into_batches(len(theta), self._point_count, limit=2_000_000)
        ]
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray((np.concatenate(values) - self._means) * self._sqrt_weights)


def search_least_squares(problem: InferenceProblem, rng: np.random.Generator) -> SearchResult:
    """Return the least-squares minima: a multistart search on a subset of the rows, refined on all of them."""
    priors, failures = problem.parameter_space, problem.model.failures
    parameter_count, bounds = len(priors.names), priors.bounds
    residuals = WeightedResiduals(problem, _MAX_SEARCH_ROW_COUNT)
    design_points = priors.sample_latin_hypercube(min(32 + 32 * parameter_count, 400), rng)
    losses = compute_losses(residuals(design_points))
    if not np.isfinite(losses).any():
        design_points = priors.sample_latin_hypercube(2000, rng)
        losses = compute_losses(residuals(design_points))
    failures.evaluation_count += len(design_points)
    failures.failure_count += int(np.isinf(losses).sum())
    if not np.isfinite(losses).any():
        detail = f": {failures.example_message}" if failures.example_message else ""
        raise SimulatorError(
            f"The model failed at all {len(design_points)} values of the parameters that were tried{detail}. "
            "Narrow params to where it works."
        )
    starts = design_points[
        select_start_points(
            design_points,
            losses,
            min(4 + 2 * parameter_count, 20) if problem.model.is_batched else min(3 + parameter_count, 10),
        )
    ]
    differencing = select_finite_differences(residuals, starts[0], bounds)
    minima, values = find_local_minima(
        residuals, partial(differencing.compute_gradients, residuals), starts, np.zeros(1), bounds
    )
    differencing = select_finite_differences(residuals, minima[0], bounds)
    row_count = max(len(replicates.point_indices) for replicates in problem.measurements.replicates)
    if row_count > _MAX_SEARCH_ROW_COUNT:
        residuals, minima = WeightedResiduals(problem, row_count), minima[values <= 1.3 * values[0]][:3]
    # The steps now suit the optimum, where the first ones may not have.
    minima, values = find_local_minima(
        residuals,
        partial(differencing.compute_gradients, residuals),
        minima,
        np.zeros(1),
        bounds,
        max_iterations=30,
    )
    return SearchResult(
        minima, values, design_points[np.argsort(losses)[: np.isfinite(losses).sum()]], differencing
    )


def search_loss_minima(
    nodes: NodeResponse, reality: FloatArray, previous_search: SearchResult
) -> SearchResult:
    """Return the minima of the loss against `reality` at the weighted `nodes`, starting from `previous_search`."""
    bounds, parameter_count = previous_search.differencing.bounds, previous_search.design_points.shape[1]
    design_points = previous_search.design_points[: 64 if parameter_count <= 2 else 32]
    parts = split_into_batches(len(design_points), len(reality), limit=4_000_000)
    losses = np.concatenate([compute_losses(nodes(design_points[part]) - reality) for part in parts])
    starts = np.vstack(
        [
            previous_search.minima[:8],
            design_points[select_start_points(design_points, losses, 3 if parameter_count <= 2 else 1)],
        ]
    )
    minima, values = find_local_minima(
        nodes,
        partial(nodes.compute_gradients, previous_search.differencing),
        starts,
        reality,
        bounds,
        max_iterations=50,
    )
    if not len(minima):
        raise SimulatorError(
            "The model works at the measured inputs, but fails between or beyond them, where the loss needs it. "
            "Narrow Loss(over=...) to where it works, or use Loss(over='data')."
        )
    return SearchResult(minima, values, design_points[np.argsort(losses)], previous_search.differencing)
