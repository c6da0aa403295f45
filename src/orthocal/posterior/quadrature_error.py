"""The effect of a quadrature rule on θ, with the model linearised at the loss's minimum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import override

import numpy as np

from orthocal.loss.measure import Measure
from orthocal.loss.quadrature import QuadratureRule
from orthocal.models.finite_differences import FiniteDifferences, orthonormalise_gradients
from orthocal.posterior.pilot.base import BiasEstimate, Pilot, TangentEstimate
from orthocal.posterior.response import NodeResponse
from orthocal.utilities.arrays import FloatArray, sum_squares

# The reference quadrature grows, up to this many nodes, until halving it changes ∫ (∇f)² dμ by less than
# this relative error in every direction of θ.
_MAX_REFERENCE_NODE_COUNT = 2**15
_REFERENCE_TOLERANCE = 0.025
# The limit on that relative error for the selected Gauss nodes.
_MAX_GRAM_ERROR = 0.05
# The number of Sobol nodes that is taken to represent the whole measure.
_FINE_NODE_COUNT = 8192


def build_node_response(pilot: Pilot, rules: Sequence[QuadratureRule]) -> NodeResponse:
    """Return the model at the nodes of `rules`."""
    problem = pilot.problem
    return NodeResponse(problem.model, problem.parameter_space.transform, problem.measurements, rules)


class LinearisedModel:
    """The model's gradient at one θ, and the estimated bias there, on any nodes."""

    def __init__(self, pilot: Pilot, point: FloatArray, differencing: FiniteDifferences) -> None:
        self.pilot, self.point, self.differencing = pilot, point, differencing

    def evaluate_gradient(self, measure: Measure, node_count: int) -> NodeGradient:
        """Evaluate the gradient on `node_count` nodes in each cell of `measure`."""
        problem = self.pilot.problem
        rules = replace(problem.loss, measure=measure).build_rules(problem.measurements, node_count)
        return self.evaluate_on_nodes(build_node_response(self.pilot, rules))

    def evaluate_on_nodes(self, nodes: NodeResponse) -> NodeGradient:
        """Evaluate the gradient on existing `nodes`."""
        points = self.point[None]
        gradients = nodes.compute_gradients(self.differencing, points, nodes(points))[0]
        return NodeGradient(self, nodes, np.nan_to_num(gradients, posinf=0, neginf=0))

    @cached_property
    def tangent_estimate(self) -> TangentEstimate:
        """The pilot's estimate of the bias's tangent term at this θ."""
        return self.pilot.estimate_tangent(self.point)

    @cached_property
    def bias_estimate(self) -> BiasEstimate:
        """The pilot's estimate of the rest of the bias."""
        return self.pilot.estimate_bias(self.point, self.tangent_estimate)

    @cached_property
    def min_variance(self) -> float:
        """A tenth of θ's variance from the noise alone, in axes that are orthonormal under the loss.

        A smooth bias hardly moves the centre of a narrow peak, so its variance alone would require needless nodes.
        """
        problem = self.pilot.problem
        precision = [replicates.precision.sum() for replicates in problem.measurements.replicates]
        return 0.1 * float(np.min(problem.loss.output_weights * self.pilot.noise_sd**2 / precision))


@dataclass(frozen=True)
class NodeGradient:
    """The model's gradient and the estimated bias on one set of nodes."""

    source: LinearisedModel
    nodes: NodeResponse
    gradients: FloatArray

    @cached_property
    def bias(self) -> FloatArray:
        """The estimated bias at the weighted nodes."""
        tangent = self.source.tangent_estimate.shift @ self.gradients
        return np.asarray(self.source.bias_estimate.evaluate_at(self.nodes.rules) + tangent)

    @cached_property
    def transform(self) -> FloatArray:
        """The matrix that maps the gradients to an orthonormal basis of their span."""
        transform, is_rank_deficient = orthonormalise_gradients(
            self.gradients[None], self.source.differencing.relative_error
        )
        return np.asarray(transform[0, ~is_rank_deficient[0]])

    def transform_gradients(self, transform: FloatArray) -> FloatArray:
        """Return the gradients in the axes of `transform`, (axes, outputs and derivatives, nodes)."""
        rule_node_count = self.nodes.rules[0].node_count
        return (transform @ self.gradients).reshape(
            len(transform), self.gradients.shape[1] // rule_node_count, rule_node_count
        )

    def compute_projector(self, transform: FloatArray) -> FloatArray:
        """Return the matrix that maps a bias to the shift in θ that it causes, in the axes of `transform`."""
        directions = transform @ self.gradients
        return np.asarray(np.linalg.pinv(directions @ directions.T, hermitian=True) @ directions)


class ReferenceQuadrature:
    """The gradient on enough quasi-random nodes to resolve any feature that the measurements can.

    Two coarse rules can agree merely because a narrow peak or pulse falls between the nodes of both.
    """

    def __init__(self, linearised_model: LinearisedModel) -> None:
        problem = linearised_model.pilot.problem
        self.measure = measure = replace(problem.loss.measure, is_quasi_random=True)
        max_count = min(
            max(measure.get_count_per_cell(_MAX_REFERENCE_NODE_COUNT), 256), measure.max_node_count
        )
        initial_count = max(
            measure.get_count_per_cell(2 * len(problem.measurements.points)),
            4 ** min(2 + measure.dimension, 5),
        )
        self.node_count = min(initial_count, max_count)
        while True:
            self.gradient = linearised_model.evaluate_gradient(measure, self.node_count)
            if self.node_count == max_count or self._compute_halving_error() < _REFERENCE_TOLERANCE:
                break
            self.node_count = min(4 * self.node_count, max_count)

    def is_within_tolerance(self, original: NodeGradient, moved: NodeGradient) -> bool:
        """Return whether the gradients at this θ and at another, on the same nodes, agree within tolerance."""
        transform = self.gradient.transform
        if not len(transform) or len(moved.transform) != len(transform):
            return False
        # A relative change in the gradient changes ∫ (∇f)² dμ by up to twice as much.
        change = np.linalg.norm(transform @ (moved.gradients - original.gradients), 2)
        return bool(2 * change < _REFERENCE_TOLERANCE)

    def _compute_halving_error(self) -> float:
        thinning_factors = self.measure.compute_thinning_factors(self.node_count, self.node_count // 2)
        return _compute_gram_error(
            self.gradient.transform_gradients(self.gradient.transform) * np.sqrt(thinning_factors)
        )

    def compute_gram_error(self, gradient: NodeGradient) -> float:
        """Return the largest relative error of ∫ (∇f)² dμ on the nodes of `gradient`, over directions of θ."""
        return _compute_gram_error(gradient.transform_gradients(self.gradient.transform))


def _compute_gram_error(gradients: FloatArray) -> float:
    gram = np.tensordot(gradients, gradients, axes=([1, 2], [1, 2]))
    return float(np.abs(np.linalg.eigvalsh(gram) - 1).max(initial=0))


def select_fine_count(pilot: Pilot, measure: Measure, node_count: int) -> int:
    """Return a node count per cell, above `node_count`, that represents the whole `measure`."""
    if not measure.is_gauss:
        return min(max(4 * node_count, measure.get_count_per_cell(_FINE_NODE_COUNT)), measure.max_node_count)
    if measure.dimension > 1:
        return 4 * node_count
    # Match the measurements. Gauss nodes are slow to compute from a few hundred up to where rules are composite.
    measured_count = min(len(pilot.problem.measurements.points), _FINE_NODE_COUNT) // len(measure.cells)
    return max(4 * node_count, measured_count if measured_count <= 256 else max(measured_count, 2048))


class QuadratureRefinement:
    """θ's mean and covariance on each number of a measure's nodes."""

    def __init__(
        self, linearised_model: LinearisedModel, measure: Measure, reference: ReferenceQuadrature
    ) -> None:
        self.linearised_model = linearised_model
        self.measure = measure
        self.reference = reference
        self.transform = reference.gradient.transform
        self.get_gradient = cache(self._evaluate_gradient)
        self.compute_covariance = cache(self._compute_covariance)

    def get_fine_count(self, node_count: int) -> int:
        """Return the node count per cell that `node_count` is compared with."""
        return select_fine_count(self.linearised_model.pilot, self.measure, node_count)

    def misses_features(self, node_count: int) -> bool:
        """Return whether a feature of the gradient falls between `node_count` nodes.

        Only Gauss nodes are tested. Few Sobol nodes distort even a smooth gradient, which reweighting corrects.
        """
        return (
            self.measure.is_gauss
            and self.reference.compute_gram_error(self.get_gradient(node_count)) > _MAX_GRAM_ERROR
        )

    def _evaluate_gradient(self, node_count: int) -> NodeGradient:
        return self.linearised_model.evaluate_gradient(self.measure, node_count)

    def compute_mean(self, node_count: int) -> FloatArray:
        """Return the offset of θ's mean from the linearisation point, on `node_count` nodes."""
        return np.asarray(
            self.get_gradient(node_count).compute_projector(self.transform)
            @ self.get_gradient(node_count).bias
        )

    def _compute_covariance(self, node_count: int, other_count: int | None = None) -> FloatArray:
        """Return the covariance of θ on `node_count` nodes, or of its difference from θ on `other_count`."""
        predictors = self.linearised_model.bias_estimate.predictors
        gradients = [self.get_gradient(node_count)]
        sites = gradients[0].nodes.rules[0].sites
        if other_count:
            gradients.append(self.get_gradient(other_count))
            sites = sites + gradients[1].nodes.rules[0].sites
        projectors = [
            np.split(gradient.compute_projector(self.transform), len(predictors), axis=1)
            for gradient in gradients
        ]
        total = np.eye(len(self.transform)) * (0 if other_count else self.linearised_model.min_variance)
        for k, predictor in enumerate(predictors):
            parts = zip((1, -1), gradients, projectors, strict=False)
            functional = np.hstack(
                [
                    sign * gradient.nodes.rules[k].apply_weights_transposed(blocks[k])
                    for sign, gradient, blocks in parts
                ]
            )
            total += predictor.compute_covariance(sites, functional)
        return total

    def compute_shift(self, node_count: int, coarse_count: int, fine_count: int) -> float:
        """Return the Mahalanobis distance between θ on two node counts, under the covariance on `node_count`."""
        difference = self.compute_mean(coarse_count) - self.compute_mean(fine_count)
        return float(
            np.sqrt(
                abs(
                    difference
                    @ np.linalg.pinv(self.compute_covariance(node_count), hermitian=True)
                    @ difference
                )
            )
        )

    def reweight_rules(self, node_count: int, fine_count: int) -> list[QuadratureRule] | None:
        """Reweight `node_count` nodes to reproduce the integrals that determine θ on `fine_count`, or return None.

        Several inputs need thousands of unweighted nodes, and the cost of a draw is quadratic in their number.
        """
        rules = self.get_gradient(node_count).nodes.rules
        rule_node_count = rules[0].node_count
        weights = (
            rules[0].weight_factor[:rule_node_count] ** 2
            / (rules[0].weight_factor[:rule_node_count] ** 2).sum()
        )
        with_curvature = len(self.transform) * (len(self.transform) + 3) <= rule_node_count / 2
        coarse, reference = (
            self._compute_integrands(rule_size, with_curvature=with_curvature)
            for rule_size in (node_count, fine_count)
        )
        features = (
            coarse.reshape(len(coarse), -1, rule_node_count).sum(axis=1) / weights
            - reference.sum(axis=1)[:, None]
        )
        tilt = _solve_exponential_tilt(features, weights)
        if tilt is None:
            return None
        return [
            replace(
                rule, weight_factor=rule.weight_factor * np.resize(np.sqrt(tilt), len(rule.weight_factor))
            )
            for rule in rules
        ]

    def _compute_integrands(self, node_count: int, *, with_curvature: bool) -> FloatArray:
        gradient = self.get_gradient(node_count)
        directions = self.transform @ gradient.gradients
        rows, columns = np.triu_indices(len(directions) if with_curvature else 0)
        return np.vstack([directions * gradient.bias, directions[rows] * directions[columns]])


class ConcentratedRefinement(QuadratureRefinement):
    """Thins `fine_count` quasi-random nodes, retaining the most where the gradient's leverage is highest."""

    def __init__(
        self, linearised_model: LinearisedModel, reference: ReferenceQuadrature, fine_count: int
    ) -> None:
        super().__init__(linearised_model, reference.measure, reference)
        self._fine_count = fine_count

    @override
    def get_fine_count(self, node_count: int) -> int:
        return self._fine_count

    def _evaluate_gradient(self, node_count: int) -> NodeGradient:
        # A reference from a nearby θ suffices to compare Gram matrices, but holds the bias at that other θ.
        if (
            node_count == self.reference.node_count >= self._fine_count
            and self.reference.gradient.source is self.linearised_model
        ):
            return self.reference.gradient
        if node_count >= self._fine_count:
            return super()._evaluate_gradient(node_count)
        nodes, weights, density = self._candidates
        weights = weights * self.measure.compute_thinning_factors(self._fine_count, node_count * density)
        retained = nodes[weights > 0], weights[weights > 0] / weights.sum()
        return self.linearised_model.evaluate_gradient(
            Measure(self.measure.description, explicit_nodes=retained), node_count
        )

    @cached_property
    def _candidates(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The `fine_count` nodes, their weights, and the target relative density at each."""
        nodes, weights = self.measure.compute_nodes(self._fine_count)
        leverage = (
            sum_squares(self.get_gradient(self._fine_count).transform_gradients(self.transform).T).sum(axis=1)
            / weights
        )
        # Powers of two, since Sobol sequences are balanced at those lengths.
        return nodes, weights, 2 ** np.round(np.log2((1 + leverage / max(len(self.transform), 1)) / 2))


def _solve_exponential_tilt(features: FloatArray, weights: FloatArray) -> FloatArray | None:
    """Return moderate positive factors on `weights` that make each feature's mean zero, by Newton's method."""
    scales = np.sqrt(features**2 @ weights)
    features = features[scales > 0] / scales[scales > 0, None]
    tilt = np.ones(len(weights))
    for _ in range(30):
        mean = features @ (weights * tilt)
        if np.abs(mean).max(initial=0) < 1e-9:
            return tilt
        centred = features - mean[:, None]
        step = np.linalg.lstsq((centred * weights * tilt) @ centred.T, mean, rcond=1e-12)[0] @ features
        tilt *= np.exp(-step / max(1, np.abs(step).max()))
        tilt /= weights @ tilt
        if not 0.02 < tilt.min() <= tilt.max() < 10:
            break
    return None
