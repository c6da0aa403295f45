"""Comparing two fits, field by field and answer by answer."""

from dataclasses import fields, is_dataclass

import numpy as np

import orthocal as oc
from orthocal.results.prediction import QUANTITIES


def build_noise_problem():
    """Return `calibrate`'s arguments for signal-dependent, autocorrelated noise with an outlier in row 20."""
    x = np.linspace(0.5, 3, 40)
    innovations = np.random.default_rng(2).normal(0, 1, len(x) + 1)
    y = 2 * x + 0.02 * x * (innovations[1:] + innovations[:-1])
    y[20] += 1.5
    noise = oc.Noise(variance="signal", correlation="ar1")
    return {"model": "a*x", "x": x, "y": y, "params": {"a": (1, 3)}, "noise": noise}


def assert_same(first, second, key_path="record"):
    """Written apart from the packing code, so that it cannot share its blind spots."""
    if is_dataclass(first):
        assert type(first) is type(second), key_path
        for field in fields(first):
            assert_same(getattr(first, field.name), getattr(second, field.name), f"{key_path}.{field.name}")
    elif isinstance(first, dict):
        assert list(first) == list(second), key_path
        for key in first:
            assert_same(first[key], second[key], f"{key_path}[{key!r}]")
    elif isinstance(first, tuple | list):
        assert (type(first), len(first)) == (type(second), len(second)), key_path
        for index, pair in enumerate(zip(first, second, strict=True)):
            assert_same(*pair, f"{key_path}[{index}]")
    elif isinstance(first, np.ndarray):
        np.testing.assert_array_equal(first, second, err_msg=key_path, strict=True)
    else:
        assert first == second or (first != first and second != second), key_path


def bands(fit, x=None, what="reality", **options):
    predicted = fit.predict(x, what, **options)
    return predicted if isinstance(predicted, dict) else {fit.record.outputs[0].name: predicted}


def assert_predicts_alike(first, second, x=None, whats=QUANTITIES):
    """To a thousandth of the posterior sd, draw by draw."""
    for what in whats:
        for before, after in zip(
            bands(first, x, what).values(), bands(second, x, what).values(), strict=True
        ):
            assert before.draws.shape == after.draws.shape
            assert (np.abs(before.draws - after.draws) <= 1e-3 * before.sd + 1e-12).all()
            np.testing.assert_allclose(after.sd, before.sd, rtol=1e-3, atol=1e-12)


def compute_reported_values(fit):
    """What a user reads off a fit, as plain numbers and text."""
    return {
        "estimates": {name: vars(estimate) for name, estimate in fit.estimates().items()},
        "warnings": [vars(warning) for warning in fit.warnings],
        "reality": {name: [band.mean.tolist(), band.sd.tolist()] for name, band in bands(fit).items()},
        "elpd": fit.loo().corrected.elpd,
    }
