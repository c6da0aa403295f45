"""Multivariate monomials, and the search for the lowest polynomial degree that meets a tolerance."""

from collections.abc import Callable, Iterable
from itertools import combinations_with_replacement, pairwise
from math import comb

import numpy as np

from orthocal.utilities.arrays import FloatArray


def count_monomials(dimension: int, degree: int) -> int:
    """Return the number of monomials in `dimension` variables, up to the total `degree`."""
    return comb(dimension + degree, degree)


def list_degrees(dimension: int, min_degree: int, max_degree: int, max_term_count: int) -> list[int]:
    """Return the degrees in the inclusive range that have at most `max_term_count` monomials."""
    degrees = range(min_degree, max_degree + 1)
    return [degree for degree in degrees if count_monomials(dimension, degree) <= max_term_count]


def select_lowest_degree[Candidate](
    candidates: Iterable[tuple[Candidate, float]],
    tolerance: float,
    *,
    accepts_plateau: Callable[[float], bool] | None = None,
) -> Candidate | None:
    """Return the first candidate whose error is below `tolerance`, or None.

    Args:
        candidates: fits and their errors, in order of degree. No more are consumed than necessary.
        tolerance: the error at which the search stops.
        accepts_plateau: if given, the search also stops when two more degrees fail to halve the error, as with
            numerical noise or a kink. The best candidate is then returned if this accepts its error.
    """
    errors = [np.inf, np.inf]
    best = None
    for candidate, error in candidates:
        if error < tolerance:
            return candidate
        errors.append(error)
        if error == min(errors):
            best = candidate
        if accepts_plateau and error > 0.5 * errors[-3]:
            return best if accepts_plateau(min(errors)) else None
    return None


class Monomials:
    """Every product of `dimension` variables up to a total `degree`, lowest degree first."""

    def __init__(self, dimension: int, degree: int) -> None:
        self._terms = [
            term for k in range(degree + 1) for term in combinations_with_replacement(range(dimension), k)
        ]
        self._indices = {term: index for index, term in enumerate(self._terms)}
        self._parents = np.array([self._indices[term[:-1]] for term in self._terms])
        self._last_axes = np.array([term[-1] if term else 0 for term in self._terms])
        self._degree_ends = [count_monomials(dimension, k) for k in range(degree + 1)]

    def __len__(self) -> int:
        return len(self._terms)

    def __call__(self, points: FloatArray) -> FloatArray:
        """Return the monomials at `points`, (batch, terms)."""
        values = np.ones((len(self._terms), len(points)))
        for start, stop in pairwise(self._degree_ends):
            values[start:stop] = values[self._parents[start:stop]] * points.T[self._last_axes[start:stop]]
        return values.T

    def differentiate_coefficients(self, coefficients: FloatArray) -> FloatArray:
        """Map `coefficients`, (terms, polynomials), to the gradients', (lower terms, variables, polynomials)."""
        gradients = np.zeros((self._degree_ends[-2], self._degree_ends[1] - 1, coefficients.shape[1]))
        for term, row in zip(self._terms, coefficients, strict=True):
            for position, axis in enumerate(term):
                gradients[self._indices[term[:position] + term[position + 1 :]], axis] += row
        return gradients
