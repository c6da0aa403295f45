"""What a saved fit keeps of a Python function: its values where predictions, plots and checks need them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from orthocal.errors import InputError
from orthocal.models.base import BatchFunction, Model
from orthocal.results.plot_layout import list_unmeasured_plot_points
from orthocal.results.prediction import sample_model_values, select_draws
from orthocal.results.record import Record
from orthocal.utilities.arrays import (
    FloatArray,
    IntArray,
    find_unique_rows,
    select_evenly_spaced,
    split_into_batches,
)

# A table with at most this many values is stored uncompressed.
_MAX_UNCOMPRESSED_VALUES = 250_000
# The error allowed in a larger table, in posterior sds of each value. The draws' own error is 100 times more.
_TOLERANCE = 1e-4
# The SVD uses this many of the table's columns, and the result is checked on all.
_SAMPLED_COLUMN_COUNT = 256
# For a model that takes one θ per call: the most draws times plotted inputs that a saved fit tabulates.
_MAX_UNBATCHED_PLOT_VALUES = 500_000


class ModelNeededError(InputError):
    """A loaded fit was asked for values of a function that was not passed again."""


@dataclass(frozen=True)
class ValueTable:
    """The model at `points` for each stored θ: `coefficients @ basis_vectors`, or `basis_vectors` if uncompressed."""

    points: FloatArray
    basis_vectors: FloatArray  # (any, outputs, points)
    coefficients: FloatArray | None = None  # (θ, basis vectors)

    def get_values(self, theta_indices: IntArray | slice, point_indices: IntArray | slice) -> FloatArray:
        """Return the values (θ, outputs, points)."""
        basis_vectors = self.basis_vectors[..., point_indices]
        return (
            basis_vectors[theta_indices]
            if self.coefficients is None
            else np.tensordot(self.coefficients[theta_indices], basis_vectors, 1)
        )

    def find_point_indices(self, points: FloatArray, is_driven: bool) -> IntArray | slice | None:
        """Return each point's index in the table, or None if any is absent. A driven model needs the whole series."""
        if np.array_equal(points, self.points):
            return slice(None)
        if is_driven:
            return None
        distinct, distinct_indices = find_unique_rows(np.vstack([self.points, points]))
        table_indices = np.full(len(distinct), -1)
        table_indices[distinct_indices[: len(self.points)]] = np.arange(len(self.points))
        point_indices = table_indices[distinct_indices[len(self.points) :]]
        return point_indices if (point_indices >= 0).all() else None


@dataclass(frozen=True)
class StoredValues:
    """Tables of the model, the first of them at the measured inputs."""

    draws: IntArray  # the thinned draws that they serve
    theta: FloatArray
    tables: tuple[ValueTable, ...]
    is_batched: bool


class StoredModel(Model):
    """Replaces a function in a loaded fit by looking up its stored values."""

    def __init__(self, record: Record, stored: StoredValues) -> None:
        super().__init__()
        self.stored, self.stored_draw_indices = stored, stored.draws
        self.description, self.is_batched = record.model_description, stored.is_batched
        self.is_stochastic, self._is_driven = record.numerics.is_stochastic, bool(record.input_space.drivers)
        self._centre, self._scale = stored.theta[0], np.ptp(stored.theta, axis=0) + 1e-300

    def bind_inputs(self, points: FloatArray) -> BatchFunction:
        """The values (batch, outputs, points), or a `ModelNeededError`."""
        for table in self.stored.tables:
            if (point_indices := table.find_point_indices(points, self._is_driven)) is not None:
                return lambda theta: table.get_values(self._find_theta_indices(theta), point_indices)
        raise self._build_model_needed_error("at inputs that were not measured")

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree((self.stored.theta - self._centre) / self._scale)

    def _find_theta_indices(self, theta: FloatArray) -> IntArray:
        # Not an exact match: a θ that is computed again may round differently on another machine.
        distance, rows = self._tree.query(np.clip((theta - self._centre) / self._scale, -2, 2))
        if not (distance < 1e-6).all():
            raise self._build_model_needed_error("at other values of the parameters")
        return np.asarray(rows)

    def _build_model_needed_error(self, location: str) -> ModelNeededError:
        return ModelNeededError(
            f"A saved fit holds no code, so it cannot run {self.description} {location}. Pass the function "
            "again: oc.load(path, model=function), or --model FILE.py:FUNCTION on the command line."
        )


class _RecordingModel(Model):
    """A model that records each θ at which it is evaluated."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self._outputs = outputs
        self.requested_thetas: list[FloatArray] = []

    def bind_inputs(self, points: FloatArray) -> BatchFunction:
        def evaluate_batch(theta: FloatArray) -> FloatArray:
            self.requested_thetas.append(theta)
            return np.zeros((len(theta), self._outputs, len(points)))

        return evaluate_batch


def store_values(record: Record, model: Model) -> StoredValues:
    """Run the model at the measured inputs, and at those that plots show if that is cheap."""
    if isinstance(model, StoredModel):
        return model.stored
    draws = select_draws(record, model, len(record.x), None)
    # A draw past a bound needs the model at more than its own θ.
    recorder = _RecordingModel(len(record.outputs))
    sample_model_values(record, recorder, record.x[:1], None, draws, np.random.default_rng(0))
    theta = find_unique_rows(np.vstack(recorder.requested_thetas))[0]
    tables = [_tabulate_model(model, record.get_measurements().points, theta)]
    if len(plotted := list_unmeasured_plot_points(record)):
        with suppress(InputError):  # the plots, too, then keep to the measured inputs
            model.require_pointwise(plotted, record.theta[0], "between the measurements", "")
            if model.is_batched or len(draws) * len(plotted) <= _MAX_UNBATCHED_PLOT_VALUES:
                tables.append(_tabulate_model(model, plotted, theta))
    return StoredValues(draws, theta, tuple(tables), model.is_batched)


def _tabulate_model(model: Model, points: FloatArray, theta: FloatArray) -> ValueTable:
    """Over a posterior a model varies in few directions, so a large table shrinks to a few basis vectors."""
    values = model.bind_inputs(points)(theta)
    flat = values.reshape(len(theta), -1)
    if flat.size <= _MAX_UNCOMPRESSED_VALUES or not np.isfinite(flat).all():
        return ValueTable(points, values)
    coefficients = _compute_leading_coefficients(
        flat, affordable_rank=_MAX_UNCOMPRESSED_VALUES // sum(flat.shape)
    )
    basis_vectors = coefficients.T @ flat
    if coefficients.size + basis_vectors.size >= flat.size or not all(
        (
            np.abs(coefficients @ basis_vectors[:, batch] - flat[:, batch])
            <= _compute_tolerances(flat[:, batch])
        ).all()
        for batch in split_into_batches(flat.shape[1], len(flat))
    ):
        return ValueTable(points, values)
    return ValueTable(points, basis_vectors.reshape(-1, *values.shape[1:]), coefficients)


def _compute_leading_coefficients(flat: FloatArray, affordable_rank: int) -> FloatArray:
    """Return orthonormal columns that span a sample of the table's columns, with a margin for the others."""
    sample = flat[:, select_evenly_spaced(flat.shape[1], _SAMPLED_COLUMN_COUNT)]
    directions, singular_values, _ = np.linalg.svd(
        (sample - sample.mean(axis=0)) / _compute_tolerances(sample), False
    )
    rank = max((singular_values > 0.1).sum(), min(affordable_rank, (singular_values > 1e-8).sum()))
    return np.linalg.qr(np.column_stack([np.ones(len(flat)), directions[:, :rank]]))[0]


def _compute_tolerances(columns: FloatArray) -> FloatArray:
    return np.asarray(_TOLERANCE * columns.std(axis=0) + 1e-12 * np.abs(columns).max(axis=0) + 1e-300)
