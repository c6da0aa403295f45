"""How well a fit predicts each measurement from the others, without refitting.

The bias is integrated out exactly in each draw. The draws are then reweighted to the posterior that lacks the
measurement, by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry 2017).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from orthocal.diagnostics.leave_one_out.conditionals import Conditionals, LeftOut
from orthocal.diagnostics.leave_one_out.scores import (
    OutlierMixture,
    Predictions,
    Scorer,
    compute_normal_log_density,
)
from orthocal.diagnostics.leave_one_out.user_units import convert_predictions, select_user_values
from orthocal.models.base import Model
from orthocal.results.prediction import select_draws
from orthocal.results.record import Record
from orthocal.utilities.arrays import BoolArray, FloatArray, IntArray, select_evenly_spaced
from orthocal.utilities.formatting import (
    format_count,
    format_list,
    format_magnitude,
    format_percent,
    format_text_table,
    format_to_precision,
    wrap_paragraph,
)
from orthocal.utilities.threads import limit_blas_threads

MAX_LEFT_OUT_COUNT = 2000
# Limits on model runs and on the size of the (draws, measurements) arrays.
_MAX_DRAWS = 2000
_MAX_PREDICTIONS = 400_000
# Each sweep costs a factorisation.
_MIN_SWEEPS = 32
_MAX_SWEEPS = 500
_MAX_OPERATIONS = 1e10
# Weights that leave this fraction of the draws effective need no smoothing, and their tail's shape means little.
_UNSMOOTHED_ESS_FRACTION = 0.5
# Above this Pareto shape, or below this ESS, the importance sampling estimate is unreliable.
_MAX_PARETO_SHAPE = 0.7
_MIN_ESS = 10
# A measurement's leverage is the fraction of its prediction's variance that comes from θ. At a half the weights have
# no variance, and no estimate of their shape can be trusted to show it. Weights that leave this fraction of the draws
# effective rule such leverage out.
_MAX_LEVERAGE = 1 / 3
_LOW_LEVERAGE_ESS_FRACTION = 0.8
_MAX_OUTPUTS_SHOWN = 12


@dataclass(frozen=True, repr=False)
class LeaveOneOut:
    """Arrays have an entry for each left-out measurement, with the outputs end to end, in the user's units.

    Attributes:
        rows: each one's row of x.
        output: each one's index in `outputs`.
        count: all the fit's uncensored measurements. Past `MAX_LEFT_OUT_COUNT`, a fixed sample of them is left out.
        model: the predictions of the model alone.
        corrected: those of model plus bias, and of the noise that correlated neighbours predict.
        corrected_label: names the terms of `corrected`.
        is_reliable: False where one measurement influences the fit too much for its prediction to be trusted.
        censored_count: the censored measurements, which inform every prediction but are not scored.
    """

    rows: IntArray
    output: IntArray
    outputs: tuple[str, ...]
    measured: FloatArray
    count: int
    model: Predictions
    corrected: Predictions
    is_reliable: BoolArray
    corrected_label: str
    censored_count: int = 0

    def __repr__(self) -> str:
        shown = {"model alone": self.model, self.corrected_label: self.corrected}
        shown = {"model": self.model} if self.corrected is self.model else shown
        rows = [
            [
                f"mean absolute error of {name}",
                *(format_magnitude(predictions.mean_absolute_error[name]) for predictions in shown.values()),
            ]
            for name in list(self.model.mean_absolute_error)[:_MAX_OUTPUTS_SHOWN]
        ]
        rows.append(
            [
                "within the 95% interval",
                *(format_percent(predictions.coverage) for predictions in shown.values()),
            ]
        )
        rows.append(
            [
                "elpd (higher is better)",
                *(format_with_error(predictions.elpd, predictions.elpd_se) for predictions in shown.values()),
            ]
        )
        sampled = f"a sample of {len(self.rows):,} of the " if len(self.rows) < self.count else ""
        title = f"Predicting each of {sampled}{format_count(self.count, 'measurement')} from all the others"
        notes = self._describe_unreliable()
        if self.censored_count:
            notes.append(f"The scores leave out {format_count(self.censored_count, 'censored measurement')}.")
        return "\n\n".join([title, format_text_table(["", *shown], rows), *map(wrap_paragraph, notes)])

    def _describe_unreliable(self) -> list[str]:
        unreliable_indices = np.flatnonzero(~self.is_reliable)
        if not unreliable_indices.size:
            return []
        names = [f" of {name}" if len(self.outputs) > 1 else "" for name in self.outputs]
        rows = format_list((f"{self.rows[k]}{names[self.output[k]]}" for k in unreliable_indices), 6)
        return [
            f"The fit depends so strongly on {format_count(len(unreliable_indices), 'measurement')} "
            f"(row {rows}, counting from 0) that the figures for those may be optimistic. To check one, mark it "
            "as not measured and fit again."
        ]


def format_with_error(value: float, error: float) -> str:
    """Return an elpd and its standard error as text."""
    return f"{format_to_precision(value, max(error, 1))} ± {format_to_precision(error, max(error, 1))}"


def compute_leave_one_out(record: Record, model: Model, most_draws: int = _MAX_DRAWS) -> LeaveOneOut:
    """Return the leave-one-out predictions of the model, and of model + bias. Each draw costs one model run."""
    rows, output, count = _select_measurements(record)
    with limit_blas_threads():
        left_out = LeftOut(
            record, model, rows, output, _select_affordable_draws(record, model, len(rows), most_draws)
        )
        conditionals = left_out.condition_on_theta()
        if len(rows) == count:
            _marginalise_high_leverage(left_out, conditionals)
    log_weights, shapes = _compute_smoothed_weights(conditionals)
    names = tuple(output_record.name for output_record in record.outputs)
    # The weights undo the likelihood as it was fitted, but a prediction cannot know which rows are outliers.
    outliers, noise_variance = OutlierMixture.from_record(record, rows, output), conditionals.noise_variance
    scorer = Scorer(left_out.measured, output, names, count, log_weights, outliers, noise_variance)
    variance, measurements = (
        outliers.remove_inflation(conditionals.variance, noise_variance),
        record.get_measurements(),
    )
    corrected = convert_predictions(
        scorer.score(conditionals.loo_residual, variance), measurements, rows, output
    )
    terms = ["model", "bias"] if record.bias_kind.has_process else ["model"]
    if any(output_record.measured.noise.autocorrelation for output_record in record.outputs):
        terms.append("correlated noise")
    model_predictions = (
        convert_predictions(scorer.score_model(conditionals), measurements, rows, output)
        if len(terms) > 1
        else corrected
    )
    return LeaveOneOut(
        rows,
        output,
        names,
        select_user_values(measurements, rows, output),
        count,
        model_predictions,
        corrected,
        shapes <= _MAX_PARETO_SHAPE,
        " + ".join(terms),
        sum(len(measured.censored_rows) for measured in measurements.outputs),
    )


def _marginalise_high_leverage(left_out: LeftOut, conditionals: Conditionals) -> None:
    """Integrate θ out, in place, for high-leverage measurements. For the rest, reweighting is more accurate."""
    log_weights = -compute_normal_log_density(conditionals.loo_residual, conditionals.variance)
    indices = np.flatnonzero(_compute_ess_fraction(log_weights) < _LOW_LEVERAGE_ESS_FRACTION)
    if not indices.size:
        return
    marginal = left_out.marginalise_theta(indices)
    leverage = 1 - np.median(conditionals.variance[:, indices] / marginal.variance, axis=0)
    for name, values in vars(marginal).items():
        getattr(conditionals, name)[:, indices[leverage > _MAX_LEVERAGE]] = values[
            :, leverage > _MAX_LEVERAGE
        ]


def _select_measurements(record: Record) -> tuple[IntArray, IntArray, int]:
    """The sample depends on the data alone, so that fits can be compared measurement by measurement."""
    rows_by_output = [output.measured.uncensored_rows for output in record.outputs]
    rows, output = (
        np.concatenate(rows_by_output),
        np.repeat(np.arange(len(rows_by_output)), list(map(len, rows_by_output))),
    )
    indices = np.sort(
        np.random.default_rng(0).choice(len(rows), min(len(rows), MAX_LEFT_OUT_COUNT), replace=False)
    )
    return rows[indices], output[indices], len(rows)


def _select_affordable_draws(record: Record, model: Model, rows: int, max_draw_count: int) -> IntArray:
    """Among those that a saved fit stores. Many rows need few, since no one row then moves the posterior."""
    draws = select_draws(record, model, len(record.x), None)
    sweeps = np.unique(record.thinned_draws.sweep_indices[draws])
    factorisation_sizes = [output.bias.factorisation_size for output in record.outputs]
    operations = 1 + sum(count**2 * (count + rows + 1000) for count in factorisation_sizes)
    max_draw_count = min(max_draw_count, _MAX_PREDICTIONS // rows)
    affordable = int(np.clip(min(_MAX_OPERATIONS / operations, max_draw_count), _MIN_SWEEPS, _MAX_SWEEPS))
    draws = draws[
        np.isin(
            record.thinned_draws.sweep_indices[draws], sweeps[select_evenly_spaced(len(sweeps), affordable)]
        )
    ]
    return draws[select_evenly_spaced(len(draws), max_draw_count)]


def _compute_ess_fraction(log_weights: FloatArray) -> FloatArray:
    return np.asarray(1 / (softmax(log_weights, axis=0) ** 2).mean(axis=0) / len(log_weights) ** 2)


def _compute_smoothed_weights(conditionals: Conditionals) -> tuple[FloatArray, FloatArray]:
    """Normalised log weights of the draws for each measurement, and the Pareto shape of each one's tail."""
    log_weights = -compute_normal_log_density(conditionals.loo_residual, conditionals.variance)
    shapes = np.zeros(log_weights.shape[1])
    smoothed_indices = np.flatnonzero(_compute_ess_fraction(log_weights) < _UNSMOOTHED_ESS_FRACTION)
    if smoothed_indices.size:
        from arviz_stats.base import array_stats

        # This function negates its argument.
        with np.errstate(all="ignore"):
            smoothed, pareto_shapes = array_stats.psislw(-log_weights[:, smoothed_indices].T, axis=-1)
        log_weights[:, smoothed_indices], shapes[smoothed_indices] = (
            smoothed.T,
            np.nan_to_num(pareto_shapes, nan=np.inf),
        )
    # Where a few draws would dominate a prediction, truncate their weights and mark it as unreliable.
    low_ess_indices = np.flatnonzero(
        (_compute_ess_fraction(log_weights) * len(log_weights) < _MIN_ESS) & (shapes != 0)
    )
    cap = np.sort(log_weights[:, low_ess_indices], axis=0)[-min(_MIN_ESS, len(log_weights))]
    log_weights[:, low_ess_indices], shapes[low_ess_indices] = (
        np.minimum(log_weights[:, low_ess_indices], cap),
        np.inf,
    )
    return log_weights - logsumexp(log_weights, axis=0), shapes
