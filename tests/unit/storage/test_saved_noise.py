"""Each form of noise survives `save` and `load`."""

import pytest

import orthocal as oc
from tests.support.saved_fits import (
    assert_predicts_alike,
    assert_same,
    build_noise_problem,
    compute_reported_values,
)


@pytest.mark.parametrize(
    ("arguments", "expected_form"),
    [
        ({}, ("signal", True, True)),
        ({"noise": oc.Noise("signal", "none", "normal")}, ("signal", False, False)),
        ({"noise": oc.Noise("constant", "ar1", "normal"), "noise_sd": "relative"}, ("relative", True, False)),
        ({"noise": oc.Noise("constant", "none", "heavy"), "noise_sd": 0.06}, ("given", False, True)),
    ],
    ids=["all parts", "variance", "correlation", "tails"],
)
def test_a_loaded_fit_has_the_same_noise_summary_and_predictions(arguments, expected_form, tmp_path):
    fit = oc.calibrate(**build_noise_problem() | arguments, ess=50, seed=1)
    fit.save(tmp_path / "fit.nc")
    loaded = oc.load(tmp_path / "fit.nc")
    noise = loaded.record.outputs[0].measured.noise
    assert (noise.name, noise.autocorrelation is not None, 20 in noise.outliers.row_indices) == expected_form
    assert_same(fit.record, loaded.record)
    assert str(loaded) == str(fit)
    assert compute_reported_values(loaded) == compute_reported_values(fit)
    assert_predicts_alike(fit, loaded, [0.7, 3.2])
