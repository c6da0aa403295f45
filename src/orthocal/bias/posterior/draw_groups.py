"""Grouping stored draws whose hyperparameters are similar enough to share a factorisation."""

import numpy as np

from orthocal.bias.draws import BiasDraws
from orthocal.bias.factorisation import Hyperparameters
from orthocal.bias.solvers.state_space import compute_shape_coordinates
from orthocal.utilities.arrays import IntArray


def select_hyperparameters(draws: BiasDraws, draw_indices: IntArray) -> Hyperparameters:
    """Return the hyperparameters of the draws at `draw_indices`."""
    return Hyperparameters(draws.noise_sd, draws.bias_sd, draws.lengthscales)[draw_indices]


def group_similar_draws(draws: BiasDraws, draw_indices: IntArray, group_count: int) -> list[IntArray]:
    """Return up to `group_count` groups of indices into `draw_indices`, along the first principal component.

    Where factorisation is costly there are many measurements, which determine the bias almost regardless of the
    exact hyperparameters.
    """
    coordinates = compute_shape_coordinates(select_hyperparameters(draws, draw_indices))
    coordinates -= coordinates.mean(axis=0)
    order = np.argsort(coordinates @ np.linalg.svd(coordinates, full_matrices=False)[2][0], kind="stable")
    return np.array_split(order, min(group_count, len(order)))
