"""Each draw's Gaussian prediction of a measurement from all the others, with the bias integrated out.

If Q is the inverse covariance of the residuals e, the leave-one-out residual of row i is (Q e)ᵢ / Qᵢᵢ, with variance
1 / Qᵢᵢ. The constraints are further observations of the bias, which add a term of low rank to Q. The
global-minimum restriction is not Gaussian, and acts only through the draws. A projected bias is also conditioned
on each draw's δ, which continues the model and sets the constraints' values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from orthocal.bias.likelihood import compute_inverse_cholesky
from orthocal.diagnostics.leave_one_out.precision import OutputPrecision, build_output_precision
from orthocal.models.base import Model
from orthocal.results.prediction import sample_model_values
from orthocal.results.record import Record
from orthocal.utilities.arrays import FloatArray, IntArray, sum_squares

# A regression on more variables than this fraction of the distinct draws would mostly fit their scatter.
_MAX_REGRESSOR_FRACTION = 0.25
# δ's prior enters through the constraints, so as a regressor it gets a vague one: this multiple of its largest draw.
_VAGUE_SD_RATIO = 100.0


@dataclass(frozen=True)
class Conditionals:
    """(draws, left-out measurements) each."""

    loo_residual: FloatArray  # the measurement − its prediction by model and bias
    variance: FloatArray  # of that residual
    model_residual: FloatArray
    model_variance: FloatArray  # of the model alone
    noise_variance: FloatArray  # without an outlier's inflation


@dataclass(frozen=True)
class _Residuals:
    """Sets of residuals, each as coefficients and a weighted projection residual, for every output."""

    coefficients: list[FloatArray]
    projection_residual: list[FloatArray]

    def __getitem__(self, index: slice) -> _Residuals:
        return _Residuals(
            [array[index] for array in self.coefficients],
            [array[index] for array in self.projection_residual],
        )


class LeftOut:
    """Selected thinned draws, and the measurements to leave out, with the outputs concatenated."""

    def __init__(
        self, record: Record, model: Model, rows: IntArray, outputs: IntArray, draws: IntArray
    ) -> None:
        self._record, self._draws, self._outputs = record, draws, outputs
        distinct, row_positions = np.unique(rows, return_inverse=True)
        rng = np.random.default_rng([record.seed, 2])
        values, continued = sample_model_values(record, model, record.x[distinct], distinct, draws, rng)
        measurements = record.get_measurements()
        self.measured = np.array([output.values[distinct] for output in measurements.outputs])[
            outputs, row_positions
        ]
        self._model = values[:, outputs, row_positions]
        self._precisions, self._residuals = [], _Residuals([], [])
        for k, output in enumerate(record.outputs):
            precision = build_output_precision(record, k, rows[outputs == k])
            self._precisions.append(precision)
            self._residuals.coefficients.append(output.bias.residuals[draws])
            self._residuals.projection_residual.append(
                precision.weight_projection_residual(
                    draws,
                    continued[:, k, row_positions[outputs == k]],
                    partial(_evaluate_output, record, model, k, rng),
                )
            )
        noise_sd = np.column_stack([output.bias.noise_sd[draws] for output in record.outputs])
        scale_factors = np.concatenate(
            [output.noise.scale_factors[rows[outputs == k]] for k, output in enumerate(measurements.outputs)]
        )
        self._noise = (noise_sd[:, outputs] * scale_factors) ** 2

    def _group_by_factorisation(self) -> Iterator[tuple[slice, _Precision]]:
        """The draws that share a factorisation. On a long series the hyperparameters hardly vary, so all do."""
        shares_factorisations = any(output.bias.shares_factorisations for output in self._record.outputs)
        sweeps = self._record.thinned_draws.sweep_indices[self._draws] * (not shares_factorisations)
        starts = np.flatnonzero(np.diff(sweeps, prepend=-1))
        for group in map(slice, starts, [*starts[1:], len(sweeps)], strict=False):
            yield group, _Precision(self._record, self._precisions, self._draws[group])

    def condition_on_theta(self) -> Conditionals:
        """Return the leave-one-out predictions conditional on each draw's θ."""
        loo_residual, variance = np.empty((2, *self._noise.shape))
        for group, precision in self._group_by_factorisation():
            variance[group] = 1 / precision.diagonal
            loo_residual[group] = precision.multiply_residuals(self._residuals[group]) * variance[group]
        return Conditionals(
            loo_residual, variance, self.measured - self._model, np.zeros(loo_residual.shape), self._noise
        )

    def marginalise_theta(self, indices: IntArray) -> Conditionals:
        """For the measurements at `indices`, with θ integrated out too. Every measurement must be among the rows.

        Without a measurement that alone determines part of θ, the posterior extends beyond the draws. So the model
        is continued linearly, by its regression on the draws, and the prior is taken as Gaussian.
        """
        latent = self._standardise_latents()
        pseudoinverse = np.linalg.pinv(latent - latent.mean(axis=0), rcond=1e-12)
        coefficients, projection_residual = (
            [pseudoinverse @ (part[0] - part) for part in parts]
            for parts in (self._residuals.coefficients, self._residuals.projection_residual)
        )
        expanded = [
            precision.expand_slopes(coefficients[k], projection_residual[k])
            for k, precision in enumerate(self._precisions)
        ]
        slopes = _Residuals(coefficients, [weighted for weighted, _ in expanded])
        row_slopes = np.hstack([residuals for _, residuals in expanded])
        node_slopes = self._compute_node_slopes(pseudoinverse)
        model_slopes = pseudoinverse @ (self._model - self._model[0])[:, indices]
        loo_residual, variance, shift, shift_variance, loo_shift, loo_variance = np.empty(
            (6, len(latent), len(indices))
        )
        for group, precision in self._group_by_factorisation():
            weighted_residuals = precision.multiply_residuals(self._residuals[group])
            gram, weighted_slopes = precision.multiply_slopes(slopes, row_slopes, node_slopes, indices)
            gradient = weighted_residuals @ row_slopes.T - latent[group]
            gradient += precision.compute_constraint_gradient(self._residuals[group], node_slopes)
            # In these axes the change in θ is normal with mean `theta_shift` and unit variance, given all the data.
            whitener = compute_inverse_cholesky(gram + np.eye(len(pseudoinverse)))[0]
            theta_shift = (whitener @ gradient[..., None]).mT
            whitened_slopes, whitened_model_slopes = whitener @ weighted_slopes, whitener @ model_slopes
            diagonal = precision.diagonal[:, indices]
            variance[group] = 1 / np.maximum(diagonal - sum_squares(whitened_slopes.mT), 1e-12 * diagonal)
            loo_residual[group] = (
                weighted_residuals[:, indices] - (theta_shift @ whitened_slopes)[:, 0]
            ) * variance[group]
            cross_covariance = (whitened_slopes * whitened_model_slopes).sum(axis=1)
            shift[group], shift_variance[group] = (
                (theta_shift @ whitened_model_slopes)[:, 0],
                sum_squares(whitened_model_slopes.mT),
            )
            loo_shift[group], loo_variance[group] = (
                -cross_covariance * loo_residual[group],
                cross_covariance**2 * variance[group],
            )
        # A curved loss makes θ follow reality more or less readily than the linear model has it. So the linear
        # model's posterior, given all the data, is moved and stretched to match the draws.
        model = self._model[:, indices]
        linear = model + shift
        scale = model.std(axis=0) / np.sqrt(linear.var(axis=0) + shift_variance.mean(axis=0) + 1e-300)
        predicted = model.mean(axis=0) + scale * (linear - linear.mean(axis=0) + loo_shift)
        model_variance = scale**2 * (shift_variance + loo_variance)
        return Conditionals(
            loo_residual,
            variance,
            self.measured[indices] - predicted,
            model_variance,
            self._noise[:, indices],
        )

    def _compute_node_slopes(self, pseudoinverse: FloatArray) -> list[FloatArray]:
        """Return each output's slopes (latents, nodes) that change the constraints' values, which only δ does."""
        node_values = [output.bias.node_values[self._draws] for output in self._record.outputs]
        if not self._record.bias_kind.has_tangent:
            return [np.zeros((len(pseudoinverse), values.shape[1])) for values in node_values]
        return [pseudoinverse @ (values - values[0]) for values in node_values]

    def _standardise_latents(self) -> FloatArray:
        """Each draw's θ, δ and emulator errors, as variables whose prior has mean 0 and sd 1."""
        record = self._record
        unclipped_points = record.thinned_draws.unclipped_points[self._draws]
        errors = record.thinned_draws.model_error[self._draws]
        prior = record.transform.to_standardised(
            np.array([parameter.prior_quantiles for parameter in record.parameters]).T
        )
        offsets = unclipped_points - prior.mean(axis=0)
        # Past a bound that is active, the prior was continued flat.
        is_bound_active = np.array([any(parameter.bound_probabilities) for parameter in record.parameters])
        theta = offsets / np.where(is_bound_active, 3 * np.abs(offsets).max(axis=0), prior.std(axis=0))
        shifts = record.thinned_draws.tangent_shifts[self._draws]
        shifts = shifts[:, shifts.any(axis=0)]
        required = np.hstack([theta, shifts / (_VAGUE_SD_RATIO * np.abs(shifts).max(axis=0))])
        latents = np.hstack([required, errors])
        return (
            latents if latents.shape[1] < _MAX_REGRESSOR_FRACTION * len(np.unique(theta[:, 0])) else required
        )


def _evaluate_output(
    record: Record,
    model: Model,
    output_index: int,
    rng: np.random.Generator,
    row_indices: IntArray,
    draw_indices: IntArray,
) -> FloatArray:
    """Return one output of the model (draws, rows), continued past any active bound and by any δ."""
    continued = sample_model_values(record, model, record.x[row_indices], row_indices, draw_indices, rng)[1]
    return continued[:, output_index]


class _Precision:
    """Q under the constraints, in physical units, for draws that share their hyperparameters but for a scale."""

    def __init__(self, record: Record, outputs: list[OutputPrecision], draws: IntArray) -> None:
        biases = [output.bias for output in record.outputs]
        ratio = (biases[0].bias_sd / biases[0].noise_sd)[draws]
        self._terms = [
            output.compute_terms(int(draws[ratio.argsort()[len(draws) // 2]])) for output in outputs
        ]
        self._variances = [bias.noise_sd[draws, None] ** 2 for bias in biases]
        self._constraints = [bias.constraints[draws] for bias in biases]
        parts = list(zip(self._terms, self._constraints, self._variances, strict=True))
        covariance = sum(v[..., None] * (c @ terms.node_covariance @ c.mT) for terms, c, v in parts)
        covariance = np.asarray(covariance)
        # A rank-deficient constraint is a row of zeros.
        is_rank_deficient = np.einsum("...ii->...i", covariance) == 0
        padding = is_rank_deficient[..., None] * np.eye(is_rank_deficient.shape[1])
        self._whitener = compute_inverse_cholesky(covariance + padding)[0]
        # An emulator's constraints are not zero, so each draw is conditioned on the values that it drew.
        pairs = zip(self._constraints, biases, strict=True)
        self._values = sum(c @ bias.node_values[draws, :, None] for c, bias in pairs)
        loadings = np.concatenate([c @ terms.node_loadings for terms, c, _ in parts], axis=-1)
        self._loadings = self._whitener @ loadings
        self.diagonal = np.hstack([terms.diagonal / v for terms, _, v in parts]) + sum_squares(
            self._loadings.mT
        )

    def _solve_unconstrained(self, residuals: _Residuals) -> Iterator[tuple[FloatArray, FloatArray]]:
        """For each output: Q e in units of the noise, and the bias's mean at the nodes."""
        parts = zip(self._terms, residuals.coefficients, residuals.projection_residual, strict=True)
        for terms, coefficients, projection_residual in parts:
            weighted_residuals, node_means = terms.solve(coefficients)
            yield weighted_residuals + projection_residual, node_means

    def _whiten_violation(self, node_means: Sequence[FloatArray]) -> FloatArray:
        """Return the constraints at each draw's `node_means` minus their drawn values, (draws, constraints, 1)."""
        violation = sum(c @ mean[..., None] for c, mean in zip(self._constraints, node_means, strict=True))
        return np.asarray(self._whitener @ (violation - self._values))

    def _whiten_constraints(self, node_slopes: Sequence[FloatArray]) -> FloatArray:
        """Return the constraints at `node_slopes` that all draws share, (draws, constraints, slopes)."""
        pairs = zip(self._constraints, node_slopes, strict=True)
        return np.asarray(self._whitener @ sum(c @ slopes.T for c, slopes in pairs))

    def compute_constraint_gradient(self, residuals: _Residuals, node_slopes: list[FloatArray]) -> FloatArray:
        """Return the log density's gradient (draws, slopes) that is due to changes in the constraints' values."""
        means = [node_means for _, node_means in self._solve_unconstrained(residuals)]
        return np.asarray(self._whiten_violation(means).mT @ self._whiten_constraints(node_slopes))[:, 0]

    def multiply_residuals(self, residuals: _Residuals) -> FloatArray:
        """Q e for each draw's residuals."""
        weighted_residuals, means = zip(*self._solve_unconstrained(residuals), strict=True)
        correction = self._whiten_violation(means).mT @ self._loadings
        return np.asarray(
            np.hstack(list(map(np.divide, weighted_residuals, self._variances, strict=False)))
            + correction[:, 0]
        )

    def multiply_slopes(
        self, slopes: _Residuals, row_slopes: FloatArray, node_slopes: list[FloatArray], indices: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """For slopes J that all draws share: J Q Jᵀ, and J Q at the rows at `indices`.

        `node_slopes` add the change in the constraints' values to both products.
        """
        weighted_residuals, means = zip(*self._solve_unconstrained(slopes), strict=True)
        violation = self._whiten_constraints(means) + self._whiten_constraints(node_slopes)
        sizes = [weighted.shape[1] for weighted in weighted_residuals]
        by_output = zip(
            weighted_residuals,
            np.split(row_slopes, np.cumsum(sizes)[:-1], axis=1),
            self._variances,
            strict=True,
        )
        gram = sum(weighted @ rows.T / variance[..., None] for weighted, rows, variance in by_output)
        variances = np.hstack(self._variances)[:, None, np.repeat(np.arange(len(sizes)), sizes)[indices]]
        selected_products = (
            np.hstack(weighted_residuals)[:, indices] / variances
            + violation.mT @ self._loadings[..., indices]
        )
        return gram + violation.mT @ violation, selected_products
