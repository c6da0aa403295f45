"""The measure μ that the loss averages over, and nodes for it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy.special import roots_legendre

from orthocal.data.containers import require_aligned, require_unitless
from orthocal.data.inputs import InputSpace, convert_to_floats, get_indexed_columns
from orthocal.data.measurements import Measurements
from orthocal.data.validation import describe_distribution, get_quantile_function, is_pair, parse_interval
from orthocal.errors import InputError, suggest_name
from orthocal.loss.specification import Levels, Points
from orthocal.utilities.arrays import FloatArray, find_unique_rows

# A tensor-product rule grows exponentially with the dimension, so more inputs use Sobol nodes.
_MAX_GAUSS_DIMENSION = 3
# Finding Legendre roots takes quadratic time, so a larger rule is composite, with small panels.
_MAX_SINGLE_PANEL_NODE_COUNT = 1024
_NODES_PER_PANEL = 8


@dataclass(frozen=True)
class Marginal:
    """One input's distribution: uniform from `low` to `high` (a point if they are equal), or by `quantile`."""

    low: float
    high: float
    quantile: Callable[[FloatArray], FloatArray] | None = None

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        """Return the values with these cumulative `probabilities`."""
        if self.quantile:
            return self.quantile(probabilities)
        return self.low + (self.high - self.low) * probabilities

    def compute_gauss_rule(self, node_count: int) -> tuple[FloatArray, FloatArray]:
        """Return about `node_count` Gauss-Legendre nodes, and their weights."""
        panel_count = 1 if node_count <= _MAX_SINGLE_PANEL_NODE_COUNT else node_count // _NODES_PER_PANEL
        roots, weights = roots_legendre(node_count // panel_count)
        probabilities = ((np.arange(panel_count)[:, None] + (roots + 1) / 2) / panel_count).ravel()
        weights = np.tile(weights / 2 / panel_count, panel_count)
        if self.quantile:
            # Quantile functions are steep at the ends; this substitution flattens them.
            probabilities, weights = (
                probabilities**2 * (3 - 2 * probabilities),
                weights * 6 * probabilities * (1 - probabilities),
            )
        return self.compute_quantiles(probabilities), weights


@dataclass(frozen=True)
class Measure:
    """Equally weighted cells of independent inputs, or else given nodes, or else the measured rows."""

    description: str
    cells: tuple[tuple[Marginal, ...], ...] = ()
    explicit_nodes: tuple[FloatArray, FloatArray] | None = None
    max_node_count: int = sys.maxsize  # nodes in each cell at which the model is known; only if `is_nested`
    is_quasi_random: bool = False  # Sobol nodes, however few the inputs

    @property
    def is_data(self) -> bool:
        """Whether each output's measured rows are its nodes."""
        return not self.cells and self.explicit_nodes is None

    @property
    def dimension(self) -> int:
        """The maximum number of inputs that vary within a cell. If it is zero, the quadrature is exact."""
        return max((len(_find_varying_columns(cell)) for cell in self.cells), default=0)

    @property
    def is_gauss(self) -> bool:
        """Whether the nodes are Gauss-Legendre rather than Sobol."""
        return self.dimension <= self._max_gauss_dimension

    @property
    def is_nested(self) -> bool:
        """Whether a smaller rule's nodes are a subset of a larger one's, as with Sobol nodes."""
        return all(len(_find_varying_columns(cell)) > self._max_gauss_dimension for cell in self.cells)

    @property
    def _max_gauss_dimension(self) -> int:
        return 0 if self.is_quasi_random else _MAX_GAUSS_DIMENSION

    def get_count_per_cell(self, total_count: int) -> int:
        """Return the smallest power of two for each cell that gives at least `total_count` nodes."""
        return 1 << ((total_count - 1) // len(self.cells)).bit_length()

    def compute_nodes(self, node_count: int) -> tuple[FloatArray, FloatArray]:
        """Return nodes (nodes, inputs), about `node_count` in each cell, and positive weights that sum to one."""
        if self.explicit_nodes is not None:
            return self.explicit_nodes
        node_count = min(node_count, self.max_node_count)
        rules = [
            _compute_cell_nodes(cell, node_count, self._max_gauss_dimension, seed)
            for seed, cell in enumerate(self.cells)
        ]
        nodes, weights = zip(*rules, strict=True)
        return np.vstack(nodes), np.concatenate(weights) / len(rules)

    def compute_thinning_factors(self, node_count: int, target_count: int | FloatArray) -> FloatArray:
        """Return factors on the weights of `node_count` Sobol nodes per cell that thin them to `target_count`.

        `target_count` is a number, or one value for each node if the density varies.
        """
        cell_sizes = [node_count if _find_varying_columns(cell) else 1 for cell in self.cells]
        indices = np.concatenate([np.arange(cell_size) for cell_size in cell_sizes])
        node_cell_sizes = np.repeat(cell_sizes, cell_sizes)
        return np.where(
            indices < target_count, node_cell_sizes / np.minimum(target_count, node_cell_sizes), 0
        )


def _find_varying_columns(cell: tuple[Marginal, ...]) -> list[int]:
    return [column for column, marginal in enumerate(cell) if marginal.high > marginal.low]


def _compute_cell_nodes(
    cell: tuple[Marginal, ...], node_count: int, max_gauss_dimension: int, seed: int
) -> tuple[FloatArray, FloatArray]:
    varying_columns = _find_varying_columns(cell)
    if len(varying_columns) > max_gauss_dimension:
        from scipy.stats import qmc

        probabilities = qmc.Sobol(len(varying_columns), rng=seed).random_base2(round(np.log2(node_count))).T
        coordinates = [
            cell[column].compute_quantiles(values)
            for column, values in zip(varying_columns, probabilities, strict=True)
        ]
        weights = np.full(probabilities.shape[1], 1 / probabilities.shape[1])
    else:
        rules = [
            cell[column].compute_gauss_rule(round(node_count ** (1 / len(varying_columns))))
            for column in varying_columns
        ]
        coordinates = [grid.ravel() for grid in np.meshgrid(*(nodes for nodes, _ in rules), indexing="ij")]
        weights = np.prod(np.meshgrid(*(weights for _, weights in rules), indexing="ij"), axis=0).ravel()
    points = np.tile([marginal.low for marginal in cell], (len(weights), 1))
    for column, values in zip(varying_columns, coordinates, strict=True):
        points[:, column] = values
    return points, weights


def parse_measure(over: Any, measurements: Measurements) -> Measure:
    """Return the measure that `over`, the value of `Loss.over`, describes. Raise `InputError` if it is invalid."""
    space = measurements.input_space
    if space.drivers and not (over is None or isinstance(over, str)):
        raise InputError(
            "With drivers the model runs only at the measured rows. Leave over out, or use 'data'."
        )
    if not space.names and not (over is None or isinstance(over, str)):
        raise InputError("over was given, but there are no inputs to average over. Leave it out, or give x.")
    if isinstance(over, str) or space.drivers or not space.names:
        return Measure("the measured rows")
    if isinstance(over, Points):
        return _build_point_measure(over, space)
    is_measured = np.any([~np.isnan(output.values) for output in measurements.outputs], axis=0)
    return _build_product_measure(_parse_named_entries(over, space), space, measurements.x[is_measured])


def _build_point_measure(points: Points, space: InputSpace) -> Measure:
    nodes = space.encode_inputs(points.nodes, "Points.nodes")
    require_aligned(get_indexed_columns(points.nodes, "Points.nodes") | {"Points.weights": points.weights})
    weights = (
        np.ones(len(nodes)) if points.weights is None else convert_to_floats(points.weights, "Points.weights")
    )
    if len(weights) != len(nodes):
        raise InputError(
            f"Points has {len(nodes)} nodes but {len(weights)} weights. Give one weight for each node."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise InputError(
            "Points needs at least one node, and weights that are finite, not negative and not all zero."
        )
    unique_nodes, indices = find_unique_rows(nodes[weights > 0])
    return Measure(
        f"the {len(nodes)} given points",
        explicit_nodes=(unique_nodes, np.bincount(indices, weights[weights > 0]) / weights.sum()),
    )


def _parse_named_entries(over: Any, space: InputSpace) -> dict[str, Any]:
    """Return the entries of `over` by input name."""
    if over is None:
        return {}
    if isinstance(over, Mapping):
        for name in over:
            if name not in space.names:
                raise InputError(
                    f"over names {name!r}, which is not an input. {suggest_name(str(name), space.names)}"
                )
        return dict(over)
    for value in over if isinstance(over, list | tuple) else [over]:
        require_unitless(value, "over")
    entries = list(over) if isinstance(over, list | tuple | np.ndarray) and not is_pair(over) else [over]
    if len(entries) != len(space.names):
        raise InputError(
            f"over has {len(entries)} entries for the inputs {', '.join(space.names)}. "
            "Give one (low, high) or distribution for each input, or a mapping that names some of them."
        )
    return dict(zip(space.names, entries, strict=True))


def _build_product_measure(entries: dict[str, Any], space: InputSpace, x: FloatArray) -> Measure:
    levels: dict[int, FloatArray] = {}
    marginals: dict[int, Marginal] = {}
    discrete_columns = []
    for column, name in enumerate(space.names):
        entry = entries.get(name)
        if isinstance(entry, Levels):
            levels[column] = np.unique(space.encode_column(name, entry.values, "Levels"))
            if not levels[column].size:
                raise InputError(f"Levels for {name!r} is empty. Give at least one value.")
        elif entry is not None:
            marginals[column] = _parse_marginal(entry, name, space)
        elif name in space.labels or np.isin(x[:, column], [x[:, column].min(), x[:, column].max()]).all():
            discrete_columns.append(column)
    cells = []
    for combination in product(*levels.values()):
        rows = x[(x[:, list(levels)] == combination).all(axis=1)]
        fixed = marginals | {
            column: Marginal(value, value) for column, value in zip(levels, combination, strict=True)
        }
        cells += _build_cells(rows if len(rows) else x, discrete_columns, fixed)
    return Measure(_describe_cells(cells, space, [*levels, *discrete_columns], entries), tuple(cells))


def _build_cells(
    rows: FloatArray, discrete_columns: list[int], fixed: dict[int, Marginal]
) -> list[tuple[Marginal, ...]]:
    """Return one cell for each measured combination of the discrete inputs: the bounding box of its rows."""
    combinations, group_indices = find_unique_rows(rows[:, discrete_columns])
    cells = []
    for index in range(len(combinations)):
        group_rows = rows[group_indices == index]
        bounds = enumerate(zip(group_rows.min(axis=0), group_rows.max(axis=0), strict=True))
        cells.append(tuple(fixed.get(column) or Marginal(low, high) for column, (low, high) in bounds))
    return cells


def _parse_marginal(entry: Any, name: str, space: InputSpace) -> Marginal:
    argument_name = f"over for {name!r}"
    if name in space.labels:
        raise InputError(f"{argument_name}: this input is text, so it has no range. Use Levels([...]).")
    if is_pair(entry):
        return Marginal(*parse_interval(entry, argument_name))
    quantile = get_quantile_function(entry, argument_name)
    if quantile is None:
        raise InputError(
            f"{argument_name} is {entry!r}. Give (low, high), a SciPy distribution or Levels([...])."
        )
    low, high = quantile(np.array([0.001, 0.999]))
    return Marginal(low, high, quantile)


def _describe_cells(
    cells: list[tuple[Marginal, ...]], space: InputSpace, discrete_columns: list[int], entries: dict[str, Any]
) -> str:
    phrases = []
    for column, name in enumerate(space.names):
        intervals = sorted({(cell[column].low, cell[column].high) for cell in cells})
        low, high = intervals[0][0], max(high for _, high in intervals)
        if column in discrete_columns:
            labels = [
                space.labels[name][int(value)] if name in space.labels else f"{value:.10g}"
                for value, _ in intervals
            ]
            phrases.append(
                f"{name} at {', '.join(labels)}" if len(labels) <= 6 else f"{name} at {len(labels)} levels"
            )
        elif cells[0][column].quantile:
            phrases.append(f"{name} distributed as {describe_distribution(entries[name])}")
        else:
            qualifier = " (each level over its own range)" if len(intervals) > 1 else ""
            digits = int(np.clip(5 + np.log10(max(abs(low), abs(high)) / ((high - low) or 1) + 1), 5, 15))
            phrases.append(f"{name} from {low:.{digits}g} to {high:.{digits}g}{qualifier}")
    return " and ".join(phrases)
