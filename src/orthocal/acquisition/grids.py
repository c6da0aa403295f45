"""The grid of inputs on which a simulator evaluates each curve, and the check that it is pointwise."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from orthocal.data.measurements import Measurements
from orthocal.emulation.axes import Columns
from orthocal.emulation.runs.table import select_rows
from orthocal.errors import InputError
from orthocal.execution.runner import Run
from orthocal.loss.measure import Measure
from orthocal.models.return_values import InvalidOutputError
from orthocal.problem import Problem
from orthocal.utilities.arrays import FloatArray, find_unique_rows, select_evenly_spaced

# Quadrature nodes in each cell of the loss's measure, by the number of inputs that vary in it.
_NODE_COUNTS = {1: 192, 2: 256, 3: 512}
_SOBOL_NODE_COUNT = 2048
# An adaptive solver's answer may vary by this fraction of its range with the set of inputs requested.
_SOLVER_TOLERANCE = 0.01
_ROW_ORDER_REMEDY = (
    "The simulator receives the distinct inputs in sorted order, and the rows of x are unsorted or repeated. If "
    "it depends on their order, as with a per-row array or a cumulative sum, add a column of row numbers to x "
    "and name it in drivers. If it needs sorted inputs, sort x and y by x, average repeated rows, and use "
    "Loss(over='data')."
)


def select_grid(problem: Problem) -> tuple[Problem, FloatArray]:
    """Return `problem` with its loss on the grid, and the sorted grid of measured inputs and quadrature nodes.

    The grid must not depend on θ's priors or on any result, or the journal's runs could not be reused.
    """
    measure, points = problem.loss.measure, problem.measurements.points
    nodes = problem.compute_loss_nodes(_get_node_count(measure))
    if len(nodes) and measure.dimension == 1:
        # Splines interpolate the curves to the fit's quadrature nodes. Nearly coincident grid points would
        # amplify the simulator's rounding error.
        nodes = nodes[_compute_nearest_distances(nodes, points) > 1e-5]
    elif len(nodes) and measure.is_nested:
        measure = replace(measure, max_node_count=len(nodes) // len(measure.cells))
    return problem.replace_measure(measure), find_unique_rows(np.vstack([points, nodes]))[0]


def build_planning_problem(problem: Problem) -> Problem | None:
    """Return `problem` with its loss on the nodes of `select_grid`, which avoids a costly interpolation.

    That suffices for selecting runs. The final fit needs other nodes if the simulator varies sharply between
    these. Return None if `problem` itself is as cheap.
    """
    measure = problem.loss.measure
    if measure.dimension < 2 or measure.is_nested or problem.loss.order or not problem.bias.is_constrained:
        return None
    return problem.replace_measure(
        Measure(measure.description, explicit_nodes=measure.compute_nodes(_get_node_count(measure)))
    )


def _get_node_count(measure: Measure) -> int:
    node_count = _NODE_COUNTS.get(measure.dimension, _SOBOL_NODE_COUNT)
    return max(node_count // 4, node_count // len(measure.cells)) if measure.dimension > 1 else node_count


def _compute_nearest_distances(nodes: FloatArray, points: FloatArray) -> FloatArray:
    from scipy.spatial import KDTree

    extent = np.ptp(np.vstack([nodes, points]), axis=0) + 1e-300
    return np.asarray(KDTree(points / extent).query(nodes / extent)[0])


def select_check_points(
    measurements: Measurements, grid: FloatArray | None, has_start: bool
) -> FloatArray | None:
    """Return the inputs of one extra run that tests whether the simulator is pointwise, or None if unneeded."""
    points = measurements.points
    if grid is None or grid is measurements.x:
        return None
    if len(grid) > len(points):
        return None if has_start else points
    if not measurements.is_reordered or len(grid) < 3:
        return None
    # A solver may start from the first input, so the subset keeps the extremes of each column.
    subset = select_evenly_spaced(len(grid), len(grid) // 2 + 1)
    return grid[np.union1d(subset, [grid.argmin(axis=0), grid.argmax(axis=0)])]


def require_valid_outputs(runs: Iterable[Run]) -> None:
    """Refuse a function that returned complex numbers or units, which the runner records as a failed run."""
    prefix = f"raised {InvalidOutputError.__name__}: "
    for run in runs:
        if run.failure and run.failure.startswith(prefix):
            raise InvalidOutputError(run.failure.removeprefix(prefix).splitlines()[0])


def require_consistent_runs(
    measurements: Measurements,
    grid: FloatArray,
    points: FloatArray,
    check_run: Run,
    grid_run: Run,
    runs: Iterable[Run],
) -> None:
    """Raise `InputError` unless `check_run`, at `points`, agrees with `grid_run`, the one of `runs` at the same θ."""
    remedy = _ROW_ORDER_REMEDY if measurements.is_reordered else "Use Loss(over='data')."
    if not check_run.failure and all(run.is_all_nan for run in runs):
        raise InputError(
            "The simulator works at the measured inputs, but fails when it is also given those that the "
            f"loss needs: {grid_run.failure}\n{remedy} If it fails only at some inputs, narrow Loss(over=...)."
        )
    if check_run.is_all_nan and not grid_run.failure and len(points) < len(measurements.points):
        raise InputError(
            f"The simulator fails on a subset of the measured inputs: {check_run.failure}\n{remedy}"
        )
    rows = find_unique_rows(np.vstack([points, grid]))[1][: len(points)]
    require_pointwise(check_run.outputs, select_rows(grid_run.outputs, rows), remedy)


def require_pointwise(
    check_outputs: Columns, grid_outputs: Columns, remedy: str = "Use Loss(over='data')."
) -> None:
    """Refuse a simulator whose values at the measured inputs change when it is given the loss's inputs too."""
    for name, values in check_outputs.items():
        shift = np.nan_to_num(grid_outputs[name] - values)
        if not shift.any():
            continue
        output_range = np.nanmax(values) - np.nanmin(values)
        # A random simulator differs as well, but not in the same way at neighbouring inputs.
        is_systematic = shift[1:] @ shift[:-1] > 0.5 * shift @ shift
        if is_systematic and np.abs(shift).max() > _SOLVER_TOLERANCE * output_range:
            raise InputError(
                f"The simulator's {name!r} at the measured inputs changes with the other inputs that it is given "
                "(as when a solver starts from the first of them), or it is random. " + remedy
            )
