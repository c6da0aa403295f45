"""Laplace approximations for the initial proposals: of θ with the model linearised, and of the hyperparameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import lsq_linear

from orthocal.bias.factorisation import CovarianceFactor
from orthocal.bias.likelihood import ModelEvaluation, whiten_residuals
from orthocal.models.base import NO_MODEL_ERROR
from orthocal.models.finite_differences import orthonormalise_gradients
from orthocal.parameters.space import ParameterSpace
from orthocal.posterior.density import Posterior
from orthocal.utilities.arrays import FloatArray, compute_qr_factor, split_into_batches, sum_squares

# The sds of the Gaussians that replace the priors, in standardised coordinates.
# A flat prior gets a weak one, so that a parameter without effect has a finite variance.
_FLAT_PRIOR_SD = 0.4
_NON_FLAT_PRIOR_SD = 0.3

# Central mixed differences in more hyperparameters would cost too many factorisations.
_MAX_CENTRAL_DIFFERENCE_DIMENSION = 4


@dataclass(frozen=True)
class Gaussians:
    """For each value of the hyperparameters, θ's Gaussian and the log likelihood with θ integrated out."""

    log_marginal: FloatArray
    mean: FloatArray
    precision_factor: FloatArray  # upper triangular
    scale: FloatArray

    @property
    def covariance_factor(self) -> FloatArray:
        """The matrices `F` for which the covariance is `F @ F.T`."""
        return np.linalg.inv(self.precision_factor)


@dataclass(frozen=True)
class Linearisation:
    """The posterior with the model replaced by its tangent at `point`, and each prior by a Gaussian.

    Attributes:
        prior_sqrt_precision: one over the sd of each parameter's Gaussian prior.
        prior_offset: the mean of that Gaussian minus `point`.
    """

    posterior: Posterior
    point: FloatArray
    evaluation: ModelEvaluation
    prior_sqrt_precision: FloatArray
    prior_offset: FloatArray

    def replace_priors(self, priors: ParameterSpace) -> Linearisation:
        """Return the same linearisation under other `priors`."""
        posterior = replace(self.posterior, parameter_space=priors)
        return Linearisation(posterior, self.point, self.evaluation, *_approximate_priors(priors, self.point))

    def compute_gaussians(self, factors: Sequence[CovarianceFactor]) -> Gaussians:
        """Return θ's Gaussian for each row of `factors`. It uses QR: data can be 1e9 times sharper than the prior."""
        likelihood, parameter_count = self.posterior.likelihood, len(self.point)
        whitened = whiten_residuals(factors, self.evaluation)
        design = np.roll(whitened.columns[:, 0], -1, axis=1).mT  # model error, parameters, residuals
        batch_size, column_count = len(design), design.shape[-1]
        data_factor = compute_qr_factor(
            np.concatenate([design, np.zeros((batch_size, column_count, column_count))], axis=1)
        )
        scale, log_marginal = np.ones(batch_size), whitened.log_normaliser[:, 0]
        if likelihood.is_scale_marginalised:
            scale = np.sqrt(
                (data_factor[:, -1, -1] ** 2 + likelihood.sum_of_squares_floor)
                / max(likelihood.measurement_count - 1 - parameter_count, 1)
            )
            log_marginal = (
                log_marginal
                - (likelihood.measurement_count - 1) * np.log(scale)
                - 0.5 * likelihood.sum_of_squares_floor / scale**2
            )
        prior = np.eye(column_count - 1, column_count)
        prior[-parameter_count:] *= self.prior_sqrt_precision[:, None]
        prior[-parameter_count:, -1] = self.prior_sqrt_precision * self.prior_offset
        stacked = [data_factor / scale[:, None, None], np.broadcast_to(prior, (batch_size, *prior.shape))]
        joint_factor = compute_qr_factor(np.concatenate(stacked, axis=1))
        diagonal = np.abs(np.einsum("bii->bi", joint_factor))
        log_marginal = log_marginal - np.log(diagonal[:, :-1]).sum(axis=1) - 0.5 * diagonal[:, -1] ** 2
        parameter_rows = joint_factor[:, -parameter_count - 1 : -1, -parameter_count - 1 :]
        step = np.linalg.solve(parameter_rows[..., :-1], parameter_rows[..., -1:])[..., 0]
        return Gaussians(log_marginal, self.point + step, parameter_rows[..., :-1], scale)

    def compute_model_error_fraction(self, factors: Sequence[CovarianceFactor]) -> FloatArray:
        """Return the fraction of each parameter's posterior sd that is due to an emulator's uncertainty."""
        evaluator = self.posterior.evaluator
        if evaluator.model_error.is_zero:
            return np.zeros(len(self.point))
        exact = linearise_posterior(
            replace(self.posterior, evaluator=replace(evaluator, model_error=NO_MODEL_ERROR)), self.point
        )
        exact_variance, total_variance = (
            sum_squares(linearisation.compute_gaussians(factors).covariance_factor).mean(axis=0)
            for linearisation in (exact, self)
        )
        return np.asarray(1 - np.sqrt(exact_variance / total_variance))

    def compute_unresolved_gradient_fraction(self) -> float:
        """Return the largest fraction of any directional derivative's squared norm outside an output's basis."""
        parameter_count = len(self.point)
        outputs = self.posterior.outputs
        fractions = [0.0]
        ends = np.cumsum([len(output.solver.basis.inducing_indices) for output in outputs])[:-1]
        coefficients = np.hsplit(self.evaluation.coefficients[0, 0, -parameter_count:], ends)
        projection_residuals = self.evaluation.projection_residual[0, 0, :, -parameter_count:]
        for output, output_coefficients, residual in zip(
            outputs, coefficients, projection_residuals, strict=True
        ):
            resolved = np.linalg.solve(
                np.linalg.cholesky(output.solver.basis.noise_covariance), output_coefficients.T
            ).T
            gradients = np.hstack([resolved, residual])[None]
            gradient_error = self.posterior.evaluator.response.gradient_error
            transforms, _ = orthonormalise_gradients(gradients, gradient_error)
            fractions.append(float(np.linalg.norm(transforms[0] @ residual, 2) ** 2))
        return max(fractions)

    def narrow_at_active_limits(self, factors: Sequence[CovarianceFactor]) -> Linearisation:
        """Where the data push θ against a limit, narrow its prior to the exponential tail that remains."""
        gaussian = self.compute_gaussians(factors)
        precision = gaussian.precision_factor[0].T @ gaussian.precision_factor[0]
        gradient = precision @ (gaussian.mean[0] - self.point)
        low, high = self.posterior.parameter_space.limits
        is_active = ((self.point <= low) & (gradient < 0)) | ((self.point >= high) & (gradient > 0))
        narrowed = np.where(
            is_active, np.hypot(self.prior_sqrt_precision, gradient), self.prior_sqrt_precision
        )
        return replace(self, prior_sqrt_precision=narrowed)

    def compute_log_hyperposterior(
        self, output_index: int, factors: Sequence[CovarianceFactor], coordinates: FloatArray
    ) -> FloatArray:
        """Return the log density at one output's `coordinates`, (batch, dimension). Other outputs use `factors`."""
        output = self.posterior.outputs[output_index]
        values = []
        for part in split_into_batches(
            len(coordinates), max(other.factor_size for other in self.posterior.outputs)
        ):
            repeat = np.zeros(part.stop - part.start, dtype=int)
            batch = [
                output.compute_factor(coordinates[part]) if k == output_index else factor[repeat]
                for k, factor in enumerate(factors)
            ]
            values.append(self.compute_gaussians(batch).log_marginal)
        total = np.concatenate(values) + output.hyperprior.compute_log_density(coordinates)
        return np.asarray(np.nan_to_num(total, nan=-np.inf, neginf=-np.inf))


def linearise_posterior(posterior: Posterior, point: FloatArray, *, is_exact: bool = True) -> Linearisation:
    """Linearise the model at `point`, clipped to the bounds. Unless `is_exact`, a surrogate may replace it."""
    point = np.clip(point, *posterior.parameter_space.bounds)
    evaluation = posterior.evaluator.linearise_at(point, is_exact=is_exact)
    return Linearisation(posterior, point, evaluation, *_approximate_priors(posterior.parameter_space, point))


def _approximate_priors(priors: ParameterSpace, point: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each Gaussian's square-root precision and offset. A prior extended past a bound is flat and wider."""
    extension = np.abs(priors.limits - priors.bounds).sum(axis=0)
    is_flat = priors.is_flat | (extension > 1)
    return np.where(is_flat, 1 / (_FLAT_PRIOR_SD * (1 + extension)), 1 / _NON_FLAT_PRIOR_SD), np.where(
        is_flat, 0.0, -point
    )


def find_mode(linearisation: Linearisation, factors: Sequence[CovarianceFactor]) -> Linearisation:
    """Return the linearisation at the nearest mode of θ within the bounds, by Gauss-Newton iteration."""
    posterior = linearisation.posterior
    bounds = posterior.parameter_space.bounds
    for _ in range(12):
        gaussian, point = linearisation.compute_gaussians(factors), linearisation.point
        precision_factor, step = gaussian.precision_factor[0], gaussian.mean[0] - point
        if (np.clip(gaussian.mean[0], *bounds) != gaussian.mean[0]).any():
            step = lsq_linear(
                precision_factor, precision_factor @ step, bounds=tuple(bounds - point), method="bvls"
            ).x
        if np.linalg.norm(precision_factor @ step) < 0.3:
            break
        trials = np.clip(point + np.array([0, 1, 0.5, 0.15, 0.03])[:, None] * step, *bounds)
        best = int(compute_log_posterior(posterior, factors, trials).argmax())
        if best == 0:
            break
        linearisation = linearise_posterior(posterior, trials[best])
    return linearisation


def compute_log_posterior(
    posterior: Posterior, factors: Sequence[CovarianceFactor], points: FloatArray
) -> FloatArray:
    """Return the unnormalised log density at `points`, (batch, parameters), for one row of `factors`."""
    evaluation, log_prior = posterior.evaluate_parameters(points)
    return np.asarray(
        posterior.compute_log_likelihood(factors, evaluation.map_arrays(lambda array: array[None]))[0]
        + log_prior
    )


@dataclass(frozen=True)
class HyperparameterFit:
    """Each output's hyperparameter mode, its Laplace covariance factor, and the factorisation at that mode."""

    modes: list[FloatArray]
    covariance_factors: list[FloatArray]
    factors: list[CovarianceFactor]


def fit_hyperparameters(linearisation: Linearisation, starts: Sequence[FloatArray]) -> HyperparameterFit:
    """Maximise over each output's hyperparameters in turn, from the best row of its `starts`."""
    outputs = linearisation.posterior.outputs
    modes = [start[len(start) // 4] for start in starts]
    covariance_factors = [np.eye(len(mode)) for mode in modes]
    factors = [output.compute_factor(mode[None]) for output, mode in zip(outputs, modes, strict=True)]
    for _ in range(1 if len(outputs) == 1 else 2):
        for k, output in enumerate(outputs):
            if output.hyperprior.dimension:
                objective = lambda batch, k=k: linearisation.compute_log_hyperposterior(k, factors, batch)  # noqa: E731
                modes[k], covariance_factors[k] = _maximise_objective(objective, starts[k])
                factors[k] = output.compute_factor(modes[k][None])
        starts = [mode[None] for mode in modes]
    return HyperparameterFit(modes, covariance_factors, factors)


def _maximise_objective(
    objective: Callable[[FloatArray], FloatArray], starts: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the mode and a factor of the Laplace covariance, by Newton's method on batched differences."""
    point = starts[objective(starts).argmax()] if len(starts) > 1 else starts[0]
    dimension = len(point)
    rows, columns = np.triu_indices(dimension, 1)
    axes = np.eye(dimension)
    step = 0.02
    # Many rows concentrate the posterior on a thin ridge, whose length one-sided mixed differences misestimate.
    signs = np.array([1, -1] if dimension <= _MAX_CENTRAL_DIFFERENCE_DIMENSION else [1])
    diagonals = (signs[:, None, None] * (axes[rows] + axes[columns])).reshape(-1, dimension)
    stencil = step * np.vstack([np.zeros(dimension), axes, -axes, diagonals])
    for _ in range(25):
        centre, forward, backward, mixed = np.split(
            objective(point + stencil), [1, dimension + 1, 2 * dimension + 1]
        )
        hessian = np.diag(forward + backward - 2 * centre)
        sides = np.array([forward, backward])[: len(signs)]
        mixed = mixed.reshape(len(signs), -1) - sides[:, rows] - sides[:, columns] + centre
        hessian[rows, columns] = hessian[columns, rows] = mixed.mean(axis=0)
        curvature, directions = np.linalg.eigh(np.nan_to_num(-hessian / step**2, posinf=0, neginf=0))
        covariance_factor = directions / np.sqrt(np.maximum(np.abs(curvature), 0.3))
        gradient = np.nan_to_num((forward - backward) / (2 * step), posinf=0, neginf=0) @ covariance_factor
        if gradient @ gradient < 0.1:
            break
        newton_step = covariance_factor @ gradient
        trials = point + np.array([2, 1, 0.4, 0.1])[:, None] * newton_step / max(
            1, np.abs(newton_step).max() / 1.5
        )
        values = objective(trials)
        if not values.max() > centre[0]:
            break
        point = trials[values.argmax()]
        if values.max() < centre[0] + 0.2:
            break
    return point, covariance_factor
