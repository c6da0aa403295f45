"""Posterior draws of one output's bias, in the form that a saved fit stores."""

from dataclasses import dataclass

from orthocal.bias.kernels import Sites
from orthocal.utilities.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class ReducedBasisState:
    """The state-space solver's bases, whose coefficients replace the values at inducing points and nodes.

    Attributes:
        basis_vectors: (coefficients, distinct measured inputs). Coefficients times these give residuals.
        node_functionals: (functionals, nodes). These times the bias at the nodes give `BiasDraws.node_values`.
        bin_width: the width within which the bias is treated as linear; zero for no bins.
    """

    basis_vectors: FloatArray
    node_functionals: FloatArray
    bin_width: float = 0.0


@dataclass(frozen=True)
class BiasDraws:
    """One output's bias in each thinned draw, as the values on which predictions are conditioned.

    For a projected bias these are values of the process u, without the tangent term.

    Attributes:
        inducing_indices: into the output's distinct measured inputs.
        inducing_noise_covariance: the covariance of the noise in `residuals`, divided by the noise variance.
        inducing_lengthscales: of the interpolating kernel; empty if every input is an inducing point.
        nodes: the quadrature nodes.
        noise_sd: (draws,).
        bias_sd: (draws,).
        lengthscales: (draws, inputs of the bias).
        residuals: (draws, coefficients), measurements − model.
        node_values: (draws, nodes), the bias at the nodes.
        constraints: (draws, constraints, nodes). Their product with `node_values`, summed over outputs, is zero,
            or δ for a projected bias.
        reduced_basis: the state-space solver's state. If it is present, there are no inducing points.
    """

    inducing_indices: IntArray
    inducing_noise_covariance: FloatArray
    inducing_lengthscales: FloatArray
    nodes: Sites
    noise_sd: FloatArray
    bias_sd: FloatArray
    lengthscales: FloatArray
    residuals: FloatArray
    node_values: FloatArray
    constraints: FloatArray
    reduced_basis: ReducedBasisState | None = None

    @property
    def shares_factorisations(self) -> bool:
        """Whether all sweeps share a few factorisations, and each draw instead costs a pass over the measurements."""
        return self.reduced_basis is not None

    @property
    def factorisation_size(self) -> int:
        """The row count of the matrix that each sweep must factorise."""
        return 0 if self.shares_factorisations else len(self.inducing_indices) + len(self.nodes)
