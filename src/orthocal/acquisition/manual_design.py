"""`design`: the next batch of runs, for a simulator that the user runs manually."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from orthocal.acquisition.batch_selection import Batch, BatchSelector
from orthocal.acquisition.budget import DEFAULT_BATCH_SIZE, RUNS_PER_DIMENSION, validate_count
from orthocal.acquisition.sequential_design import DESIGN_SEED
from orthocal.bias.specification import Bias
from orthocal.data.inputs import read_inputs
from orthocal.emulation.emulators.multi_output import MAX_RUN_COUNT
from orthocal.emulation.runs.matching import match_runs, require_emulable
from orthocal.emulation.runs.specification import Runs
from orthocal.emulation.runs.table import RunTable
from orthocal.errors import InputError
from orthocal.loss.specification import Loss
from orthocal.noise.specification import Noise
from orthocal.problem import Problem, build_problem, read_seed
from orthocal.utilities.progress import Progress
from orthocal.utilities.threads import limit_blas_threads

if TYPE_CHECKING:
    from pandas import DataFrame

# Greedy selection takes time cubic in the batch size.
_MAX_ADAPTIVE_BATCH_SIZE = 500


def design(
    params: Mapping[str, Any],
    size: int | None = None,
    *,
    x: Any = None,
    y: Any = None,
    runs: Runs | None = None,
    per_input: bool = False,
    bias: str | Bias = "orthogonal",
    loss: Loss | None = None,
    noise_sd: Any = None,
    noise: str | Noise | Mapping[str, str | Noise] | None = None,
    transform: str | Mapping[str, str | None] | None = None,
    drivers: str | Sequence[str] | None = None,
    seed: int | None = None,
) -> DataFrame:
    """Return a table of the next simulator runs, one per row.

    `attrs["is_needed"]` is whether the runs would change the posterior, and `attrs["advice"]` explains it.

    Args:
        params: as for `calibrate`. Every parameter gets a column, fixed ones too.
        size: the number of runs. The default is ten per dimension in the first batch, and then eight.
        x: the measured inputs.
        y: the measurements. With `runs`, they direct the new runs to where the posterior is.
        runs: the finished runs, failed ones included. Without any, the new runs fill the priors evenly.
        per_input: each run gives the output at one row of inputs, which is chosen too. Scattered `runs` imply it.
        bias: as for `calibrate`.
        loss: as for `calibrate`.
        noise_sd: as for `calibrate`.
        noise: as for `calibrate`.
        transform: as for `calibrate`.
        drivers: as for `calibrate`.
        seed: gives another design. Without one, the same arguments always give the same runs.
    """
    from pandas import DataFrame

    if not isinstance(runs, Runs | None):
        raise InputError(f"runs must be oc.Runs, not {type(runs).__name__}.")
    if runs is not None and y is None:
        raise InputError("To add to finished runs, design needs the measurements too. Give x and y.")
    if per_input and x is None:
        raise InputError("per_input needs the inputs to choose from. Give x.")
    if size is not None:
        validate_count(size, "size", 1, MAX_RUN_COUNT if runs is None else _MAX_ADAPTIVE_BATCH_SIZE)
    if y is None:
        problem = _build_placeholder_problem(params, x, bias, loss, drivers)
    else:
        problem = build_problem(
            x,
            y,
            params,
            bias=bias,
            loss=loss,
            noise_sd=noise_sd,
            noise=noise,
            transform=transform,
            drivers=drivers,
        )
    require_emulable(problem)
    table = None if runs is None else match_runs(runs, problem)
    per_input = per_input or (table is not None and not table.has_curves)
    rng = np.random.default_rng([DESIGN_SEED if seed is None else read_seed(seed), len(table or ())])
    with Progress() as progress, limit_blas_threads():
        progress.set_status("Choosing runs")
        batch, advice = _select_batch(BatchSelector(problem, per_input=per_input), table, size, rng)
    inputs = problem.measurements.input_space.decode_columns(batch.points) if per_input else {}
    inputs = problem.measurements.input_space.restore_dtypes(inputs)
    frame = DataFrame(inputs).join(
        DataFrame(map(problem.parameter_space.get_model_arguments, batch.theta)), how="outer"
    )
    frame.attrs.update(advice=advice, is_needed=batch.is_needed)
    return frame


def _build_placeholder_problem(
    params: Any, x: Any, bias: str | Bias, loss: Loss | None, drivers: Any
) -> Problem:
    """Return a problem with zeros as measurements, since a space-filling design needs only the inputs."""
    row_count = len(read_inputs(x, drivers)[1])
    outputs = {
        f"output {index}": np.zeros(row_count) for index in range(1 + len(params) // max(row_count, 1))
    }
    return build_problem(
        x, outputs, params, bias=bias, loss=Loss(loss.over) if loss else None, noise_sd=1.0, drivers=drivers
    )


def _select_batch(
    selector: BatchSelector, table: RunTable | None, batch_size: int | None, rng: np.random.Generator
) -> tuple[Batch, str]:
    """Return the next batch and the advice on it."""
    if table is None or not selector.can_train_emulator(table):
        successful_count = 0 if table is None else table.successful_count
        batch_size = batch_size or RUNS_PER_DIMENSION * selector.dimension - successful_count
        batch = selector.select_space_filling_runs(table, batch_size, rng)
        return batch, "These runs fill the priors evenly. With their results, design can aim the next ones."
    batch = selector.select_variance_reducing_runs(table, batch_size or DEFAULT_BATCH_SIZE, rng).batch
    if batch.is_needed:
        return batch, "These runs go where they most sharpen the posterior."
    return batch, "The finished runs are enough: more would hardly change the posterior."
