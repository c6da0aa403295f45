"""Monomials and the polynomial degree search."""

import numpy as np
import pytest

from orthocal.posterior.polynomials import Monomials, list_degrees, select_lowest_degree


def test_degrees_respect_both_limits():
    assert list_degrees(2, 2, 8, max_term_count=15) == [2, 3, 4]
    assert list_degrees(1, 2, 3, max_term_count=15) == [2, 3]


def test_the_search_consumes_no_candidate_after_the_first_accurate_one():
    candidates = iter([("linear", 1.0), ("quadratic", 0.01), ("cubic", 0.001)])
    assert select_lowest_degree(candidates, 0.02) == "quadratic"
    assert next(candidates)[0] == "cubic"


@pytest.mark.parametrize(
    ("accepts_plateau", "expected"),
    [(None, 4), (lambda error: error < 0.07, 2), (lambda error: error < 0.03, None)],
)
def test_a_plateau_ends_the_search_only_on_request(accepts_plateau, expected):
    candidates = [(1, 0.08), (2, 0.05), (3, 0.06), (4, 0.01)]
    assert select_lowest_degree(candidates, 0.02, accepts_plateau=accepts_plateau) == expected


def test_a_nan_error_is_not_accurate():
    assert select_lowest_degree([(1, np.nan)], 0.02) is None


def test_gradient_coefficients_match_central_differences():
    rng = np.random.default_rng(0)
    monomials, point = Monomials(3, 4), rng.uniform(-1, 1, (1, 3))
    coefficients = rng.standard_normal((len(monomials), 1))
    gradient_coefficients = monomials.differentiate_coefficients(coefficients)[..., 0]
    gradient = monomials(point)[0, : len(gradient_coefficients)] @ gradient_coefficients
    steps = 1e-5 * np.eye(3)
    expected = (monomials(point + steps) - monomials(point - steps)) @ coefficients[:, 0] / 2e-5
    np.testing.assert_allclose(gradient, expected, atol=1e-7)
