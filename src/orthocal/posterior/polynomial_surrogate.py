"""A polynomial in θ that replaces the model inside a box around the posterior.

It makes the cost of a draw independent of the model's speed and the number of rows, and it smooths a
solver's numerical noise. It is used only after validation against the model.
"""

from functools import cached_property

import numpy as np

from orthocal.posterior.polynomials import Monomials
from orthocal.posterior.response import ResponseLayout, ResponseSource
from orthocal.utilities.arrays import (
    BoolArray,
    FloatArray,
    compute_qr_factor,
    sample_latin_ranks,
    split_into_batches,
)


class PolynomialSurrogate:
    """A least-squares polynomial for the whole response. `is_finite` is false if the model failed in the box."""

    def __init__(
        self, source: ResponseSource, box: FloatArray, degree: int, rng: np.random.Generator
    ) -> None:
        self.box = box
        self.degree = degree
        self.gradient_error = source.gradient_error
        self.has_jacobian = True
        self._monomials = Monomials(box.shape[1], degree)
        self.run_count = max(2 * len(self._monomials), 24)
        coefficients = self._fit_coefficients(source, rng)
        self.is_finite = bool(np.isfinite(coefficients).all())
        if self.is_finite:
            self._compress_coefficients(coefficients, source.layout)

    def _fit_coefficients(self, source: ResponseSource, rng: np.random.Generator) -> FloatArray:
        # Chebyshev spacing limits the polynomial's oscillation near the faces of the box.
        ranks = sample_latin_ranks(self.run_count, self.box.shape[1], rng)
        points = self.box.mean(axis=0) + np.ptp(self.box, axis=0) / 2 * np.cos(
            np.pi * (ranks + 0.5) / self.run_count
        )
        pseudoinverse = np.linalg.pinv(self._evaluate_monomials(points))
        centre = source.compute_values(self.box.mean(axis=0)[None])
        coefficients = np.zeros((len(self._monomials), centre.shape[1]))
        with np.errstate(invalid="ignore", over="ignore"):
            for part in split_into_batches(len(points), source.memory_size, limit=8_000_000):
                coefficients += pseudoinverse[:, part] @ (source.compute_values(points[part]) - centre)
        coefficients[0] += centre[0]
        return coefficients

    def _compress_coefficients(self, coefficients: FloatArray, layout: ResponseLayout) -> None:
        """Only the norm of a projection residual matters, so QR reduces each to one element per monomial."""
        *projection_residuals, loss_residual = (
            compute_qr_factor(coefficients[:, part].T).T if part.stop > part.start else coefficients[:, part]
            for part in (*layout.projection_residuals, layout.loss_residual)
        )
        nodes = coefficients[:, layout.nodes]
        self._coefficients = np.hstack(
            [coefficients[:, layout.coefficients], *projection_residuals, nodes, loss_residual]
        )
        self.layout = ResponseLayout.from_sizes(
            layout.coefficients.stop,
            [part.shape[1] for part in projection_residuals],
            nodes.shape[1],
            loss_residual.shape[1],
        )
        self.memory_size = self._coefficients.shape[1] + nodes.shape[1] * self.box.shape[1]
        self._gradient_coefficients = self._differentiate_coefficients(nodes)

    @cached_property
    def _jacobian_coefficients(self) -> FloatArray:
        return self._differentiate_coefficients(self._coefficients)

    def _differentiate_coefficients(self, coefficients: FloatArray) -> FloatArray:
        gradients = self._monomials.differentiate_coefficients(coefficients)
        return np.asarray(gradients * 2 / np.ptp(self.box, axis=0)[:, None]).reshape(len(gradients), -1)

    def _evaluate_monomials(self, points: FloatArray) -> FloatArray:
        return self._monomials((points - self.box.mean(axis=0)) * 2 / np.ptp(self.box, axis=0))

    def contains_points(self, points: FloatArray) -> BoolArray:
        """Return whether each of `points` is in the box."""
        return np.asarray(((points >= self.box[0]) & (points <= self.box[1])).all(axis=1))

    def compute_values(self, points: FloatArray) -> FloatArray:
        """Return the responses, (batch, layout)."""
        return np.asarray(self._evaluate_monomials(points) @ self._coefficients)

    def linearise_at(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the responses, (batch, layout), and their Jacobians, (batch, parameters, layout)."""
        monomials = self._evaluate_monomials(points)
        jacobian = monomials[:, : len(self._jacobian_coefficients)] @ self._jacobian_coefficients
        return monomials @ self._coefficients, jacobian.reshape(*points.shape, -1)

    def evaluate_nodes(self, points: FloatArray) -> FloatArray:
        """Return the values at the weighted nodes, (batch, nodes)."""
        return np.asarray(self._evaluate_monomials(points) @ self._coefficients[:, self.layout.nodes])

    def compute_gradients(self, points: FloatArray, node_values: FloatArray) -> FloatArray:
        """Return the gradients at the weighted nodes, (batch, parameters, nodes)."""
        if not self._gradient_coefficients.size:
            return np.empty((len(points), 0, 0))
        gradients = (
            self._evaluate_monomials(points)[:, : len(self._gradient_coefficients)]
            @ self._gradient_coefficients
        )
        return np.asarray(gradients.reshape(*points.shape, -1))
