"""The pilot fit: an unconstrained fit of the bias, which selects the solver and estimates reality for the loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.solvers.base import BiasPredictor, BiasSolver
from orthocal.loss.measure import Measure
from orthocal.loss.quadrature import QuadratureRule
from orthocal.models.finite_differences import differentiate_along
from orthocal.posterior.density import build_posterior
from orthocal.posterior.laplace import (
    HyperparameterFit,
    Linearisation,
    fit_hyperparameters,
    linearise_posterior,
)
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.response import NodeResponse
from orthocal.posterior.search import SearchResult
from orthocal.utilities.arrays import FloatArray

# This many measured points or fewer cannot show fine detail in a bias.
MAX_COARSE_POINT_COUNT = 200


@dataclass(frozen=True)
class BiasEstimate:
    """The pilot's estimate of reality minus the model at one θ, for each output."""

    predictors: list[BiasPredictor]
    residuals: list[FloatArray]

    def evaluate_at(self, rules: Sequence[QuadratureRule]) -> FloatArray:
        """Return the estimate at the weighted nodes of each output's rule, concatenated."""
        parts = zip(rules, self.predictors, self.residuals, strict=True)
        return np.concatenate(
            [
                rule.apply_weights(predictor.compute_mean(rule.sites, residuals))
                for rule, predictor, residuals in parts
            ]
        )


@dataclass(frozen=True)
class TangentEstimate:
    """The pilot's estimate of a projected bias's tangent term at one θ. It is zero for any other bias."""

    shift: FloatArray  # −δ, in standardised coordinates
    values: FloatArray  # the model's gradient times `shift`, (outputs, measured points)


@dataclass(frozen=True)
class PosteriorModes:
    """A Laplace approximation of the posterior.

    Attributes:
        best: the linearisation at the best mode.
        fit: the hyperparameters' modes there.
        gaussians: the mean and covariance factor of each mode that may hold mass, the best first.
    """

    best: Linearisation
    fit: HyperparameterFit
    gaussians: list[tuple[FloatArray, FloatArray]]


@dataclass(frozen=True)
class Pilot(ABC):
    """The most probable hyperparameters at the least-squares θ. A subclass makes the choices that suit its solver.

    Attributes:
        solvers: one for each output, without nodes.
        linearisation: of the unconstrained posterior, at the least-squares θ.
        hyperparameters: each output's values at the modes in `fit`, in the user's units.
        is_resolved: whether the solvers resolve the bias.
    """

    problem: InferenceProblem
    solvers: Sequence[BiasSolver]
    linearisation: Linearisation
    fit: HyperparameterFit
    hyperparameters: list[Hyperparameters]
    is_resolved: bool = True

    # Whether a narrow feature can fall between the nodes of every count from `get_node_counts`.
    needs_concentrated_nodes: ClassVar[bool] = True

    @classmethod
    def from_solvers(
        cls,
        problem: InferenceProblem,
        solvers: Sequence[BiasSolver],
        search: SearchResult,
        previous_fit: HyperparameterFit | None = None,
    ) -> Self:
        """Fit the hyperparameters at the best minimum in `search`, from a grid of starts and `previous_fit`."""
        point, starts = search.minima[0], []
        for index, residuals in enumerate(problem.compute_residuals(point)):
            prior, replicates = problem.hyperpriors[index], problem.measurements.replicates[index]
            residual_sd = np.sqrt(
                (replicates.precision @ residuals**2 + replicates.sum_of_squares) / prior.measurement_count
            )
            grid = prior.build_start_points(residual_sd, _compute_min_lengthscale_ratio(solvers[index]))
            starts.append(np.vstack([previous_fit.modes[index], grid]) if previous_fit else grid)
        linearisation = linearise_posterior(build_posterior(problem, solvers, search.differencing), point)
        fit = fit_hyperparameters(linearisation, starts)
        return cls(problem, solvers, linearisation, fit, compute_physical_hyperparameters(linearisation, fit))

    @property
    def point(self) -> FloatArray:
        """The least-squares θ, in standardised coordinates."""
        return self.linearisation.point

    @property
    def noise_sd(self) -> FloatArray:
        """Each output's noise sd."""
        return np.concatenate([values.noise_sd for values in self.hyperparameters])

    @property
    def lengthscales(self) -> FloatArray:
        """The lengthscales, (outputs, inputs of the bias)."""
        return np.concatenate([values.lengthscales for values in self.hyperparameters])

    def compute_log_marginal(self) -> float:
        """Return the log marginal likelihood at the hyperparameters' mode, comparable across solvers and noise."""
        log_marginal = float(self.linearisation.compute_gaussians(self.fit.factors).log_marginal[0])
        for index, output in enumerate(self.problem.measurements.outputs):
            covariance = output.noise.build_covariance(output.noise.sort_rows(output.measured_rows))
            log_marginal += 0.5 * (
                self.solvers[index].coefficient_log_determinant - covariance.log_determinant
            )
            log_marginal += self.problem.hyperpriors[index].compute_log_density(self.fit.modes[index][None])[
                0
            ]
        return log_marginal

    def estimate_tangent(self, point: FloatArray) -> TangentEstimate:
        """Estimate the tangent term at the standardised θ `point`."""
        space, measurements = self.problem.parameter_space, self.problem.measurements
        posterior, shift = self.linearisation.posterior, np.zeros(len(point))
        if self.problem.bias.has_tangent:
            pairs = zip(posterior.outputs, self.fit.modes, strict=True)
            factors = [output.compute_factor(mode[None]) for output, mode in pairs]
            # Without constraints, the linearised model's mean is at θ − δ.
            shift = linearise_posterior(posterior, point).compute_gaussians(factors).mean[0] - point
        if not shift.any():
            return TangentEstimate(shift, np.zeros((len(measurements.outputs), len(measurements.points))))
        evaluate = self.problem.model.bind_inputs(measurements.points)
        steps = posterior.evaluator.response.finite_differences.steps
        values = differentiate_along(
            lambda points: evaluate(space.to_physical(points)), point[None], shift[None], steps, space.bounds
        )
        return TangentEstimate(shift, np.nan_to_num(values[0], posinf=0, neginf=0))

    def estimate_bias(self, point: FloatArray, tangent: TangentEstimate | None = None) -> BiasEstimate:
        """Estimate reality minus the model at the standardised θ `point`, and minus any `tangent` term."""
        residuals = self.problem.compute_residuals(point)
        if tangent:
            parts = zip(residuals, tangent.values, self.problem.measurements.replicates, strict=True)
            residuals = [total - values[replicates.point_indices] for total, values, replicates in parts]
        return BiasEstimate(
            [
                solver.build_predictor(values)
                for solver, values in zip(self.solvers, self.hyperparameters, strict=True)
            ],
            [solver.reduce_residuals(values) for solver, values in zip(self.solvers, residuals, strict=True)],
        )

    @abstractmethod
    def get_node_counts(self, measure: Measure) -> list[int]:
        """Return the node counts per cell of `measure` that the solver can afford, in increasing order."""

    def compress_rule(self, output_index: int, rule: QuadratureRule) -> QuadratureRule:
        """Return one output's `rule` for a discrete measure, in a form that the solver can afford."""
        return rule

    @abstractmethod
    def approximate_posterior(
        self, search: SearchResult, nodes: NodeResponse | None, rng: np.random.Generator
    ) -> tuple[Pilot, PosteriorModes]:
        """Return the updated pilot, and the modes of the posterior that is constrained on `nodes`."""

    def refine_solvers(self, search: SearchResult, modes: PosteriorModes) -> Pilot | None:
        """Return a pilot with finer solvers if the constrained bias at `modes` needs them, and otherwise None."""
        return None


def compute_physical_hyperparameters(
    linearisation: Linearisation, fit: HyperparameterFit
) -> list[Hyperparameters]:
    """Return each output's hyperparameters at its mode in `fit`, with any marginalised scale restored."""
    scale = linearisation.compute_gaussians(fit.factors).scale
    outputs = zip(linearisation.posterior.outputs, fit.modes, strict=True)
    unscaled = [output.hyperprior.to_hyperparameters(mode[None]) for output, mode in outputs]
    return [
        Hyperparameters(scale * values.noise_sd, scale * values.bias_sd, values.lengthscales)
        for values in unscaled
    ]


def _compute_min_lengthscale_ratio(solver: BiasSolver) -> float:
    """Return the shortest lengthscale that `solver` can resolve, as a fraction of the prior's median."""
    numeric_input_count = solver.kernel.is_categorical.count(False)
    if not (numeric_input_count and solver.support_size and len(solver.points) > MAX_COARSE_POINT_COUNT):
        return 1.0
    return float(2 / solver.support_size ** (1 / numeric_input_count))
