"""The joint posterior of θ and the hyperparameters, for one choice of solvers and quadrature nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from orthocal.bias.factorisation import CovarianceFactor
from orthocal.bias.hyperpriors import HyperPrior
from orthocal.bias.likelihood import LatentDraw, Likelihood, ModelEvaluation, whiten_residuals
from orthocal.bias.solvers.base import BiasSolver, WeightedNodes
from orthocal.loss.global_minimum import GlobalMinimumCheck
from orthocal.models.finite_differences import FiniteDifferences
from orthocal.parameters.space import ParameterSpace
from orthocal.posterior.evaluator import Evaluator
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.response import NodeResponse, Response
from orthocal.utilities.arrays import BoolArray, FloatArray


@dataclass(frozen=True)
class OutputPosterior:
    """One output's hyperparameters, and the factorisations that follow from them."""

    hyperprior: HyperPrior
    solver: BiasSolver

    def compute_factor(self, coordinates: FloatArray) -> CovarianceFactor:
        """Return the covariance factorisation for each row of hyperparameter `coordinates`."""
        return self.solver.factorise_covariance(
            self.hyperprior.to_hyperparameters(coordinates), self.hyperprior.measurement_count
        )

    @property
    def factor_size(self) -> int:
        """The approximate number of array elements in one factorisation."""
        return self.solver.matrix_size**2


@dataclass(frozen=True)
class Posterior:
    """The prior, the model's evaluator and the likelihood, which together define the sampled density."""

    parameter_space: ParameterSpace
    evaluator: Evaluator
    outputs: tuple[OutputPosterior, ...]
    likelihood: Likelihood
    minimum_check: GlobalMinimumCheck | None = None

    @property
    def evaluation_size(self) -> int:
        """The approximate number of array elements in the evaluation of one θ."""
        coefficient_count = sum(len(output.solver.basis.inducing_indices) for output in self.outputs)
        node_count = sum(output.solver.node_count for output in self.outputs)
        column_count = (1 if self.evaluator.model_error.is_zero else 30) + self.evaluator.tangent_count
        return 1 + coefficient_count * column_count + node_count * (1 + len(self.parameter_space.names))

    def evaluate_parameters(self, points: FloatArray) -> tuple[ModelEvaluation, FloatArray]:
        """Return the evaluation and the log prior of each point. The model is not called where the prior is zero."""
        log_prior = self.parameter_space.compute_log_prior(points)
        is_in_support = np.isfinite(log_prior)
        evaluated_indices = np.flatnonzero(is_in_support)
        evaluation, is_finite = self.evaluator.evaluate_points(
            points[evaluated_indices] if evaluated_indices.size else np.zeros_like(points[:1])
        )
        log_prior[evaluated_indices[~is_finite[: evaluated_indices.size]]] = -np.inf
        if evaluated_indices.size < len(points):
            row_indices = np.maximum(np.cumsum(is_in_support) - 1, 0)
            evaluation = evaluation.map_arrays(lambda array: array[row_indices])
        return evaluation, log_prior

    def compute_log_likelihood(
        self, factors: Sequence[CovarianceFactor], evaluation: ModelEvaluation
    ) -> FloatArray:
        """Return the log likelihood, (hyperparameter values, θs), without the global-minimum restriction."""
        return self.likelihood.marginalise_latents(whiten_residuals(factors, evaluation)).log_density

    def evaluate_and_sample_latents(
        self, factors: Sequence[CovarianceFactor], evaluation: ModelEvaluation, rng: np.random.Generator
    ) -> tuple[FloatArray, LatentDraw, BoolArray]:
        """Return the log likelihood, a draw of the latents, and whether θ is the global minimum under that draw."""
        whitened = whiten_residuals(factors, evaluation)
        marginal = self.likelihood.marginalise_latents(whitened)
        latent = self.likelihood.sample_latents(factors, evaluation, whitened, marginal, rng)
        is_allowed = np.isfinite(marginal.log_density)
        if self.minimum_check:
            is_allowed = is_allowed & self.minimum_check.is_global_minimum(evaluation, latent.node_bias)
        return marginal.log_density, latent, is_allowed


def build_posterior(
    problem: InferenceProblem,
    solvers: Sequence[BiasSolver],
    differencing: FiniteDifferences,
    nodes: NodeResponse | None = None,
    estimate_reality: Callable[[], FloatArray] | None = None,
) -> Posterior:
    """Build the posterior of `problem` on these solvers.

    Args:
        problem: the calibration.
        solvers: one for each output, without nodes.
        differencing: the finite-difference steps in θ.
        nodes: the quadrature on which the bias is constrained; None for an unconstrained bias.
        estimate_reality: returns a pilot estimate at the weighted nodes, for a model whose error needs it.
    """
    model, transform = problem.model, problem.parameter_space.transform
    bases = [solver.basis for solver in solvers]
    response = Response(
        model,
        transform,
        problem.measurements,
        bases=bases,
        nodes=nodes,
        differencing=differencing,
        has_tangent=problem.bias.has_tangent and nodes is not None,
    )
    if nodes:
        solvers = [
            solver.bind_nodes(WeightedNodes(rule.sites, rule.weight_factor, rule.basis))
            for solver, rule in zip(solvers, nodes.rules, strict=True)
        ]
    model_error = model.build_error_model(nodes.rules if nodes else (), estimate_reality)
    evaluator = Evaluator(response, transform, model.failures, model_error)
    outputs = tuple(map(OutputPosterior, problem.hyperpriors, solvers, strict=True))
    return Posterior(problem.parameter_space, evaluator, outputs, problem.likelihood)
