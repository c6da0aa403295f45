"""The three implementations of `NoiseModel`."""

import numpy as np
import pytest
from scipy import stats

from orthocal.noise.gaussian import InferredNoise, KnownNoise, RelativeNoise

MEASURED = np.array([1.0, np.nan, -4.0, 16.0])
MEASURED_ROWS = np.array([0, 2, 3])
ROW_SDS = np.array([0.1, np.nan, 0.2, 0.4])

INFERRED = InferredNoise(np.ones(4))
KNOWN = KnownNoise.from_row_sds(MEASURED, ROW_SDS)
RELATIVE = RelativeNoise.from_signal(MEASURED, MEASURED)


@pytest.mark.parametrize(
    ("noise", "noise_sd", "expected_sds"),
    [(INFERRED, 0.3, [0.3, 0.3, 0.3]), (KNOWN, 0.2, [0.1, 0.2, 0.4]), (RELATIVE, 0.4, [0.1, 0.4, 1.6])],
)
def test_precision_and_samples_have_each_rows_sd(noise, noise_sd, expected_sds):
    assert noise_sd / np.sqrt(noise.compute_precision(MEASURED_ROWS)) == pytest.approx(expected_sds)
    draws = noise.sample_noise(
        np.full(4000, noise_sd), noise.scale_factors[MEASURED_ROWS], np.random.default_rng(0)
    )
    assert stats.kstest((draws / expected_sds).ravel(), "norm").pvalue > 1e-3


def test_only_known_noise_has_a_known_sd():
    assert INFERRED.known_sd is None
    assert RELATIVE.known_sd is None
    assert KNOWN.known_sd == pytest.approx(stats.gmean(ROW_SDS[MEASURED_ROWS]))


@pytest.mark.parametrize("noise", [INFERRED, KNOWN])
def test_absolute_noise_ignores_the_signal(noise):
    assert not noise.depends_on_signal
    assert noise.refit_to_signal(MEASURED, 2 * MEASURED) is noise
    predicted = noise.predict_scale_factors(np.array([5.0, 50.0]), lambda values: values[[3, 0]])
    assert predicted == pytest.approx(noise.scale_factors[[3, 0]])
    assert noise.to_reported_sd(np.array([0.3])) == pytest.approx([0.3])


def test_relative_noise_is_the_reported_fraction_of_the_signal():
    signal = np.array([-3.0, 100.0])
    predicted_sds = 0.4 * RELATIVE.predict_scale_factors(signal, lambda values: values[:2])
    assert RELATIVE.to_reported_sd(np.array([0.4])) == pytest.approx([0.1])
    assert predicted_sds == pytest.approx([0.3, 10])


def test_refitted_relative_noise_is_positive_where_the_signal_is_zero():
    noise = RELATIVE.refit_to_signal(MEASURED, np.array([0.0, 1.0, -2.0, 8.0]))
    assert noise.depends_on_signal
    # The floor is half of the smallest measured magnitude.
    assert noise.scale_factors[MEASURED_ROWS] * noise.reference_signal == pytest.approx([0.5, 2, 8])


def test_descriptions_distinguish_constant_from_varying_noise():
    constant = KnownNoise.from_row_sds(MEASURED, np.full(4, 0.2))
    assert constant.describe_assumption(is_only_output=True) == "a given standard deviation of 0.2"
    assert KNOWN.describe_assumption(is_only_output=True) == "given standard deviations"
    assert "typically" not in constant.describe_estimate(0.2)
    assert "typically" in KNOWN.describe_estimate(0.2)
    assert "10% of the signal" in RELATIVE.describe_estimate(0.4)
