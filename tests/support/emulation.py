"""Dense kriging from the textbook formulas, and the small calibration problem of the emulation tests."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import gamma, kv

import orthocal as oc
from benchmarks.problems import ONE_PARAMETER

SMOOTHNESS = {"matern32": 1.5, "matern52": 2.5, "matern92": 4.5}

DECAY = ONE_PARAMETER["Decay"]
GRID = np.linspace(0, 3, 13)
Y = DECAY.measure(GRID, np.random.default_rng(0))


def fit_decay(model, params=DECAY.params, **options):
    return oc.calibrate(model, GRID, Y, params, **{"seed": 1, "ess": 1000} | options)


def get_warning_codes(fit):
    return [warning.code for warning in fit.warnings]


def assert_same_posterior(actual_fit, expected_fit):
    """Assert that the means agree to 0.2 posterior sd, and the widths of the 80% intervals to 20%."""
    for name in expected_fit.record.parameter_names:
        actual, expected = actual_fit.draws[name], expected_fit.draws[name]
        assert abs(actual.mean() - expected.mean()) < 0.2 * expected.std()
        assert stats.iqr(actual, rng=(10, 90)) == pytest.approx(stats.iqr(expected, rng=(10, 90)), rel=0.2)


def compute_reference_correlation(kernel, first, second):
    distance = np.linalg.norm(first[:, None] - second, axis=2)
    if kernel == "gaussian":
        return np.exp(-(distance**2) / 2)
    nu = SMOOTHNESS[kernel]
    s = np.maximum(np.sqrt(2 * nu) * distance, 1e-12)
    return 2 ** (1 - nu) / gamma(nu) * s**nu * kv(nu, s)


def compute_dense_kernel(process, first, second):
    a, b, input_count = first / process.lengthscales, second / process.lengthscales, process.input_count
    return compute_reference_correlation(
        process.kernel, a[:, :input_count], b[:, :input_count]
    ) * compute_reference_correlation(process.kernel, a[:, input_count:], b[:, input_count:])


def compute_dense_kriging(process, design, values, new_points):
    """Return the posterior mean and covariance of the unit-variance process, without its nugget."""
    matrix = compute_dense_kernel(process, design, design) + process.nugget * np.eye(len(design))
    cross_correlation = compute_dense_kernel(process, new_points, design)
    mean = cross_correlation @ np.linalg.solve(matrix, values)
    return mean, compute_dense_kernel(process, new_points, new_points) - cross_correlation @ np.linalg.solve(
        matrix, cross_correlation.T
    )
