"""The model's residuals and its values at the nodes, as one vector for each θ in standardised coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from orthocal.bias.basis import Basis
from orthocal.data.measurements import Measurements
from orthocal.loss.quadrature import QuadratureRule
from orthocal.models.base import Model
from orthocal.models.finite_differences import FiniteDifferences
from orthocal.parameters.transform import ParameterTransform
from orthocal.utilities.arrays import FloatArray, split_into_batches

# A response with a larger sum of squares could overflow in the likelihood, and counts as a failure of the model.
MAX_SUM_OF_SQUARES = 1e280


@dataclass(frozen=True)
class ResponseLayout:
    """The slices of a response.

    Attributes:
        coefficients: of the residuals in the solvers' bases.
        projection_residuals: each output's residuals outside its basis.
        nodes: the model at the weighted nodes.
        loss_residual: the weighted model outside the bases of projected rules. Only a tangent term needs it.
    """

    coefficients: slice
    projection_residuals: tuple[slice, ...]
    nodes: slice
    loss_residual: slice

    @classmethod
    def from_sizes(
        cls,
        coefficient_count: int,
        residual_sizes: Sequence[int],
        node_count: int,
        loss_residual_size: int = 0,
    ) -> ResponseLayout:
        """Return the layout of consecutive parts with these sizes."""
        ends = np.cumsum([coefficient_count, *residual_sizes]).tolist()
        return cls(
            slice(0, coefficient_count),
            tuple(map(slice, ends, ends[1:], strict=False)),
            slice(ends[-1], ends[-1] + node_count),
            slice(ends[-1] + node_count, ends[-1] + node_count + loss_residual_size),
        )


class ResponseSource(Protocol):
    """The model or a surrogate, evaluated at `points` of shape (batch, parameters)."""

    layout: ResponseLayout
    gradient_error: FloatArray  # of the gradients, relative to their size
    has_jacobian: bool  # whether `compute_gradients` ignores `node_values`
    memory_size: int  # the number of array elements for one θ

    def compute_values(self, points: FloatArray) -> FloatArray:
        """Return the responses, (batch, layout)."""

    def linearise_at(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the responses, (batch, layout), and their Jacobians, (batch, parameters, layout)."""

    def evaluate_nodes(self, points: FloatArray) -> FloatArray:
        """Return only the values at the weighted nodes, (batch, nodes)."""

    def compute_gradients(self, points: FloatArray, node_values: FloatArray) -> FloatArray:
        """Return the gradients of `node_values`, (batch, parameters, nodes)."""


class NodeResponse:
    """The model at the weighted nodes of a loss."""

    def __init__(
        self,
        model: Model,
        transform: ParameterTransform,
        measurements: Measurements,
        rules: Sequence[QuadratureRule],
    ):
        self.rules = tuple(rules)
        self._transform = transform
        self.is_measured = rules[0].measured_indices is not None
        self.is_projected = any(rule.basis is not None for rule in rules)
        self.points = measurements.points if self.is_measured else rules[0].points
        self._model = model.bind_inputs(self.points)
        self._jacobian = model.bind_jacobian(self.points)

    @property
    def has_jacobian(self) -> bool:
        """Whether the gradients are analytic."""
        return self._jacobian is not None

    def apply_rules(self, values: FloatArray) -> FloatArray:
        """Map the model's `values`, (batch, outputs, points), to the weighted nodes of all outputs, concatenated."""
        with np.errstate(invalid="ignore", over="ignore"):
            return np.concatenate(
                [rule.apply_rule(output_values) for rule, output_values in self._pair_with_rules(values)],
                axis=-1,
            )

    def compute_loss_residuals(self, values: FloatArray) -> list[FloatArray]:
        """Return the part of `values`, (batch, outputs, points), that each rule on inducing points omits."""
        with np.errstate(invalid="ignore", over="ignore"):
            return [
                rule.compute_projection_residual(output_values)
                for rule, output_values in self._pair_with_rules(values)
                if rule.basis is not None and not rule.basis.spans_gradients
            ]

    def _pair_with_rules(self, values: FloatArray) -> list[tuple[QuadratureRule, FloatArray]]:
        return [
            (
                rule,
                values[:, k]
                if rule.measured_indices is None
                else values[:, k].take(rule.measured_indices, axis=-1),
            )
            for k, rule in enumerate(self.rules)
        ]

    def __call__(self, points: FloatArray) -> FloatArray:
        """Return the model at the weighted nodes, (batch, nodes)."""
        parts = split_into_batches(len(points), len(self.points), limit=4_000_000)
        return np.concatenate(
            [self.apply_rules(self._model(self._transform.to_physical(points[part]))) for part in parts]
        )

    def compute_residual_loss(self, points: FloatArray) -> FloatArray:
        """Return the part of the loss between each point's model and the first's that is outside the rules' bases."""
        if not self.is_projected:
            return np.zeros(len(points))
        theta = self._transform.to_physical(points)
        first = self._model(theta[:1])
        differences = (
            self._model(theta[part]) - first
            for part in split_into_batches(len(theta), len(self.points), 4_000_000)
        )
        return np.concatenate(
            [
                np.sum(
                    [
                        rule.compute_residual_loss(output_values)
                        for rule, output_values in self._pair_with_rules(part)
                    ],
                    axis=0,
                )
                for part in differences
            ]
        )

    def compute_gradients(
        self, differencing: FiniteDifferences, points: FloatArray, values: FloatArray
    ) -> FloatArray:
        """Return the gradients of `values` in standardised coordinates, (batch, parameters, nodes)."""
        if self._jacobian is not None:
            theta = self._transform.to_physical(points)
            return np.asarray(
                self._apply_rules_to_gradients(self._jacobian(theta))
                * self._transform.compute_derivative(theta)[..., None]
            )
        if not self.is_projected:
            return differencing.compute_gradients(self, points, values)
        # Difference before projecting: the projection's rounding error would give an inert parameter a constraint.
        parts = [
            points[part]
            for part in split_into_batches(len(points), points.shape[1] * len(self.points), 4_000_000)
        ]
        return np.concatenate(
            [
                self._apply_rules_to_gradients(
                    differencing.compute_gradients(self._evaluate_model, batch, self._evaluate_model(batch))
                )
                for batch in parts
            ]
        )

    def _evaluate_model(self, points: FloatArray) -> FloatArray:
        return self._model(self._transform.to_physical(points)).reshape(len(points), -1)

    def _apply_rules_to_gradients(self, gradients: FloatArray) -> FloatArray:
        by_output = gradients.reshape(-1, len(self.rules), len(self.points))
        return self.apply_rules(by_output).reshape(*gradients.shape[:2], -1)


class Response:
    """The model itself, at the measurements and, if there are any, the nodes.

    `has_tangent` is whether the bias has a tangent term, which needs the whole Jacobian at every θ.
    """

    def __init__(
        self,
        model: Model,
        transform: ParameterTransform,
        measurements: Measurements,
        *,
        bases: Sequence[Basis],
        nodes: NodeResponse | None,
        differencing: FiniteDifferences,
        has_tangent: bool = False,
    ) -> None:
        self._transform, self._replicates, self._bases = transform, measurements.replicates, bases
        self.nodes, self.has_tangent = nodes, has_tangent
        self.finite_differences = differencing
        self.gradient_error = differencing.relative_error
        self.has_jacobian = nodes is None or nodes.has_jacobian
        has_separate_nodes = nodes is not None and not nodes.is_measured
        points = (
            np.vstack([measurements.points, nodes.points])
            if nodes and has_separate_nodes
            else measurements.points
        )
        self._first_node = len(measurements.points) if has_separate_nodes else 0
        self._model = model.bind_inputs(points)
        self._jacobian = model.bind_jacobian(points) if has_tangent else None
        loss_residuals = self._compute_loss_residuals(np.zeros((1, len(bases), len(points))))
        self.layout = ResponseLayout.from_sizes(
            sum(len(basis.inducing_indices) for basis in bases),
            [
                1 if basis.interpolation_weights is None else 1 + len(basis.interpolation_weights)
                for basis in bases
            ],
            sum(len(rule.weight_factor) for rule in nodes.rules) if nodes else 0,
            sum(part.shape[1] for part in loss_residuals),
        )
        self.memory_size = self.layout.loss_residual.stop + self.layout.nodes.stop - self.layout.nodes.start

    def compute_values(self, points: FloatArray) -> FloatArray:
        """Return the responses, (batch, layout)."""
        return self._reduce_values(self._model(self._transform.to_physical(points)))

    def linearise_at(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the responses, (batch, layout), and their Jacobians, (batch, parameters, layout).

        The model is differenced before the reduction to the basis, whose rounding error would otherwise give an
        inert parameter a nonzero gradient, and so a constraint.
        """

        def evaluate_model(batch: FloatArray) -> FloatArray:
            return self._model(self._transform.to_physical(batch)).reshape(len(batch), -1)

        if self._jacobian is None:
            values = evaluate_model(points)
            gradients = self.finite_differences.compute_gradients(evaluate_model, points, values)
        else:  # the gradients come first, since an emulator's make the values cheap
            theta = self._transform.to_physical(points)
            gradients = self._jacobian(theta) * self._transform.compute_derivative(theta)[..., None, None]
            values = evaluate_model(points)
        shape = (-1, len(self._replicates), values.shape[1] // len(self._replicates))
        jacobian = self._reduce_values(gradients.reshape(shape), is_derivative=True)
        return self._reduce_values(values.reshape(shape)), jacobian.reshape(*points.shape, -1)

    def _reduce_values(self, values: FloatArray, *, is_derivative: bool = False) -> FloatArray:
        """Map the model's `values`, (batch, outputs, points), to responses. A derivative has no constant terms."""
        with np.errstate(invalid="ignore", over="ignore"):
            residuals = [
                (0.0 if is_derivative else replicates.mean)
                - values[:, k].take(replicates.point_indices, axis=-1)
                for k, replicates in enumerate(self._replicates)
            ]
            parts = self.reduce_columns(residuals, include_pure_error=not is_derivative)
        if self.nodes:
            parts.append(self.nodes.apply_rules(values[..., self._first_node :]))
        return np.concatenate(parts + self._compute_loss_residuals(values), axis=-1)

    def _compute_loss_residuals(self, values: FloatArray) -> list[FloatArray]:
        if self.nodes is None or not self.has_tangent:
            return []
        return self.nodes.compute_loss_residuals(values[..., self._first_node :])

    def evaluate_nodes(self, points: FloatArray) -> FloatArray:
        """Return the values at the weighted nodes, (batch, nodes), without evaluating the measured inputs."""
        return self.nodes(points) if self.nodes else np.empty((len(points), 0))

    def reduce_columns(self, columns: Sequence[FloatArray], *, include_pure_error: bool) -> list[FloatArray]:
        """Map each output's `columns`, (..., distinct inputs), to the parts of the layout before the nodes.

        `include_pure_error` adds the replicates' variation about their means to the projection residuals.
        """
        coefficients = [
            basis.project_values(values) for basis, values in zip(self._bases, columns, strict=True)
        ]
        projection_residuals = []
        for basis, values, output_coefficients, replicates in zip(
            self._bases, columns, coefficients, self._replicates, strict=True
        ):
            pure_error = np.sqrt(replicates.sum_of_squares) if include_pure_error else 0.0
            pure_error_column = np.full((*values.shape[:-1], 1), pure_error)
            projection_residuals += [
                pure_error_column,
                basis.compute_projection_residual(values, output_coefficients),
            ]
        return coefficients + projection_residuals

    def compute_gradients(self, points: FloatArray, node_values: FloatArray) -> FloatArray:
        """Return the gradients of `node_values`, (batch, parameters, nodes)."""
        if self.nodes is None:
            return np.empty((len(points), 0, 0))
        return self.nodes.compute_gradients(self.finite_differences, points, node_values)
