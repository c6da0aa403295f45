"""Measurements beyond a detection limit, against a Tobit posterior on a grid and through every interface."""

import json

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

import orthocal as oc
from orthocal.cli import main
from orthocal.tables import read_table

PARAMS = {"a": (-5, 5), "b": (0, 10)}
LIMIT = 1.2
NOISE = oc.Noise(detection_limits=(LIMIT, None))
X = np.linspace(0, 1, 60)
STANDARD_NOISE = np.random.default_rng(1).standard_normal(60)
Y = 4 * X + 0.3 * STANDARD_NOISE


def fit_line(y, x=X, **options):
    return oc.calibrate("a + b * x", x, y, PARAMS, **({"seed": 1, "ess": 200} | options))


@pytest.fixture(scope="module")
def fit():
    return fit_line(Y, noise=NOISE)


def compute_tobit_moments(model, y, limits, draws):
    """Return the mean and sd of a, b and the noise sd under flat priors. `draws` set only the grid's extent."""
    axes = [np.mean(values) + np.std(values) * np.linspace(-6, 7, 40) for values in draws.values()]
    a, b, sd = grid = np.meshgrid(*axes[:2], axes[2][axes[2] > 0], indexing="ij", sparse=True)
    log_density = 0
    for x, value in zip(X, y, strict=True):
        if value <= limits[0]:
            log_density += stats.norm.logcdf((limits[0] - model(x, a, b)) / sd)
        elif value >= limits[1]:
            log_density += stats.norm.logsf((limits[1] - model(x, a, b)) / sd)
        else:
            log_density += -0.5 * ((value - model(x, a, b)) / sd) ** 2 - np.log(sd)
    weights = np.exp(log_density - log_density.max())
    weights /= weights.sum()
    means = [(weights * axis).sum() for axis in grid]
    return [
        (mean, np.sqrt((weights * (axis - mean) ** 2).sum())) for axis, mean in zip(grid, means, strict=True)
    ]


@pytest.mark.parametrize(
    ("model", "truth", "quantiles"),
    [
        (lambda x, a, b: a + b * x, (1, 10), (0.3, 1)),
        (lambda x, a, b: a + b * x, (1, 0), (0.3, 1)),  # every row is near the limit
        (lambda x, a, b: a + b * x, (1, 4), (0.15, 0.85)),
        (lambda x, a, b: a * np.exp(-b * x), (15, 3), (0.3, 1)),
    ],
)
def test_posterior_without_bias_matches_tobit(model, truth, quantiles):
    y = model(X, *truth) + STANDARD_NOISE
    limits = np.quantile(y, quantiles[0]), np.quantile(y, quantiles[1]) if quantiles[1] < 1 else np.inf
    noise = oc.Noise("constant", "none", "normal", detection_limits=limits)
    fit = oc.calibrate(
        model, X, y, {"a": (-30, 30), "b": (-10, 30)}, bias="none", noise=noise, seed=1, ess=4000
    )
    moments = compute_tobit_moments(model, y, limits, fit.draws)
    for (name, draws), (mean, sd) in zip(fit.draws.items(), moments, strict=True):
        assert abs(draws.mean() - mean) < 0.15 * sd, name
        assert draws.std() == pytest.approx(sd, rel=0.1), name


def test_limits_that_censor_no_row_change_nothing():
    limited, plain = fit_line(Y, noise=oc.Noise(detection_limits=(-9, 9))), fit_line(Y)
    np.testing.assert_array_equal(limited.draws["b"], plain.draws["b"])


def test_text_cells_equal_the_limit_setting(fit):
    cells = [f"< {LIMIT}" if value <= LIMIT else value for value in Y]
    np.testing.assert_array_equal(fit_line(cells).draws["b"], fit.draws["b"])


def test_results_report_censored_rows_after_loading(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded, count = oc.load(tmp_path / "fit.nc"), (Y <= LIMIT).sum()
    assert str(loaded) == str(fit)
    assert f"{count} of 60 in y below" in " ".join(str(loaded).split())
    np.testing.assert_array_equal(loaded.record.outputs[0].measured.user_values, np.maximum(Y, LIMIT))
    scores = loaded.loo()
    np.testing.assert_array_equal(scores.rows, np.flatnonzero(Y > LIMIT))
    assert f"leave out {count} censored" in repr(scores)
    lines = [
        line for axes in loaded.plot("fit").axes for line in axes.lines if line.get_label() == "below limit"
    ]
    np.testing.assert_array_equal(lines[0].get_xdata(), X[Y <= LIMIT])


def test_zeros_below_the_limit_are_valid_under_a_logarithm():
    y = np.exp(Y)
    y[Y <= LIMIT] = 0
    noise = oc.Noise(detection_limits=(np.exp(LIMIT), None))
    fit = oc.calibrate("exp(a + b * x)", X, y, PARAMS, noise=noise, transform="log", seed=1, ess=200)
    assert abs(fit.draws["b"].mean() - 4) < 2.5 * fit.draws["b"].std() < 1


def test_censored_row_far_from_the_fit_is_down_weighted():
    noise = fit_line(np.where(np.arange(60) == 50, 0, Y), noise=NOISE).record.outputs[0].measured.noise
    assert noise.outliers.row_indices.tolist() == [50]


def test_correlation_is_found_beside_censored_rows():
    x = np.linspace(0, 1, 300)
    y = 4 * x + 0.3 * lfilter([0.6], [1, -0.8], np.random.default_rng(2).standard_normal(300))
    fit = fit_line(y, x, noise=NOISE)
    assert fit.record.outputs[0].measured.noise.autocorrelation.neighbour_correlation == pytest.approx(
        0.8, abs=0.12
    )
    assert fit.draws["noise_sd"].mean() == pytest.approx(0.3, rel=0.25)


def test_large_data_recover_the_noise_sd():
    x = np.linspace(0, 1, 5000)
    fit = fit_line(4 * x + np.random.default_rng(3).standard_normal(5000), x, noise=NOISE)
    assert fit.record.outputs[0].measured.noise.name == "inferred"
    assert fit.record.outputs[0].bias.reduced_basis is None  # smooth pseudo-observations are no rough bias
    for name, expected in {"b": 4, "noise_sd": 1}.items():
        assert abs(fit.draws[name].mean() - expected) < 3 * fit.draws[name].std()


def test_emulated_fit_matches_the_direct_fit(fit):
    budget = oc.Budget(20, journal=False)
    emulated = oc.calibrate(
        lambda x, a, b: a + b * x, X, Y, PARAMS, noise=NOISE, budget=budget, seed=1, ess=200
    )
    for name, draws in fit.draws.items():
        assert abs(emulated.draws[name].mean() - draws.mean()) < 0.4 * draws.std()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: fit_line(Y, noise=oc.Noise(detection_limits=(99, None))),
            "Every measurement of y is censored",
        ),
        (lambda: fit_line(["<1"] * 58 + [2, 3]), "2 uncensored"),
        (lambda: oc.Noise(detection_limits=(2, 2)), "low < high"),
        (lambda: oc.Noise(detection_limits=0.05), r"Give \(low, high\)"),
        (lambda: fit_line(Y, x=["<0.1", *X[1:]]), "row 0 is '<0.1', but only a measurement in y"),
        (lambda: fit_line(Y, noise=NOISE, noise_sd="relative"), "'relative' is not supported"),
        (lambda: fit_line(["<0", *np.exp(Y[1:])], transform="log"), "row 0 has the detection limit 0"),
    ],
)
def test_invalid_censoring_is_refused(call, message):
    with pytest.raises(oc.InputError, match=message):
        call()


def test_table_cells_follow_the_decimal_mark(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("x;y\n1;<0,05\n2;0,5\n3;≥ 100\n4;\n", encoding="utf-8")
    table = read_table(path, ["x"], ["y"], censorable=["y"])
    np.testing.assert_array_equal(table.columns["y"], [0.05, 0.5, 100, np.nan])
    np.testing.assert_array_equal(table.censoring_signs["y"], [-1, 0, 1, 0])
    with pytest.raises(oc.InputError, match="row 2, column 'y' has '<0,05', but only a measured output"):
        read_table(path, ["y"], ["x"], censorable=["x"])


@pytest.mark.parametrize(
    ("has_text_cells", "study_line", "flags"),
    [
        (True, "", []),
        (False, "noise = { detection_limits = [1.2, inf] }", []),
        (False, "", ["--noise", "y=tails=auto,detection_limits=1.2:"]),
    ],
)
def test_command_line_censors_rows(fit, tmp_path, capsys, has_text_cells, study_line, flags):
    cells = [f"<{LIMIT}" if has_text_cells and value <= LIMIT else value for value in Y]
    (tmp_path / "data.csv").write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in zip(X, cells, strict=True)))
    (tmp_path / "study.toml").write_text(
        f'seed = 1\ness = 200\n[data]\nfile = "data.csv"\ny = "y"\n{study_line}\n'
        '[model]\nformula = "a + b * x"\n[parameters]\na = [-5, 5]\nb = [0, 10]\n'
    )
    assert main(["fit", str(tmp_path / "study.toml"), "--json", *flags]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["noise_form"]["y"]["censored_row_count"] == (Y <= LIMIT).sum()
    assert summary["parameters"]["b"]["mean"] == pytest.approx(fit.draws["b"].mean())


def test_too_many_rows_with_censoring_are_refused():
    x = np.linspace(0, 1, 150_001)
    with pytest.raises(oc.InputError, match="limit with censored rows is 150,000 values"):
        oc.calibrate("t * x", x, 2 * x, {"t": (1, 3)}, noise=oc.Noise(detection_limits=(0.5, None)))
