"""The interface between inference and the linear algebra of one output's bias."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol, Self

from orthocal.bias.basis import Basis
from orthocal.bias.draws import BiasDraws
from orthocal.bias.factorisation import CovarianceFactor, Hyperparameters
from orthocal.bias.kernels import Kernel, Sites
from orthocal.utilities.arrays import FloatArray


@dataclass(frozen=True)
class WeightedNodes:
    """The quadrature nodes at which the constraints evaluate the bias.

    Attributes:
        sites: the nodes.
        weight_factor: the square roots of the quadrature weights, or a matrix factor if the rule is projected.
        basis: maps values at the nodes to fewer coefficients, if the rule is projected.
    """

    sites: Sites
    weight_factor: FloatArray
    basis: Basis | None = None


class BiasPredictor(Protocol):
    """The unconstrained bias conditional on residuals, for one value of the hyperparameters."""

    def compute_mean(self, sites: Sites, residuals: FloatArray, /) -> FloatArray:
        """Return the conditional mean at `sites`, given residuals from `BiasSolver.reduce_residuals`."""

    def compute_covariance(self, sites: Sites, functionals: FloatArray, /) -> FloatArray:
        """Return the conditional covariance of linear `functionals` (count, sites) of the bias."""


class BiasSolver(ABC):
    """Factorises the joint covariance of one output's residuals and its bias at the nodes.

    Attributes:
        points: the output's distinct measured inputs.
        basis: compresses residuals at the measured points to the input of `CovarianceFactor.whitener`.
        nodes: where the constraints evaluate the bias; None if it is unconstrained.
    """

    def __init__(
        self, kernel: Kernel, points: FloatArray, basis: Basis, nodes: WeightedNodes | None = None
    ) -> None:
        self.kernel = kernel
        self.points = points
        self.basis = basis
        self.nodes = nodes

    @property
    def node_count(self) -> int:
        """The number of weighted values at the nodes."""
        return len(self.nodes.weight_factor) if self.nodes else 0

    @property
    @abstractmethod
    def matrix_size(self) -> int:
        """The row count of the matrix that each factorisation holds."""

    @property
    @abstractmethod
    def support_size(self) -> int:
        """The number of points that represent the bias, which limits the lengthscales that it can resolve."""

    @property
    @abstractmethod
    def coefficient_log_determinant(self) -> float:
        """The log determinant of the pseudo-measurements' noise covariance, a constant that the factors include."""

    @abstractmethod
    def bind_nodes(self, nodes: WeightedNodes) -> Self:
        """Return a solver whose factors also cover the bias at `nodes`."""

    @abstractmethod
    def factorise_covariance(
        self, hyperparameters: Hyperparameters, measurement_count: int
    ) -> CovarianceFactor:
        """Return a factor for each value in the batch of `hyperparameters`."""

    @abstractmethod
    def build_predictor(self, hyperparameters: Hyperparameters) -> BiasPredictor:
        """Return the predictor for one value of the `hyperparameters`. The solver must have no nodes."""

    @abstractmethod
    def reduce_residuals(self, residuals: FloatArray) -> FloatArray:
        """Convert `residuals` at the measured points to the form that the predictor takes."""

    @abstractmethod
    def smooth_residuals(self, hyperparameters: Hyperparameters, residuals: FloatArray) -> FloatArray:
        """Return the conditional mean of the bias at the measured points. The solver must have no nodes."""

    def export_draws(
        self,
        hyperparameters: Hyperparameters,
        residuals: FloatArray,
        node_values: FloatArray,
        constraints: FloatArray,
    ) -> BiasDraws:
        """Return posterior draws with the solver state that `restore_bias` needs.

        Args:
            hyperparameters: the values in each draw.
            residuals: (draws, coefficients) the residuals in `basis`.
            node_values: (draws, nodes) the unweighted bias at the nodes.
            constraints: (draws, constraints, nodes) the constraints as functionals of `node_values`.
        """
        return BiasDraws(
            inducing_indices=self.basis.inducing_indices,
            inducing_noise_covariance=self.basis.noise_covariance,
            inducing_lengthscales=self.basis.lengthscales,
            nodes=self.nodes.sites if self.nodes else Sites.from_points(self.points[:0]),
            noise_sd=hyperparameters.noise_sd,
            bias_sd=hyperparameters.bias_sd,
            lengthscales=hyperparameters.lengthscales,
            residuals=residuals,
            node_values=node_values,
            constraints=constraints,
        )
