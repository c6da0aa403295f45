"""Which parameters the data can tell apart, and whether the posterior has separate modes."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from orthocal.results.bound_values import snap_to_bounds
from orthocal.results.record import Record
from orthocal.utilities.arrays import BoolArray, FloatArray

# A direction is no more than differencing noise if the model's slope along it is within this many errors of zero.
_GRADIENT_ERROR_MULTIPLE = 3.0
# The posterior is cut into slices of equal mass, and a valley is this many times wider than a slice on each side.
_SLICE_COUNT = 50
_MIN_VALLEY_RATIO = 6.0
# Below this ESS, sampling error creates spurious valleys.
_MIN_EFFECTIVE_DRAWS = 300
# A mode with more than this fraction of the posterior is reported as the only mode.
_DOMINANT_MODE_PROBABILITY = 0.99
# A gradient's relative error at the best of all step sizes: above the first it is no gradient, and below the
# second it is sound however narrow the posterior.
_ROUGH_GRADIENT_ERROR = 0.1
_SMOOTH_GRADIENT_ERROR = 1e-3


@dataclass(frozen=True)
class Redundancy:
    """The parameters that the model's gradient cannot tell apart, at a central θ."""

    without_effect: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...]  # each acts on the model through fewer combinations than it has names
    rank: int  # how many combinations of the parameters matter

    @property
    def names(self) -> set[str]:
        """Every parameter that is not identified."""
        return set(self.without_effect).union(*self.groups)


@dataclass(frozen=True)
class Mode:
    """One separate part of the posterior."""

    probability: float
    draws: FloatArray  # (draws, parameters)


def is_rough(record: Record) -> BoolArray:
    """Return, for each parameter, whether the model's discontinuities or numerical noise affect the estimate."""
    gradient_error, sd = record.numerics.gradient_error, record.thinned_draws.unclipped_points.std(axis=0)
    # The gradient's error times its step is the change in θ that the model's jumps amount to.
    return np.asarray(
        (gradient_error > _ROUGH_GRADIENT_ERROR)
        | (
            (gradient_error > _SMOOTH_GRADIENT_ERROR)
            & (gradient_error * record.numerics.finite_difference_steps > 2 * sd)
        )
    )


def find_redundancy(record: Record) -> Redundancy:
    """Return the unidentified parameters, from the null space of the gradients' Gram matrix."""
    gram, names = record.numerics.gradient_gram, np.array(record.parameter_names)
    norms = np.sqrt(np.diag(gram))
    active = np.flatnonzero(norms > 1e-150)
    # A gradient that is mostly error is reported as rough, and says nothing of redundancy.
    scale = norms[active] * np.minimum(
        _GRADIENT_ERROR_MULTIPLE * record.numerics.gradient_error[active], 0.01
    )
    eigenvalues, eigenvectors = np.linalg.eigh(gram[np.ix_(active, active)] / scale / scale[:, None])
    groups = []
    if (eigenvalues <= 1).any():
        null_basis = np.linalg.qr(eigenvectors[:, eigenvalues <= 1] * (norms[active] / scale)[:, None])[0]
        group_count, group = connected_components(np.abs(null_basis @ null_basis.T) > 1e-3)
        groups = [tuple(names[active[group == k]].tolist()) for k in range(group_count)]
    return Redundancy(
        tuple(np.delete(names, np.union1d(active, np.flatnonzero(is_rough(record)))).tolist()),
        tuple(group for group in groups if len(group) > 1),
        int((eigenvalues > 1).sum()),
    )


def find_posterior_modes(record: Record) -> list[Mode]:
    """Return the modes, largest first, by splitting the marginal density that has the deepest valley."""
    theta = snap_to_bounds(record.transform, record.theta)
    # A draw that the chain repeats many times is no peak.
    levels = np.linspace(0.002, 0.998, _SLICE_COUNT + 1)
    edges = np.column_stack([np.quantile(np.unique(column), levels) for column in theta.T])
    widths = np.diff(edges, axis=0)
    before, after = np.minimum.accumulate(widths), np.minimum.accumulate(widths[::-1])[::-1]
    depths = widths / np.maximum(np.maximum(before, after), 1e-300)
    # A low ESS or a rough model creates spurious valleys.
    has_low_ess = [record.diagnostics[name].ess < _MIN_EFFECTIVE_DRAWS for name in record.parameter_names]
    depths[:, has_low_ess] = 0
    depths *= all(warning.code != "rough-model" for warning in record.warnings)
    k = int(depths.max(axis=0).argmax())
    mode_indices = np.searchsorted(_find_mode_boundaries(edges[:, k], depths[:, k]), theta[:, k])
    modes = [
        Mode(float((mode_indices == mode_index).mean()), theta[mode_indices == mode_index])
        for mode_index in np.unique(mode_indices)
    ]
    modes.sort(key=lambda mode: -mode.probability)
    return modes[:1] if modes[0].probability > _DOMINANT_MODE_PROBABILITY else modes


def _find_mode_boundaries(edges: FloatArray, depths: FloatArray) -> list[float]:
    """The middle of each valley. Two valleys are one unless a peak rises between them."""
    widths = np.diff(edges)
    valley_indices: list[int] = []
    for index in sorted(
        np.flatnonzero(depths > _MIN_VALLEY_RATIO).tolist(), key=lambda index: -widths[index]
    ):
        between = (widths[min(index, other) : max(index, other) + 1].min() for other in valley_indices)
        if all(widths[index] > _MIN_VALLEY_RATIO * narrowest for narrowest in between):
            valley_indices.append(index)
    return [float(edges[index] + edges[index + 1]) / 2 for index in sorted(valley_indices)]
