"""`bias="projected"` against the dense covariance of u − g δ, and the constraint that its draws must satisfy."""

import numpy as np
import pytest
from scipy import stats

import orthocal as oc
from benchmarks.problems import ONE_PARAMETER
from orthocal.diagnostics.residuals import compute_bias_size, compute_residuals
from orthocal.mathematics import LogPosterior, constrained_covariance
from tests.support import dense_reference as dense

LENGTHSCALE, BIAS_SD, NOISE_SD = 0.4, 0.5, 0.03
BIAS = oc.Bias("projected", lengthscale=LENGTHSCALE, sd=BIAS_SD)
LOSS = oc.Loss(over=(0, 1))
NODES, WEIGHTS = dense.compute_gauss_rule(0, 1, 200)
DECAY = ONE_PARAMETER["Decay"]
OPTIONS = {"bias": "projected", "noise": "iid", "ess": 200, "seed": 1}


def evaluate_peak(x, height, centre, width=0.05):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2)


def compute_peak_gradients(x, height, centre, width=0.05):
    shape = evaluate_peak(x, 1, centre, width)
    return np.array([shape, height * shape * (x - centre) / width**2])


def measure_peak(row_count, width=0.05):
    x = np.linspace(0, 1, row_count)
    noise = np.random.default_rng(row_count).normal(0, NOISE_SD, row_count)
    return x, evaluate_peak(x, 1.5, 0.5, width) + 0.5 * np.sin(4 * x) + noise


def compute_covariance(x, compute_gradients, nodes=NODES, weights=WEIGHTS):
    return BIAS_SD**2 * dense.compute_projected_correlation(
        x[:, None], compute_gradients(x), nodes[:, None], weights, compute_gradients(nodes), LENGTHSCALE
    )


def compute_relative_constraints(bias_draws, weighted_gradients):
    """Return each constraint's value as a fraction of the sum of its terms' magnitudes."""
    terms = bias_draws * weighted_gradients
    return np.abs(terms.sum(axis=-1)) / np.abs(terms).sum(axis=-1)


def test_prior_covariance_matches_the_dense_formula():
    x = np.linspace(0, 1, 21)
    actual = constrained_covariance(
        lambda x, height, centre: evaluate_peak(x, height, centre), x, {"height": 2, "centre": 0.45}, BIAS
    )
    assert actual == pytest.approx(
        compute_covariance(x, lambda x: compute_peak_gradients(x, 2, 0.45)), abs=1e-5
    )


# With 300 rows the peak is narrower than the inducing points' spacing, and so is outside the loss's basis.
@pytest.mark.parametrize(
    ("row_count", "width", "over"), [(30, 0.05, (0, 1)), (30, 0.05, "data"), (300, 0.01, "data")]
)
def test_density_of_a_nonlinear_model_matches_the_dense_formula(row_count, width, over):
    x, y = measure_peak(row_count, width)
    density = LogPosterior(
        lambda x, height, centre: evaluate_peak(x, height, centre, width),
        x,
        y,
        {"height": (0, 4), "centre": (0.47, 0.53)},
        bias=BIAS,
        loss=oc.Loss(over=over),
        noise_sd=NOISE_SD,
    )
    centre = density.start(50, seed=1).mean(axis=0)
    points = centre + 6 * (density.start(6, seed=2) - centre)
    rule = (x, np.ones(row_count)) if over == "data" else (NODES, WEIGHTS)
    expected = [
        dense.compute_log_density(
            y - evaluate_peak(x, *point, width),
            compute_covariance(x, lambda x, point=point: compute_peak_gradients(x, *point, width), *rule)
            + NOISE_SD**2 * np.eye(row_count),
        )
        for point in points
    ]
    assert np.ptp(expected) > 2
    assert np.ptp(density(points) - expected) < 0.03 * np.ptp(expected)


@pytest.fixture(scope="module")
def peak_fit():
    x, y = measure_peak(40)
    prior = {"height": stats.norm(2, 1)}
    return oc.calibrate(
        lambda x, height: evaluate_peak(x, height, 0.5),
        x,
        y,
        prior,
        bias=BIAS,
        loss=LOSS,
        noise_sd=NOISE_SD,
        seed=1,
    )


def test_posterior_and_predictions_of_a_linear_model_match_the_closed_form(peak_fit):
    (x, y), new = measure_peak(40), np.linspace(0.01, 0.99, 30)
    points = np.append(x, new)
    slope = evaluate_peak(points, 1, 0.5)
    prior = compute_covariance(points, lambda x: evaluate_peak(x, 1, 0.5)[None]) + np.outer(slope, slope)
    precision = np.linalg.inv(prior[:40, :40] + NOISE_SD**2 * np.eye(40))
    cross = np.vstack([slope[:40], prior[40:, :40]])
    mean = 2 * np.append(1, slope[40:]) + cross @ precision @ (y - 2 * slope[:40])
    sd = np.sqrt(np.append(1, np.diag(prior)[40:]) - np.diag(cross @ precision @ cross.T))
    heights, band = peak_fit.draws["height"], peak_fit.predict(new)
    assert np.abs((np.append(heights.mean(), band.mean) - mean) / sd).max() < 0.12
    assert np.append(heights.std(), band.sd) == pytest.approx(sd, rel=0.08)


def test_fitted_bias_includes_the_tangent_term(peak_fit):
    assert np.abs(compute_residuals(peak_fit.record.outputs[0]).values).max() < 3.5


def test_loaded_fit_predicts_without_the_model(peak_fit, tmp_path):
    peak_fit.save(tmp_path / "fit.orthocal")
    loaded = oc.load(tmp_path / "fit.orthocal")
    assert loaded.predict().mean == pytest.approx(peak_fit.predict().mean, abs=0.01 * NOISE_SD)
    assert loaded.loo().corrected.elpd == pytest.approx(peak_fit.loo().corrected.elpd, abs=0.01)


@pytest.mark.parametrize("row_count", [25, 400])
def test_draws_satisfy_the_constraint_at_their_own_theta(row_count):
    nodes, weights = dense.compute_gauss_rule(0, 3, 60)
    band = DECAY.fit(row_count, 1, **{key: OPTIONS[key] for key in ("bias", "noise", "ess")}).predict(
        nodes, what="bias", draws=50
    )
    gradients = nodes * np.exp(-band.parameters["t"][:, None] * nodes)
    assert compute_relative_constraints(band.draws, gradients * weights).max() < 0.005


def test_sobolev_loss_covers_its_own_minimiser():
    x = np.linspace(0, 1, 40)
    y = x**3 + np.random.default_rng(0).normal(0, 0.002, 40)
    fit = oc.calibrate("t * x", x, y, {"t": (0, 2)}, loss=oc.Loss(over=(0, 1), order=1), **OPTIONS)
    # (∫ x⁴ + ∫ 3x²) / (∫ x² + 1); the L² minimiser is 0.6.
    assert abs(fit.draws["t"].mean() - 0.9) < 3 * fit.draws["t"].std() < 0.01


def test_tangent_term_is_not_extrapolated():
    x = np.linspace(0, 1, 20)
    y = np.exp(x) + 0.5 + np.random.default_rng(0).normal(0, NOISE_SD, 20)
    fit = oc.calibrate("exp(t * x)", x, y, {"t": (0, 3)}, noise_sd=NOISE_SD, bias=BIAS, ess=200, seed=1)
    assert np.abs(fit.record.thinned_draws.tangent_shifts).mean() > 0.03
    band = fit.predict([10.0], what="bias")
    assert abs(band.mean[0]) < 0.01
    assert BIAS_SD * 0.99 < band.sd[0] < 3 * BIAS_SD


def test_model_is_called_within_its_bounds_when_one_is_active():
    def evaluate_model(x, t):
        assert np.all((t >= 1) & (t <= 2))
        return DECAY.model(x, t)

    x = np.linspace(0, 3, 30)
    fit = oc.calibrate(
        evaluate_model, x, DECAY.measure(x, np.random.default_rng(0)), {"t": (1, 2)}, **OPTIONS
    )
    band = fit.predict()
    assert (fit.draws["t"] == 1).all()
    assert not fit.record.numerics.failures.failure_count
    assert np.abs((band.mean - DECAY.reality(x)) / band.sd).max() < 3.5


def test_inert_parameter_has_no_tangent_and_keeps_its_prior():
    x = np.linspace(0, 3, 30)
    y = DECAY.measure(x, np.random.default_rng(0))
    fit = oc.calibrate(
        lambda x, t, c: DECAY.model(x, t) + 0 * c, x, y, DECAY.params | {"c": (0, 1)}, **OPTIONS
    )
    assert not fit.record.thinned_draws.tangent_shifts[:, 1].any()
    assert fit.draws["c"].std() == pytest.approx(12**-0.5, rel=0.15)
    assert abs(fit.draws["t"].mean() - DECAY.best[0]) < 3 * fit.draws["t"].std()


def test_accurate_emulator_agrees_with_the_model():
    x, rates = np.linspace(0, 3, 30), np.linspace(0.4, 2.5, 14)
    y = DECAY.measure(x, np.random.default_rng(0))
    runs = oc.Runs(x, {"t": rates}, DECAY.model(x, rates[:, None]))
    options = OPTIONS | {"loss": oc.Loss(over="data")}
    direct, emulated = (oc.calibrate(model, x, y, DECAY.params, **options) for model in (DECAY.model, runs))
    assert abs(emulated.draws["t"].mean() - direct.draws["t"].mean()) < 0.3 * direct.draws["t"].std()
    assert np.abs((emulated.predict().mean - direct.predict().mean) / direct.predict().sd).max() < 0.5
    expected, actual = (
        compute_bias_size(fit.record, fit.record.outputs[0]).rms for fit in (direct, emulated)
    )
    assert actual == pytest.approx(expected, rel=0.05)
