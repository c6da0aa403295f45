"""How much of the model's variance under the prior is due to each parameter."""

from dataclasses import dataclass

import numpy as np

from orthocal.errors import SimulatorError
from orthocal.models.base import BatchFunction, Model
from orthocal.results.record import PRIOR_PROBABILITIES, Record
from orthocal.utilities.arrays import FloatArray, IntArray, split_into_batches
from orthocal.utilities.formatting import format_count, format_list, format_text_table, wrap_paragraph
from orthocal.utilities.progress import Progress

# The variances are averaged over a subsample of about this many inputs.
_MAX_POINTS = 256
# Sample sizes are powers of two, as large as these budgets allow.
_MIN_SAMPLES = 256
_MAX_SAMPLES = 16_384
_MAX_VALUES = 8_000_000
_MAX_SINGLE_RUNS = 4096
# The standard error is estimated from this many blocks of the sample.
_BLOCK_COUNT = 8
# The summary notes a total index below the first, and a standard error above the second.
_NEGLIGIBLE_INDEX = 0.005
_MAX_STANDARD_ERROR = 0.05


@dataclass(frozen=True)
class Indices:
    """Fractions of the model's variance, by parameter.

    Attributes:
        first_order: the fraction that the parameter explains on its own.
        total: the fraction that it has any part in, interactions included.
    """

    first_order: dict[str, float]
    total: dict[str, float]


@dataclass(frozen=True, repr=False)
class Sensitivity(Indices):
    """Sobol indices, with the variances averaged over the loss's domain and weighted over the outputs.

    Attributes:
        by_output: each output's own indices.
        error: a cautious estimate of the largest standard error of the pooled indices.
        runs: of the model, of which `failed` were ruled out.
    """

    by_output: dict[str, Indices]
    error: float
    runs: int
    failed: int

    def __repr__(self) -> str:
        outputs = self.by_output if 1 < len(self.by_output) <= 4 else {}
        columns = [self.first_order, self.total, *(indices.total for indices in outputs.values())]
        names = sorted(self.total, key=lambda name: -self.total[name])
        rows = [[name, *(f"{column[name]:.2f}" for column in columns)] for name in names]
        header = ["parameter", "alone", "total", *(f"total in {name}" for name in outputs)]
        title = "Each parameter's share of the model's variance under the prior (Sobol indices)"
        return "\n\n".join(
            [title, format_text_table(header, rows), wrap_paragraph(" ".join(self._compose_notes()))]
        )

    def _compose_notes(self) -> list[str]:
        notes = [
            f"The total includes interactions. From {format_count(self.runs, 'run')}, the shares are good to about "
            f"{max(self.error, 0.01):.2f}."
        ]
        if self.error > _MAX_STANDARD_ERROR:
            notes.append("A few extreme runs may dominate the variance: narrower priors would say more.")
        if inactive_names := [
            name
            for name in self.total
            if all(indices.total[name] < _NEGLIGIBLE_INDEX for indices in self.by_output.values())
        ]:
            notes.append(f"Over these priors the model hardly depends on {format_list(inactive_names)}.")
        if self.failed:
            notes.append(
                f"{format_count(self.failed, 'run')} failed, so the shares describe only where it works."
            )
        return notes


def compute_sensitivity(record: Record, model: Model) -> Sensitivity:
    """Return the Sobol indices of `model` under the prior, by Saltelli's design and SciPy's estimators."""
    model = model.get_prior_range_model()
    points, read_indices, weights = _select_points(record)
    values = _evaluate_design(
        model.bind_inputs(points),
        _build_saltelli_design(record, _select_sample_size(record, model, weights.size)),
        points,
        read_indices,
    )
    values = np.where(weights > 0, values, 0)
    is_finite = np.isfinite(values).all(axis=(2, 3))
    usable = np.flatnonzero(is_finite.all(axis=0))
    if len(usable) < 4 * _BLOCK_COUNT:
        raise SimulatorError(
            f"The model failed in {(~is_finite).sum():,} of {is_finite.size:,} runs over the prior, which leaves "
            "too few for Sobol indices. Narrow params to where it works."
        )
    # SciPy insists on a power of two.
    values = values[:, usable[: 1 << len(usable).bit_length() - 1]]
    variance_terms = _decompose_variance(values, weights)
    output_weights = np.array([output.loss_weight for output in record.outputs])
    blocks = [
        _normalise_variances(_decompose_variance(block, weights) @ output_weights)
        for block in np.split(values, _BLOCK_COUNT, axis=1)
    ]
    return Sensitivity(
        **vars(_build_indices(record, variance_terms @ output_weights)),
        by_output={
            output.name: _build_indices(record, variance_terms[:, k])
            for k, output in enumerate(record.outputs)
        },
        error=float(np.std(blocks, axis=0, ddof=1).max() / np.sqrt(_BLOCK_COUNT)),
        runs=is_finite.size,
        failed=int((~is_finite).sum()),
    )


def _select_points(record: Record) -> tuple[FloatArray, IntArray, FloatArray]:
    """Where to run the model, which of those points to read, and their weights (outputs, read indices)."""
    outputs = len(record.outputs)
    if record.bias_kind.is_constrained and len(record.loss_nodes):
        node_indices = _sample_stratified(
            len(record.loss_nodes), min(_MAX_POINTS, 4 * _MAX_POINTS // outputs + 16)
        )
        weights = record.loss_weights[node_indices] / record.loss_weights[node_indices].sum()
        return record.loss_nodes[node_indices], np.arange(len(node_indices)), np.tile(weights, (outputs, 1))
    rows_by_output = [
        output.measured.measured_rows[
            _sample_stratified(len(output.measured.measured_rows), _MAX_POINTS // outputs + 16)
        ]
        for output in record.outputs
    ]
    rows = np.unique(np.concatenate(rows_by_output))
    weights = np.array([np.isin(rows, selected) / len(selected) for selected in rows_by_output])
    # A driven model has a history, so it runs through every row.
    return (
        (record.x, rows, weights)
        if record.input_space.drivers
        else (record.x[rows], np.arange(len(rows)), weights)
    )


def _sample_stratified(count: int, max_count: int) -> IntArray:
    """Return one random index from each of `max_count` equal strata. Equal steps could alias a grid or a cycle."""
    edges = np.linspace(0, count, min(count, max_count) + 1).astype(np.intp)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _select_sample_size(record: Record, model: Model, values_per_run: int) -> int:
    cost = max(values_per_run, len(record.x) // 4 if record.input_space.drivers else 0)
    runs = _MAX_VALUES // cost if model.is_batched else min(_MAX_VALUES // cost, _MAX_SINGLE_RUNS)
    return 1 << int(np.log2(np.clip(runs / (len(record.parameter_names) + 2), _MIN_SAMPLES, _MAX_SAMPLES)))


def _build_saltelli_design(record: Record, sample_count: int) -> FloatArray:
    """(2 + parameters, samples, parameters): two samples of the prior, then the first with a column of the second."""
    from scipy.stats import qmc

    parameter_count = len(record.parameter_names)
    unit = qmc.Sobol(2 * parameter_count, rng=record.seed).random(sample_count)
    quantiles = [parameter.prior_quantiles for parameter in record.parameters] * 2
    prior_samples = np.column_stack(
        [np.interp(u, PRIOR_PROBABILITIES, q) for u, q in zip(unit.T, quantiles, strict=True)]
    )
    first, second = prior_samples[:, :parameter_count], prior_samples[:, parameter_count:]
    return np.array([first, second, *np.where(np.eye(parameter_count, dtype=bool)[:, None], second, first)])


def _evaluate_design(
    evaluate: BatchFunction, design: FloatArray, points: FloatArray, read_indices: IntArray
) -> FloatArray:
    """The model's values (2 + parameters, samples, outputs, read)."""
    theta, values = design.reshape(-1, design.shape[-1]), []
    with Progress() as progress:
        for batch in split_into_batches(len(theta), max(len(points), 1000)):
            progress.set_status(f"Sensitivity: run {batch.start:,} of {len(theta):,}")
            values.append(evaluate(theta[batch])[..., read_indices])
    return np.concatenate(values).reshape(*design.shape[:2], -1, len(read_indices))


def _decompose_variance(values: FloatArray, weights: FloatArray) -> FloatArray:
    """(1 + 2 × parameters, outputs): the whole variance, each first-order part, then each total part."""
    from scipy.stats import sobol_indices

    columns = (values - values[0, 0]).reshape(*values.shape[:2], -1).mT
    total_variance = columns[:2].var(axis=(0, 2))
    # SciPy squeezes its results, and fails if that leaves a scalar; a copy of one column prevents it.
    columns = np.concatenate([columns, columns[:, :1]], axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        result = sobol_indices(
            func={"f_A": columns[0], "f_B": columns[1], "f_AB": columns[2:]}, n=values.shape[1]
        )
    fractions = (
        np.reshape(index, (len(total_variance) + 1, -1))[:-1].T
        for index in (result.first_order, result.total_order)
    )
    variance_terms = np.vstack([np.ones(len(total_variance)), *fractions]) * total_variance
    return np.asarray(np.vecdot(variance_terms.reshape(len(variance_terms), *weights.shape), weights))


def _normalise_variances(variances: FloatArray) -> FloatArray:
    """Return the indices (2, parameters), clipped because sampling error can take them outside [0, 1]."""
    return np.asarray(np.clip(variances[1:] / (variances[0] or 1.0), 0, 1).reshape(2, -1))


def _build_indices(record: Record, variances: FloatArray) -> Indices:
    return Indices(
        *(
            dict(zip(record.parameter_names, row.tolist(), strict=True))
            for row in _normalise_variances(variances)
        )
    )
