"""Leave-one-out against a dense closed form and against real refits, and the comparison built on it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter

import orthocal as oc
from benchmarks.problems import ION_CHANNEL_PARAMS, ONE_PARAMETER, PEDAGOGICAL, ion_channel, line
from orthocal.diagnostics.leave_one_out import estimator as module
from orthocal.diagnostics.leave_one_out.conditionals import LeftOut
from tests.support.text import unwrapped

LENGTHSCALE, BIAS_SD, PRIOR_MEAN, PRIOR_SD = 0.4, 0.5, 3.0, 1.0
UNIT_INTERVAL_LOSS = oc.Loss(over=(0, 1))


def compute_matern52(left, right, lengthscale):
    s = np.sqrt(5) * np.abs(left[:, None] - right) / lengthscale
    return BIAS_SD**2 * (1 + s + s**2 / 3) * np.exp(-s)


def compute_dense_loo(xs, ys, gradients, noise_sd, kind, lengthscale=LENGTHSCALE):
    """Exact leave-one-out for outputs t·gradient(x) with a normal prior: the model's mean, and a normal.

    A two-dimensional `noise_sd` is the noise's covariance.
    """
    count = len(xs)
    x, y, output = np.concatenate(xs), np.concatenate(ys), np.repeat(np.arange(count), list(map(len, xs)))
    slope = np.concatenate([gradient(own) for gradient, own in zip(gradients, xs, strict=True)])
    covariance = compute_matern52(x, x, lengthscale) * (output[:, None] == output) * (kind != "none")
    if kind in ("orthogonal", "projected"):
        nodes = (np.arange(1000) + 0.5) / 1000
        h = np.concatenate(
            [
                compute_matern52(own, nodes, lengthscale) @ g(nodes)
                for g, own in zip(gradients, xs, strict=True)
            ]
        )
        variance = sum(g(nodes) @ compute_matern52(nodes, nodes, lengthscale) @ g(nodes) for g in gradients)
        if kind == "orthogonal":
            covariance -= np.outer(h, h) / variance
        else:
            tangent = slope / sum(g(nodes) @ g(nodes) for g in gradients)
            covariance += variance * np.outer(tangent, tangent) - np.outer(tangent, h) - np.outer(h, tangent)
    noise_covariance = noise_sd if np.ndim(noise_sd) == 2 else np.diag(np.broadcast_to(noise_sd, len(x)) ** 2)
    covariance += noise_covariance + PRIOR_SD**2 * np.outer(slope, slope)
    precision = np.linalg.inv(covariance)
    pulls, variance = precision @ (y - PRIOR_MEAN * slope), 1 / np.diag(precision)
    t = PRIOR_MEAN + PRIOR_SD**2 * (slope @ pulls - slope @ precision * pulls * variance)
    return t * slope, stats.norm(y - pulls * variance, np.sqrt(variance))


def fit_fixed_hyperparameters(
    model, x, y, kind, noise_sd, loss=UNIT_INTERVAL_LOSS, lengthscale=LENGTHSCALE, **options
):
    bias = oc.Bias(kind, lengthscale=lengthscale, sd=BIAS_SD)
    prior = {"t": stats.norm(PRIOR_MEAN, PRIOR_SD)}
    return oc.calibrate(model, x, y, prior, bias=bias, loss=loss, noise_sd=noise_sd, seed=1, **options)


def assert_matches(loo, model, exact, indices=slice(None), tolerance=0.12):
    found, sd = loo.corrected, exact.std()[indices]
    assert np.abs((found.mean - exact.mean()[indices]) / sd).max() < tolerance
    assert found.sd == pytest.approx(sd, rel=tolerance)
    assert np.abs((found.low - exact.ppf(0.025)[indices]) / sd).max() < 3 * tolerance
    assert np.abs((found.high - exact.ppf(0.975)[indices]) / sd).max() < 3 * tolerance
    assert np.abs((loo.model.mean - model[indices]) / loo.model.sd).max() < 1.5 * tolerance


@pytest.mark.parametrize("kind", ["orthogonal", "projected", "koh", "none"])
@settings(max_examples=3)
@given(seed=st.integers(0, 1000), replicates=st.integers(1, 3))
def test_a_linear_model_matches_the_closed_form(kind, seed, replicates):
    rng = np.random.default_rng(seed)
    x = rng.permutation(np.repeat(rng.random(12), replicates))
    noise_sd = rng.uniform(0.1, 0.3, len(x))
    y = (3.5 * x if kind == "none" else PEDAGOGICAL.reality(x)) + noise_sd * rng.standard_normal(len(x))
    loo = fit_fixed_hyperparameters(line, x, y, kind, noise_sd).loo()
    model, exact = compute_dense_loo([x], [y], [lambda x: x], noise_sd, kind)
    assert_matches(loo, model, exact)
    assert loo.corrected.elpd == pytest.approx(exact.logpdf(y).sum(), abs=0.3)
    assert loo.corrected.elpd_se == pytest.approx(exact.logpdf(y).std(ddof=1) * len(y) ** 0.5, rel=0.1)
    assert loo.corrected.mean_absolute_error["y"] == pytest.approx(np.abs(y - exact.mean()).mean(), rel=0.03)


@pytest.mark.parametrize("kind", ["orthogonal", "projected"])
def test_outputs_measured_at_different_inputs_share_the_constraint(kind):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 14)
    is_u = np.arange(14) % 2 == 0
    u = np.where(is_u, PEDAGOGICAL.reality(x) + 0.05 * rng.standard_normal(14), np.nan)
    v = np.where(is_u, np.nan, 3.2 + 0.5 * x + 0.05 * rng.standard_normal(14))
    loss = oc.Loss(over=(0, 1), weights={"u": 1, "v": 1})
    loo = fit_fixed_hyperparameters(
        lambda x, t: {"u": t * x, "v": t + 0 * x}, x, {"u": u, "v": v}, kind, 0.05, loss
    ).loo()
    assert loo.rows.tolist() == [*range(0, 14, 2), *range(1, 14, 2)]
    assert [loo.outputs[k] for k in loo.output] == ["u"] * 7 + ["v"] * 7
    xs, ys = [x[is_u], x[~is_u]], [u[is_u], v[~is_u]]
    assert_matches(loo, *compute_dense_loo(xs, ys, [lambda x: x, np.ones_like], 0.05, kind))


def test_one_row_on_a_peak_determines_the_tangent_term():
    def compute_peak(x):
        return np.exp(-0.5 * ((x - 0.5) / 0.04) ** 2)

    x = np.linspace(0, 1, 11)
    y = 3.3 * compute_peak(x) + 0.6 * np.sin(3 * x) + np.random.default_rng(0).normal(0, 0.02, len(x))
    loo = fit_fixed_hyperparameters(lambda x, t: t * compute_peak(x), x, y, "projected", 0.02).loo()
    model, exact = compute_dense_loo([x], [y], [compute_peak], 0.02, "projected")
    assert exact.std()[5] > 20 * 0.02
    assert_matches(loo, model, exact)


def test_many_rows_are_sampled_and_read_through_the_knots(monkeypatch):
    monkeypatch.setattr(module, "MAX_LEFT_OUT_COUNT", 200)
    rng = np.random.default_rng(0)
    x = rng.random(600)
    y = PEDAGOGICAL.measure(x, rng)
    fit = fit_fixed_hyperparameters(line, x, y, "orthogonal", 0.2)
    assert len(fit.record.outputs[0].bias.inducing_indices) < 100
    loo, (model, exact) = fit.loo(), compute_dense_loo([x], [y], [lambda x: x], 0.2, "orthogonal")
    assert_matches(loo, model, exact, loo.rows, tolerance=0.03)
    assert loo.corrected.elpd == pytest.approx(3 * exact.logpdf(y)[loo.rows].sum(), abs=1)
    assert "a sample of 200 of the 600 measurements" in str(loo)


def test_a_long_rough_trace_matches_the_closed_form():
    rng = np.random.default_rng(0)
    x = np.append(np.linspace(0, 1, 900), [0.0, 1.0])
    y = 3 * x + 0.5 * np.sin(300 * x) + 0.05 * rng.standard_normal(len(x))
    fit = fit_fixed_hyperparameters(line, x, y, "orthogonal", 0.05, lengthscale=0.006)
    assert fit.record.outputs[0].bias.reduced_basis
    assert_matches(
        fit.loo(), *compute_dense_loo([x], [y], [lambda x: x], 0.05, "orthogonal", 0.006), tolerance=0.03
    )


def test_a_measurement_that_alone_pins_theta_down_gets_its_full_width():
    x = np.append(np.linspace(0.01, 0.1, 6), 1.0)
    y = 3.4 * x + 0.05 * np.random.default_rng(0).standard_normal(7)
    loo = fit_fixed_hyperparameters(line, x, y, "none", 0.05).loo()
    assert_matches(loo, *compute_dense_loo([x], [y], [lambda x: x], 0.05, "none"))
    assert loo.corrected.sd[-1] > 5 * 0.05
    assert loo.is_reliable.all()


def sample_ar1_noise(count, rng):
    return lfilter([0.6], [1, -0.8], rng.standard_normal(count))


def build_noise_covariance(noise, rows):
    """The dense covariance of the fitted noise, and the variance that the outliers' inflation adds."""
    covariance = np.eye(len(rows))
    if part := noise.autocorrelation:
        distances = np.abs(part.positions[rows, None] - part.positions[rows])
        covariance = (1 - part.fraction) * covariance + part.fraction * np.exp(-distances / part.length)
    inflation = np.ones(len(noise.scale_factors))
    inflation[noise.outliers.row_indices] = noise.outliers.inflation
    excess = noise.known_sd**2 * (inflation[rows] ** 2 - 1)
    return noise.known_sd**2 * covariance + np.diag(excess), excess


@pytest.mark.parametrize(
    ("kind", "row_count", "replicate_count", "max_left_out_count", "correlation", "solver"),
    [
        ("orthogonal", 24, 2, 2000, "ar1", "dense"),
        ("orthogonal", 40, 1, 2000, "none", "dense"),
        ("orthogonal", 400, 1, 2000, "ar1", "inducing points"),
        ("koh", 400, 2, 100, "ar1", "inducing points"),
        ("none", 60, 1, 2000, "ar1", "no bias"),
    ],
)
def test_fitted_noise_matches_the_closed_form(
    monkeypatch, kind, row_count, replicate_count, max_left_out_count, correlation, solver
):
    monkeypatch.setattr(module, "MAX_LEFT_OUT_COUNT", max_left_out_count)
    rng = np.random.default_rng(0)
    x = np.repeat(np.linspace(1, 0, row_count // replicate_count), replicate_count)
    noise = sample_ar1_noise(row_count, rng) if correlation == "ar1" else rng.standard_normal(row_count)
    y = (3.5 * x if kind == "none" else PEDAGOGICAL.reality(x)) + 0.1 * noise
    y[[3, 8, 17]] += [np.nan, 2, -3]
    specification = oc.Noise(correlation=correlation)
    fit = fit_fixed_hyperparameters(line, x, y, kind, 0.1, noise=specification, ess=1000)
    output, rows, loo = fit.record.outputs[0], np.flatnonzero(~np.isnan(y)), fit.loo()
    inducing_count, outliers = len(output.bias.inducing_indices), output.measured.noise.outliers
    assert {0: "no bias", len(rows): "dense"}.get(inducing_count, "inducing points") == solver
    assert sorted(outliers.row_indices) == [8, 17]
    covariance, excess = build_noise_covariance(output.measured.noise, rows)
    model, fitted = compute_dense_loo([x[rows]], [y[rows]], [lambda x: x], covariance, kind)
    exact, indices = (
        stats.norm(fitted.mean(), np.sqrt(fitted.var() - excess)),
        np.searchsorted(rows, loo.rows),
    )
    assert_matches(loo, model, exact, indices, tolerance=0.05)
    rate, typical_excess = 2 / len(rows), excess.sum() / 2
    inflated = stats.norm(exact.mean(), np.sqrt(exact.var() + typical_excess))
    density = (1 - rate) * exact.pdf(y[rows]) + rate * inflated.pdf(y[rows])
    assert loo.corrected.log_density == pytest.approx(np.log(density)[indices], abs=0.1)


@pytest.mark.parametrize("kind", ["orthogonal", "none"])
def test_theta_is_integrated_out_under_correlated_noise(kind):
    x = np.append(np.linspace(0.002, 0.03, 199), [1.0])[::-1]
    x[1] = x[2]  # a replicate, so that the series runs in row order
    y = 3.4 * x + 0.1 * sample_ar1_noise(len(x), np.random.default_rng(0))
    noise = oc.Noise(correlation="ar1", tails="normal")
    fit = fit_fixed_hyperparameters(line, x, y, kind, 0.1, noise=noise, ess=1000)
    rows = np.arange(len(x))
    covariance = build_noise_covariance(fit.record.outputs[0].measured.noise, rows)[0]
    exact = compute_dense_loo([x], [y], [lambda x: x], covariance, kind)[1]
    marginal = LeftOut(fit.record, fit.model, rows, 0 * rows, np.arange(40)).marginalise_theta(rows)
    assert np.sqrt(marginal.variance[0]) == pytest.approx(exact.std(), rel=0.02)
    assert (marginal.loo_residual[0] - (y - exact.mean())) / exact.std() == pytest.approx(0, abs=0.03)


def assert_matches_refits(model, x, y, params, rows, **options):
    # Leave-one-out is conditional on the form of the noise, which a refit would select again.
    options |= {"noise": "iid"}
    loo = oc.calibrate(model, x, y, params, seed=1, **options).loo()
    for row in rows:
        others = np.where(np.arange(len(y)) == row, np.nan, y)
        refit = oc.calibrate(model, x, others, params, seed=2, ess=1000, **options)
        band, model_band = refit.predict(x[[row]], "measurement"), refit.predict(x[[row]], "model")
        assert loo.corrected.mean[row] == pytest.approx(band.mean[0], abs=0.25 * band.sd[0])
        assert loo.corrected.sd[row] == pytest.approx(band.sd[0], rel=0.2)
        assert loo.model.mean[row] == pytest.approx(model_band.mean[0], abs=0.35 * model_band.sd[0] + 1e-12)
    return loo


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Gu-Wang", {}),
        ("Decay", {"loss": oc.Loss(over=(0, 3), order=1)}),
        ("Decay", {"bias": "koh"}),
        ("Pedagogical", {"params": {"t": (2, 3.3)}}),
    ],
)
def test_inferred_hyperparameters_match_refits(name, options):
    problem, rng = ONE_PARAMETER[name], np.random.default_rng(3)
    x = problem.design(16, rng)
    options = {"loss": oc.Loss(over=problem.domain), "params": problem.params} | options
    assert_matches_refits(problem.model, x, problem.measure(x, rng), rows=[7, 15], **options)


def test_an_emulated_fit_matches_a_refit():
    problem, rng = ONE_PARAMETER["Decay"], np.random.default_rng(3)
    inputs, t = stats.qmc.scale(stats.qmc.LatinHypercube(2, rng=rng).random(25), [-0.1, 0.5], [3.1, 1.3]).T
    runs, x = oc.Runs(inputs, {"t": t}, problem.model(inputs, t)), problem.design(20, rng)
    assert_matches_refits(runs, x, problem.measure(x, rng), {"t": (0.6, 1.2)}, [0], loss=oc.Loss(over=(0, 3)))


def test_a_gross_outlier_is_marked_as_unreliable():
    x = np.linspace(0, 1, 20)
    y = 3 * x + 0.1 * np.random.default_rng(0).standard_normal(20) + 3 * (np.arange(20) == 8)
    loo = oc.calibrate(line, x, y, {"t": (2, 6)}, bias="none", noise="iid", seed=1).loo()
    assert np.flatnonzero(~loo.is_reliable).tolist() == [8]
    assert "(row 8, counting from 0)" in unwrapped(loo)


def test_the_ion_channels_first_point_matches_a_refit(data):
    x, y = np.loadtxt(data / "ion_channel" / "ion_channel.csv", delimiter=",", skiprows=1, unpack=True)
    loo = assert_matches_refits(ion_channel, x, y, ION_CHANNEL_PARAMS, [0], loss=oc.Loss(over=(x[0], x[-1])))
    assert loo.model.mean_absolute_error["y"] > 2 * loo.corrected.mean_absolute_error["y"]
    assert loo.corrected.coverage >= 17 / 19


@pytest.fixture(scope="module")
def fits():
    return {
        bias: PEDAGOGICAL.fit(40, 1, bias=bias, noise="iid", ess=500)
        for bias in ("none", "orthogonal", "koh")
    }


def test_a_loaded_fit_needs_no_model(fits, tmp_path):
    fits["orthogonal"].save(tmp_path / "fit.nc")
    before, after = fits["orthogonal"].loo(), oc.load(tmp_path / "fit.nc").loo()
    assert after.corrected.log_density == pytest.approx(before.corrected.log_density, abs=1e-4)
    assert after.model.mean == pytest.approx(before.model.mean, abs=1e-4)


def test_compare_ranks_by_paired_differences(fits):
    comparison = oc.compare(fits)
    assert list(comparison)[-1] == "none"
    assert comparison[comparison.best].difference == comparison[comparison.best].difference_se == 0
    gaps = fits["none"].loo().corrected.log_density - fits[comparison.best].loo().corrected.log_density
    assert comparison["none"].difference == pytest.approx(gaps.sum())
    assert comparison["none"].difference_se == pytest.approx(gaps.std(ddof=1) * 40**0.5)
    assert [rank.is_clearly_worse for rank in comparison.values()] == [False, False, True]
    assert "clearly predicts better than none" in unwrapped(comparison)


def test_compare_refuses_what_cannot_be_compared(fits):
    with pytest.raises(oc.InputError, match="'a' and 'b' are of different measurements"):
        oc.compare({"a": fits["none"], "b": PEDAGOGICAL.fit(40, 2, bias="none", ess=100)})
    for bad in (list(fits.values()), {"a": fits["none"]}, {"a": fits["none"], "b": 1}):
        with pytest.raises(oc.InputError, match="two or more fits by name"):
            oc.compare(bad)
