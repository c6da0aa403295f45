"""Selection of the next batch of runs: space-filling over the priors, or variance-reducing over the posterior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from orthocal.acquisition.budget import DEFAULT_BATCH_SIZE
from orthocal.acquisition.distant_mass import find_distant_mass
from orthocal.acquisition.variance_reduction import select_variance_reducing_points
from orthocal.emulation.axes import to_unit_coordinates
from orthocal.emulation.emulators.multi_output import MIN_RUN_COUNT
from orthocal.emulation.runs.table import RunTable
from orthocal.emulation.space_filling import sample_space_filling_design
from orthocal.emulation.training import (
    TrainedEmulator,
    build_pilot_estimate,
    compute_emulator_fraction,
    train_emulator,
)
from orthocal.emulation.uncertain_model import PilotEstimate
from orthocal.parameters.space import ParameterSpace
from orthocal.parameters.transform import ParameterTransform
from orthocal.posterior.initialisation import InitialisedPosterior
from orthocal.problem import Problem
from orthocal.sampling.mixture import Mixture
from orthocal.utilities.arrays import FloatArray, find_unique_rows, select_evenly_spaced
from orthocal.utilities.progress import Progress

# The stopping rule.
# At this fraction of the width, the emulator's error moves θ by about a twentieth of its posterior sd.
_NEGLIGIBLE_WIDTH_FRACTION = 0.0015
# A batch that removes a smaller fraction of the emulator's variance is limited by the simulator's numerical noise.
_MIN_VARIANCE_REDUCTION = 0.05
# The design continues while a larger fraction of the candidates lies outside the emulator's range.
_MAX_OUTSIDE_FRACTION = 0.1

# Runs far from the modes.
# Their largest fraction of a batch, while runs near the modes are also needed.
_MAX_DISTANT_FRACTION = 0.75
# Multiplies the sample size of the last search, because mass that it misses stays in the posterior.
_FINAL_SEARCH_MULTIPLIER = 4

# Candidates. The cost of selection is quadratic in these two counts.
_MIN_CANDIDATE_COUNT = 256
_MAX_AVOIDED_COUNT = 200
# Simulators often fail on a bound, such as a rate of zero, so runs keep this margin, in standardised coordinates.
_BOUND_MARGIN = 1e-4


@dataclass(frozen=True)
class Batch:
    """Simulator runs to execute.

    Attributes:
        points: (runs, inputs) encoded inputs, with no columns if each run returns a whole curve.
        theta: (runs, free parameters) in physical coordinates.
        is_needed: whether the runs would change the posterior appreciably.
    """

    points: FloatArray
    theta: FloatArray
    is_needed: bool = True

    def __len__(self) -> int:
        return len(self.theta)

    @property
    def central_index(self) -> int:
        """The index of the run whose θ is nearest the batch's median, and so the least likely to fail."""
        ranks = self.theta.argsort(axis=0).argsort(axis=0)
        return int(np.abs(ranks - len(self) // 2).sum(axis=1).argmin())


@dataclass(frozen=True)
class BatchProposal:
    """A variance-reducing `batch`, with the emulator and the posterior from which it was selected."""

    batch: Batch
    trained: TrainedEmulator
    posterior: InitialisedPosterior
    pilot_estimate: PilotEstimate | None


@dataclass(frozen=True)
class BatchSelector:
    """Selects the runs of both `design` and a `Budget`.

    Attributes:
        problem: the calibration, with the user's priors.
        per_input: whether each run evaluates a single row of inputs, which is selected too.
        planning_problem: a cheaper approximation of `problem`, for selecting runs."""

    problem: Problem
    per_input: bool
    planning_problem: Problem | None = None

    @cached_property
    def input_candidates(self) -> FloatArray:
        """(candidates, inputs), with no columns if each run returns a whole curve."""
        return _build_input_candidates(self.problem) if self.per_input else np.empty((1, 0))

    @property
    def dimension(self) -> int:
        return len(self.problem.parameter_space.names) + int(self.input_candidates.shape[1])

    def can_train_emulator(self, table: RunTable) -> bool:
        """Return whether `table` has enough successful runs for an emulator to guide the design."""
        return table.successful_count >= MIN_RUN_COUNT + self.dimension

    def select_space_filling_runs(
        self, table: RunTable | None, batch_size: int, rng: np.random.Generator
    ) -> Batch:
        """Return `batch_size` runs that fill the priors and avoid the runs in `table`."""
        existing_runs = (
            None if table is None else _extract_design(table, self.problem, per_input=self.per_input)
        )
        return _select_space_filling_runs(
            self.problem.parameter_space, self.input_candidates, batch_size, existing_runs, rng
        )

    def select_variance_reducing_runs(
        self,
        table: RunTable,
        batch_size: int,
        rng: np.random.Generator,
        *,
        pilot_estimate: PilotEstimate | None = None,
        update_pilot_estimate: bool = False,
    ) -> BatchProposal:
        """Train an emulator, and select the runs that most reduce its variance over the posterior.

        Args:
            table: the finished runs.
            batch_size: the number of runs to select.
            rng: the source of the candidates.
            pilot_estimate: from the previous batch. It saves a fit of the emulator's mean.
            update_pilot_estimate: whether to sample a new estimate for the next batch.
        """
        trained = train_emulator(table, self.planning_problem or self.problem)
        posterior = trained.initialise_posterior(pilot_estimate, rng, Progress())
        if update_pilot_estimate:
            pilot_estimate = build_pilot_estimate(posterior, rng)
        batch = _select_variance_reducing_runs(trained, posterior, self, batch_size, rng)
        return BatchProposal(batch, trained, posterior, pilot_estimate)


def _build_input_candidates(problem: Problem) -> FloatArray:
    """Return the inputs (candidates, inputs) of single-input runs: measured inputs and quadrature nodes."""
    points, nodes = problem.measurements.points, problem.compute_loss_nodes(1024)
    return np.vstack(
        [points[select_evenly_spaced(len(points), 1024)], nodes[select_evenly_spaced(len(nodes), 4096)]]
    )


def _select_space_filling_runs(
    priors: ParameterSpace,
    input_candidates: FloatArray,
    batch_size: int,
    existing_runs: Batch | None,
    rng: np.random.Generator,
) -> Batch:
    """Return a space-filling design over `priors` and `input_candidates` that avoids `existing_runs`."""
    from scipy.spatial import KDTree

    low, extent = input_candidates.min(axis=0), np.ptp(input_candidates, axis=0)
    extent = np.where(extent > 0, extent, np.inf)
    existing_points = (
        None
        if existing_runs is None
        else np.hstack(
            [(existing_runs.points - low) / extent, _compute_prior_cdf(priors, existing_runs.theta)]
        )
    )
    inputs, probabilities = np.hsplit(
        sample_space_filling_design(batch_size, len(low) + len(priors.names), rng, existing_points),
        [len(low)],
    )
    nearest = (
        KDTree((input_candidates - low) / extent).query(inputs)[1]
        if len(low)
        else np.zeros(batch_size, dtype=int)
    )
    return Batch(input_candidates[nearest], priors.to_physical(priors.transform_unit_cube(probabilities)))


def _extract_design(table: RunTable, problem: Problem, *, per_input: bool) -> Batch:
    """Return the inputs and parameters of the runs in `table`, as one run per row if `per_input`."""
    table = table.to_scattered() if per_input else table
    theta = np.column_stack([table.theta[name] for name in problem.parameter_space.names])
    space = problem.measurements.input_space
    if not per_input:
        return Batch(np.empty((len(theta), 0)), theta)
    # A level that was never measured has no code, and counts as lying just outside the others.
    codes = {
        name: {label: code for code, label in enumerate(labels)} for name, labels in space.labels.items()
    }
    columns = [
        [codes[name].get(label, -1) for label in table.inputs[name]] if name in codes else table.inputs[name]
        for name in space.names
    ]
    return Batch(np.column_stack(columns).astype(float), theta)


def _compute_prior_cdf(priors: ParameterSpace, theta: FloatArray) -> FloatArray:
    grid = np.linspace(0.001, 0.999, 200)
    return np.column_stack(
        [
            np.interp(column, prior.quantile(grid), grid)
            for prior, column in zip(priors.marginals.values(), theta.T, strict=True)
        ]
    )


def _select_variance_reducing_runs(
    trained: TrainedEmulator,
    prepared: InitialisedPosterior,
    selector: BatchSelector,
    batch_size: int,
    rng: np.random.Generator,
) -> Batch:
    width_fraction = compute_emulator_fraction(prepared, prepared.modes.means[:1]).max()
    distant_theta, distant_count = _select_distant_candidates(prepared, width_fraction, batch_size, rng)
    # These are the user's priors, which may extend beyond the emulator's range.
    priors, inputs = selector.problem.parameter_space, selector.input_candidates
    near_theta = _sample_near_modes(prepared, priors, max(_MIN_CANDIDATE_COUNT, 3 * batch_size), rng)
    near, near_reduction = _select_candidates(trained, near_theta, inputs, batch_size - distant_count, rng)
    distant, distant_reduction = _select_candidates(trained, distant_theta, inputs, distant_count, rng)
    low, high = trained.problem.parameter_space.transform.support
    outside_fraction = np.mean(((near_theta < low) | (near_theta > high)).any(axis=1))
    # A small batch removes little of the variance even when more runs are needed.
    min_reduction = _MIN_VARIANCE_REDUCTION * min(1, batch_size / DEFAULT_BATCH_SIZE)
    is_needed = (
        outside_fraction > _MAX_OUTSIDE_FRACTION
        or (width_fraction > _NEGLIGIBLE_WIDTH_FRACTION and near_reduction > min_reduction)
        or distant_reduction > min_reduction
    )
    return Batch(
        np.vstack([near.points, distant.points]), np.vstack([near.theta, distant.theta]), bool(is_needed)
    )


def _select_distant_candidates(
    prepared: InitialisedPosterior, width_fraction: float, batch_size: int, rng: np.random.Generator
) -> tuple[FloatArray, int]:
    """Return candidates θ far from the modes, and how many runs to select among them.

    `width_fraction` is the emulator's fraction of the posterior width at the best mode.
    """
    distant, transform = find_distant_mass(prepared, 1, rng), prepared.posterior.parameter_space.transform
    if max(width_fraction, distant.emulator_fraction) <= _NEGLIGIBLE_WIDTH_FRACTION:
        distant = find_distant_mass(prepared, _FINAL_SEARCH_MULTIPLIER, rng)
    theta = transform.to_physical(np.clip(distant.points, *_compute_inner_bounds(transform)))
    if distant.emulator_fraction <= _NEGLIGIBLE_WIDTH_FRACTION:
        return theta, 0
    distant_fraction = 1.0
    if width_fraction > _NEGLIGIBLE_WIDTH_FRACTION:
        distant_fraction = (
            _MAX_DISTANT_FRACTION * distant.emulator_fraction / (width_fraction + distant.emulator_fraction)
        )
    # Rounding is stochastic, so that batches of one run visit both regions.
    return theta, min(len(theta), max(int(distant_fraction * batch_size + rng.random()), batch_size > 1))


def _sample_near_modes(
    prepared: InitialisedPosterior, priors: ParameterSpace, draw_count: int, rng: np.random.Generator
) -> FloatArray:
    """Sample θ with 1.5 times the posterior's scale, since the emulator's gradient needs runs on both sides."""
    transform = replace(prepared.posterior.parameter_space.transform, support=priors.transform.support)
    low, high = _compute_inner_bounds(transform)
    modes = prepared.modes
    # Extrapolation beyond the emulator's range is unreliable, so it is limited to one further range.
    extended_bounds = prepared.posterior.parameter_space.bounds + np.array([[-1], [1]])
    means = np.clip(np.clip(modes.means, *extended_bounds), low, high)
    points = Mixture(modes.weights, means, 1.5 * modes.scale_factors).sample_points(draw_count, rng)
    reflected = high - np.abs((points - low) % (2 * (high - low)) - (high - low))
    return transform.to_physical(reflected)


def _compute_inner_bounds(transform: ParameterTransform) -> FloatArray:
    return np.asarray(transform.bounds + np.array([[_BOUND_MARGIN], [-_BOUND_MARGIN]]))


def _select_candidates(
    trained: TrainedEmulator,
    theta: FloatArray,
    input_candidates: FloatArray,
    batch_size: int,
    rng: np.random.Generator,
) -> tuple[Batch, float]:
    """Return the best `batch_size` of the candidates `theta`, and the fraction of their variance that is removed."""
    model, table = trained.mean_model, trained.table
    points = input_candidates[rng.integers(len(input_candidates), size=len(theta))]
    if not batch_size:
        return Batch(points[:0], theta[:0]), 0.0
    candidates = model.to_unit_parameters(theta)
    failed = table.select_runs(np.flatnonzero(table.is_failed | trained.is_excluded)[-_MAX_AVOIDED_COUNT:])
    avoided = to_unit_coordinates(model.emulator.parameter_axes, failed.theta)
    if not table.has_curves:
        candidates = np.hstack([model.to_unit_inputs(points), candidates])
        avoided = np.hstack(
            [to_unit_coordinates(model.emulator.input_axes, failed.inputs, len(failed)), avoided]
        )
    avoided = find_unique_rows(avoided)[0] if len(avoided) else avoided
    outputs = zip(model.emulator.outputs.values(), trained.problem.loss.output_weights, strict=True)
    processes = [(output.process, weight * output.variance + 1e-300) for output, weight in outputs]
    indices, variance_reduction = select_variance_reducing_points(
        processes, np.vstack([avoided, candidates]), len(avoided), batch_size
    )
    return Batch(points[indices - len(avoided)], theta[indices - len(avoided)]), variance_reduction
