"""Emulated fits, `design` and `LogPosterior` infer the same noise as a direct fit."""

import numpy as np
import pytest
from scipy import stats

import orthocal as oc
from orthocal.mathematics import LogPosterior

X = np.linspace(0.5, 3, 60)
OUTLIER_ROW = 20
PARAMS = {"a": (1, 3)}
SLOPES = np.linspace(1, 3, 10)


def evaluate_model(x, a):
    return a * x


def simulate_measurements():
    """Return measurements with AR(1) noise whose sd is proportional to the signal, and one outlier."""
    correlation = 0.7 ** np.abs(np.subtract.outer(np.arange(len(X)), np.arange(len(X))))
    y = 2 * X + 0.03 * X * (np.linalg.cholesky(correlation) @ np.random.default_rng(1).normal(size=len(X)))
    y[OUTLIER_ROW] += 1.5
    return y


Y = simulate_measurements()
NOISE = oc.Noise(variance="signal", correlation="ar1")
RUNS = oc.Runs(X, {"a": SLOPES}, np.outer(SLOPES, X))


def calibrate_model(model=evaluate_model, **options):
    return oc.calibrate(model, X, Y, PARAMS, **{"noise": NOISE, "ess": 400, "seed": 1} | options)


def get_noise(fit):
    return fit.record.outputs[0].measured.noise


@pytest.fixture(scope="module")
def direct_fit():
    return calibrate_model()


@pytest.mark.parametrize(
    "options",
    [{"model": RUNS}, {"budget": oc.Budget(12, journal=False, workers=1)}],
    ids=["run table", "budget"],
)
def test_an_emulated_fit_matches_the_direct_fit(direct_fit, options):
    fit = calibrate_model(**options)
    noise, expected_noise = get_noise(fit), get_noise(direct_fit)
    assert noise.outliers.row_indices.tolist() == [OUTLIER_ROW]
    np.testing.assert_allclose(noise.row_sds, expected_noise.row_sds, rtol=0.05)
    assert noise.autocorrelation.neighbour_correlation == pytest.approx(
        expected_noise.autocorrelation.neighbour_correlation, abs=0.05
    )
    actual, expected = fit.estimates()["a"], direct_fit.estimates()["a"]
    assert actual.mean == pytest.approx(expected.mean, abs=0.3 * expected.sd)
    assert actual.sd == pytest.approx(expected.sd, rel=0.25)


def test_journalled_runs_are_reused_with_another_noise_setting(tmp_path):
    journal = tmp_path / "runs.jsonl"
    budget = oc.Budget(12, journal=journal, workers=1, version="1")
    calibrate_model(budget=budget, noise="iid", ess=50)
    expected_content = journal.read_bytes()
    fit = calibrate_model(budget=budget, noise="auto", ess=50)
    assert OUTLIER_ROW in get_noise(fit).outliers.row_indices
    assert journal.read_bytes() == expected_content


def test_design_selects_runs_for_the_posterior_under_its_noise_setting():
    """The outlier widens the posterior several times unless it is down-weighted."""
    spreads = {
        noise: oc.design(PARAMS, 8, x=X, y=Y + 30 * (X[OUTLIER_ROW] == X), runs=RUNS, noise=noise)["a"].std()
        for noise in ("auto", "iid")
    }
    assert spreads["iid"] > 3 * spreads["auto"]


def test_log_posterior_is_the_dense_likelihood_under_the_noise_that_calibrate_infers():
    options = {"bias": "none", "noise": oc.Noise(correlation="ar1"), "noise_sd": 0.03 * X}
    noise = get_noise(calibrate_model(**options, ess=50))
    assert OUTLIER_ROW in noise.outliers.row_indices
    lags = np.abs(np.subtract.outer(np.arange(len(X)), np.arange(len(X))))
    covariance = noise.autocorrelation.fraction * np.exp(-lags / noise.autocorrelation.length)
    np.fill_diagonal(covariance, 1)
    covariance[noise.outliers.row_indices, noise.outliers.row_indices] = noise.outliers.inflation**2
    distribution = stats.multivariate_normal(Y, covariance * np.outer(0.03 * X, 0.03 * X))
    slopes = np.linspace(1.9, 2.1, 5)[:, None]
    actual = LogPosterior(evaluate_model, X, Y, PARAMS, **options)(slopes)
    np.testing.assert_allclose(np.diff(actual), np.diff(distribution.logpdf(slopes * X)), atol=1e-3)
