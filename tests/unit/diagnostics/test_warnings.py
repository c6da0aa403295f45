"""Each warning fires on the fault that it names, and all stay quiet on healthy fits."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import orthocal as oc
from benchmarks.problems import FALLING_BALL, FALLING_BALL_TIMES, GOH, ONE_PARAMETER, PEDAGOGICAL, line
from orthocal.diagnostics.warnings.collection import find_warnings
from tests.support.paths import PROJECT_DIRECTORY

X = (np.arange(60) + 0.5) / 60
DENSE_X = (np.arange(200) + 0.5) / 200
SHUFFLED = np.random.default_rng(0).permutation(X)
UNSEEDED = np.random.default_rng(0)  # as far as the model can tell


def sample_white_noise(count):
    return 0.2 * np.random.default_rng(1).standard_normal(count)


def sample_ar1_noise(count, autocorrelation):
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], sample_white_noise(count))


def fit_line(model=line, x=X, errors=None, params=None, **options):
    y = PEDAGOGICAL.reality(x) + (sample_white_noise(len(x)) if errors is None else errors)
    return oc.calibrate(model, x, y, params or {"t": (2, 6)}, seed=1, ess=300, **options)


def get_warning_codes(result):
    return [warning.code for warning in result.warnings]


def evaluate_stochastic_line(x, t):
    return t * x + 1e-6 * UNSEEDED.standard_normal(len(x))


NOISE_FAULTS = {
    "short-range correlation": ("correlated-noise", {"x": DENSE_X, "errors": sample_ar1_noise(200, 0.5)}),
    "noise that the bias absorbs": ("correlated-noise", {"x": DENSE_X, "errors": sample_ar1_noise(200, 0.9)}),
    "drift in row order": ("correlated-noise", {"x": SHUFFLED, "errors": sample_ar1_noise(60, 0.85)}),
    "an outlier": ("outliers", {"errors": sample_white_noise(60) + 1.5 * (np.arange(60) == 20)}),
    "noise that grows": (
        "uneven-noise",
        {"x": DENSE_X, "errors": sample_white_noise(200) * (0.2 + 2 * DENSE_X)},
    ),
}
FAULTS = {
    "a domain past the data": ("far-from-data", {"loss": oc.Loss(over=(0, 2))}),
    "a wide gap": ("far-from-data", {"x": X[(X < 0.12) | (X > 0.88)]}),
    "a bound far short": ("prior-conflict", {"params": {"t": (2, 3)}}),
    "a bound far short, without a bias": ("prior-conflict", {"params": {"t": (2, 3)}, "bias": "none"}),
    "a prior that the data overrule": ("prior-conflict", {"params": {"t": stats.norm(0, 1)}}),
    "a prior that overrules the data": ("prior-conflict", {"params": {"t": stats.norm(3, 0.02)}}),
    "no effect": ("uninformed-parameter", {"model": "t*x + 0*u", "params": {"t": (2, 6), "u": (0, 1)}}),
    "a faint effect": (
        "uninformed-parameter",
        {"model": "t*x + u*x/1000", "params": {"t": (2, 6), "u": (0, 1)}},
    ),
    "a wrong model without a bias": ("unmodelled-bias", {"bias": "none"}),
    "a variance given for an sd": ("noise-mismatch", {"x": np.repeat(X[2::5], 5), "noise_sd": 0.04}),
    "a staircase": ("rough-model", {"model": lambda x, t: np.floor(5 * t) / 5 * x}),
    "a random model": ("random-model", {"model": evaluate_stochastic_line}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name):
    code, options = FAULTS[name]
    result = fit_line(**options)
    assert code in get_warning_codes(result)
    assert f"Warning [{code}]" in str(result)


@pytest.mark.parametrize("name", NOISE_FAULTS)
def test_a_noise_warning_requires_that_part_to_be_fixed(name):
    code, options = NOISE_FAULTS[name]
    messages = {warning.code: warning.message for warning in fit_line(noise="iid", **options).warnings}
    assert "noise='auto'" in messages[code]
    assert get_warning_codes(fit_line(**options)) == []


def test_a_given_noise_sd_fixes_the_tails():
    errors = NOISE_FAULTS["an outlier"][1]["errors"]
    assert "outliers" in get_warning_codes(fit_line(errors=errors, noise_sd=0.2))
    assert get_warning_codes(fit_line(errors=errors, noise_sd=0.2, noise="auto")) == []


def test_stated_autocorrelation_is_not_reported_as_bias():
    errors = 3.5 * DENSE_X - PEDAGOGICAL.reality(DENSE_X) + sample_ar1_noise(200, 0.8)
    result = fit_line(x=DENSE_X, errors=errors, bias="none", noise=oc.Noise(correlation="ar1"))
    assert get_warning_codes(result) == []


@pytest.mark.parametrize("frequency", [1e7, 1.1e7, 1.23e7, 1.7e7, 2.9e7, 3e7])
def test_a_fine_ripple_is_rough_although_its_gradient_is_accurate(frequency):
    ripple = {"height": 0.0}
    result = fit_line(lambda x, t: t * x + ripple["height"] * np.sin(frequency * t + 40 * x))
    # Sampling under the ripple takes many seconds, so it is switched on afterwards.
    ripple["height"] = 0.1
    assert [warning.code for warning in find_warnings(result.record, result.model, np.ones((1, 1)))] == [
        "rough-model"
    ]


def solve_line(x, t):
    return solve_ivp(lambda _, y: t * np.ones(1), (0, 1), [0.0], t_eval=x).y[0]


HEALTHY = {
    "a wide flat prior": {"params": {"t": (1e-3, 1e5)}},
    "a prior over decades": {"params": {"t": stats.loguniform(1e-6, 3.7)}},
    "a normal prior that agrees": {"params": {"t": stats.norm(3.5, 0.1)}},
    "a bound within reach": {"params": {"t": (2, 3.55)}},
    "two modes": {"model": "t^2*x", "params": {"t": (-3, 3)}},
    "a Sobolev fit far from least squares": {
        "params": {"t": (2, 3.45)},
        "loss": oc.Loss(order=1, length=0.7),
    },
    "a normal domain": {"loss": oc.Loss(over=stats.norm(0.5, 0.25))},
    "rounded output": {"model": lambda x, t: np.round(t * x, 4)},
    "an adaptive solver": {"model": solve_line},
    "no noise": {"errors": 0},
    "less noise than was given": {"errors": 0, "noise_sd": 0.02},
    "relative noise": {"errors": sample_white_noise(60) * PEDAGOGICAL.reality(X) / 4, "noise_sd": "relative"},
    "noise given by row": {"errors": sample_white_noise(60) * (0.2 + 2 * X), "noise_sd": 0.2 * (0.2 + 2 * X)},
    "one distinct input": {"x": np.full(20, 0.6)},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_an_awkward_but_healthy_fit_is_left_alone(name):
    assert get_warning_codes(fit_line(**HEALTHY[name])) == []


def test_false_alarms_are_rare():
    problems = [*ONE_PARAMETER.values(), GOH]
    fits = [each.fit(n, seed, ess=100) for each in problems for seed, n in enumerate((10, 30, 30, 200))]
    fits += [FALLING_BALL.fit(8, seed, FALLING_BALL_TIMES, noise_sd=0.1, ess=100) for seed in range(8)]
    assert sum(bool(each.warnings) for each in fits) <= 0.05 * len(fits)


def test_outliers_do_not_mask_each_other_and_rows_count_the_unmeasured():
    noise = sample_white_noise(60)
    noise[[10, 30, 50]] += [2, -3, 2]
    noise[:2] = np.nan
    (warning,) = fit_line(errors=noise, noise="iid").warnings
    assert re.search(r"has 3 outliers\. Row 30, .*x = 0\.508.* rows (10 and 50|50 and 10)\.", warning.message)


def test_inputs_varied_together_leave_the_corners_of_their_box_empty():
    x = np.column_stack([X, X + 0.1 * sample_white_noise(60)])
    result = oc.calibrate("t*(x1 + x2)", x, 4 * X + sample_white_noise(60), {"t": (0, 5)}, seed=1, ess=100)
    assert get_warning_codes(result) == ["far-from-data"]


def test_an_output_measured_over_part_of_the_range_is_named():
    y = {"u": 3 * X + sample_white_noise(60), "v": np.where(X < 0.4, 3 * X - sample_white_noise(60), np.nan)}
    result = oc.calibrate(lambda x, t: {"u": t * x, "v": t * x}, X, y, {"t": (2, 6)}, seed=1, ess=100)
    assert get_warning_codes(result) == ["far-from-data"]
    assert "any measurement of v." in result.warnings[0].message


def test_an_unfinished_computation_is_reported():
    result = fit_line()
    record = result.record
    diagnostics = record.diagnostics | {"t": replace(record.diagnostics["t"], ess=12.0)}
    record = replace(record, diagnostics=diagnostics, numerics=replace(record.numerics, is_resolved=False))
    first, second = find_warnings(record, result.model, np.ones((1, 1)))
    assert (first.code, second.code) == ("not-converged", "unresolved-bias")
    assert "t has an ESS of 12 (target 300)" in first.message


def test_every_code_is_documented():
    root = PROJECT_DIRECTORY
    source = "".join(path.read_text("utf-8") for path in (root / "src").rglob("*.py"))
    raised = set(re.findall(r'FitWarning\(\s*"([a-z-]+)"', source))
    assert raised >= {code for code, _ in (FAULTS | NOISE_FAULTS).values()}
    assert raised <= set(
        re.findall(r"`([a-z-]+)`", (root / "docs" / "reference" / "warnings.md").read_text("utf-8"))
    )
