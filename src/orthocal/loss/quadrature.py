"""The loss as a sum of squares over weighted nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import factorial

import numpy as np
from scipy import sparse

from orthocal.bias.basis import Basis
from orthocal.bias.kernels import Sites
from orthocal.noise.covariance import DiagonalCovariance
from orthocal.utilities.arrays import FloatArray, IntArray, sum_squares

# The finite-difference step, as a fraction of an input's range. A wide step limits the effect of the model's
# rounding error, and the fourth-order stencil keeps it accurate.
_RELATIVE_STEP = 0.005


@dataclass(frozen=True)
class QuadratureRule:
    """One output's term of the loss: the sum of squares of `apply_rule(reality − model)`.

    Attributes:
        points: (points, inputs), where the model is evaluated.
        sites: where the bias is evaluated.
        weight_factor: the square roots of the weights, or a matrix factor if the rule is projected.
        stencil: maps values at the points to derivatives at the sites, for a Sobolev loss.
        basis: maps values at the points to fewer sites, if the rule is projected.
        measured_indices: for over="data", the index of each point among the measured points.
    """

    points: FloatArray
    sites: Sites
    weight_factor: FloatArray
    stencil: sparse.csr_array | None = None
    basis: Basis | None = None
    measured_indices: IntArray | None = None

    @property
    def node_count(self) -> int:
        """The number of nodes, excluding derivative sites."""
        if self.stencil is None:
            return len(self.points)
        return int((~self.sites.derivative_orders.any(axis=1)).sum())

    def apply_rule(self, values: FloatArray) -> FloatArray:
        """Return the weighted values (batch, sites), given `values` (batch, points)."""
        if self.stencil is not None:
            values = (self.stencil @ values.T).T
        return self.apply_weights(values if self.basis is None else self.basis.project_values(values))

    def apply_weights(self, site_values: FloatArray) -> FloatArray:
        """Return `site_values` (batch, sites) multiplied by the weight factor."""
        if self.weight_factor.ndim == 2:
            return np.asarray(site_values @ self.weight_factor.T)
        return np.asarray(site_values * self.weight_factor)

    def remove_weights(self, weighted: FloatArray) -> FloatArray:
        """Invert `apply_weights`."""
        if self.weight_factor.ndim == 2:
            return np.linalg.solve(self.weight_factor, weighted.T).T
        return weighted / self.weight_factor

    def apply_weights_transposed(self, functionals: FloatArray) -> FloatArray:
        """Convert linear `functionals` of the weighted values to functionals of the values at the sites."""
        if self.weight_factor.ndim == 2:
            return np.asarray(functionals @ self.weight_factor)
        return np.asarray(functionals * self.weight_factor)

    def compute_residual_loss(self, values: FloatArray) -> FloatArray:
        """Return the loss in the projection residual of `values` (batch, points), which `apply_rule` omits."""
        if self.basis is None:
            return np.zeros(len(values))
        return sum_squares(self.compute_projection_residual(values))

    def compute_projection_residual(self, values: FloatArray) -> FloatArray:
        """Return the weighted part of `values` (batch, points) that is outside the basis of a projected rule."""
        assert self.basis is not None
        if self.stencil is not None:
            values = (self.stencil @ values.T).T
        return self.basis.compute_projection_residual(values, self.basis.project_values(values))

    def project_onto(self, basis: Basis) -> QuadratureRule:
        """Return the equivalent rule for a bias that is interpolated from the inducing points of `basis`."""
        weight_ratio = self.weight_factor[0] ** 2 / basis.precision[0]
        basis = replace(
            basis,
            point_covariance=DiagonalCovariance(basis.precision * weight_ratio),
            noise_covariance=basis.noise_covariance / weight_ratio,
        )
        weight_factor = np.linalg.inv(np.linalg.cholesky(basis.noise_covariance))
        return replace(
            self, sites=self.sites[basis.inducing_indices], weight_factor=weight_factor, basis=basis
        )


def list_multi_indices(is_differentiable: Sequence[bool], order: int) -> IntArray:
    """Return every multi-index of total degree up to `order`, (terms, inputs), starting with zero."""
    multi_indices = [(0,) * len(is_differentiable)]
    for column in np.flatnonzero(is_differentiable):
        multi_indices += [
            (*multi_index[:column], degree, *multi_index[column + 1 :])
            for multi_index in multi_indices
            for degree in range(1, order - sum(multi_index) + 1)
        ]
    return np.array(multi_indices, dtype=np.int8).reshape(len(multi_indices), len(is_differentiable))


def build_sobolev_rule(
    nodes: FloatArray, weights: FloatArray, orders: IntArray, lengths: FloatArray, bounds: FloatArray
) -> QuadratureRule:
    """Return the rule that sums the squared derivatives in `orders` over the nodes.

    Args:
        nodes: (nodes, inputs).
        weights: (nodes,).
        orders: (terms, inputs), the multi-indices.
        lengths: (inputs,), the length that multiplies a derivative in each input.
        bounds: (2, inputs). The model is evaluated only within them.
    """
    if len(orders) == 1:
        return QuadratureRule(nodes, Sites.from_points(nodes), np.sqrt(weights))
    sites = Sites(np.tile(nodes, (len(orders), 1)), np.repeat(orders, len(nodes), axis=0))
    sqrt_weights = np.outer(np.prod(lengths**orders, axis=1), np.sqrt(weights)).ravel()
    get_differences = cache(
        lambda column, order: _compute_differences(nodes[:, column], order, *bounds[:, column])
    )
    points, coefficients = zip(
        *(_build_stencil(nodes, multi_index, get_differences) for multi_index in orders), strict=True
    )
    row_offsets = np.cumsum([0, *(term.shape[1] for term in coefficients for _ in nodes)])
    matrix = sparse.csr_array(
        (np.concatenate(coefficients, axis=None), np.arange(row_offsets[-1]), row_offsets)
    )
    return QuadratureRule(np.vstack(points), sites, sqrt_weights, matrix)


def _build_stencil(
    nodes: FloatArray,
    multi_index: IntArray,
    get_differences: Callable[[int, int], tuple[FloatArray, FloatArray]],
) -> tuple[FloatArray, FloatArray]:
    """Return the points around each node, and the coefficients (nodes, stencil size) of one derivative."""
    columns = np.flatnonzero(multi_index)
    rules = [get_differences(int(column), int(multi_index[column])) for column in columns]
    index_tuples = list(product(*(range(len(positions)) for positions, _ in rules)))
    points = np.repeat(nodes[:, None], len(index_tuples), axis=1)
    weights = np.ones((len(nodes), len(index_tuples)))
    for column, (positions, coefficients), indices in zip(
        columns, rules, np.transpose(index_tuples), strict=True
    ):
        points[..., column] = positions[indices].T
        weights *= coefficients[indices].T
    return points.reshape(-1, nodes.shape[1]), weights


def _compute_differences(
    centres: FloatArray, order: int, low: float, high: float
) -> tuple[FloatArray, FloatArray]:
    """Return positions and coefficients, both (stencil size, centres), of a fourth-order difference in bounds."""
    half_width = (order + 3) // 2
    step = (high - low) * _RELATIVE_STEP * (1 + order // 3)
    stencil_centres = np.clip(centres, low + half_width * step, high - half_width * step)
    positions = np.clip(stencil_centres + step * np.arange(-half_width, half_width + 1)[:, None], low, high)
    powers = ((positions - centres) / step).T[:, None, :] ** np.arange(2 * half_width + 1)[:, None]
    target_moments = factorial(order) * np.eye(2 * half_width + 1)[order]
    return positions, np.linalg.solve(powers, target_moments).T / step**order
