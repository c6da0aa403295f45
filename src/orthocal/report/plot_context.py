"""The state that the plots and the report of one fit share, computed lazily and once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from orthocal.diagnostics.leave_one_out.estimator import LeaveOneOut, compute_leave_one_out
from orthocal.errors import InputError
from orthocal.models.base import Model
from orthocal.results.band import compute_central_interval
from orthocal.results.plot_layout import (
    PlotLayout,
    PlotPoints,
    build_grid_points,
    select_layout,
    select_measured_points,
)
from orthocal.results.prediction import predict_bands
from orthocal.results.record import OutputRecord, Record
from orthocal.utilities.arrays import FloatArray, IntArray

# Draw counts depend on sizes and never on timing, so that a fit always gives the same plots.
_MAX_DRAW_COUNT = 400
_MIN_DRAW_COUNT = 20  # enough for a mean and an sd
MIN_QUANTILE_DRAW_COUNT = 100  # with fewer draws, intervals are normal approximations

# Limits on draws × rows, where every draw processes every row.
_MAX_BIAS_VALUE_COUNT = 16_000_000
_MAX_DRIVEN_MODEL_VALUE_COUNT = 2_000_000


@dataclass(frozen=True)
class IntervalBand:
    """A mean and the limits of an interval at each plot point."""

    mean: FloatArray
    low: FloatArray
    high: FloatArray

    def __getitem__(self, index: IntArray) -> IntervalBand:
        return IntervalBand(self.mean[index], self.low[index], self.high[index])


@dataclass(frozen=True)
class Predictions:
    """Draws of the model and of its bias by output name, each of shape (draws, plot points)."""

    plot_points: PlotPoints
    model: dict[str, FloatArray]
    bias: dict[str, FloatArray]


@dataclass(frozen=True)
class PlotContext:
    """A fit, and what to show of it.

    Attributes:
        level: the probability of intervals.
        names: the outputs and parameters to show; all if there are none.
        limit_loo_draws: whether leave-one-out uses `draw_count` draws instead of its default.
    """

    record: Record
    model: Model
    level: float = 0.95
    names: tuple[str, ...] = ()
    limit_loo_draws: bool = False

    @cached_property
    def layout(self) -> PlotLayout:
        """How the measurements are shown."""
        return select_layout(self.record)

    @property
    def outputs(self) -> list[OutputRecord]:
        """The outputs in `names`, or all outputs if `names` has none."""
        return [output for output in self.record.outputs if output.name in self.names] or list(
            self.record.outputs
        )

    def select_named(self, quantities: dict[str, FloatArray]) -> dict[str, FloatArray]:
        """Return the entries of `quantities` that are in `names`, or all entries if none is."""
        return {name: draws for name, draws in quantities.items() if name in self.names} or quantities

    def format_title(self, subject: str, output: OutputRecord) -> str:
        """Return a panel's title, which names `output` if the fit has several outputs."""
        return subject if len(self.record.outputs) == 1 else f"{subject.split(':')[0]}: {output.name}"

    @property
    def has_bias(self) -> bool:
        """Whether the fit includes a bias process."""
        return self.record.bias_kind.has_process

    @cached_property
    def leave_one_out(self) -> LeaveOneOut:
        """The leave-one-out predictions of the measurements."""
        if self.limit_loo_draws:
            return compute_leave_one_out(self.record, self.model, self.draw_count)
        return compute_leave_one_out(self.record, self.model)

    @property
    def draw_count(self) -> int:
        """The number of posterior draws in a prediction band.

        An unbatched, driven or emulated model is expensive per draw, so it gets only as many as quantiles need.
        """
        row_count = len(self.record.x)
        count = _MAX_DRAW_COUNT
        if self.record.outputs[0].bias.shares_factorisations:
            count = min(count, _MAX_BIAS_VALUE_COUNT // row_count)
        if not self.model.is_batched or self.model.has_error_term or self.record.input_space.drivers:
            count = min(count, MIN_QUANTILE_DRAW_COUNT)
        if self.record.input_space.drivers:
            count = min(count, _MAX_DRIVEN_MODEL_VALUE_COUNT // row_count)
        return max(count, _MIN_DRAW_COUNT)

    @property
    def level_label(self) -> str:
        """The intervals' probability, for a label."""
        return f"{100 * self.level:g}%"

    def compute_band(self, draws: FloatArray) -> IntervalBand:
        """Return the mean and central interval of `draws`, of shape (draws, points)."""
        draws = np.where(np.isfinite(draws), draws, np.nan)
        if len(draws) >= MIN_QUANTILE_DRAW_COUNT:
            return IntervalBand(draws.mean(axis=0), *compute_central_interval(draws, self.level))
        return self.compute_normal_band(draws.mean(axis=0), draws.std(axis=0, ddof=1))

    def compute_normal_band(self, mean: FloatArray, sd: FloatArray) -> IntervalBand:
        """Return the central interval of a normal distribution at each point."""
        half_width = sd * ndtri((1 + self.level) / 2)
        return IntervalBand(mean, mean - half_width, mean + half_width)

    @cached_property
    def predictions(self) -> Predictions:
        """Draws on a fine grid, or at the measured inputs if the model (saved or driven) cannot run on one."""
        plot_points = build_grid_points(self.record, self.layout)
        if plot_points is not None:
            try:
                return self._compute_predictions(plot_points)
            except InputError:
                pass
        return self._compute_predictions(select_measured_points(self.record, self.layout))

    def _compute_predictions(self, plot_points: PlotPoints) -> Predictions:
        # Equal draw counts select the same draws of θ, so model + bias gives draws of reality.
        return Predictions(
            plot_points, self._predict_draws(plot_points, "model"), self._predict_draws(plot_points, "bias")
        )

    def _predict_draws(self, plot_points: PlotPoints, what: str) -> dict[str, FloatArray]:
        space = self.record.input_space
        # Without a time column, the rows of a driven series are identified only by their index in the full series.
        needs_all_rows = bool(space.drivers) and self.layout.axis_column is None
        bands = predict_bands(
            self.record,
            self.model,
            None if needs_all_rows else space.decode_columns(plot_points.points),
            what,
            self.draw_count,
        )
        return {
            name: band.draws[:, plot_points.rows] if needs_all_rows else band.draws
            for name, band in bands.items()
        }
