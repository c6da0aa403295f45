"""Evaluation of the model, or of its surrogates, in the form that the likelihood takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthocal.bias.likelihood import ModelEvaluation
from orthocal.models.base import FailureCounter, ModelError
from orthocal.models.finite_differences import orthonormalise_gradients
from orthocal.parameters.transform import ParameterTransform
from orthocal.posterior.error_columns import ErrorColumns
from orthocal.posterior.polynomial_surrogate import PolynomialSurrogate
from orthocal.posterior.response import MAX_SUM_OF_SQUARES, Response, ResponseLayout, ResponseSource
from orthocal.utilities.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_qr_factor,
    split_into_batches,
    sum_squares,
)


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a surrogate where one covers θ, and otherwise the model. Both extrapolate past the bounds.

    `points` are always (batch, parameters), in standardised coordinates.
    """

    response: Response
    transform: ParameterTransform
    failures: FailureCounter
    model_error: ModelError
    surrogates: tuple[PolynomialSurrogate, ...] = ()

    @property
    def tangent_count(self) -> int:
        """The number of elements of δ in the bias's tangent term; zero unless the bias is projected."""
        return len(self.transform.names) if self.response.has_tangent else 0

    def evaluate_points(self, points: FloatArray) -> tuple[ModelEvaluation, BoolArray]:
        """Return the evaluation at `points`, and whether each is finite. Failures are counted and set to zero."""
        indices, parts = zip(
            *(
                (batch, self._evaluate_source(source, points[batch]))
                for source, batch in self._dispatch_points(points)
            ),
            strict=True,
        )
        evaluation, is_finite = parts[0]
        if len(parts) > 1:
            order = np.argsort(np.concatenate(indices))
            evaluation = _concatenate_evaluations([evaluation for evaluation, _ in parts]).map_arrays(
                lambda array: array[order]
            )
            is_finite = np.concatenate([is_finite for _, is_finite in parts])[order]
        self.failures.evaluation_count += len(points)
        self.failures.failure_count += int((~is_finite).sum())
        return evaluation, is_finite

    def evaluate_nodes(self, points: FloatArray) -> FloatArray:
        """Return the model at the weighted nodes, (batch, nodes), for `points` within the bounds."""
        values = np.empty((len(points), self.response.layout.nodes.stop - self.response.layout.nodes.start))
        for source, indices in self._dispatch_points(points):
            values[indices] = source.evaluate_nodes(points[indices])
        return values

    def compute_gradients(self, points: FloatArray, node_values: FloatArray) -> FloatArray:
        """Return the gradients of `node_values`, (batch, parameters, nodes)."""
        jacobian = np.empty((*points.shape, node_values.shape[1]))
        for source, indices in self._dispatch_points(points):
            jacobian[indices] = source.compute_gradients(points[indices], node_values[indices])
        return jacobian

    def linearise_at(self, point: FloatArray, *, is_exact: bool = True) -> ModelEvaluation:
        """Return the evaluation at one `point` within the bounds, with the residuals' negated Jacobian.

        Its columns follow the model error's, and precede the tangent term's.
        Unless `is_exact`, a surrogate may replace the model.
        """
        points = point[None]
        source = self.response if is_exact else next(self._dispatch_points(points))[0]
        values, jacobian = source.linearise_at(points)
        jacobian = np.nan_to_num(jacobian, posinf=0, neginf=0)
        nodes = source.layout.nodes
        gradients = jacobian[..., nodes] if self.response.nodes else np.empty((1, 0, 0))
        evaluation = self._build_evaluation(source, points, values, gradients, jacobian, is_linearised=True)
        return evaluation.map_arrays(lambda array: array[None])

    def _dispatch_points(self, points: FloatArray) -> Iterator[tuple[ResponseSource, IntArray]]:
        """Yield batches of indices into `points`, each with the source that evaluates it."""
        sources: list[ResponseSource] = [self.response, *self.surrogates]
        source_indices = np.zeros(len(points), dtype=np.intp)
        for k, surrogate in enumerate(self.surrogates, start=1):
            source_indices[surrogate.contains_points(np.clip(points, *self.transform.bounds))] = k
        for k, source in enumerate(sources):
            indices = np.flatnonzero(source_indices == k)
            # Long responses stream a large basis through the cache, which pays only for several θ at once.
            memory_size = source.memory_size * (1 + self.tangent_count) + self._error_columns.memory_size
            limit = max(400_000, min(8 * memory_size, 8_000_000))
            yield from (
                (source, indices[part]) for part in split_into_batches(len(indices), memory_size, limit)
            )

    def _evaluate_source(
        self, source: ResponseSource, points: FloatArray
    ) -> tuple[ModelEvaluation, BoolArray]:
        clipped_points = np.clip(points, *self.transform.bounds)
        jacobian = np.empty((*points.shape, 0))
        if self.tangent_count:
            clipped_values, jacobian = source.linearise_at(clipped_points)
            gradients = jacobian[..., source.layout.nodes]
        elif source.has_jacobian:  # these gradients need no values, and an emulator's make the values cheap
            gradients = source.compute_gradients(clipped_points, clipped_points[:, :0])
            clipped_values = source.compute_values(clipped_points)
        else:
            clipped_values = source.compute_values(clipped_points)
            gradients = source.compute_gradients(clipped_points, clipped_values[:, source.layout.nodes])
        values = self.transform.extrapolate_linearly(
            source.compute_values, points, clipped_values, self.response.finite_differences.steps
        )
        with np.errstate(over="ignore", invalid="ignore"):
            derivatives = jacobian if self.tangent_count else gradients
            is_finite = sum_squares(values) + sum_squares(derivatives).sum(axis=1) < MAX_SUM_OF_SQUARES
        values[~is_finite], gradients[~is_finite], jacobian[~is_finite] = 0, 0, 0
        return self._build_evaluation(source, clipped_points, values, gradients, jacobian), is_finite

    def _build_evaluation(
        self,
        source: ResponseSource,
        points: FloatArray,
        values: FloatArray,
        gradients: FloatArray,
        jacobian: FloatArray,
        *,
        is_linearised: bool = False,
    ) -> ModelEvaluation:
        """`gradients` are those at the nodes. `jacobian`, of all `values`, serves a tangent term or `is_linearised`."""
        layout = source.layout
        nodes = values[:, layout.nodes].copy()
        columns = values[:, None, : layout.nodes.start]
        if is_linearised:
            columns = np.concatenate([columns, -jacobian[..., : layout.nodes.start]], axis=1)
        transform, is_rank_deficient = orthonormalise_gradients(gradients, source.gradient_error)
        tangent_directions = np.empty((len(points), 0, points.shape[1]))
        if self.tangent_count:
            tangent_directions = _compute_tangent_directions(transform, jacobian[..., layout.loss_residual])
            columns = np.concatenate(
                [columns, tangent_directions @ jacobian[..., : layout.nodes.start]], axis=1
            )
        constraint_error_factor = is_rank_deficient[..., None] * np.eye(is_rank_deficient.shape[1])
        constraint_target, extra_loss = np.zeros(is_rank_deficient.shape), np.zeros(len(points))
        if not self.model_error.is_zero:
            theta = self.transform.to_physical(points)
            error_moments = self.model_error.compute_moments(theta, nodes)
            columns, layout = self._error_columns.insert_errors(columns, error_moments.error_factors)
            physical_transform = (
                transform * self.transform.compute_derivative(theta)[:, None, : transform.shape[-1]]
            )
            if error_moments.constraint_error_factor is not None:
                constraint_error_factor = np.concatenate(
                    [constraint_error_factor, physical_transform @ error_moments.constraint_error_factor],
                    axis=-1,
                )
            if error_moments.constraint_target is not None:
                constraint_target = (physical_transform @ error_moments.constraint_target[..., None])[..., 0]
            extra_loss = error_moments.compute_loss_bounds(len(points))[0]
        coefficients = columns[..., layout.coefficients].copy()
        return ModelEvaluation(
            coefficients,
            _compress_projection_residuals(columns, layout),
            nodes,
            transform @ gradients,
            constraint_error_factor,
            constraint_target,
            extra_loss,
            tangent_directions,
        )

    @cached_property
    def _error_columns(self) -> ErrorColumns:
        return ErrorColumns(self.response, self.model_error.bases)


def _compute_tangent_directions(transform: FloatArray, omitted_gradients: FloatArray) -> FloatArray:
    """Return the map from δ to θ, given the `transform` that orthonormalises the gradients at the nodes.

    A projected rule omits detail of the gradients that the process cannot have, such as a narrow peak. That detail
    adds nothing to ∫ g u dμ, but it belongs in ∫ g gᵀ dμ.
    """
    if not omitted_gradients.shape[-1]:
        return transform
    omitted = transform @ omitted_gradients
    return np.linalg.solve(np.eye(transform.shape[-1]) + omitted @ omitted.mT, transform)


def _compress_projection_residuals(columns: FloatArray, layout: ResponseLayout) -> FloatArray:
    """Return each output's projection residuals in the fewest elements that preserve their inner products."""
    point_count, column_count = columns.shape[:2]
    if column_count == 1:
        squares = np.stack([sum_squares(columns[..., part]) for part in layout.projection_residuals], axis=1)
        return np.asarray(np.sqrt(squares)[..., None])
    max_size = max(part.stop - part.start for part in layout.projection_residuals)
    compressed = np.zeros(
        (point_count, len(layout.projection_residuals), column_count, min(column_count, max_size))
    )
    for k, part in enumerate(layout.projection_residuals):
        residuals = columns[..., part]
        residuals = compute_qr_factor(residuals.mT).mT if residuals.shape[-1] > column_count else residuals
        compressed[:, k, :, : residuals.shape[-1]] = residuals
    return compressed


def _concatenate_evaluations(evaluations: Sequence[ModelEvaluation]) -> ModelEvaluation:
    """Concatenate `evaluations` along the batch axis."""
    return ModelEvaluation(
        *map(np.concatenate, zip(*(vars(evaluation).values() for evaluation in evaluations), strict=True))
    )
