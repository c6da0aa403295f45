"""Long curved tails, against the exact posterior."""

import numpy as np
import pytest

from benchmarks.saturating import CURVES, compute_tail_masses


@pytest.mark.parametrize(
    ("name", "has_bias"),
    [("Logistic", False), ("Logistic", True), ("Gompertz", True), ("Rise", False), ("Two decays", False)],
)
def test_saturating_model_has_exact_intervals(name, has_bias):
    exact = CURVES[name].sample_exact_posterior(has_bias, 18)
    for seed in range(2):
        fit = CURVES[name].fit(seed, has_bias)
        assert fit.converged
        np.testing.assert_allclose(compute_tail_masses(fit, *exact), 0.025, atol=0.02)
