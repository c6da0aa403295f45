"""Training an emulator on a table of runs, and initialising the posterior that uses it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from orthocal.emulation.coverage import (
    describe_input_extrapolation,
    truncate_prior,
    validate_parameter_coverage,
)
from orthocal.emulation.emulators.multi_output import Emulator, validate_run_count
from orthocal.emulation.implausible_runs import exclude_implausible_runs
from orthocal.emulation.model import EmulatedModel
from orthocal.emulation.runs.matching import require_transformable_curves, restrict_loss_to_grid
from orthocal.emulation.runs.table import RunTable
from orthocal.emulation.uncertain_model import PilotEstimate, UncertainModel
from orthocal.errors import InputError
from orthocal.models.finite_differences import orthonormalise_gradients
from orthocal.parameters.space import ParameterSpace, build_parameter_space
from orthocal.posterior.initialisation import InitialisedPosterior, initialise_posterior
from orthocal.posterior.laplace import linearise_posterior
from orthocal.posterior.noise_inference.driver import infer_noise
from orthocal.posterior.problem import build_inference_problem
from orthocal.problem import Problem
from orthocal.sampling.mixture import Mixture, combine_mixtures
from orthocal.utilities.arrays import BoolArray, FloatArray, find_unique_rows, select_evenly_spaced
from orthocal.utilities.formatting import format_count
from orthocal.utilities.progress import Progress

# Sample sizes. Each estimate may be rough.
# The draws in a `PilotEstimate`.
_PILOT_DRAW_COUNT = 64
# The linearisations over which the emulator's fraction of the posterior width is averaged.
_LINEARISATION_COUNT = 6
# A mode is discarded if it fails the global minimum check for all of this many draws of the bias.
_MODE_TRIAL_COUNT = 16

# A mode within this Mahalanobis distance of the loss's minimiser already represents it.
_MODE_DISTANCE = 2

# Limits for scattered runs, which are correlated with each measured input, as those are with each other.
_MAX_INPUT_COUNT = 20_000
_MAX_RUN_INPUT_PAIRS = 20_000_000


@dataclass(frozen=True)
class TrainedEmulator:
    """An emulator, and the problem restricted to the range of its runs."""

    table: RunTable
    mean_model: EmulatedModel
    problem: Problem
    prior_truncations: dict[str, str]  # a sentence on each prior that was narrowed
    extrapolations: tuple[str, ...]  # sentences on inputs beyond the runs
    unfiltered_emulator: Emulator  # of all the runs
    is_excluded: BoolArray  # the runs that `mean_model` excludes

    def initialise_posterior(
        self, pilot_estimate: PilotEstimate | None, rng: np.random.Generator, progress: Progress
    ) -> InitialisedPosterior:
        """Return the posterior that includes the emulator's uncertainty.

        If `pilot_estimate` is None, it is computed from a fit of the emulator's mean.
        """
        # The uncertain model is built for fixed rows and weights, so the noise's form comes from the mean.
        problem = infer_noise(self.problem, self.mean_model)
        pilot_estimate = pilot_estimate or build_pilot_estimate(
            initialise_posterior(build_inference_problem(problem, self.mean_model), rng, progress), rng
        )
        model = UncertainModel(
            self.mean_model,
            problem.measurements.points_by_output,
            pilot_estimate,
            use_expected_loss=self.problem.loss.is_expected,
        )
        return _filter_modes(
            initialise_posterior(build_inference_problem(problem, model), rng, progress), rng
        )

    def describe_exclusions(self) -> Iterator[str]:
        """Yield a sentence on each prior range, column and run that the emulator leaves out."""
        yield from self.prior_truncations.values()
        if self.table.ignored_columns:
            yield f"These columns of the runs were not used: {', '.join(self.table.ignored_columns)}."
        if self.is_excluded.any():
            yield (
                f"It excludes {format_count(int(self.is_excluded.sum()), 'run')} that fit far worse than the rest "
                "and would have reduced its accuracy near the best fit."
            )


def add_interpolation_error(prepared: InitialisedPosterior) -> InitialisedPosterior:
    """Add the error of interpolating curves to the quadrature nodes to the quadrature error of `prepared`.

    Relaxing the constraint instead would bias θ towards the smoothest bias function.
    """
    node_selection, pilot, evaluator = prepared.node_selection, prepared.pilot, prepared.posterior.evaluator
    if node_selection is None or prepared.posterior.minimum_check is None:
        return prepared
    model = pilot.problem.model
    points = prepared.posterior.minimum_check.candidate_points[:1]
    nodes = node_selection.nodes
    assert isinstance(model, UncertainModel)
    theta = evaluator.transform.to_physical(points)
    error = model.compute_interpolation_error(
        nodes.rules, theta, lambda: pilot.estimate_bias(points[0]).evaluate_at(nodes.rules)
    )
    if error is None:
        return prepared
    transform = orthonormalise_gradients(
        evaluator.compute_gradients(points, nodes(points)), evaluator.response.gradient_error
    )[0][0]
    shifts = (error * evaluator.transform.compute_derivative(theta)) @ transform.T @ transform
    return replace(
        prepared, node_selection=replace(node_selection, errors=np.vstack([node_selection.errors, shifts]))
    )


def _filter_modes(prepared: InitialisedPosterior, rng: np.random.Generator) -> InitialisedPosterior:
    """Discard modes that fail the global minimum check, and add the loss's minimiser if no mode is near it.

    An inaccurate emulator relaxes the constraint most where the fit is worst, which creates spurious modes.
    """
    posterior, modes = prepared.posterior, prepared.modes
    if posterior.minimum_check is None:
        return prepared
    factors = [factor[:1] for factor in prepared.hyperparameter_sample.factors]
    evaluation = posterior.evaluate_parameters(modes.means.repeat(_MODE_TRIAL_COUNT, axis=0))[0].map_arrays(
        lambda array: array[None]
    )
    is_kept = (
        posterior.evaluate_and_sample_latents(factors, evaluation, rng)[2]
        .reshape(-1, _MODE_TRIAL_COUNT)
        .any(axis=1)
    )
    mixtures = []
    if is_kept.any():
        mixtures.append(Mixture(modes.weights[is_kept], modes.means[is_kept], modes.scale_factors[is_kept]))
    minimiser = posterior.minimum_check.candidate_points[:1]
    minimum_mixture = Mixture(
        np.ones(1),
        minimiser,
        linearise_posterior(posterior, minimiser[0]).compute_gaussians(factors).covariance_factor,
    )
    squared_distances = minimum_mixture.compute_squared_distances(
        np.clip(modes.means[is_kept], *posterior.parameter_space.bounds)
    )
    if not squared_distances.min(initial=np.inf) < _MODE_DISTANCE**2:
        mixtures = [minimum_mixture, *(mixtures or [modes])]
    return replace(prepared, modes=combine_mixtures(mixtures))


def train_emulator(table: RunTable, problem: Problem) -> TrainedEmulator:
    """Train an emulator on `table`. Raise `InputError` if the runs do not cover `problem`."""
    priors, space = problem.parameter_space, problem.measurements.input_space
    validate_run_count(table)
    validate_parameter_coverage(table, priors.names, priors.fixed)
    if table.has_curves:
        require_distinct_drivers(problem)
        require_transformable_curves(table, problem)
    else:
        require_few_inputs(problem, len(table))
    emulator = _fit_emulator(table, priors)
    if table.has_curves:
        problem = restrict_loss_to_grid(
            problem, [emulator.get_emulated_grid(table, name) for name in emulator.outputs]
        )
    truncated_priors, truncations = _truncate_priors(priors, emulator, table.successful_count)
    extrapolations = _describe_extrapolations(emulator, problem)
    problem = replace(problem, parameter_space=truncated_priors)
    mean, is_excluded = exclude_implausible_runs(
        EmulatedModel(emulator, space, priors.names, priors.fixed), table, problem
    )
    return TrainedEmulator(
        table=table,
        mean_model=mean,
        problem=problem,
        prior_truncations=truncations,
        extrapolations=extrapolations,
        unfiltered_emulator=emulator,
        is_excluded=is_excluded,
    )


def _fit_emulator(table: RunTable, priors: ParameterSpace) -> Emulator:
    """Fit the emulator, and choose between linear and logarithmic axes by cross-validation where ambiguous.

    Runs that cluster at a best fit near zero appear geometrically spaced even if the simulator is smooth there.
    """
    emulator = Emulator.from_table(table)
    nonpositive_names = {
        name for name, low in zip(priors.names, priors.transform.support[0], strict=True) if low <= 0
    }
    if ambiguous_names := nonpositive_names & {
        axis.name for axis in emulator.parameter_axes if axis.is_logarithmic
    }:
        return min(
            emulator,
            Emulator.from_table(table, ambiguous_names),
            key=lambda candidate: candidate.relative_error,
        )
    return emulator


def require_distinct_drivers(problem: Problem) -> None:
    """Reject repeated rows with drivers: curves are indexed by input, but a driven model has state."""
    x = problem.measurements.x
    if problem.measurements.input_space.drivers and len(find_unique_rows(x)[0]) < len(x):
        raise InputError(
            "To emulate a model with drivers, no two rows of x may be the same. Add a column that tells them "
            "apart, such as the time."
        )


def require_few_inputs(problem: Problem, run_count: int) -> None:
    """Raise `InputError` if `problem` has too many distinct inputs for `run_count` scattered runs."""
    input_count, max_input_count = (
        len(problem.measurements.points),
        min(_MAX_INPUT_COUNT, _MAX_RUN_INPUT_PAIRS // run_count),
    )
    if input_count > max_input_count:
        raise InputError(
            f"There are {input_count:,} distinct measured inputs, and with {run_count:,} scattered runs "
            f"the limit is {max_input_count:,}. Round the inputs so that they repeat, or give the runs as curves."
        )


def _truncate_priors(
    priors: ParameterSpace, emulator: Emulator, run_count: int
) -> tuple[ParameterSpace, dict[str, str]]:
    axes = {axis.name: axis for axis in emulator.parameter_axes}
    truncated_priors, truncations = {}, {}
    for name, prior in priors.marginals.items():
        truncated_priors[name], sentence = truncate_prior(prior, axes[name], run_count)
        if sentence:
            truncations[name] = sentence
    return build_parameter_space(truncated_priors, priors.fixed, priors.argument_names), truncations


def _describe_extrapolations(emulator: Emulator, problem: Problem) -> tuple[str, ...]:
    columns, nodes = problem.measurements.input_space.decode_columns, problem.compute_loss_nodes(16)
    sentences = []
    for name, measured in zip(emulator.outputs, problem.measurements.points_by_output, strict=True):
        sentence = describe_input_extrapolation(emulator, name, columns(measured), "The measurements")
        if len(nodes):
            loss_sentence = describe_input_extrapolation(
                emulator, name, columns(nodes), "The inputs that the loss is over"
            )
            sentence = sentence or loss_sentence
        sentences.append(sentence)
    return tuple(filter(None, sentences))


def build_pilot_estimate(prepared: InitialisedPosterior, rng: np.random.Generator) -> PilotEstimate:
    """Return overdispersed draws of θ around the modes of `prepared`, with its noise estimate."""
    problem = prepared.pilot.problem
    theta = problem.parameter_space.to_physical(
        prepared.modes.inflate_scale(2).sample_points(_PILOT_DRAW_COUNT, rng)
    )
    precision = [replicates.precision.max() for replicates in problem.measurements.replicates]
    return PilotEstimate(theta, prepared.pilot.noise_sd / np.sqrt(precision))


def compute_emulator_fraction(prepared: InitialisedPosterior, points: FloatArray) -> FloatArray:
    """Return the fraction (parameters,) of each posterior width that is due to the emulator's uncertainty.

    Both widths come from linearisations at the same standardised `points` and hyperparameters, since the
    difference between two sampled posteriors would be mostly sampling error.
    """
    selected_points = points[select_evenly_spaced(len(points), _LINEARISATION_COUNT)]
    fractions = [
        linearise_posterior(prepared.posterior, point).compute_model_error_fraction(
            prepared.hyperparameter_sample.factors
        )
        for point in selected_points
    ]
    return np.asarray(np.clip(np.mean(fractions, axis=0), 0, 1))
