"""Selecting the loss's quadrature nodes: refine until θ moves by well under a tenth of its posterior sd."""

from dataclasses import dataclass

import numpy as np

from orthocal.models.finite_differences import FiniteDifferences
from orthocal.posterior.pilot.base import Pilot
from orthocal.posterior.quadrature_error import (
    ConcentratedRefinement,
    LinearisedModel,
    NodeGradient,
    QuadratureRefinement,
    ReferenceQuadrature,
    build_node_response,
    select_fine_count,
)
from orthocal.posterior.response import NodeResponse
from orthocal.utilities.arrays import FloatArray

# Refinement stops when θ's mean moves by less than this many posterior sds, and its variance by this fraction.
_MEAN_TOLERANCE = 0.05
_VARIANCE_TOLERANCE = 0.05
# A remaining shift of this many posterior sds is ignored.
NEGLIGIBLE_SHIFT = 0.1
# Below this many sites, factorisations are cheap enough for a stricter test of a Sobolev loss.
_MAX_CHEAP_SITE_COUNT = 72
# The relative error in ∫ (∇f)² dμ allowed for the initial nodes, which only locate the loss's minima.
_MAX_INITIAL_GRAM_ERROR = 0.5


@dataclass(frozen=True)
class NodeSelection:
    """The selected nodes, and the shift in θ that a much finer rule would cause."""

    nodes: NodeResponse
    errors: FloatArray  # independent errors in the standardised θ, (errors, parameters)
    node_count: int = 1  # in each cell of the measure
    shift: float = 0.0  # in the pilot's posterior sds

    @property
    def is_converged(self) -> bool:
        """Whether the shift is small enough to ignore."""
        return self.shift <= NEGLIGIBLE_SHIFT


@dataclass(frozen=True)
class InitialNodes:
    """Nodes that suffice to locate the loss's minima. They are final if the measure is discrete.

    Attributes:
        reference: the reference quadrature at the least-squares θ, if a coarse rule agrees with it.
        gradient: the gradient at that θ on the coarse rule, which is then `nodes`.
    """

    nodes: NodeResponse
    reference: ReferenceQuadrature | None = None
    gradient: NodeGradient | None = None

    def get_reference(self, linearised_model: LinearisedModel) -> ReferenceQuadrature:
        """Return `reference` if it also holds at the θ of `linearised_model`, and otherwise build one there."""
        if self.reference and self.gradient:
            gradient = linearised_model.evaluate_on_nodes(self.nodes)
            if self.reference.is_within_tolerance(self.gradient, gradient):
                return self.reference
        return ReferenceQuadrature(linearised_model)


def select_initial_nodes(pilot: Pilot, differencing: FiniteDifferences) -> InitialNodes:
    """Return nodes that resolve the model's gradient at the least-squares θ."""
    loss, measurements = pilot.problem.loss, pilot.problem.measurements
    if not loss.measure.dimension:
        rules = [pilot.compress_rule(k, rule) for k, rule in enumerate(loss.build_rules(measurements, 1))]
        return InitialNodes(build_node_response(pilot, rules))
    linearised_model = LinearisedModel(pilot, pilot.point, differencing)
    coarse = linearised_model.evaluate_gradient(loss.measure, 2 * pilot.get_node_counts(loss.measure)[0])
    reference = ReferenceQuadrature(linearised_model)
    if reference.compute_gram_error(coarse) < _MAX_INITIAL_GRAM_ERROR:
        return InitialNodes(coarse.nodes, reference, coarse)
    return InitialNodes(reference.gradient.nodes)


def select_nodes(
    pilot: Pilot, initial: InitialNodes, point: FloatArray, differencing: FiniteDifferences
) -> NodeSelection:
    """Return the fewest nodes on which θ's mean and variance have converged, linearising at `point`."""
    measure = pilot.problem.loss.measure
    if not measure.dimension:
        return NodeSelection(initial.nodes, np.empty((0, len(point))))
    linearised_model = LinearisedModel(pilot, point, differencing)
    reference = initial.get_reference(linearised_model)
    refinement = QuadratureRefinement(linearised_model, measure, reference)
    uniform = _refine_nodes(refinement)
    misses_features = refinement.misses_features(uniform.node_count)
    if not pilot.needs_concentrated_nodes or (uniform.is_converged and not misses_features):
        return uniform
    max_count = pilot.get_node_counts(reference.measure)[-1]
    fine_count = max(select_fine_count(pilot, reference.measure, max_count), reference.node_count)
    concentrated = _refine_nodes(ConcentratedRefinement(linearised_model, reference, fine_count))
    return concentrated if misses_features or concentrated.shift < uniform.shift else uniform


def _refine_nodes(refinement: QuadratureRefinement) -> NodeSelection:
    """Return the first affordable node count that meets the tolerances, or else the last."""
    pilot, measure = refinement.linearised_model.pilot, refinement.measure
    node_counts = pilot.get_node_counts(measure)
    for node_count in node_counts:
        is_last = node_count == node_counts[-1]
        if not is_last and (
            refinement.misses_features(node_count)
            or _compute_variance_error(refinement, node_count) >= _VARIANCE_TOLERANCE
        ):
            continue
        fine_count = refinement.get_fine_count(node_count)
        selection = _build_selection(
            refinement, refinement.get_gradient(node_count).nodes, node_count, node_count, fine_count
        )
        if selection.shift < _MEAN_TOLERANCE:
            break
        may_reweight = is_last or measure.dimension > 1 or not measure.is_gauss
        if may_reweight and (rules := refinement.reweight_rules(node_count, fine_count)):
            # Where the model is known at no more nodes, the change from half as many estimates the error.
            comparison_count = 2 * fine_count if 2 * fine_count <= measure.max_node_count else fine_count // 2
            return _build_selection(
                refinement, build_node_response(pilot, rules), node_count, fine_count, comparison_count
            )
    return selection


def _compute_variance_error(refinement: QuadratureRefinement, node_count: int) -> float:
    problem, covariance = refinement.linearised_model.pilot.problem, refinement.compute_covariance
    # Inferred hyperparameters need hundreds of factorisations where fixed ones need one.
    max_cheap_count = _MAX_CHEAP_SITE_COUNT * (
        1 if any(prior.dimension for prior in problem.hyperpriors) else 4
    )
    if (
        problem.loss.measure.dimension == 1
        and problem.loss.order
        and node_count * len(problem.loss.derivative_orders) < max_cheap_count
    ):
        # A rough derivative's quadrature error barely widens θ, yet inflates the constrained bias's variance.
        errors = np.diag(covariance(node_count, 2 * node_count)) / np.diag(covariance(node_count))
        return float(np.sqrt(np.abs(errors).max(initial=0)))
    return float(
        np.abs(np.diag(covariance(node_count)) / np.diag(covariance(2 * node_count)) - 1).max(initial=0)
    )


def _build_selection(
    refinement: QuadratureRefinement,
    nodes: NodeResponse,
    node_count: int,
    effective_count: int,
    comparison_count: int,
) -> NodeSelection:
    error = (
        refinement.compute_mean(effective_count) - refinement.compute_mean(comparison_count)
    ) @ refinement.transform
    return NodeSelection(
        nodes,
        error[None],
        node_count,
        refinement.compute_shift(node_count, effective_count, comparison_count),
    )
