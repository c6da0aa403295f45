"""The pilot fit for the inducing-point solver. Every fit starts here, and may change to the state-space solver."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.solvers.inducing_points import InducingPointSolver
from orthocal.data.measurements import Measurements
from orthocal.loss.measure import Measure
from orthocal.loss.quadrature import QuadratureRule
from orthocal.posterior.density import build_posterior
from orthocal.posterior.laplace import HyperparameterFit
from orthocal.posterior.modes import find_modes
from orthocal.posterior.pilot.base import (
    MAX_COARSE_POINT_COUNT,
    Pilot,
    PosteriorModes,
    compute_physical_hyperparameters,
)
from orthocal.posterior.pilot.basis_selection import BasisChoice, compress_rule, refine_basis, select_basis
from orthocal.posterior.pilot.node_counts import get_dense_node_counts
from orthocal.posterior.pilot.state_space import fit_state_space_pilot, supports_state_space
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.response import NodeResponse
from orthocal.posterior.search import SearchResult
from orthocal.utilities.arrays import FloatArray

# Each refinement can double the inducing points, so this many span the range from the first count to the limit.
_MAX_REFINEMENTS = 6
# With this fraction of the model's gradient outside the basis, the constraint acts on a bias that it cannot represent.
_MAX_UNRESOLVED_GRADIENT_FRACTION = 0.1


@dataclass(frozen=True)
class InducingPointPilot(Pilot):
    """Represents each output's bias on inducing points."""

    @override
    def get_node_counts(self, measure: Measure) -> list[int]:
        has_many_points = max(len(solver.points) for solver in self.solvers) > MAX_COARSE_POINT_COUNT
        inducing_point_count = max(solver.support_size for solver in self.solvers) if has_many_points else 0
        return get_dense_node_counts(self.problem.loss, measure, len(self.point), inducing_point_count)

    @override
    def compress_rule(self, output_index: int, rule: QuadratureRule) -> QuadratureRule:
        return compress_rule(rule, self.solvers[output_index], self.hyperparameters[output_index])

    @override
    def approximate_posterior(
        self, search: SearchResult, nodes: NodeResponse | None, rng: np.random.Generator
    ) -> tuple[Pilot, PosteriorModes]:
        if nodes is None:
            return self, find_modes(self.linearisation.posterior, self, search)
        point = search.minima[0]

        def estimate_reality() -> FloatArray:
            return np.asarray(nodes(point[None])[0] + self.estimate_bias(point).evaluate_at(nodes.rules))

        posterior = build_posterior(self.problem, self.solvers, search.differencing, nodes, estimate_reality)
        return self, find_modes(posterior, self, search)

    @override
    def refine_solvers(self, search: SearchResult, modes: PosteriorModes) -> Pilot | None:
        """The constrained bias includes a multiple of the model's gradient, so it can be rougher than the pilot's."""
        estimates = compute_physical_hyperparameters(modes.best, modes.fit)
        choices = [
            select_basis(self.problem, index, estimate, solver.basis)
            if solver.basis.lengthscales.size and (estimate.lengthscales[0] < solver.basis.lengthscales).any()
            else BasisChoice(solver.basis, is_sufficient=True)
            for index, (estimate, solver) in enumerate(zip(estimates, self.solvers, strict=True))
        ]
        is_rougher = any(
            (constrained.lengthscales < 0.7 * unconstrained.lengthscales).any()
            or constrained.bias_sd[0] > 2 * unconstrained.bias_sd[0]
            for constrained, unconstrained in zip(estimates, self.hyperparameters, strict=True)
        )
        if (
            is_rougher
            and supports_state_space(self.problem)
            and modes.best.compute_unresolved_gradient_fraction() > _MAX_UNRESOLVED_GRADIENT_FRACTION
        ):
            return fit_state_space_pilot(self.problem, search, estimates, self.fit)
        return self.refit_on_bases(choices, search, estimates)

    def refit_on_bases(
        self, choices: Sequence[BasisChoice], search: SearchResult, estimates: Sequence[Hyperparameters]
    ) -> Pilot | None:
        """Refit on the bases in `choices`, or with the state-space solver if any is insufficient and it applies.

        Returns None if `choices` are the current bases. `estimates` are the hyperparameters behind `choices`.
        """
        if not all(choice.is_sufficient for choice in choices) and supports_state_space(self.problem):
            return fit_state_space_pilot(self.problem, search, estimates, self.fit)
        if all(choice.basis is solver.basis for choice, solver in zip(choices, self.solvers, strict=True)):
            return None
        return _fit_on_bases(self.problem, choices, search, self.fit)


def run_pilot(
    problem: InferenceProblem, search: SearchResult, estimates: Sequence[Hyperparameters] = ()
) -> Pilot:
    """Fit the hyperparameters at the best minimum in `search`, with solvers that resolve the implied bias.

    The first solvers are selected for the `estimates`, or else for the prior's medians.
    """
    pilot = _fit_until_resolved(
        problem, search, estimates or [prior.get_median() for prior in problem.hyperpriors]
    )
    if not any(output.noise.depends_on_signal for output in problem.measurements.outputs):
        return pilot
    problem = replace(problem, measurements=_refit_noise(pilot))
    return _fit_until_resolved(problem, search, pilot.hyperparameters)


def _fit_until_resolved(
    problem: InferenceProblem, search: SearchResult, estimates: Sequence[Hyperparameters]
) -> Pilot:
    choices = [select_basis(problem, index, estimate) for index, estimate in enumerate(estimates)]
    pilot = _fit_on_bases(problem, choices, search)
    for _ in range(_MAX_REFINEMENTS):
        choices = [refine_basis(pilot, index) for index in range(len(estimates))]
        refined = pilot.refit_on_bases(choices, search, pilot.hyperparameters)
        if refined is None:
            break
        if not isinstance(refined, InducingPointPilot):
            return refined
        pilot = refined
    return replace(pilot, is_resolved=all(choice.is_sufficient for choice in choices))


def _fit_on_bases(
    problem: InferenceProblem,
    choices: Sequence[BasisChoice],
    search: SearchResult,
    previous_fit: HyperparameterFit | None = None,
) -> InducingPointPilot:
    solvers = [
        InducingPointSolver(problem.kernel, points, choice.basis)
        for points, choice in zip(problem.measurements.points_by_output, choices, strict=True)
    ]
    pilot = InducingPointPilot.from_solvers(problem, solvers, search, previous_fit)
    return replace(pilot, is_resolved=all(choice.is_sufficient for choice in choices))


def _refit_noise(pilot: Pilot) -> Measurements:
    """Make the noise follow the fitted signal. Weights from the noisy measurements would bias the fit low."""
    measurements, outputs = pilot.problem.measurements, []
    for index, residuals in enumerate(pilot.problem.compute_residuals(pilot.point)):
        output, replicates = measurements.outputs[index], measurements.replicates[index]
        if output.noise.depends_on_signal:
            signal = np.zeros(len(measurements.points))
            bias = pilot.solvers[index].smooth_residuals(pilot.hyperparameters[index], residuals)
            signal[replicates.point_indices] = replicates.mean - residuals + bias
            output = replace(
                output,
                noise=output.noise.refit_to_signal(output.values, signal[measurements.row_point_indices]),
            )
        outputs.append(output)
    return replace(measurements, outputs=tuple(outputs))
