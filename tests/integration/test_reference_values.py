"""Posteriors that were computed independently, with dense textbook formulas and fixed hyperparameters."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import orthocal as oc
from benchmarks.problems import ION_CHANNEL_PARAMS, PEDAGOGICAL, ion_channel, line

ESS = 8000


def assert_moments_match(mean, sd, expected):
    assert mean == pytest.approx(expected[0], abs=0.1 * expected[1])
    assert sd == pytest.approx(expected[1], rel=0.05)


def assert_parameters_match(fit, expected):
    assert fit.converged
    for draws, reference in zip(fit.draws.values(), expected, strict=True):
        assert_moments_match(draws.mean(), draws.std(), reference)


@pytest.mark.parametrize(
    ("kind", "over", "order", "sd", "expected"),
    [
        ("orthogonal", (0, 1), 0, 1.1379, [(3.5345, 0.0760), (0.5315, 0.0409), (-0.6746, 0.2194)]),
        ("orthogonal", (0, 1), 1, 0.5642, [(2.9886, 0.1347), (0.8035, 0.0686), (-0.1799, 0.0331)]),
        ("orthogonal", (0, 1), 2, 0.5, [(2.8991, 0.0759), (0.8421, 0.0391), (-0.2105, 0.0203)]),
        ("orthogonal", stats.beta(2, 5), 0, 0.5, [(4.5804, 0.0156), (0.0064, 0.0122), (-1.4548, 0.1348)]),
        ("orthogonal", stats.beta(2, 5), 1, 0.5, [(4.4344, 0.0282), (0.0792, 0.0163), (-1.3321, 0.1358)]),
        ("koh", None, 0, 0.5, [(2.2932, 0.4516), (1.1508, 0.2261), (0.4807, 0.4050)]),
        ("none", None, 0, None, [(3.9781, 0.0103)]),
    ],
)
def test_pedagogical(kind, over, order, sd, expected):
    x = np.linspace(0, 0.8, 17)
    bias = oc.Bias(kind, "matern52" if order == 2 else "matern32", 3**0.5 / 2, sd)
    options = {"bias": bias, "loss": oc.Loss(over, order), "noise_sd": 0.02, "ess": ESS, "seed": 1}
    fit = oc.calibrate(line, x, PEDAGOGICAL.reality(x), {"t": stats.norm(0, 1)}, **options)
    assert_parameters_match(fit, expected[:1])
    band = fit.predict([0.5, 1], "bias")
    for index, reference in enumerate(expected[1:]):
        assert_moments_match(band.mean[index], band.sd[index], reference)
        assert_moments_match(band.draws[:, index].mean(), band.draws[:, index].std(), reference)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        (0, [(1.7467, 0.1552), (0.5958, 0.0548), (0.5625, 0.3067)]),
        (1, [(1.5706, 0.2515), (0.3919, 0.1060), (0.8564, 0.2737)]),
    ],
)
def test_two_inputs(order, expected):
    x1, x2 = (grid.ravel() for grid in np.meshgrid([0, 0.25, 0.5, 0.75], [0, 0.5, 1, 1.5, 2]))
    fit = oc.calibrate(
        "a * x1 * x2 + b * x2",
        {"x1": x1, "x2": x2},
        np.exp(x1) * np.sin(x2) + x1,
        {"a": stats.norm(0, 10), "b": stats.norm(0, 10)},
        bias=oc.Bias(lengthscale=(0.6, 1), sd=1),
        loss=oc.Loss([(0, 1), (0, 2)], order),
        noise_sd=0.05,
        ess=ESS,
        seed=1,
    )
    assert_parameters_match(fit, expected[:2])
    band = fit.predict({"x1": [1], "x2": [1]}, "bias")
    assert_moments_match(band.mean[0], band.sd[0], expected[2])


@pytest.mark.parametrize(
    ("kind", "order", "expected"),
    [
        ("orthogonal", 0, [(5.148, 0.096), (4.107, 0.158), (3.699, 0.033)]),
        ("orthogonal", 1, [(4.230, 0.079), (2.553, 0.149), (4.329, 0.069)]),
        ("koh", 0, [(3.62, 0.40), (1.31, 0.80), (6.11, 1.39)]),
    ],
)
def test_ion_channel(data, kind, order, expected):
    x, y = pd.read_csv(data / "ion_channel" / "ion_channel.csv").to_numpy().T[-2:]
    options = {
        "bias": oc.Bias(kind, "matern32", 3**0.5, 0.02),
        "loss": oc.Loss(order=order),
        "noise_sd": 0.001,
    }
    fit = oc.calibrate(ion_channel, x, y, ION_CHANNEL_PARAMS, ess=8000, seed=1, **options)
    assert_parameters_match(fit, expected)
