"""The summary, the methods paragraph, the plots and predictions under each form of fitted noise."""

import numpy as np
import pytest
from scipy.signal import lfilter

import orthocal as oc
from orthocal.diagnostics.residuals import compute_residuals
from orthocal.report.methods import describe_methods
from orthocal.report.noise import summarise_noise
from tests.support.text import unwrapped

X = np.linspace(0, 1, 200)
SIGNAL_SD = 0.02 + 0.3 * X
OUTLIER_ROWS = [40, 90, 150]


@pytest.fixture(scope="module")
def fit():
    """Output u has all three parts and a missing value, and v has none."""
    rng = np.random.default_rng(0)
    errors = lfilter([0.6], [1, -0.8], rng.standard_normal(len(X)))
    errors[OUTLIER_ROWS] += [15, 25, -12]
    errors[5] = np.nan
    y = {"u": 3 * X + SIGNAL_SD * errors, "v": 3 * X**2 + 0.1 * rng.standard_normal(len(X))}
    return oc.calibrate({"u": "t*x", "v": "t*x^2"}, X, y, {"t": (2, 6)}, seed=1, ess=200)


def compute_fitted_sds(fit):
    return np.median(fit.draws["noise_sd[u]"]) * fit.record.outputs[0].measured.noise.scale_factors


def get_marked_positions(figure):
    lines = [line for axes in figure.axes for line in axes.lines if line.get_label() == "down-weighted"]
    return sorted(np.concatenate([line.get_xdata() for line in lines]))


def test_summary_states_the_fitted_noise(fit):
    facts, text = summarise_noise(fit.record), unwrapped(fit)
    assert facts["u"]["down_weighted_rows"] == OUTLIER_ROWS
    assert facts["u"]["neighbour_correlation"] == pytest.approx(0.8, abs=0.15)
    assert facts["u"]["sd_max"] == pytest.approx(compute_fitted_sds(fit).max(), rel=0.02)
    assert facts["u"]["sd_max"] > 5 * facts["u"]["sd_min"]
    assert [facts[name]["varies_with_signal"] for name in "uv"] == [True, False]
    assert f"The noise in u is correlated ({facts['u']['neighbour_correlation']:.2f} between" in text
    assert "and its sd varies with the signal from" in text
    assert "3 outliers in u were down-weighted. Row 90, counting from 0 (x = 0.452" in text
    assert "The noise in v is treated as independent, and its sd is constant." in text
    assert not fit.warnings


def test_methods_paragraph_states_the_fitted_noise(fit):
    text = describe_methods(fit.record)
    assert "independent and normal" not in text
    assert "Those of u were the sum of an independent part and an AR(1) process." in text
    assert "3 outliers (row index 40, 90 and 150, counting from 0) were down-weighted" in text


@pytest.mark.parametrize("kind", ["fit", "bias", "residuals"])
def test_plots_mark_down_weighted_rows(fit, kind):
    assert get_marked_positions(fit.plot(kind)) == pytest.approx(X[OUTLIER_ROWS])


@pytest.mark.parametrize("x", [None, {"a": X[:40], "b": np.random.default_rng(0).random(40)}])
def test_other_layouts_mark_down_weighted_rows(x):
    y = 3 + 0.1 * np.random.default_rng(1).standard_normal(40) + 2 * (np.arange(40) == 7)
    result = oc.calibrate("t" if x is None else "t + 0*a*b", x, y, {"t": (2, 6)}, seed=1, ess=100)
    assert get_marked_positions(result.plot("fit")) == [y[7]]
    assert len(get_marked_positions(result.plot("loo"))) == 1


def test_whitened_residuals_are_independent_with_unit_variance(fit):
    whitened = compute_residuals(fit.record.outputs[0]).whitened
    assert [half.std() for half in np.array_split(whitened, 2)] == pytest.approx([1, 1], abs=0.25)
    assert abs(np.corrcoef(whitened[1:], whitened[:-1])[0, 1]) < 0.2


@pytest.mark.parametrize("x", [None, X + 0.001])
def test_measurement_bands_follow_the_signal_without_inflation(fit, x):
    measurement, reality = (
        fit.predict(x, what, output="u", draws=200) for what in ("measurement", "reality")
    )
    noise_sd = np.sqrt(measurement.sd**2 - reality.sd**2)
    noise = fit.record.outputs[0].measured.noise
    expected = fit.draws["noise_sd[u]"].mean() * (
        noise.floor + noise.slope * abs(reality.mean - noise.origin)
    )
    assert noise_sd == pytest.approx(expected, rel=0.02)
    assert noise_sd[-1] > 5 * noise_sd[0]


def test_loaded_fit_has_the_same_noise_and_scores(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = oc.load(tmp_path / "fit.nc")
    assert loaded.loo().corrected.log_density == pytest.approx(fit.loo().corrected.log_density, abs=1e-4)
    loaded.report(tmp_path / "fit.html")
    assert "3 outliers in u were down-weighted" in (tmp_path / "fit.html").read_text("utf-8")
