"""The default noise model recovers noise that was simulated, and leaves real features to the bias."""

import numpy as np
import pytest
from scipy import stats

import orthocal as oc
from benchmarks.noise_coverage import get_problem, simulate_noise

PARAMS = {"t": (1, 6)}
NOISE_SD = 0.1


def simulate_line(row_count, departures, seed=0):
    x = np.linspace(0, 1, row_count)
    noise, row_sds = simulate_noise(3 * x, departures, np.random.default_rng(seed))
    return x, 3 * x + NOISE_SD * noise, NOISE_SD * row_sds


def fit_line(x, y, **options):
    return oc.calibrate("t * x", x, y, PARAMS, **{"ess": 200, "seed": 1} | options)


def get_noise(fit):
    return fit.record.get_measurements().outputs[0].noise


def test_white_noise_gives_the_posterior_of_the_iid_model():
    x, y, _ = simulate_line(200, ())
    inferred, fixed = fit_line(x, y), fit_line(x, y, noise="iid")
    np.testing.assert_array_equal(inferred.draws["t"], fixed.draws["t"])


def test_the_variance_function_is_recovered():
    x, y, row_sds = simulate_line(600, ("signal",))
    fit = fit_line(x, y)
    fitted_sds = np.median(fit.draws["noise_sd"]) * get_noise(fit).scale_factors
    assert fitted_sds == pytest.approx(row_sds, rel=0.3)


@pytest.mark.parametrize("row_count", [1000, 20_000])
def test_autocorrelation_gives_the_closed_form_sd(row_count):
    x, y, _ = simulate_line(row_count, ("ar1",))
    fit = fit_line(x, y, ess=600)
    # The variance of a slowly varying regressor's coefficient grows by (1 + ρ) / (1 − ρ) = 9.
    assert fit.draws["t"].std() == pytest.approx(3 * NOISE_SD / np.linalg.norm(x), rel=0.25)
    assert get_noise(fit).autocorrelation.neighbour_correlation == pytest.approx(0.8, abs=0.06)


def test_the_posterior_is_that_of_generalised_least_squares_with_the_fitted_noise():
    x, y, _ = simulate_line(120, ("signal", "ar1", "outliers"))
    fit = fit_line(x, y, bias="none", ess=4000)
    noise, rows = get_noise(fit), np.arange(120)
    correlation = noise.autocorrelation.fraction * np.exp(
        -abs(rows[:, None] - rows) / noise.autocorrelation.length
    )
    covariance = correlation * np.outer(noise.scale_factors, noise.scale_factors)
    np.fill_diagonal(covariance, noise.row_sds**2)
    precision = np.linalg.inv(covariance)
    slope = x @ precision @ y / (x @ precision @ x)
    squares = (y - slope * x) @ precision @ (y - slope * x)
    expected = stats.t(118, slope, np.sqrt(squares / 118 / (x @ precision @ x)))
    levels = [0.05, 0.5, 0.95]
    assert expected.cdf(np.quantile(fit.draws["t"], levels)) == pytest.approx(levels, abs=0.025)


def test_correlated_noise_that_grows_with_the_signal_does_not_absorb_the_bias():
    problem, scores = get_problem("Pedagogical"), []
    x = np.linspace(0, 1, 200)
    for seed in range(6):
        noise, _ = simulate_noise(problem.reality(x), ("signal", "ar1"), np.random.default_rng(seed))
        draws = fit_line(x, problem.reality(x) + problem.noise_sd * noise).draws["t"]
        scores.append((draws.mean() - problem.best[0]) / draws.std())
    # Three standard errors of the mean of calibrated scores.
    assert abs(np.mean(scores)) < 3 / np.sqrt(6)


@pytest.mark.parametrize("bias", ["none", "orthogonal"])
@pytest.mark.parametrize("fill_value", [-999, 9.9e37])
def test_a_fill_value_gives_the_answer_without_its_row(fill_value, bias):
    x, y, _ = simulate_line(40, ())
    y[20] = np.nan
    expected = fit_line(x, y, bias=bias, ess=1000).draws["t"]
    y[20] = fill_value
    fit = fit_line(x, y, bias=bias, ess=1000)
    assert get_noise(fit).outliers.row_indices.tolist() == [20]
    assert fit.draws["t"].mean() == pytest.approx(expected.mean(), abs=0.2 * expected.std())
    assert fit.draws["t"].std() == pytest.approx(expected.std(), rel=0.15)


def test_a_fill_value_does_not_set_its_outputs_weight_in_the_loss():
    x, y, _ = simulate_line(40, ())
    outputs = {"first": y, "second": np.where(np.arange(40) == 7, -999, 2 * y)}
    fit = oc.calibrate(lambda x, t: {"first": t * x, "second": 2 * t * x}, x, outputs, PARAMS, ess=50, seed=1)
    assert fit.record.outputs[1].loss_weight == pytest.approx(1 / np.delete(2 * y, 7).var(ddof=1))


def test_adjacent_rows_that_miss_together_keep_their_weight():
    x, y, _ = simulate_line(200, ())
    y[100:105] += 15 * NOISE_SD
    assert not np.isin(get_noise(fit_line(x, y)).outliers.row_indices, range(100, 105)).any()


def test_rows_on_a_narrow_peak_over_a_wrong_baseline_keep_their_weight():
    def compute_peak(x, height):
        return height * np.exp(-0.5 * ((x - 0.4) / 0.004) ** 2)

    x = np.linspace(0, 1, 200)
    y = compute_peak(x, 1.5) + 0.3 * np.sin(4 * x) + np.random.default_rng(0).normal(0, 0.03, len(x))
    fit = oc.calibrate(compute_peak, x, y, {"height": (0, 4)}, bias="koh", ess=50, seed=1)
    assert not get_noise(fit).outliers.row_indices.size


def test_a_required_part_is_refused_if_the_parameters_leave_too_few_rows():
    x, y, _ = simulate_line(13, ())
    params = {f"c{power}": (-50, 50) for power in range(8)}
    model = " + ".join(f"c{power} * cos({3 * power} * x)" for power in range(8))
    with pytest.raises(oc.InputError, match=r"correlation='ar1', which needs at least 14 measurements"):
        oc.calibrate(model, x, y, params, noise=oc.Noise(correlation="ar1"))
