"""How to lay measurements out in a plot, and at which inputs to draw predictions."""

from dataclasses import dataclass, replace

import numpy as np

from orthocal.data.inputs import format_input_row
from orthocal.results.record import Record
from orthocal.utilities.arrays import FloatArray, IntArray, find_unique_rows, select_evenly_spaced

# With more curves or levels than these, the layout is a scatter plot.
_MAX_GROUPS = 8
_MAX_LEVELS = 40
# Numbers of plotted points. Each one costs a prediction.
_MAX_SCATTER_POINTS = 240
_MIN_CURVE_POINTS = 160
_MAX_CURVE_POINTS = 1500


@dataclass(frozen=True)
class PlotPoints:
    """Inputs at which to predict, in the order in which to join them up."""

    points: FloatArray
    group: IntArray
    position: FloatArray  # on the horizontal axis
    rows: IntArray | None = None  # the measured rows that they are


@dataclass(frozen=True)
class PlotLayout:
    """The way to show one data set.

    Attributes:
        style: "curves" along one input, in a panel for each setting of the others; "levels" where no
            input has an order; or "scatter" where several inputs vary freely.
        varying_columns: the inputs that take several values. Drivers are left out, as the bias ignores them.
        axis_column: the input on a curve's horizontal axis; None for the row number.
        group: for each row, its curve or level.
        labels: each group's setting, in words.
        is_log: whether a curve's horizontal axis is logarithmic.
    """

    style: str
    varying_columns: tuple[int, ...]
    axis_column: int | None
    group: IntArray
    labels: tuple[str, ...]
    is_log: bool = False

    def get_positions(self, record: Record) -> FloatArray:
        """Return each row's position on the horizontal axis."""
        return (
            np.arange(len(record.x), dtype=float)
            if self.axis_column is None
            else record.x[:, self.axis_column]
        )

    def get_axis_name(self, record: Record) -> str:
        """Return the label of the horizontal axis."""
        return "row" if self.axis_column is None else record.input_space.names[self.axis_column]


def select_layout(record: Record) -> PlotLayout:
    """Return the layout for `record`: curves wherever the data allow them, since they are the easiest to read."""
    space, x = record.input_space, record.x
    counts = {k: len(np.unique(x[:, k])) for k, name in enumerate(space.names) if name not in space.drivers}
    varying = tuple(k for k, count in counts.items() if count > 1)
    ordered = [k for k in varying if space.names[k] not in space.labels]
    axis_column = max(ordered, key=counts.__getitem__, default=None)
    is_curve = axis_column is not None or bool(space.drivers)
    group_columns = [k for k in varying if k != axis_column]
    max_count = _MAX_GROUPS if is_curve else _MAX_LEVELS
    if all(counts[k] <= max_count for k in group_columns):
        settings, examples, group = _group_rows(x, group_columns)
        is_dense = not is_curve or not group_columns or len(x) >= 3 * settings
        if settings <= max_count and is_dense:
            group_space = replace(space, names=tuple(space.names[k] for k in group_columns))
            labels = tuple(
                format_input_row(group_space, x[examples][:, group_columns], row) for row in range(settings)
            )
            is_log = axis_column is not None and _needs_log_axis(
                x[:, axis_column], record.loss_nodes[:, axis_column]
            )
            return PlotLayout("curves" if is_curve else "levels", varying, axis_column, group, labels, is_log)
    return PlotLayout("scatter", varying, None, np.zeros(len(x), dtype=np.intp), ("",))


def _needs_log_axis(measured: FloatArray, nodes: FloatArray) -> bool:
    """Whether all is positive, and a linear axis would squeeze half the rows into its first twentieth."""
    return bool(nodes.min(initial=measured.min()) > 0 and np.median(measured) < 0.05 * measured.max())


def _group_rows(x: FloatArray, columns: list[int]) -> tuple[int, IntArray, IntArray]:
    """Return the number of distinct settings of `columns`, one row index for each, and each row's setting."""
    settings, group = find_unique_rows(x[:, columns])
    example = np.empty(len(settings), dtype=np.intp)
    example[group] = np.arange(len(x))
    return len(settings), example, group


def select_measured_points(record: Record, layout: PlotLayout) -> PlotPoints:
    """Return evenly spaced measured rows, and the rows where each output's bias is at its extremes."""
    position = layout.get_positions(record)
    if layout.style == "levels":
        rows = np.unique(layout.group, return_index=True)[1]
    else:
        max_count = _MAX_SCATTER_POINTS if layout.style == "scatter" else _MAX_CURVE_POINTS
        count_per_output = max(20, max_count // len(record.outputs))
        chosen = []
        for output in record.outputs:
            measured_rows = output.measured.measured_rows
            measured_rows = measured_rows[np.lexsort((position[measured_rows], layout.group[measured_rows]))]
            bias = output.fitted_bias[measured_rows]
            chosen += [
                measured_rows[select_evenly_spaced(len(measured_rows), count_per_output)],
                measured_rows[[bias.argmin(), bias.argmax()]],
            ]
        rows = np.concatenate(chosen)
        rows = rows[_group_rows(np.column_stack([layout.group[rows], position[rows]]), [0, 1])[1]]
    return PlotPoints(record.x[rows], layout.group[rows], position[rows], rows)


def build_grid_points(record: Record, layout: PlotLayout) -> PlotPoints | None:
    """Return a dense grid along each curve, or None if the loss uses only measured inputs."""
    axis_column = layout.axis_column
    if (
        axis_column is None
        or np.isin(np.unique(record.loss_nodes[:, axis_column]), record.x[:, axis_column]).all()
    ):
        return None
    groups, curves = len(layout.labels), []
    for group in range(groups):
        rows = np.flatnonzero(layout.group == group)
        measured = np.unique(record.x[rows, axis_column])
        ends = np.append(measured[[0, -1]], _compute_loss_range(record, axis_column) if groups == 1 else [])
        # Few measurements are joined by an even grid. Many may resolve fine detail, wherever they are dense.
        selected = measured[
            select_evenly_spaced(len(measured), (_MAX_CURVE_POINTS - _MIN_CURVE_POINTS) // groups)
        ]
        spaced = np.geomspace if layout.is_log else np.linspace
        values = np.union1d(selected, spaced(ends.min(), ends.max(), _MIN_CURVE_POINTS // min(groups, 4)))
        points = np.tile(record.x[rows[0]], (len(values), 1))
        points[:, axis_column] = values
        curves.append(points)
    points = np.vstack(curves)
    return PlotPoints(
        points, np.repeat(np.arange(groups), [len(curve) for curve in curves]), points[:, axis_column]
    )


def _compute_loss_range(record: Record, column: int) -> FloatArray:
    """Nearly all of the loss's domain: a distribution's far tails would squash the plot."""
    nodes, weights = record.loss_nodes[:, column], record.loss_weights
    return np.asarray(np.quantile(nodes, [2e-4, 1 - 2e-4], weights=weights, method="inverted_cdf"))


def list_unmeasured_plot_points(record: Record) -> FloatArray:
    """The unmeasured inputs at which plots will ask for the model, so that a saved fit can hold its answers."""
    grid = build_grid_points(record, select_layout(record))
    return record.x[:0] if grid is None else grid.points
