"""The covariance of one output's noise across measurements, in units of the noise variance."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
from scipy.linalg import lapack

from orthocal.utilities.arrays import FloatArray, split_into_batches

# Of the white part to the process. The factorisation subtracts the former, so this leaves six digits of the latter.
_MAX_VARIANCE_RATIO = 1e10


class NoiseCovariance(ABC):
    """A positive-definite matrix N whose operations take time linear in its size. `values` are (..., size)."""

    @property
    @abstractmethod
    def precision(self) -> FloatArray:
        """One over the diagonal of N."""

    @property
    @abstractmethod
    def inverse_diagonal(self) -> FloatArray:
        """The diagonal of N⁻¹."""

    @property
    @abstractmethod
    def log_determinant(self) -> float:
        """The log determinant of N."""

    @abstractmethod
    def whiten_values(self, values: FloatArray) -> FloatArray:
        """Return L⁻¹ `values`, where L Lᵀ = N."""

    @abstractmethod
    def apply_inverse(self, values: FloatArray) -> FloatArray:
        """Return N⁻¹ `values`."""

    @abstractmethod
    def compute_information(self, design: FloatArray) -> FloatArray:
        """Return Xᵀ N⁻¹ X for the matrix `design` (size, columns)."""

    @abstractmethod
    def to_dense(self) -> FloatArray:
        """Return N, (size, size)."""


@dataclass(frozen=True)
class DiagonalCovariance(NoiseCovariance):
    """Independent noise, whose variances are one over `row_precision`."""

    row_precision: FloatArray

    @property
    @override
    def precision(self) -> FloatArray:
        return self.row_precision

    @property
    @override
    def inverse_diagonal(self) -> FloatArray:
        return self.row_precision

    @property
    @override
    def log_determinant(self) -> float:
        return -float(np.log(self.row_precision).sum())

    @override
    def whiten_values(self, values: FloatArray) -> FloatArray:
        return values * np.sqrt(self.row_precision)

    @override
    def apply_inverse(self, values: FloatArray) -> FloatArray:
        return values * self.row_precision

    @override
    def compute_information(self, design: FloatArray) -> FloatArray:
        information = np.zeros((design.shape[1], design.shape[1]))
        for batch in split_into_batches(len(design), design.shape[1], limit=100_000):
            information += design[batch].T @ (design[batch] * self.row_precision[batch, None])
        return information

    @override
    def to_dense(self) -> FloatArray:
        return np.diag(1 / self.row_precision)


@dataclass(frozen=True)
class AutoregressiveCovariance(NoiseCovariance):
    """White noise plus an Ornstein-Uhlenbeck process: N = diag(`white_variance`) + S R S.

    S is diag(`process_sd`), and R[i, j] = exp(−|t[i] − t[j]|) for the increasing `times` t. With B the bidiagonal
    operator that takes the process to its innovations, B N Bᵀ is tridiagonal, so N⁻¹ needs only banded solves.
    """

    white_variance: FloatArray
    process_sd: FloatArray
    times: FloatArray

    @property
    @override
    def precision(self) -> FloatArray:
        return 1 / (self.white_variance + self.process_sd**2)

    @cached_property
    def _steps(self) -> FloatArray:
        """The differences of `times`. The process restarts around a row whose white part would swamp it in rounding."""
        is_swamped = self.white_variance > _MAX_VARIANCE_RATIO * self.process_sd**2
        return np.where(is_swamped[1:] | is_swamped[:-1], np.inf, np.diff(self.times))

    @cached_property
    def _transition(self) -> FloatArray:
        """The factor by which each value of the process carries over to the next."""
        return np.exp(-self._steps) * self.process_sd[1:] / self.process_sd[:-1]

    @cached_property
    def _cholesky(self) -> FloatArray:
        """The lower Cholesky factor of B N Bᵀ, in LAPACK's band storage."""
        band = np.zeros((2, len(self.times)), order="F")
        band[0] = self.white_variance + self.process_sd**2 * -np.expm1(-2 * np.append(np.inf, self._steps))
        band[0, 1:] += self._transition**2 * self.white_variance[:-1]
        band[1, :-1] = -self._transition * self.white_variance[:-1]
        return lapack.dpbtrf(band, lower=True, overwrite_ab=True)[0]

    @property
    @override
    def inverse_diagonal(self) -> FloatArray:
        """By the two-filter formula: the precisions of the process given either side add, less its prior's."""
        reverse = AutoregressiveCovariance(
            self.white_variance[::-1], self.process_sd[::-1], -self.times[::-1]
        )
        variances = np.array([self._cholesky[0], reverse._cholesky[0, ::-1]]) ** 2 - self.white_variance
        given_earlier, given_later = np.clip(
            variances, self.process_sd**2 / _MAX_VARIANCE_RATIO, self.process_sd**2
        )
        given_others = 1 / (1 / given_earlier + 1 / given_later - self.process_sd**-2)
        return 1 / (given_others + self.white_variance)

    @property
    @override
    def log_determinant(self) -> float:
        return 2 * float(np.log(self._cholesky[0]).sum())

    @override
    def whiten_values(self, values: FloatArray) -> FloatArray:
        innovations = np.array(values, dtype=float, order="C")
        innovations[..., 1:] -= self._transition * values[..., :-1]
        return self._solve_in_place(innovations, "N")

    @override
    def apply_inverse(self, values: FloatArray) -> FloatArray:
        solved = self._solve_in_place(self.whiten_values(values), "T")
        solved[..., :-1] -= self._transition * solved[..., 1:]
        return solved

    def _solve_in_place(self, values: FloatArray, transpose: str) -> FloatArray:
        if not values.size:
            return values
        columns = values.reshape(-1, len(self.times)).T
        solved = lapack.dtbtrs(self._cholesky, columns, uplo="L", trans=transpose, overwrite_b=True)[0]
        return solved.T.reshape(values.shape)

    @override
    def compute_information(self, design: FloatArray) -> FloatArray:
        # A few columns at a time, since a whitened copy of a long design would double its memory.
        batches = split_into_batches(design.shape[1], len(design), limit=4_000_000)
        information = np.vstack([self.apply_inverse(design[:, batch].T) @ design for batch in batches])
        return (information + information.T) / 2

    @override
    def to_dense(self) -> FloatArray:
        correlation = np.exp(-np.abs(self.times[:, None] - self.times))
        return correlation * np.outer(self.process_sd, self.process_sd) + np.diag(self.white_variance)
