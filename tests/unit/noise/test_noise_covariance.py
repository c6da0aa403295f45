"""The banded factorisation of autocorrelated noise, against dense linear algebra."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orthocal.noise.autocorrelation import build_series
from orthocal.noise.covariance import AutoregressiveCovariance
from orthocal.noise.outliers import find_outliers


def build_dense(white_variance, process_sd, times):
    return np.diag(white_variance) + np.outer(process_sd, process_sd) * np.exp(-abs(times[:, None] - times))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 25))
def test_banded_operations_equal_dense_ones(seed, row_count):
    rng = np.random.default_rng(seed)
    arguments = *np.exp(rng.normal(size=(2, row_count))), np.cumsum(rng.exponential(size=row_count))
    covariance, dense = AutoregressiveCovariance(*arguments), build_dense(*arguments)
    inverse, values = np.linalg.inv(dense), rng.normal(size=(3, row_count))
    whitened = covariance.whiten_values(values)
    assert covariance.log_determinant == pytest.approx(np.linalg.slogdet(dense)[1])
    assert covariance.inverse_diagonal == pytest.approx(np.diag(inverse))
    assert covariance.apply_inverse(values) == pytest.approx(values @ inverse)
    assert whitened @ whitened.T == pytest.approx(values @ inverse @ values.T)
    assert covariance.compute_information(values.T) == pytest.approx(values @ inverse @ values.T)


def test_a_row_of_huge_variance_splits_the_series():
    white_variance, process_sd, times = np.full(7, 0.1), np.ones(7), np.arange(7.0)
    white_variance[3] = 1e70
    halves = np.linalg.inv(build_dense(white_variance[:3], process_sd[:3], times[:3]))
    expected = [*np.diag(halves), 1e-70, *np.diag(halves)]
    covariance = AutoregressiveCovariance(white_variance, process_sd, times)
    assert covariance.inverse_diagonal == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("inputs", "expected_order"), [([3, 1, 2, 0], [3, 1, 2, 0]), ([3, 1, 1, 0], [0, 1, 2, 3])]
)
def test_the_series_follows_a_distinct_input_and_otherwise_the_rows(inputs, expected_order):
    x = np.array(inputs, dtype=float)[:, None]
    series = build_series(x, np.arange(4), numeric_columns=[0], categorical_columns=[])
    assert series.row_indices.tolist() == expected_order
    assert series.positions[expected_order] == pytest.approx([0, 1, 2, 3])


def test_outliers_do_not_mask_each_other():
    residuals = np.random.default_rng(0).normal(size=40)
    residuals[[3, 10, 20, 30, 35]] = 9
    assert sorted(find_outliers(residuals, fitted_count=0, level=0.01)[0]) == [3, 10, 20, 30, 35]


def test_gaussian_residuals_are_flagged_at_about_the_stated_level():
    samples = np.random.default_rng(0).normal(size=(2000, 50))
    rate = np.mean([len(find_outliers(row, fitted_count=0, level=0.02)[0]) > 0 for row in samples])
    assert 0.01 < rate < 0.035
