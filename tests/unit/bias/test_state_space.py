"""The state-space solver on long series with a rough bias, against dense algebra."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orthocal as oc
from benchmarks.agreement import PARAMS, build_dense_posterior, compute_posterior_errors, line
from benchmarks.large_problems import RIPPLED, decay, ripples
from examples import herg  # examples/herg.py
from orthocal.bias.kernels import Correlation, Kernel, Sites
from orthocal.bias.solvers.bins import Bins
from orthocal.bias.solvers.markov import MarkovCorrelation
from orthocal.posterior.pilot import basis_selection, state_space

ROW_COUNT = 450
X = np.sort(np.random.default_rng(0).random(ROW_COUNT))
NOISE = np.random.default_rng(1).standard_normal(ROW_COUNT)
FIXED_HYPERPARAMETERS = {"bias": oc.Bias(lengthscale=0.01, sd=0.25), "noise_sd": 0.02}


def uses_state_space(fit):
    return fit.record.outputs[0].bias.reduced_basis is not None


def assert_same_moments(draws, reference, mean_tolerance=0.1, sd_tolerance=0.05):
    for name, values in reference.items():
        assert abs(draws[name].mean() - values.mean()) < mean_tolerance * values.std(), name
        assert draws[name].std() == pytest.approx(values.std(), rel=sd_tolerance), name


@given(
    seed=st.integers(0, 1000),
    point_count=st.integers(1, 150),
    family=st.sampled_from(["matern32", "matern52"]),
    lengthscale=st.sampled_from([0.002, 0.05, 3.0]),
    series_count=st.integers(1, 3),
)
def test_recursions_equal_dense_matrices(seed, point_count, family, lengthscale, series_count):
    rng = np.random.default_rng(seed)
    kernel, lengthscales = Kernel(family, (0, 1), (True, False)), np.array([2.0, lengthscale])
    # Unsorted, with ties, and with derivatives among the sites.
    points = np.column_stack([rng.integers(series_count, size=point_count), rng.random(point_count).round(2)])
    sites = Sites(
        points, np.column_stack([np.zeros(point_count), rng.integers(2, size=point_count)]).astype(np.int8)
    )
    dense, vectors = Correlation(kernel, sites)(lengthscales[None])[0], rng.standard_normal((3, point_count))
    noise = np.diag(dense) * rng.uniform(1e-4, 1e-2, point_count)
    precision = np.linalg.inv(dense + np.diag(noise))

    correlation = MarkovCorrelation(kernel, sites, lengthscales)
    cholesky_factor = correlation.compute_cholesky(noise)
    whitener = cholesky_factor.compute_inverse()

    for actual, expected in [
        (correlation(vectors), vectors @ dense),
        (cholesky_factor(cholesky_factor(vectors, transposed=True)), vectors @ (dense + np.diag(noise))),
        (whitener(whitener(vectors), transposed=True), vectors @ precision),
        (whitener.sum_column_squares(), np.diag(precision)),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-7 * np.abs(expected).max())
    assert -2 * cholesky_factor.compute_log_determinant() == pytest.approx(
        np.linalg.slogdet(precision)[1], abs=1e-6
    )


@given(seed=st.integers(0, 1000), point_count=st.integers(1, 200), width=st.sampled_from([0.01, 0.2]))
def test_bins_preserve_lines_and_have_independent_noise(seed, point_count, width):
    rng = np.random.default_rng(seed)
    points = np.column_stack([rng.integers(2, size=point_count), rng.random(point_count).round(3)])
    precision = rng.uniform(0.1, 10, point_count)
    bins = Bins.from_width(Kernel("matern52", (0, 1), (True, False)), points, precision, width)
    weights = bins.weights.toarray()

    np.testing.assert_allclose(bins.reduce_values(points @ [5, 2]), bins.points @ [5, 2], atol=1e-7)
    np.testing.assert_allclose(bins.expand_values(bins.points @ [5, 2]), points @ [5, 2], atol=1e-7)
    # The information is diagonal, except where a bin's only input is split between two coincident points.
    information = weights.T @ (weights * precision[:, None])
    is_apart = np.abs(bins.points[:, 1, None] - bins.points[:, 1]) > 1e-6
    np.testing.assert_allclose(information[is_apart], 0, atol=1e-9)
    np.testing.assert_allclose(information.sum(axis=1), bins.precision)


@pytest.mark.parametrize("case", ["box with a gap", "replicates over the data", "noise by row", "koh"])
def test_rough_series_agrees_with_the_dense_posterior(case):
    x = np.append(X[:350], X[::4][:100]) if "replicates" in case else X
    noise_sd = 0.01 + 0.03 * x if case == "noise by row" else None
    y = RIPPLED.reality(x) + NOISE * (0.02 if noise_sd is None else noise_sd)
    y[(x > 0.45) & (x < 0.5) & ("gap" in case)] = np.nan
    loss = oc.Loss(over="data" if "data" in case else (0, 1))
    bias = "koh" if case == "koh" else "orthogonal"
    fit = oc.calibrate(line, x, y, PARAMS, bias=bias, loss=loss, noise_sd=noise_sd, ess=6000, seed=1)
    dense = build_dense_posterior(fit, [(0, 1)], 500)

    assert uses_state_space(fit)
    assert np.less(compute_posterior_errors(fit, dense, 16), (0.1, 0.05, 0.01)).all()
    new_inputs = np.array([-0.02, 0.1, 0.33, 0.47, 0.7, 1.005])
    band, (mean, sd, _) = fit.predict(new_inputs), dense.compute_moments(fit, 16, new_inputs[:, None])
    np.testing.assert_allclose((band.mean - mean) / sd, 0, atol=0.1)
    # The dense posterior is stationary, so the extrapolation term of docs/method/method.md is added to it.
    low, high = (x.min(), x.max()) if "data" in case else (0, 1)
    distance = np.abs(new_inputs - np.clip(new_inputs, low, high)) / (high - low)
    extrapolation_sd = 3 * distance * np.sqrt(np.mean(fit.hyperparameters["bias_sd"] ** 2))
    np.testing.assert_allclose(band.sd, np.hypot(sd, extrapolation_sd), rtol=0.07)


def evaluate_two_outputs(x, a, k):
    return {"level": decay(x, a, k), "rate": k * x}


@pytest.mark.parametrize("case", ["sobolev", "beyond the data", "two outputs", "two experiments"])
def test_nonlinear_model_agrees_with_the_dense_path(case, monkeypatch):
    model, x, y, options = (
        decay,
        X,
        RIPPLED.reality(X) + 0.02 * NOISE,
        FIXED_HYPERPARAMETERS | {"ess": 6000, "seed": 1},
    )
    if case == "sobolev":
        options["loss"] = oc.Loss(order=1, length=0.02, over=(0.4, 0.6))
    elif case == "beyond the data":
        options["loss"] = oc.Loss(over=(-0.2, 1.2))
    elif case == "two outputs":
        model, y = (
            evaluate_two_outputs,
            {"level": y, "rate": np.where(np.arange(ROW_COUNT) % 9, np.nan, 2 * X + 0.02 * NOISE)},
        )
        options["loss"] = oc.Loss(over="data")
    else:
        model, x = lambda x, a, k: decay(x["t"], a, k), {"run": np.resize(["one", "two"], ROW_COUNT), "t": X}
        options |= {"bias": oc.Bias(lengthscale=(2, 0.01), sd=0.25), "loss": oc.Loss(over="data")}
    monkeypatch.setattr(basis_selection, "_MAX_SERIES_INDUCING_POINTS", 100)
    fit = oc.calibrate(model, x, y, RIPPLED.params, **options)
    monkeypatch.setattr(basis_selection, "_MAX_UNCOMPRESSED_POINTS", (ROW_COUNT,) * 4)
    dense = oc.calibrate(model, x, y, RIPPLED.params, **options)

    assert uses_state_space(fit)
    assert not uses_state_space(dense)
    assert_same_moments(fit.draws, dense.draws)


def test_bins_agree_with_the_exact_recursion(monkeypatch):
    problem = replace(RIPPLED, noise_sd=0.1)
    monkeypatch.setattr(basis_selection, "_MAX_SERIES_INDUCING_POINTS", 50)
    fit = problem.fit(10_000, 1, ess=6000, noise="iid")
    monkeypatch.setattr(state_space, "compute_max_bin_width", lambda *_: 0.0)
    unbinned = problem.fit(10_000, 1, ess=6000, noise="iid")

    assert (
        fit.record.outputs[0].bias.reduced_basis.bin_width
        > unbinned.record.outputs[0].bias.reduced_basis.bin_width
        == 0
    )
    assert_same_moments(fit.draws, unbinned.draws)
    assert_same_moments(fit.hyperparameters, unbinned.hyperparameters, mean_tolerance=0.3, sd_tolerance=0.2)


def test_hyperparameters_on_a_thin_ridge():
    """Exact factorisation of every proposal gives 0.0193 ± 0.0017; interpolation with a poor curvature, 0.029."""
    lengthscales = RIPPLED.fit(50_000, 1, noise="iid").hyperparameters["lengthscale"]
    assert lengthscales.mean() == pytest.approx(0.0193, abs=0.0005)
    assert lengthscales.std() == pytest.approx(0.0017, rel=0.2)


def test_ripple_finer_than_the_initial_bins_is_not_attributed_to_noise():
    x, rng = np.linspace(0, 1, 8000), np.random.default_rng(0)
    y = 2 * x + 0.1 * np.sin(3500 * x) + rng.normal(0, 0.05, len(x))
    fit = oc.calibrate(line, x, y, PARAMS, seed=1)
    assert fit.draws["noise_sd"].mean() == pytest.approx(0.05, rel=0.06)


def test_relative_noise_follows_the_rough_signal():
    x, rng = np.linspace(0, 1, 1000), np.random.default_rng(0)
    y = RIPPLED.reality(x) * (1 + rng.normal(0, 0.02, len(x)))
    fit = oc.calibrate(decay, x, y, RIPPLED.params, noise_sd="relative", seed=1)
    assert fit.draws["noise_sd"].mean() == pytest.approx(0.02, rel=0.06)


def test_fitted_bias_loo_and_saving(tmp_path):
    y = RIPPLED.reality(X) + 0.02 * NOISE
    fit = oc.calibrate(line, X, y, PARAMS, seed=1, **FIXED_HYPERPARAMETERS)
    output, loo_band = fit.record.outputs[0], fit.loo().corrected
    assert np.std(output.fitted_model + output.fitted_bias - decay(X, 3, 2) - ripples(X)) < 0.02
    for row in (3, 200):
        dense = build_dense_posterior(fit, [(0, 1)], 500)
        dense.x, dense.y, dense.noise_sd = (np.delete(a, row, axis=0) for a in (dense.x, y, dense.noise_sd))
        mean, sd, _ = dense.compute_moments(fit, predict_at=X[[row], None])
        assert loo_band.mean[row] == pytest.approx(mean[0], abs=0.1 * sd[0])
        assert loo_band.sd[row] == pytest.approx(np.hypot(sd[0], 0.02), rel=0.05)
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_allclose(
        oc.load(tmp_path / "fit.nc").predict(draws=50).mean, fit.predict(draws=50).mean, atol=0.01
    )


def test_herg_model_has_the_published_error(data):
    x, measured = herg.read_recording(data / "herg_sine_wave" / "cell5.csv")
    residuals = (measured - herg.compute_current(x, **herg.PUBLISHED)).dropna()
    assert len(residuals) == 79_600
    assert np.sqrt((residuals**2).mean()) == pytest.approx(0.0316, abs=1e-4)


def test_herg_on_every_twentieth_row(data, tmp_path):
    for name in ("sine_wave", "action_potential"):
        lines = (data / f"herg_{name}" / "cell5.csv").read_text().splitlines()
        (tmp_path / name).write_text("\n".join([lines[0], *lines[2::20]]))
    fit = herg.calibrate(tmp_path / "sine_wave")

    assert uses_state_space(fit)
    assert fit.converged
    assert {name: np.median(fit.draws[name]) for name in herg.PUBLISHED} == pytest.approx(
        herg.PUBLISHED, rel=0.15
    )
    assert fit.draws["noise_sd"].mean() < 0.008  # the residuals' sd is 0.032, and most of that is bias
    with pytest.warns(UserWarning, match="from its prior"):
        covered, width, _ = herg.validate_protocol(fit, tmp_path / "action_potential")
    assert covered > 0.6
    assert width == pytest.approx(2 * 1.96 * 0.03, rel=0.3)
