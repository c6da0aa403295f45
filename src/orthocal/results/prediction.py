"""Predictions of reality, the model, the bias or a new measurement."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from orthocal.bias.posterior.base import ConditionalDraws
from orthocal.bias.posterior.inducing_points import MAX_JOINT_POINT_COUNT, get_max_sweep_count
from orthocal.data.output_transform import OutputTransform
from orthocal.errors import InputError, SimulatorError, suggest_name
from orthocal.models.base import Model
from orthocal.results.band import Band
from orthocal.results.continuation import evaluate_continuation, find_continued_draws
from orthocal.results.extrapolation import describe_extrapolation
from orthocal.results.noise_interpolation import interpolate_scale_factors
from orthocal.results.predicted_bias import predict_bias
from orthocal.results.record import OutputRecord, Record
from orthocal.results.row_matching import RowMatch, match_rows
from orthocal.utilities.arrays import FloatArray, IntArray, select_evenly_spaced, split_into_batches
from orthocal.utilities.threads import limit_blas_threads

QUANTITIES = ("reality", "model", "bias", "measurement")
# Memory limits of one prediction: its rows, and its draws × rows × outputs.
MAX_POINT_COUNT = 2_000_000
_MAX_VALUE_COUNT = 250_000_000
# The default number of draws fills this many values, but is at least `_MIN_DRAW_COUNT`.
_DEFAULT_VALUE_COUNT = 20_000_000
_MIN_DRAW_COUNT = 50
# A model that takes one θ per call is slow, so its default is capped.
_MAX_UNBATCHED_DRAW_COUNT = 1000
_NEW_DRIVERS_NOTE = (
    "These drivers differ from the measured ones, so the bias is drawn from its prior: "
    "its size is what the data showed, but its shape here is unknown."
)
_STATE_RESTART_NOTE = (
    "The model's state restarts at the first of these rows. To continue the measured series, pass the measured "
    "rows followed by the new rows."
)


def predict_bands(
    record: Record, model: Model, x: Any, what: str, draws: int | None = None
) -> dict[str, Band]:
    """Return each output's band of the quantity `what` at `x`, or at the measured rows if `x` is None."""
    # Where the model is not finite, the prediction is NaN.
    with limit_blas_threads(), np.errstate(invalid="ignore"):
        return _compute_bands(record, model, x, what, draws)


def _compute_bands(record: Record, model: Model, x: Any, what: str, draws: int | None) -> dict[str, Band]:
    if what not in QUANTITIES:
        raise InputError(f"what is {what!r}. {suggest_name(str(what), QUANTITIES)}")
    points = record.x if x is None and record.input_space.names else record.input_space.encode_inputs(x, "x")
    if not 0 < len(points) <= MAX_POINT_COUNT:
        raise InputError(f"x has {len(points):,} rows. Predict at 1 to {MAX_POINT_COUNT:,} rows at a time.")
    rng = np.random.default_rng([record.seed, 1])
    draw_indices = select_draws(record, model, len(points), draws)
    match = match_rows(record, points)
    has_bias = what != "model" and record.bias_kind.has_process
    if (match.rows < 0).any():
        theta = record.theta[record.thinned_draws.draw_indices[draw_indices[0]]]
        model.require_pointwise(points, theta, "at these inputs", "Predict within the measured range.")
    if has_bias and match.has_new_drivers:
        warnings.warn(_NEW_DRIVERS_NOTE, stacklevel=4)
    shape = (len(draw_indices), len(record.outputs), len(points))
    # Under a transform, the bias in the user's units depends on the model's value.
    needs_model = what != "bias" or record.get_measurements().transforms
    values = _evaluate_match(record, model, match, draw_indices, rng) if needs_model else np.zeros(shape)
    biases = predict_bias(record, model, match, draw_indices, rng)
    parameters = dict(
        zip(
            record.parameter_names,
            record.theta[record.thinned_draws.draw_indices[draw_indices]].T,
            strict=True,
        )
    )
    bands = {}
    for k, output in enumerate(record.outputs):
        total = ConditionalDraws(values[:, k], np.zeros(len(points)), values[:, k])
        if has_bias:
            total = next(biases).add_offset(values[:, k])
        if what == "measurement":
            total = _add_noise(
                record, output, total, None if points is record.x else points, draw_indices, rng
            )
        total = _to_user_units(total, values[:, k], output.measured.transform)
        if what == "bias" and needs_model:
            total = total.add_offset(-output.measured.transform.to_user_units(values[:, k]))
        sd = np.sqrt(total.means.var(axis=0) + total.variance)
        note = _compose_note(record, model, output, match, has_bias)
        bands[output.name] = Band(total.means.mean(axis=0), sd, total.draws, parameters, note)
    return bands


def _to_user_units(
    prediction: ConditionalDraws, model_values: FloatArray, transform: OutputTransform
) -> ConditionalDraws:
    """Invert `transform`. The conditional moments do not carry over, so the draws then give the mean and sd."""
    if transform.is_identity:
        return prediction
    draws = transform.to_user_units(prediction.draws)
    # Under a logarithm the bias and the noise are factors, so a model value of zero stays zero.
    draws[np.isneginf(model_values)] = 0
    return ConditionalDraws(draws, np.zeros(draws.shape[1]), draws)


def _compose_note(record: Record, model: Model, output: OutputRecord, match: RowMatch, has_bias: bool) -> str:
    sentences = (
        _NEW_DRIVERS_NOTE if has_bias and match.has_new_drivers else "",
        _STATE_RESTART_NOTE if match.new_driver_start == 0 else "",
        describe_extrapolation(record, output, match.points),
        model.describe_extrapolation(match.points) if (match.rows < 0).any() else "",
    )
    return " ".join(filter(None, sentences))


def select_draws(record: Record, model: Model, point_count: int, requested_count: int | None) -> IntArray:
    """Return indices of thinned draws: `requested_count`, or a default within the memory and factorisation budgets."""
    shares_factorisations = record.outputs[0].bias.shares_factorisations
    if requested_count is None:
        # Each draw of a long series' bias passes over all the measurements.
        values_per_draw = max(point_count, len(record.x) * shares_factorisations) * len(record.outputs)
        requested_count = max(_MIN_DRAW_COUNT, _DEFAULT_VALUE_COUNT // values_per_draw)
        requested_count = (
            requested_count if model.is_batched else min(requested_count, _MAX_UNBATCHED_DRAW_COUNT)
        )
    elif not isinstance(requested_count, int | np.integer) or requested_count < 2:
        raise InputError(f"draws is {requested_count!r}. Give a whole number of at least 2.")
    candidates = (
        np.arange(len(record.thinned_draws.sweep_indices))
        if shares_factorisations
        else _select_affordable_draws(record, point_count, requested_count)
    )
    draw_indices = candidates[select_evenly_spaced(len(candidates), requested_count)]
    stored = model.stored_draw_indices
    if len(draw_indices) * point_count * len(record.outputs) > _MAX_VALUE_COUNT:
        raise InputError(
            f"{len(draw_indices):,} draws at {point_count:,} rows would take too much memory: the limit is "
            f"{_MAX_VALUE_COUNT:,} values over all outputs. Ask for fewer draws, or fewer rows at a time."
        )
    if stored is not None and not np.isin(draw_indices, stored).all():
        return stored[select_evenly_spaced(len(stored), len(draw_indices))]
    return draw_indices


def _select_affordable_draws(record: Record, point_count: int, requested_count: int) -> IntArray:
    sweep_indices = record.thinned_draws.sweep_indices
    factorisation_size = max(output.bias.factorisation_size for output in record.outputs)
    draws_per_sweep = len(sweep_indices) // (sweep_indices[-1] + 1)
    affordable = max(
        get_max_sweep_count(factorisation_size + min(point_count, MAX_JOINT_POINT_COUNT)),
        min(requested_count, 400) // draws_per_sweep + 1,
    )
    sweeps = select_evenly_spaced(
        sweep_indices[-1] + 1, min(affordable, requested_count // min(draws_per_sweep, 4)) + 1
    )
    return np.flatnonzero(np.isin(sweep_indices, sweeps))


def sample_model_values(
    record: Record,
    model: Model,
    points: FloatArray,
    rows: IntArray | None,
    draw_indices: IntArray,
    rng: np.random.Generator,
) -> tuple[FloatArray, FloatArray]:
    """The model (draws, outputs, points) at each selected θ, and continued to where that draw was sampled.

    `points` must be within the domain. `rows` holds their indices in `record.x`, if they are measured rows.
    """
    match = RowMatch(points, np.full(len(points), -1) if rows is None else rows, len(points))
    values = _evaluate_match(record, model, match, draw_indices, rng)
    if not find_continued_draws(record, draw_indices).size:
        return values, values
    return values, values + evaluate_continuation(record, model, points, rows, draw_indices)


def _evaluate_match(
    record: Record, model: Model, match: RowMatch, draw_indices: IntArray, rng: np.random.Generator
) -> FloatArray:
    """Return the model (draws, outputs, points) at each selected θ."""
    columns: IntArray | slice = slice(match.history_count, None)
    inputs = np.vstack([record.x[: match.history_count], match.points])
    # A driven model has state, so measured rows are selected from a run of the whole measured series.
    if record.input_space.drivers and (match.rows >= 0).all():
        inputs, columns = record.x, match.rows
    theta = record.theta[record.thinned_draws.draw_indices[draw_indices]]
    errors = record.thinned_draws.model_error[draw_indices]
    values = np.empty((len(draw_indices), len(record.outputs), len(match.points)))
    for batch in split_into_batches(len(draw_indices), len(inputs), limit=4_000_000):
        values[batch] = model.sample_predictions(inputs, theta[batch], errors[batch], rng)[..., columns]
    _require_finite(record, model, match.points, values)
    return values


def _require_finite(record: Record, model: Model, points: FloatArray, values: FloatArray) -> None:
    # The logarithm of a model value of zero is infinite, but its prediction is zero.
    if any(
        np.isfinite(output.measured.transform.to_user_units(values[:, index])).all(axis=0).any()
        for index, output in enumerate(record.outputs)
    ):
        return
    inputs = ", ".join(
        f"{name}={column[0]}" for name, column in record.input_space.decode_columns(points[:1]).items()
    )
    cause = f": {model.failures.example_message}" if model.failures.example_message else ""
    raise SimulatorError(
        f"The model fails at the inputs to predict, such as {inputs}{cause}. Predict where it works."
    )


def _add_noise(
    record: Record,
    output: OutputRecord,
    reality: ConditionalDraws,
    points: FloatArray | None,
    draw_indices: IntArray,
    rng: np.random.Generator,
) -> ConditionalDraws:
    """Without `points` the prediction is at the measured rows, and each keeps its own noise sd."""
    measured, noise_sd = output.measured, output.bias.noise_sd[draw_indices]
    interpolate = partial(interpolate_scale_factors, record, measured, points)
    shape = measured.noise.predict_scale_factors(reality.means.mean(axis=0), interpolate)
    draws = measured.noise.sample_noise(noise_sd, shape, rng)
    draws += reality.draws
    return ConditionalDraws(reality.means, reality.variance + (noise_sd**2).mean() * shape**2, draws)
