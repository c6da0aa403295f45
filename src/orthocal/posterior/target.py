"""The calibration posterior as a `Target`, and the conversion of its trace to calibration quantities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from orthocal.bias.factorisation import CovarianceFactor, Hyperparameters
from orthocal.bias.likelihood import ModelEvaluation
from orthocal.loss.minimisation import BatchedLevenbergMarquardt
from orthocal.posterior.density import OutputPosterior, Posterior
from orthocal.posterior.hyperparameter_proposals import adapt_hyperparameters
from orthocal.posterior.laplace import fit_hyperparameters, linearise_posterior
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.search import WeightedResiduals
from orthocal.posterior.surrogate_selection import revalidate_surrogates
from orthocal.sampling.convergence import Convergence, Diagnostic
from orthocal.sampling.importance import PooledSample
from orthocal.sampling.mixture import Mixture
from orthocal.sampling.target import (
    Evaluation,
    GaussianApproximation,
    HyperparameterBlock,
    HyperparameterSample,
    LikelihoodDraw,
    ResidualFunction,
    Target,
)
from orthocal.sampling.trace import Trace
from orthocal.utilities.arrays import FloatArray, IntArray, sum_squares

# About the sd of a prior in standardised coordinates.
_DIFFUSE_SCALE = 0.3

# Projection onto a ridge.
# This many measurements determine the ridge's shape well enough, and keep the projection cheap.
_RIDGE_ROW_COUNT = 100
# Enough points to fit a polynomial shear of high degree.
_RIDGE_DRAW_COUNT = 500
# The draws are wider than the modes, so that the shear is also fitted in the tails.
_RIDGE_INFLATION = 1.4
# The projection's tolerance and iteration limit. Draws that have not converged are dropped.
_RIDGE_TOLERANCE = 1e-4
_RIDGE_ITERATION_COUNT = 40

# The rejection filter.
# Its surrogate's cost grows with the number of distinct measured values.
_MAX_FILTERED_RESIDUAL_COUNT = 40
# With at most this many distinct inputs for each output, the biases at them are nearly independent.
_MAX_INDEPENDENT_INPUT_COUNT = 3

# The index of an output, a field of `Hyperparameters`, and the index of an input (0 except for lengthscales).
type HyperparameterKey = tuple[int, str, int]


@dataclass(frozen=True)
class CalibrationTrace:
    """Arrays that lead with (chains, sweeps, draws). Those from `model_error` on hold only the thinned draws."""

    points: FloatArray
    scale: FloatArray  # multiplies the noise and bias sds
    reality: FloatArray  # at the weighted nodes; empty unless θ may pass a bound
    model_error: FloatArray
    tangent_shifts: FloatArray  # δ in standardised θ; no columns unless the bias is projected
    residuals: FloatArray  # at the inducing points, without the model's error or the tangent term
    bias: FloatArray  # at the weighted nodes, without the tangent term
    directions: FloatArray


@dataclass(frozen=True)
class PosteriorSample:
    """The draws of a calibration. Each output's `hyperparameters` have one row for each draw of θ."""

    trace: CalibrationTrace
    thinned_indices: IntArray  # among a sweep's draws
    hyperparameters: list[Hyperparameters]
    parameter_diagnostics: list[Diagnostic]
    hyperparameter_diagnostics: dict[HyperparameterKey, Diagnostic]


@dataclass(frozen=True)
class _OutputBlock(HyperparameterBlock):
    """One output's noise sd, bias sd and lengthscales."""

    output: OutputPosterior

    @property
    def dimension(self) -> int:
        return self.output.hyperprior.dimension

    @property
    def conditioned_size(self) -> int:
        return self.output.factor_size

    def compute_log_prior(self, coordinates: FloatArray) -> FloatArray:
        return self.output.hyperprior.compute_log_density(coordinates)

    def condition_on(self, coordinates: FloatArray) -> CovarianceFactor:
        return self.output.compute_factor(coordinates)


@dataclass(frozen=True)
class CalibrationTarget(Target):
    """The posterior of θ in standardised coordinates, with one block of hyperparameters for each output.

    An evaluation holds the fields of a `ModelEvaluation`. The latents are the scale, the model's error, δ and the
    nodes' bias, concatenated. `restricted_limits` truncates the sampled density, and leaves `posterior` unchanged.
    """

    problem: InferenceProblem
    posterior: Posterior
    restricted_limits: FloatArray | None = None

    @cached_property
    def _sampled_posterior(self) -> Posterior:
        if self.restricted_limits is None:
            return self.posterior
        return replace(
            self.posterior,
            parameter_space=self.posterior.parameter_space.replace_limits(self.restricted_limits),
        )

    @property
    def limits(self) -> FloatArray:
        return self._sampled_posterior.parameter_space.limits

    @property
    def bounds(self) -> FloatArray:
        return self.posterior.parameter_space.bounds

    @cached_property
    def blocks(self) -> Sequence[HyperparameterBlock]:
        return [_OutputBlock(output) for output in self.posterior.outputs]

    @property
    def evaluation_size(self) -> int:
        return self.posterior.evaluation_size

    def compute_log_prior(self, points: FloatArray) -> FloatArray:
        return self._sampled_posterior.parameter_space.compute_log_prior(points)

    def sample_prior(self, count: int, rng: np.random.Generator) -> FloatArray:
        return self._sampled_posterior.parameter_space.sample_latin_hypercube(count, rng)

    def evaluate_parameters(self, points: FloatArray) -> tuple[Evaluation, FloatArray]:
        model_evaluation, log_prior = self._sampled_posterior.evaluate_parameters(points)
        return tuple(vars(model_evaluation).values()), log_prior

    def compute_likelihood(
        self, evaluation: Evaluation, conditioned: Sequence[CovarianceFactor], rng: np.random.Generator
    ) -> LikelihoodDraw:
        log_likelihood, latent, is_allowed = self._sampled_posterior.evaluate_and_sample_latents(
            conditioned, ModelEvaluation(*evaluation), rng
        )
        latents = np.concatenate([latent.scale[..., None], latent.column_weights, latent.node_bias], axis=-1)
        return LikelihoodDraw(log_likelihood, latents, is_allowed)

    def linearise_at(
        self, point: FloatArray, conditioned: Sequence[CovarianceFactor]
    ) -> GaussianApproximation:
        gaussians = linearise_posterior(self._sampled_posterior, point, is_exact=False).compute_gaussians(
            conditioned
        )
        return GaussianApproximation(gaussians.mean, gaussians.covariance_factor, gaussians.log_marginal)

    def restrict_limits(self, limits: FloatArray) -> Self:
        return replace(self, restricted_limits=limits)

    def revalidate_surrogates(
        self,
        sample: PooledSample,
        *,
        modes: Mixture,
        hyperparameters: HyperparameterSample,
        rng: np.random.Generator,
    ) -> Self:
        factors = [factor[:1] for factor in hyperparameters.conditioned]
        posterior = revalidate_surrogates(self.posterior, factors, modes, sample, rng)
        return self if posterior is self.posterior else replace(self, posterior=posterior)

    def refit_hyperparameters(
        self, hyperparameters: HyperparameterSample, point: FloatArray, rng: np.random.Generator
    ) -> HyperparameterSample:
        linearisation = linearise_posterior(self._sampled_posterior, point)
        fit = fit_hyperparameters(linearisation, hyperparameters.compute_medians())
        return adapt_hyperparameters(linearisation, fit, rng)

    @property
    def diffuse_proposal(self) -> Mixture | None:
        """An emulator's error can leave mass anywhere, far from any minimum of its mean's loss."""
        return (
            None
            if self.posterior.evaluator.model_error.is_zero
            else build_diffuse_proposal(self.limits.shape[1])
        )

    def sample_ridge(self, modes: Mixture, rng: np.random.Generator) -> FloatArray:
        """Move each Gaussian draw to where the model best matches its linearisation's prediction for that draw."""
        compute_residuals = WeightedResiduals(self.problem, _RIDGE_ROW_COUNT)
        differencing = self.posterior.evaluator.response.finite_differences
        bounds = differencing.bounds
        compute_gradients = partial(differencing.compute_gradients, compute_residuals)
        centres = np.clip(modes.means, *bounds)
        residuals = compute_residuals(centres)
        gradients = np.nan_to_num(compute_gradients(centres, residuals), posinf=0, neginf=0)
        mode_indices = np.arange(_RIDGE_DRAW_COUNT) % len(centres)
        standard = rng.standard_normal((_RIDGE_DRAW_COUNT, modes.dimension, 1))
        steps = _RIDGE_INFLATION * (modes.scale_factors[mode_indices] @ standard).mT
        starts = np.clip(centres[mode_indices] + steps[:, 0], *bounds)
        predicted = residuals[mode_indices] + (steps @ gradients[mode_indices])[:, 0]
        optimiser = BatchedLevenbergMarquardt(
            compute_residuals, compute_gradients, starts, predicted, bounds, tolerance=_RIDGE_TOLERANCE
        )
        points = optimiser.run_iterations(_RIDGE_ITERATION_COUNT)
        is_inside = ((points > bounds[0]) & (points < bounds[1])).all(axis=1)
        return np.asarray(points[is_inside & np.isfinite(optimiser.losses) & ~optimiser.is_active])

    @property
    def residual_function(self) -> ResidualFunction | None:
        """The filter needs few measurements with independent biases, and an emulator, which never fails."""
        counts = [len(replicates.point_indices) for replicates in self.problem.measurements.replicates]
        is_independent = not self.problem.bias.has_process or max(counts) <= _MAX_INDEPENDENT_INPUT_COUNT
        if self.problem.model.is_smooth and sum(counts) <= _MAX_FILTERED_RESIDUAL_COUNT and is_independent:
            return self._compute_standardised_residuals
        return None

    def _compute_standardised_residuals(
        self, points: FloatArray, *, coordinates: Sequence[FloatArray], reference_points: FloatArray
    ) -> FloatArray:
        """Divide the residuals by the sd that the noise, the bias and the emulator give them together."""
        space, evaluator = self.posterior.parameter_space.transform, self.posterior.evaluator
        measurements = self.problem.measurements
        model = self.problem.model.bind_inputs(measurements.points)

        def evaluate_model(standardised_points: FloatArray) -> FloatArray:
            return model(space.to_physical(standardised_points))

        steps = evaluator.response.finite_differences.steps
        values = space.extrapolate_linearly(evaluate_model, points, evaluate_model(points), steps)
        variances = []
        for output, replicates, median in zip(
            self.posterior.outputs, measurements.replicates, coordinates, strict=True
        ):
            hyperparameters = output.hyperprior.to_hyperparameters(median)
            variances.append(hyperparameters.noise_sd**2 / replicates.precision + hyperparameters.bias_sd**2)
        model_error = evaluator.model_error
        errors = model_error.compute_moments(
            space.to_physical(reference_points), evaluator.evaluate_nodes(reference_points)
        )
        for index, (error_factor, error_basis) in enumerate(
            zip(errors.error_factors, model_error.bases, strict=True)
        ):
            variances[index] = variances[index] + sum_squares((error_factor @ error_basis).mT).mean(axis=0)
        columns = [
            (replicates.mean - values[:, index, replicates.point_indices]) / np.sqrt(variances[index])
            for index, replicates in enumerate(measurements.replicates)
        ]
        return np.hstack(columns)

    def record_draws(
        self, evaluation: Evaluation, *, indices: IntArray, latents: FloatArray, thinned_indices: IntArray
    ) -> dict[str, FloatArray]:
        """Return the fields of `CalibrationTrace` other than `points`."""
        model_evaluation = ModelEvaluation(*evaluation)
        # The scale takes one latent as the residuals take one column. The rest of each is the model's error and δ.
        bias_start = model_evaluation.coefficients.shape[1]
        weights, bias = latents[..., 1:bias_start][:, :, thinned_indices], latents[..., bias_start:]
        may_pass_bounds = not np.array_equal(self.limits, self.bounds)
        thinned = indices[..., thinned_indices]
        columns, directions = (
            model_evaluation.coefficients[thinned],
            model_evaluation.constraint_directions[thinned],
        )
        tangent_count = self.posterior.evaluator.tangent_count
        model_error, delta = np.split(weights, [weights.shape[-1] - tangent_count], axis=-1)
        tangent_shifts = np.vecmat(delta, model_evaluation.tangent_directions[thinned])
        return {
            "scale": latents[..., 0],
            "reality": model_evaluation.node_values[indices] + bias if may_pass_bounds else bias[..., :0],
            "model_error": model_error,
            "tangent_shifts": tangent_shifts[..., :tangent_count],
            "residuals": columns[..., 0, :] - (weights[..., None, :] @ columns[..., 1:, :])[..., 0, :],
            "bias": bias[:, :, thinned_indices] + np.vecmat(delta, directions[..., :tangent_count, :]),
            "directions": directions,
        }

    def extract_monitored_draws(self, trace: Trace) -> dict[HyperparameterKey, FloatArray]:
        """Return every inferred hyperparameter in its own units."""
        chain_count = len(trace.points)

        def select_one_per_sweep(draws: FloatArray) -> FloatArray:
            """The bias's hyperparameters move once in a sweep, so ranking their repeats would only cost time."""
            return draws.reshape(chain_count, -1)[:, :: trace.draws_per_sweep]

        monitored = {}
        for index, values in enumerate(self._unpack_hyperparameters(trace)):
            prior = self.posterior.outputs[index].hyperprior
            for column in prior.inferred_lengthscale_indices:
                monitored[index, "lengths", int(column)] = select_one_per_sweep(
                    values.lengthscales[:, column]
                )
            if prior.infers_noise or prior.is_scale_marginalised:
                monitored[index, "noise_sd", 0] = values.noise_sd.reshape(chain_count, -1)
            if prior.infers_bias_sd:
                monitored[index, "bias_sd", 0] = select_one_per_sweep(values.bias_sd)
        return monitored

    def build_sample(self, trace: Trace, convergence: Convergence) -> PosteriorSample:
        """Convert a `trace` of this target, and its diagnostics in `convergence`, to calibration quantities."""
        return PosteriorSample(
            trace=CalibrationTrace(points=trace.points, **trace.recorded),
            thinned_indices=trace.thinned_indices,
            hyperparameters=self._unpack_hyperparameters(trace),
            parameter_diagnostics=convergence.parameters,
            hyperparameter_diagnostics=convergence.monitored,
        )

    def _unpack_hyperparameters(self, trace: Trace) -> list[Hyperparameters]:
        """Return each output's hyperparameters, with one row for each draw of θ."""
        scale, row_count = trace.recorded["scale"].ravel(), len(trace.points) * trace.sweep_count
        hyperparameters = []
        for output, coordinates in zip(self.posterior.outputs, trace.hyperparameter_coordinates, strict=True):
            rows = coordinates.reshape(row_count, output.hyperprior.dimension).repeat(
                trace.draws_per_sweep, axis=0
            )
            values = output.hyperprior.to_hyperparameters(rows)
            hyperparameters.append(
                Hyperparameters(scale * values.noise_sd, scale * values.bias_sd, values.lengthscales)
            )
        return hyperparameters


def build_diffuse_proposal(dimension: int) -> Mixture:
    """Return one component that is as wide as the priors of `dimension` parameters, in standardised coordinates."""
    return Mixture.from_component(np.zeros(dimension), _DIFFUSE_SCALE * np.eye(dimension))
