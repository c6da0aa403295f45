"""Selecting the `FittedBias` that matches the solver of stored draws."""

from orthocal.bias.draws import BiasDraws
from orthocal.bias.kernels import Kernel
from orthocal.bias.posterior.base import FittedBias
from orthocal.bias.posterior.inducing_points import InducingPointBias
from orthocal.bias.posterior.state_space import StateSpaceBias
from orthocal.utilities.arrays import FloatArray


def restore_bias(kernel: Kernel, draws: BiasDraws, points: FloatArray, precision: FloatArray) -> FittedBias:
    """Rebuild the posterior from `draws`, given the distinct measured `points` and their `precision`."""
    implementation = InducingPointBias if draws.reduced_basis is None else StateSpaceBias
    return implementation(kernel, draws, points, precision)
