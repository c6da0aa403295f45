"""Panels about the parameters and the computation: posteriors, pairs, traces and the emulator."""

from functools import partial
from itertools import combinations

import numpy as np
from matplotlib.axes import Axes

from orthocal.report import drawing
from orthocal.report.drawing import CORRECTED_COLOUR, DATA_COLOUR, GUIDE_COLOUR, MODEL_COLOUR, Panel
from orthocal.report.plot_context import PlotContext
from orthocal.results.record import PRIOR_PROBABILITIES, Parameter
from orthocal.utilities.arrays import FloatArray, select_evenly_spaced

_HISTOGRAM_BIN_COUNT = 36
_MAX_PAIRS_WITHOUT_MATRIX = 3  # more pairs are preceded by the correlation matrix

# Subsample sizes, which keep the panels legible and the SVG files small.
_MAX_PAIR_POINTS = 1200
_MAX_TRACE_POINTS = 150
_MAX_RUN_POINTS = 150


def build_posterior_panels(context: PlotContext) -> list[Panel]:
    """Return a panel of each marginal posterior and prior, after a summary panel if there are many."""
    draws = context.select_named(context.record.draws)
    parameters = {
        parameter.name: parameter for parameter in context.record.parameters if parameter.name in draws
    }
    panels = [
        Panel(f"Posterior of {name}", partial(_draw_posterior, context, name, parameters.get(name)))
        for name in draws
    ]
    summary_panel = Panel(
        "Each interval within its prior", partial(_draw_prior_percentiles, context, [*parameters.values()])
    )
    return [summary_panel, *panels] if len(parameters) > 3 else panels


def build_pair_panels(context: PlotContext) -> list[Panel]:
    """Return pairwise scatter plots, the most correlated first. A single parameter is paired with the noise sd."""
    record = context.record
    names = [name for name in record.draws if name in context.names]
    if len(names) < 2:
        names = list(record.parameter_names if len(record.parameter_names) > 1 else record.draws)
    draws = np.array([record.draws[name].ravel() for name in names])
    # A parameter may never leave its bound. Subtracting a draw makes it exactly zero, not rounding noise.
    with np.errstate(invalid="ignore", divide="ignore"):
        correlation = np.nan_to_num(np.atleast_2d(np.corrcoef(draws - draws[:, :1])))
    pairs = sorted(combinations(range(len(names)), 2), key=lambda pair: -abs(correlation[pair]))
    requested_names = set(context.names) & set(names) or set(names)
    panels = [
        Panel(f"Correlation {correlation[j, k]:+.2f}", partial(_draw_pair, context, names[j], names[k]))
        for j, k in pairs
        if requested_names & {names[j], names[k]}
    ]
    matrix = Panel("All correlations", partial(_draw_correlation_matrix, names, correlation))
    return [matrix, *panels] if len(panels) > _MAX_PAIRS_WITHOUT_MATRIX else panels


def build_trace_panels(context: PlotContext) -> list[Panel]:
    """Return MCMC trace plots, starting with the quantity furthest from its convergence targets."""
    record = context.record
    draws = context.select_named(record.draws | record.hyperparameters)
    names = sorted(draws, key=lambda name: -record.diagnostics[name].shortfall)
    return [
        Panel(
            f"ESS {record.diagnostics[name].ess:,.0f}, R-hat {record.diagnostics[name].rhat:.3f}",
            partial(_draw_trace, name, draws[name], is_scale=name not in record.parameter_names),
        )
        for name in names
    ]


def build_emulator_panels(context: PlotContext) -> list[Panel]:
    """Return panels of the emulator's leave-one-out errors, starting with the least accurate output."""
    if context.record.emulation is None:
        return []
    quality = context.record.emulation.quality
    names = sorted(
        (output.name for output in context.outputs), key=lambda name: -quality[name].relative_error
    )
    return [Panel(f"Emulator of {name}", partial(_draw_emulator_errors, context, name)) for name in names]


def _draw_posterior(context: PlotContext, name: str, parameter: Parameter | None, axes: Axes) -> None:
    record, draws = context.record, context.record.draws[name].ravel()
    low, high = np.quantile(draws, [0.001, 0.999])
    is_log = low > 0 and high > 30 * low and (parameter is None or _is_log_parameter(context, name))
    forward, inverse = (np.log, np.exp) if is_log else (np.asarray, np.asarray)
    x_limits = _compute_x_limits(
        forward([low, high]), None if parameter is None else forward(parameter.prior_quantiles)
    )
    extent = forward([low, high]) if high > low else forward(low) + np.ptp(x_limits) / 100 * np.array([-1, 1])
    counts, edges = np.histogram(forward(draws), _HISTOGRAM_BIN_COUNT, tuple(extent))
    densities = counts / len(draws) / np.diff(edges)
    axes.stairs(densities, inverse(edges), fill=True, color=CORRECTED_COLOUR, alpha=0.55, label="posterior")
    if parameter is not None:
        quantiles = forward(parameter.prior_quantiles)
        quantile_indices = np.unique(np.concatenate([[0, 2, 5], np.arange(9, 1000, 10), [994, 997]]))
        prior_density = np.diff(PRIOR_PROBABILITIES[quantile_indices]) / np.diff(quantiles[quantile_indices])
        axes.stairs(
            prior_density,
            inverse(quantiles[quantile_indices]),
            color=DATA_COLOUR,
            lw=1.2,
            label="prior",
            zorder=3,
        )
        _annotate_posterior(context, parameter, axes)
        drawing.draw_legend(axes)
    if record.emulation is not None and name in record.emulation.theta:
        runs = np.sort(record.emulation.theta[name])
        runs = runs[select_evenly_spaced(len(runs), _MAX_RUN_POINTS)]
        axes.plot(runs, np.zeros(len(runs)), "|", color=MODEL_COLOUR, ms=12, label="runs")
        drawing.draw_legend(axes)
    if is_log:
        drawing.set_log_scale(axes, "x")
    # The spike of draws on a bound is clipped, or it would flatten the rest of the histogram.
    is_on_bound = parameter is not None and any(parameter.bound_probabilities) and densities[1:-1].any()
    max_density = min(densities.max(), 2 * densities[1:-1].max()) if is_on_bound else densities.max()
    axes.set(xlim=inverse(x_limits), ylim=(0, 1.2 * max_density), yticks=[])
    axes.spines["left"].set_visible(False)
    drawing.label_axes(axes, name)


def _is_log_parameter(context: PlotContext, name: str) -> bool:
    return bool(context.record.transform.is_log[context.record.parameter_names.index(name)])


def _compute_x_limits(posterior: FloatArray, prior: FloatArray | None) -> FloatArray:
    """Return limits that include the prior, unless the posterior is far narrower."""
    width = np.ptp(posterior)
    if prior is not None and (width == 0 or width > 0.2 * (prior[-5] - prior[4])):
        posterior = np.array([min(posterior[0], prior[4]), max(posterior[1], prior[-5])])
        return np.asarray(posterior + 0.05 * np.ptp(posterior) * np.array([-1, 1]))
    return np.asarray(posterior + 0.2 * (width or abs(posterior[0]) or 1) * np.array([-1, 1]))


def _annotate_posterior(context: PlotContext, parameter: Parameter, axes: Axes) -> None:
    """State the probability on a bound, or the ratio of interval widths, which a zoomed panel does not show."""
    if sum(parameter.bound_probabilities) >= 0.005:
        drawing.draw_annotation(axes, f"{sum(parameter.bound_probabilities):.0%} on a bound")
        return
    posterior = context.compute_band(context.record.draws[parameter.name].reshape(-1, 1))
    prior = context.compute_band(parameter.prior_quantiles[:, None])
    width_ratio = float(((prior.high - prior.low) / (posterior.high - posterior.low))[0])
    if width_ratio >= 2:
        drawing.draw_annotation(axes, f"{float(f'{width_ratio:.2g}'):,.7g} times narrower than the prior")


def _draw_prior_percentiles(context: PlotContext, parameters: list[Parameter], axes: Axes) -> None:
    percentiles = [
        100
        * np.interp(
            context.record.draws[parameter.name].ravel(), parameter.prior_quantiles, PRIOR_PROBABILITIES
        )
        for parameter in parameters
    ]
    band = context.compute_band(np.column_stack(percentiles))
    drawing.draw_error_bars(axes, np.arange(len(parameters)), band, CORRECTED_COLOUR, "", is_vertical=False)
    axes.set_xlim(-1, 101)
    drawing.label_rows(axes, [parameter.name for parameter in parameters])
    drawing.label_axes(axes, "percentile of the prior")


def _draw_pair(context: PlotContext, first: str, second: str, axes: Axes) -> None:
    x, y = (context.record.draws[name].ravel() for name in (first, second))
    shown_indices = select_evenly_spaced(len(x), _MAX_PAIR_POINTS)
    drawing.draw_points(axes, x[shown_indices], y[shown_indices], colour=CORRECTED_COLOUR)
    drawing.label_axes(axes, first, second)


def _draw_correlation_matrix(names: list[str], correlation: FloatArray, axes: Axes) -> None:
    image = axes.imshow(correlation, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, ax=axes, ticks=[-1, 0, 1])
    drawing.label_rows(axes, names)
    axes.set_xticks([])
    drawing.label_axes(axes, "the same, from left to right")


def _draw_trace(name: str, draws: FloatArray, axes: Axes, *, is_scale: bool) -> None:
    shown_indices = select_evenly_spaced(draws.shape[1], _MAX_TRACE_POINTS)
    if is_scale and draws.max() > 30 * draws.min():
        drawing.set_log_scale(axes, "y")
    axes.plot(shown_indices, draws[:, shown_indices].T, lw=0.6, alpha=0.8)
    drawing.label_axes(axes, f"draw, in each of {len(draws)} chains", name)


def _draw_emulator_errors(context: PlotContext, name: str, axes: Axes) -> None:
    assert context.record.emulation is not None
    quality = context.record.emulation.quality[name]
    shown_indices = select_evenly_spaced(len(quality.simulated), _MAX_RUN_POINTS)
    # Against the simulated value itself, a good emulator's errors would all hide in the diagonal.
    band = context.compute_normal_band(quality.predicted - quality.simulated, quality.predicted_sd)[
        shown_indices
    ]
    drawing.draw_error_bars(axes, quality.simulated[shown_indices], band, MODEL_COLOUR, "")
    axes.axhline(0, color=GUIDE_COLOUR, lw=0.8)
    drawing.draw_annotation(axes, f"{quality.coverage:.0%} within their 95% intervals")
    label = next(output.measured.transformed_name for output in context.outputs if output.name == name)
    drawing.label_axes(axes, f"simulated {label}", "emulated − simulated")
