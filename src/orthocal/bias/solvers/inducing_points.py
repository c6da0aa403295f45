"""The inducing-point solver. With every measured point it is the dense solver, and with none it has no bias."""

from functools import cached_property
from typing import Self, override

import numpy as np

from orthocal.bias.factorisation import CovarianceFactor, Hyperparameters, JointCovariance, Kriging
from orthocal.bias.solvers.base import BiasSolver, WeightedNodes
from orthocal.utilities.arrays import FloatArray


class InducingPointSolver(BiasSolver):
    """Represents the bias by its values at the inducing points of `basis`, a subset of the measured `points`."""

    @cached_property
    def _covariance(self) -> JointCovariance:
        sites = self.nodes.sites if self.nodes else None
        return JointCovariance(
            self.kernel, self.points[self.basis.inducing_indices], self.basis.noise_covariance, sites
        )

    @property
    @override
    def matrix_size(self) -> int:
        return self._covariance.size

    @property
    @override
    def support_size(self) -> int:
        return len(self.basis.inducing_indices)

    @property
    @override
    def coefficient_log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.basis.noise_covariance)[1])

    @override
    def bind_nodes(self, nodes: WeightedNodes) -> Self:
        return type(self)(self.kernel, self.points, self.basis, nodes)

    @override
    def factorise_covariance(
        self, hyperparameters: Hyperparameters, measurement_count: int
    ) -> CovarianceFactor:
        weight_factor = self.nodes.weight_factor if self.nodes else np.empty(0)
        return self._covariance.compute_factor(hyperparameters, measurement_count, weight_factor)

    @override
    def build_predictor(self, hyperparameters: Hyperparameters) -> Kriging:
        return Kriging(self._covariance, hyperparameters)

    @override
    def reduce_residuals(self, residuals: FloatArray) -> FloatArray:
        return self.basis.project_values(residuals)

    @override
    def smooth_residuals(self, hyperparameters: Hyperparameters, residuals: FloatArray) -> FloatArray:
        predictor = self.build_predictor(hyperparameters)
        return self.basis.interpolate_coefficients(predictor.smooth_values(self.reduce_residuals(residuals)))
