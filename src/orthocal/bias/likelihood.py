"""The likelihood of θ under a bias with linear constraints (Plumlee 2017, Theorem 3).

The constrained covariance is never formed. With c the constraints' values, Bayes' rule gives

    p(Y | θ) = p_KOH(Y | θ) p(c = target | Y, θ) / p(c = target | θ),

and all three factors are Gaussian. No constraints gives Kennedy and O'Hagan's model, and an empty basis
gives a model without bias.

A projected bias is z = u − g δ, where u is unconstrained, g is the model's orthonormalised gradient, and
δ = c(u) − target. Its tangent term g δ replaces the last factor by an integral over δ:

    p(Y | θ) = ∫ p_KOH(Y + g δ | θ) p(c(u) = target + δ | Y + g δ, θ) dδ.

The leading axes of arrays are (hyperparameter values, values of θ for each).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from orthocal.bias.factorisation import CovarianceFactor
from orthocal.utilities.arrays import FloatArray, sum_squares

# NumPy inverts a stack as if it were not triangular. From this size a loop over LAPACK's routine is quicker.
_MIN_LAPACK_SIZE = 7
# The relative increase of the diagonal that keeps a nearly singular covariance positive definite.
_JITTER = 1e-13


@dataclass(frozen=True)
class ModelEvaluation:
    """The model's contribution to the likelihood at each θ. Outputs are concatenated on the last axis.

    The first column holds the residuals. Any further columns are a factor of the covariance of the model error
    at the measurements, followed by one column of −g for each row of `tangent_directions`.

    Attributes:
        coefficients: (..., columns, coefficients), in the solvers' bases.
        projection_residual: (..., outputs, columns, any), the component outside those bases.
        node_values: (..., nodes), the model, weighted so that the loss is a sum of squares.
        constraint_directions: (..., constraints, nodes), orthonormal, or zero where the gradient is rank-deficient.
        constraint_error_factor: (..., constraints, any), a factor of the covariance of the constraints' error.
        constraint_target: (..., constraints), the constraints' required values.
        extra_loss: (...), the part of the loss that is not in the sum of squares.
        tangent_directions: (..., constraints, parameters), the change in standardised θ for each element of δ.
            It has no rows unless the bias is projected.
    """

    coefficients: FloatArray
    projection_residual: FloatArray
    node_values: FloatArray
    constraint_directions: FloatArray
    constraint_error_factor: FloatArray
    constraint_target: FloatArray
    extra_loss: FloatArray
    tangent_directions: FloatArray

    def map_arrays(self, function: Callable[[FloatArray], FloatArray]) -> ModelEvaluation:
        """Return the evaluation with `function`, an indexing or reshaping, applied to every array."""
        return ModelEvaluation(*map(function, vars(self).values()))


@dataclass(frozen=True)
class TangentRegression:
    """The regression of the other whitened columns on those of the tangent term, which integrates δ out.

    Attributes:
        basis: (..., constraints, whitened variables), orthonormal rows that span the tangent's columns.
        coordinates: (..., other columns, constraints), in that basis.
        delta_factor: (..., constraints, constraints), which maps a row of coordinates to δ.
    """

    basis: FloatArray
    coordinates: FloatArray
    delta_factor: FloatArray


@dataclass(frozen=True)
class WhitenedResiduals:
    """Residuals as independent variables of unit variance, and the terms that `sample_latents` reuses.

    Attributes:
        columns: (..., columns, coefficients + projection residual + constraints).
        log_normaliser: the terms of the log likelihood that do not depend on the residuals.
        node_loadings: (..., constraints, nodes + constraint errors), the constraints' loadings on the innovations,
            which are standard normal variables independent of the measurements.
        constraint_whitener: (..., constraints, constraints), for their covariance given the measurements.
        tangent: for a projected bias, the regression whose residuals are `columns`.
    """

    columns: FloatArray
    log_normaliser: FloatArray
    node_loadings: FloatArray
    constraint_whitener: FloatArray
    tangent: TangentRegression | None = None


@dataclass(frozen=True)
class LatentDraw:
    """One draw, for each θ, of the variables that the likelihood integrates out."""

    scale: FloatArray  # multiplies the noise and bias sds
    column_weights: FloatArray  # (..., columns − 1): the standardised model error, then δ
    node_bias: FloatArray  # the weighted bias at the nodes, including any tangent term


def whiten_residuals(factors: Sequence[CovarianceFactor], evaluation: ModelEvaluation) -> WhitenedResiduals:
    """Return the residuals whitened under the constrained covariance, given one factor for each output."""
    coefficients = _split_outputs(evaluation.coefficients, [factor.whitener.shape[-2] for factor in factors])
    data = _concatenate_parts(
        [_multiply_batches(part, factor.whitener) for part, factor in zip(coefficients, factors, strict=True)]
    )
    projection_residuals = [
        evaluation.projection_residual[:, :, index] / factor.noise_sd[:, None, None, None]
        for index, factor in enumerate(factors)
    ]
    log_normaliser = sum(factor.log_normaliser for factor in factors)
    log_normaliser = np.asarray(log_normaliser)[:, None]
    if evaluation.constraint_directions.shape[-2] == 0:
        return WhitenedResiduals(
            _concatenate_parts([data, *projection_residuals]),
            log_normaliser,
            evaluation.constraint_directions,
            evaluation.constraint_directions,
        )

    data_loadings, innovation_loadings = _compute_constraint_loadings(factors, evaluation)
    posterior_covariance = innovation_loadings @ innovation_loadings.mT
    whitener, log_posterior_sd = compute_inverse_cholesky(posterior_covariance)
    violation = data @ data_loadings.mT
    violation[..., 0, :] -= evaluation.constraint_target
    if evaluation.tangent_directions.shape[-2]:
        gain = _compute_tangent_gain(posterior_covariance, data_loadings, evaluation.constraint_error_factor)
        columns, tangent, log_tangent_sd = _marginalise_tangent(
            _concatenate_parts([data, *projection_residuals, violation @ whitener.mT]), whitener, gain
        )
        log_normaliser = log_normaliser + (log_tangent_sd - log_posterior_sd)
        return WhitenedResiduals(columns, log_normaliser, innovation_loadings, whitener, tangent)

    prior_whitener, log_prior_sd = compute_inverse_cholesky(
        posterior_covariance + data_loadings @ data_loadings.mT
    )
    log_normaliser = log_normaliser + (log_prior_sd - log_posterior_sd)
    if evaluation.constraint_target.any():
        log_normaliser += 0.5 * sum_squares(
            (prior_whitener @ evaluation.constraint_target[..., None])[..., 0]
        )
    return WhitenedResiduals(
        _concatenate_parts([data, *projection_residuals, violation @ whitener.mT]),
        log_normaliser,
        innovation_loadings,
        whitener,
    )


def _compute_tangent_gain(
    posterior_covariance: FloatArray, data_loadings: FloatArray, error_factor: FloatArray
) -> FloatArray | None:
    """Return the matrix that maps the constraints' violation by u to δ, both as rows; None for the identity.

    Where the constraints have an error, as with an emulator, only the part of the violation that is expected to be
    due to u is subtracted. Subtracting the error too would give the bias more variance than u has.
    """
    if not error_factor.any():
        return None
    whitener = compute_inverse_cholesky(posterior_covariance + data_loadings @ data_loadings.mT)[0]
    return np.asarray(np.eye(whitener.shape[-1]) - whitener.mT @ (whitener @ error_factor) @ error_factor.mT)


def _marginalise_tangent(
    columns: FloatArray, constraint_whitener: FloatArray, gain: FloatArray | None
) -> tuple[FloatArray, TangentRegression, FloatArray]:
    """Regress `columns` on the last ones, the tangent's. Also return half the coefficients' log determinant."""
    count = constraint_whitener.shape[-1]
    others, tangents = columns[..., :-count, :], columns[..., -count:, :]
    tangents = tangents.copy() if gain is None else gain @ tangents
    tangents[..., -count:] += constraint_whitener.mT  # each coefficient also shifts its constraint's value
    whitener, log_sqrt_precision = compute_inverse_cholesky(tangents @ tangents.mT)
    basis = whitener @ tangents
    coordinates = others @ basis.mT
    regression = TangentRegression(basis, coordinates, whitener if gain is None else whitener @ gain)
    return others - coordinates @ basis, regression, -log_sqrt_precision


def _compute_constraint_loadings(
    factors: Sequence[CovarianceFactor], evaluation: ModelEvaluation
) -> tuple[FloatArray, FloatArray]:
    """Return the constraints' loadings on the whitened data, and on the innovations."""
    directions = _split_outputs(
        evaluation.constraint_directions, [factor.node_rows.shape[-2] for factor in factors]
    )
    data_loadings, innovation_loadings = [], []
    for part, factor in zip(directions, factors, strict=True):
        loadings, whitened_count = _multiply_batches(part, factor.node_rows), factor.whitener.shape[-1]
        data_loadings.append(loadings[..., :whitened_count])
        innovation_loadings.append(loadings[..., whitened_count:])
    error_factor = evaluation.constraint_error_factor
    if len(error_factor) != len(innovation_loadings[0]):
        error_factor = np.broadcast_to(error_factor, (len(innovation_loadings[0]), *error_factor.shape[1:]))
    return _concatenate_parts(data_loadings), _concatenate_parts([*innovation_loadings, error_factor])


@dataclass(frozen=True)
class Likelihood:
    """The density of the measurements, up to a constant.

    Attributes:
        measurement_count: summed over the outputs.
        is_scale_marginalised: whether a common factor on the noise and bias sds is integrated out, with a flat prior.
        sum_of_squares_floor: added to the sum of squares, so that noise-free data still have a positive scale.
    """

    measurement_count: int
    is_scale_marginalised: bool
    sum_of_squares_floor: float = 0.0

    def marginalise_latents(self, whitened: WhitenedResiduals) -> MarginalLikelihood:
        """Return the likelihood of the `whitened` residuals, with the model error and the scale integrated out."""
        columns = whitened.columns
        log_density = whitened.log_normaliser
        error_whitener = error_mean = None
        if columns.shape[-2] == 1:
            sum_of_squares = sum_squares(columns[..., 0, :])
        else:
            gram = columns @ columns.mT
            error_whitener, log_sd = compute_inverse_cholesky(gram[..., 1:, 1:] + np.eye(gram.shape[-1] - 1))
            error_mean = (error_whitener @ gram[..., 1:, :1])[..., 0]
            sum_of_squares = gram[..., 0, 0] - sum_squares(error_mean)
            log_density = log_density - log_sd
        if self.is_scale_marginalised:
            sum_of_squares = sum_of_squares + self.sum_of_squares_floor
            log_density = log_density - 0.5 * (self.measurement_count - 1) * np.log(sum_of_squares)
        else:
            log_density = log_density - 0.5 * sum_of_squares
        return MarginalLikelihood(log_density, sum_of_squares, error_whitener, error_mean)

    def sample_latents(
        self,
        factors: Sequence[CovarianceFactor],
        evaluation: ModelEvaluation,
        whitened: WhitenedResiduals,
        marginal: MarginalLikelihood,
        rng: np.random.Generator,
    ) -> LatentDraw:
        """Return a draw of the scale, the model error, δ and the constrained bias at the nodes, in that order."""
        shape = marginal.sum_of_squares.shape
        scale = (
            np.sqrt(marginal.sum_of_squares / rng.chisquare(self.measurement_count - 1, shape))
            if self.is_scale_marginalised
            else np.ones(shape)
        )
        residuals, model_error = whitened.columns[..., 0, :], np.empty((*shape, 0))
        if marginal.error_whitener is not None and marginal.error_mean is not None:
            standard = marginal.error_mean + rng.standard_normal(marginal.error_mean.shape)
            model_error = (standard[..., None, :] @ marginal.error_whitener)[..., 0, :]
            residuals = residuals - (model_error[..., None, :] @ whitened.columns[..., 1:, :])[..., 0, :]
        if whitened.node_loadings.shape[-2] == 0:
            return LatentDraw(scale, model_error, np.empty((*shape, 0)))
        if (tangent := whitened.tangent) is None:
            return LatentDraw(scale, model_error, _sample_node_bias(factors, whitened, residuals, scale, rng))
        deviation = rng.standard_normal((*shape, 1, tangent.basis.shape[-2])) * scale[..., None, None]
        mean = tangent.coordinates[..., :1, :] - model_error[..., None, :] @ tangent.coordinates[..., 1:, :]
        delta = (mean + deviation) @ tangent.delta_factor
        residuals = residuals - (deviation @ tangent.basis)[..., 0, :]
        process = _sample_node_bias(factors, whitened, residuals, scale, rng)
        return LatentDraw(
            scale,
            _concatenate_parts([model_error, delta[..., 0, :]]),
            process - (delta @ evaluation.constraint_directions)[..., 0, :],
        )


@dataclass(frozen=True)
class MarginalLikelihood:
    """The log likelihood, with the statistics of the posterior of the scale and the model error."""

    log_density: FloatArray
    sum_of_squares: FloatArray
    error_whitener: FloatArray | None
    error_mean: FloatArray | None


def _sample_node_bias(
    factors: Sequence[CovarianceFactor],
    whitened: WhitenedResiduals,
    residuals: FloatArray,
    scale: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Return an unconstrained draw at the nodes, corrected to satisfy the constraints (Matheron's rule)."""
    loadings, whitener = whitened.node_loadings, whitened.constraint_whitener
    innovations = rng.standard_normal((*scale.shape, loadings.shape[-1])) * scale[..., None]
    violation = residuals[..., -loadings.shape[-2] :, None] + whitener @ (loadings @ innovations[..., None])
    innovations -= (violation.mT @ whitener @ loadings)[..., 0, :]
    data = _split_outputs(residuals, [factor.whitener.shape[-1] for factor in factors])
    output_innovations = _split_outputs(innovations, [factor.node_rows.shape[-2] for factor in factors])
    return _concatenate_parts(
        [
            _concatenate_parts([output_data, innovation]) @ factor.node_rows.mT
            for output_data, innovation, factor in zip(data, output_innovations, factors, strict=True)
        ]
    )


def compute_inverse_cholesky(matrices: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the inverse Cholesky factors of `matrices` (..., n, n), and half their log determinants."""
    if matrices.shape[-1] == 1:
        factors = np.sqrt(matrices)
        return 1 / factors, np.log(factors[..., 0, 0])
    factors = np.linalg.cholesky(matrices * (1 + _JITTER * np.eye(matrices.shape[-1])))
    log_sd = np.log(np.einsum("...ii->...i", factors)).sum(axis=-1)
    if factors.shape[-1] < _MIN_LAPACK_SIZE:
        return np.linalg.inv(factors), log_sd
    for matrix in factors.reshape(-1, *factors.shape[-2:]):
        matrix[:] = lapack.dtrtri(matrix.T, overwrite_c=1)[0].T
    return factors, log_sd


def _multiply_batches(vectors: FloatArray, matrices: FloatArray) -> FloatArray:
    """Return (values, θs, k, m) @ (values, m, n), as one large product for each hyperparameter value."""
    value_count, theta_count, row_count, column_count = vectors.shape
    product = vectors.reshape(value_count, theta_count * row_count, column_count) @ matrices
    return np.asarray(product.reshape(len(product), theta_count, row_count, matrices.shape[-1]))


def _split_outputs(array: FloatArray, sizes: Sequence[int]) -> list[FloatArray]:
    parts, start = [], 0
    for size in sizes:
        parts.append(array[..., start : start + size])
        start += size
    return parts


def _concatenate_parts(parts: Sequence[FloatArray]) -> FloatArray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
