"""The covariance of one output's emulator error at the measurements, in full or split into two subspaces.

With the full covariance c_f(θ) in the likelihood, the data favour the θ at which the error has a plausible
magnitude in each of its many directions. That relies on the Gaussian-process prior far more than a few runs can
validate: on a ridge it biases θ towards the centre of the design, and elsewhere towards the runs themselves.
By default, therefore, only the component along the model's gradient, which is confounded with a change in θ,
depends on θ. The orthogonal complement has the covariance of one reference θ.

Throughout, `theta` is (batch, parameters) in unit coordinates.
"""

from collections.abc import Sequence

import numpy as np

from orthocal.emulation.emulators.predictor import NEGLIGIBLE_VARIANCE_RATIO, ErrorFactor, Predictor
from orthocal.utilities.arrays import FloatArray, compute_qr_factor, sum_squares

# The reference θ has this quantile of total error variance among the pilot draws, which is conservative.
_REFERENCE_QUANTILE = 0.75
# Relative to the largest singular value of the reference factor. Smaller ones are rounding error.
_SINGULAR_VALUE_TOLERANCE = 1e-7


class FullErrorCovariance:
    """The unmodified covariance c_f(θ) of an `error_factor`.

    Attributes:
        reference_theta: (parameters,) the θ at which predictions evaluate the covariance. None means each draw's θ.
        latent_count: the number of standard normal latent variables.
        basis: (basis vectors, points) orthonormal rows that span the error.
    """

    reference_theta: FloatArray | None = None

    def __init__(self, error_factor: ErrorFactor) -> None:
        self._error_factor = error_factor
        self.latent_count = error_factor.rank
        self.basis = error_factor.basis.T

    def compute_factor(self, theta: FloatArray) -> FloatArray:
        """Return each latent variable's loadings on `basis` at `theta`, as (batch, latents, basis vectors)."""
        return self._error_factor.expand_core(self._error_factor.compute_core(theta)).mT

    def to_prediction_latents(self, theta: FloatArray, latents: FloatArray) -> FloatArray:
        """Convert `latents` (batch, latents), sampled with `theta`, to those of `Predictor.sample_errors`."""
        return latents


class SplitErrorCovariance(FullErrorCovariance):
    """The sum of c_f(θ) projected on the model's gradient and c_f(reference θ) projected on its complement.

    Args:
        error_factor: the factor of c_f(θ).
        predictor: supplies the model's gradient.
        free_indices: the indices of the calibrated parameters among the emulator's.
        pilot_theta: (draws, parameters) the candidates for the reference θ.
        noise_sd: the noise level relative to which directions of the reference error are neglected.
    """

    def __init__(
        self,
        error_factor: ErrorFactor,
        predictor: Predictor,
        *,
        free_indices: Sequence[int],
        pilot_theta: FloatArray,
        noise_sd: float,
    ) -> None:
        super().__init__(error_factor)
        factors = super().compute_factor(pilot_theta)
        order = sum_squares(factors).sum(axis=1).argsort()
        reference_index = order[int(_REFERENCE_QUANTILE * (len(pilot_theta) - 1))]
        left_vectors, singular_values, right_vectors = np.linalg.svd(
            factors[reference_index], full_matrices=False
        )
        is_retained = singular_values > _SINGULAR_VALUE_TOLERANCE * singular_values[0]
        is_significant = singular_values**2 > NEGLIGIBLE_VARIANCE_RATIO * noise_sd**2
        self._to_reference_latents = (left_vectors[:, is_retained] / singular_values[is_retained]).T
        self._rotation = right_vectors[is_retained]
        self._reference_factor = np.diag(singular_values)[is_significant][:, is_retained]
        self.reference_theta = pilot_theta[reference_index]
        self.basis = self._rotation @ self.basis
        self.latent_count = len(self._reference_factor) + min(len(free_indices), len(self.basis))
        self._compute_gradient = predictor.bind_projected_gradient(self.basis)
        self._free_indices = list(free_indices)

    def compute_factor(self, theta: FloatArray) -> FloatArray:
        tangent_basis = np.linalg.qr(self._compute_gradient(theta)[..., self._free_indices])[0]
        complement_factor = (
            self._reference_factor - (self._reference_factor @ tangent_basis) @ tangent_basis.mT
        )
        tangent_factor = compute_qr_factor(super().compute_factor(theta) @ (self._rotation.T @ tangent_basis))
        return np.concatenate([complement_factor, tangent_factor @ tangent_basis.mT], axis=1)

    def to_prediction_latents(self, theta: FloatArray, latents: FloatArray) -> FloatArray:
        return np.asarray((latents[:, None] @ self.compute_factor(theta))[:, 0] @ self._to_reference_latents)
