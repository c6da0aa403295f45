import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import orthocal as oc
from benchmarks import nist
from benchmarks.problems import ION_CHANNEL_PARAMS, ion_channel, ion_channel_matrix

NIST_SETS = [
    "Bennett5",
    "BoxBOD",
    "Chwirut1",
    "Chwirut2",
    "DanWood",
    "ENSO",
    "Eckerle4",
    "Hahn1",
    "Kirby2",
    "Misra1a",
    "Misra1b",
    "Misra1c",
    "Misra1d",
    "Nelson",
    "Rat42",
    "Rat43",
    "Roszman1",
    "Thurber",
]


@pytest.fixture(scope="module")
def recording(data):
    return pd.read_csv(data / "ion_channel" / "ion_channel.csv").to_numpy().T


@pytest.fixture(scope="module")
def channel_draws(recording):
    return oc.calibrate(ion_channel, *recording, ION_CHANNEL_PARAMS, seed=1).record.theta


def test_ion_channel_agrees_across_seeds(recording, channel_draws):
    assert channel_draws.mean(axis=0) == pytest.approx([5.16, 4.13, 3.70], abs=0.02)
    other = oc.calibrate(ion_channel, *recording, ION_CHANNEL_PARAMS, seed=2).record.theta
    assert (np.abs(other.mean(axis=0) - channel_draws.mean(axis=0)) < 0.1 * channel_draws.std(axis=0)).all()


def test_ion_channel_over_the_measured_times(recording):
    draws = oc.calibrate(ion_channel, *recording, ION_CHANNEL_PARAMS, loss=oc.Loss("data"), seed=1).draws[
        "t1"
    ]
    assert draws.mean() == pytest.approx(5.375, abs=0.02)


def test_ion_channel_through_a_loose_solver(recording, channel_draws):
    def solve_by_ivp(x, t1, t2, t3):
        matrix, times = ion_channel_matrix(t1, t2, t3), np.exp(x)
        return solve_ivp(lambda _, state: matrix @ state, (0, times[-1]), [0, 0, 0, 1.0], t_eval=times).y[0]

    theta = oc.calibrate(solve_by_ivp, *recording, ION_CHANNEL_PARAMS, seed=1).record.theta
    assert (np.abs(theta.mean(axis=0) - channel_draws.mean(axis=0)) < 0.25 * channel_draws.std(axis=0)).all()


def test_box_coutie(data):
    def intermediate(time, first, second):
        k1, k2 = 10 ** (first - 3), 10 ** (second - 3)
        return 100 * k1 * (np.exp(-k1 * time) - np.exp(-k2 * time)) / (k2 - k1)

    table = pd.read_csv(data / "box_coutie" / "box_coutie.csv")
    fit = oc.calibrate(
        intermediate, table.time, table.M2, {"first": (0.5, 1.5), "second": (0.5, 1.5)}, seed=1
    )
    assert fit.converged
    assert [parameter.least_squares for parameter in fit.record.parameters] == pytest.approx(
        [1.0739, 0.8178], abs=2e-4
    )
    assert fit.record.theta.mean(axis=0) == pytest.approx([1.0739, 0.8178], abs=0.04)
    assert fit.estimates()["noise_sd"].low < 25.8**0.5 < fit.estimates()["noise_sd"].high


@pytest.mark.parametrize("name", NIST_SETS)
def test_nist_certified_values(data, name):
    # The certified values weight all rows equally, and Chwirut1 and Thurber have noise that varies with the signal.
    # Bennett5's noise is correlated, which lengthens its curved ridge until the sampler stops unconverged.
    noise = "iid" if name in ("Chwirut1", "Thurber", "Bennett5") else "auto"
    fit, deviation = nist.fit_set(data / "nist_strd", name, noise=noise)
    assert fit.converged
    assert deviation < 1
