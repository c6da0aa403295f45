"""What the printed summary says, and how it writes numbers."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orthocal as oc
from benchmarks.problems import PEDAGOGICAL, line
from orthocal.diagnostics.residuals import compute_bias_size
from orthocal.report.answer import assess_fit, render_template
from orthocal.report.summary import build_summary, format_summary
from orthocal.utilities.formatting import (
    WIDTH,
    format_fixed_values,
    format_list,
    format_percent,
    format_to_precision,
)
from tests.support.text import unwrapped

X = (np.arange(30) + 0.5) / 30
NOISE = 0.2 * np.random.default_rng(0).standard_normal(30)
REALITY = PEDAGOGICAL.reality(X)


def fit(model=line, x=X, y=REALITY + NOISE, params=None, **options):
    return oc.calibrate(model, x, y, params or {"t": (2, 6)}, seed=1, ess=600, **options)


@pytest.mark.parametrize(
    ("value", "uncertainty", "expected"),
    [
        (8.3456, 0.21, "8.35"),
        (8.3456, 0.0996, "8.35"),
        (1234.5, 230, "1230"),
        (-0.0004, 0.3, "0.00"),
        (3.5541e-9, 5e-11, "3.554e-09"),
        (3.5541e9, 5e7, "3.554e+09"),
        (1e9 + 3.5541, 0.05, "1000000003.554"),
        (3.0, 0.0, "3"),
        (1.0, 1e-30, "1.000000000000000"),
    ],
)
def test_digits_suit_the_uncertainty(value, uncertainty, expected):
    assert format_to_precision(value, uncertainty) == expected


@given(st.floats(-1e3, 1e3), st.floats(1e-9, 1e3), st.integers(-30, 30))
def test_rounding_loses_a_twentieth_of_the_uncertainty_at_most(value, uncertainty, power):
    value, uncertainty = value * 10.0**power, uncertainty * 10.0**power
    assert float(format_to_precision(value, uncertainty)) == pytest.approx(
        value, rel=0, abs=0.051 * uncertainty
    )


def test_fixed_values_keep_their_types():
    formatted = format_fixed_values({"is_wet": True, "steps": 200, "mass": 0.5})
    assert formatted == ["is_wet = True", "steps = 200", "mass = 0.5"]


def test_shares_and_lists():
    assert list(map(format_percent, [0, 0.001, 0.554, 0.999, 1])) == [
        "0%",
        "under 1%",
        "55%",
        "over 99%",
        "100%",
    ]
    assert [format_list("a"), format_list("abc"), format_list("abcdef", 3)] == [
        "a",
        "a, b and c",
        "a, b and 4 more",
    ]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e9)])
def test_the_table_holds_the_estimates_in_any_units(scale, offset):
    params = {"t": (offset + 2 * scale, offset + 6 * scale)}
    result = fit(lambda x, t: (t - offset) * x, y=scale * (REALITY + NOISE), params=params)
    name, mean, sd, median, interval, *_ = build_summary(result.record).rows[0]
    estimate = result.estimates()[name]
    printed = list(map(float, [mean, sd, median, *interval.split(" to ")]))
    assert printed == pytest.approx(
        [estimate.mean, estimate.sd, estimate.median, estimate.low, estimate.high],
        rel=0,
        abs=0.051 * estimate.sd,
    )
    assert max(map(len, str(result).splitlines())) <= WIDTH
    assert build_summary(result.record).notes == ()


def test_the_wiffle_ball(data):
    height, time = np.loadtxt(data / "wiffle_ball" / "ball.csv", delimiter=",", skiprows=1, unpack=True)
    arguments = ("sqrt(2*height_m/g)", {"height_m": height}, {"time_s": time}, {"g": (6, 14)})
    summary_text = unwrapped(fit(*arguments))
    assert "g is the best fit in L² over height_m from 0.178 to 4.272" in summary_text
    assert "2 outliers in time_s were down-weighted" in summary_text
    assert "least squares at the measured rows gives g = 8.15." in unwrapped(fit(*arguments, noise="iid"))
    assert "too low at height_m = 4.272" in summary_text
    assert "Warning" not in summary_text


def test_the_bias_is_measured_beside_the_noise():
    result = PEDAGOGICAL.fit(200, 1, ess=300)
    truth = PEDAGOGICAL.reality(result.record.x[:, 0]) - PEDAGOGICAL.best[0] * result.record.x[:, 0]
    actual = compute_bias_size(result.record, result.record.outputs[0])
    assert (actual.rms, actual.noise_sd) == pytest.approx((np.sqrt((truth**2).mean()), 0.2), rel=0.15)
    assert f"{actual.rms / actual.noise_sd:.1f} times the noise" in unwrapped(result)
    assert f"summed over {result.record.numerics.node_count} nodes" in unwrapped(result)


def fails_above(x, t):
    if t > 3.6:
        raise ValueError("too steep")
    return t * x


TWO = {"t": (1, 4), "u": (1, 4)}
EXPECTED_PHRASES = {
    "the estimate rests on the bias's prior": {"bias": "koh"},
    "The intervals take the model to be exact": {"bias": "none"},
    "Sobolev norm of order 1": {"loss": oc.Loss(order=1)},
    "Held fixed: u = 0.5.": {"model": "t*x + u", "params": {"t": (2, 6), "u": 0.5}},
    "t is on its upper bound, 3, with probability over 99%": {"params": {"t": (2, 3)}},
    "u has no effect on the model": {"model": "t*x + 0*u", "params": TWO},
    "t and u act only together": {"model": "t*u*x + c", "params": TWO | {"c": (-2, 2)}},
    "note the correlation of t with u (-": {"model": "t*(x + 9) + 9*u - 58", "params": TWO},
    "has 2 separate modes": {"model": "t^2*x", "params": {"t": (-3, 3)}},
    "y show no noise": {"y": REALITY},
    "cannot tell the model from an exact one": {"y": 3 * X + NOISE},
    "just one distinct input, x = 0.5.": {"x": np.full(30, 0.5), "y": 1.5 + NOISE},
    "left out of the comparison: 3 rows of y (of 30)": {"y": np.where(X < 0.9, REALITY + NOISE, np.nan)},
    "raised ValueError: too steep": {"model": fails_above},
    "% of the signal": {"y": REALITY * (1 + NOISE / 4), "noise_sd": "relative"},
}


@pytest.mark.parametrize("phrase", EXPECTED_PHRASES)
def test_it_explains(phrase):
    assert phrase in unwrapped(fit(**EXPECTED_PHRASES[phrase]))


def test_unequal_modes_are_given_their_shares():
    # The slope is three times as steep in t on the right, so that mode is a third as wide.
    summary_text = unwrapped(fit(lambda x, t: np.maximum(-t, 3 * t) * x, params={"t": (-6, 6)}))
    left, right = summary_text.split("all are kept: ")[1].split("; ")[:2]
    assert float(left.split("%")[0]) == pytest.approx(75, abs=5)
    assert "near t = -3.5" in left
    assert "near t = 1.1" in right


def test_an_emulators_error_is_not_called_a_bias():
    rng = np.random.default_rng(0)
    inputs, t = 3 * rng.random(14), 1 + rng.random(14)
    runs = oc.Runs(inputs, {"t": t}, np.sin(t * inputs))
    x = np.linspace(inputs.min(), inputs.max(), 40)
    result = fit(runs, x, np.sin(1.5 * x) + 0.01 * rng.standard_normal(40), {"t": (t.min(), t.max())})
    output = result.record.outputs[0]
    assert compute_bias_size(result.record, output).rms < np.sqrt((output.fitted_bias**2).mean())
    assert not {"correlated-noise", "outliers", "uneven-noise"} & {
        warning.code for warning in result.warnings
    }
    assert "an emulator of 14 runs" in unwrapped(result)


def test_few_values_leave_little_room_for_a_bias():
    def model(a, b):
        return {"u": a, "v": b, "w": a + b}

    y, noise_sd = {"u": [1.0], "v": [2.0], "w": [3.9]}, {"u": 0.1, "v": 0.1, "w": 0.5}
    summary_text = unwrapped(fit(model, None, y, {"a": (0, 5), "b": (0, 5)}, noise_sd=noise_sd))
    assert "2 constraints on 3 distinct measured values leave it 1 direction" in summary_text
    assert "weights in that fit are u 100, v 100, w 4." in summary_text


@pytest.fixture(scope="module")
def bound_record():
    return fit("t*x", params={"t": (2, 3.3)}).record


def replace_draws(record, values):
    """Return `record` with the draws of t replaced by a repetition of `values`, and no warnings."""
    draws = np.resize(values, record.draws["t"].shape)
    return replace(record, draws=record.draws | {"t": draws}, warnings=())


def test_rounding_error_at_a_bound_is_not_printed(bound_record):
    record = replace_draws(bound_record, 3.3 - 4.5e-16 * np.array([0, 0, 0, 1, 2, 50, 51, 900]))
    assert build_summary(record).rows[0][:5] == ("t", "3.3", "0", "3.3", "3.3 to 3.3")
    assert not re.search(r"\d{10}|modes", format_summary(record) + render_template("answer.html", record))


def test_few_draws_off_a_bound_print_few_digits(bound_record):
    record = replace_draws(bound_record, np.r_[np.full(99, 3.3), 3.21234])
    mean, _, median, interval = build_summary(record).rows[0][1:5]
    assert (mean, median, interval) == (f"{record.draws['t'].mean():.4f}", "3.3", "3.3 to 3.3")


@pytest.mark.parametrize(("bound_count", "grade"), [(30, "good"), (70, "caution")])
def test_verdict_depends_on_the_mass_on_a_bound(bound_record, bound_count, grade):
    record = replace_draws(bound_record, np.minimum(3.3, 3.3 + 0.001 * (np.arange(100) - 100 + bound_count)))
    assert assess_fit(record).grade == grade
    assert ("No problem was found" in render_template("answer.html", record)) == (grade == "good")


@pytest.mark.parametrize(("minor_share", "has_modes"), [(0.006, False), (0.05, True)])
def test_modes_are_described_unless_one_dominates(bound_record, minor_share, has_modes):
    count = bound_record.draws["t"].size
    values = np.random.default_rng(0).normal(3, 0.01, count) - 0.8 * (np.arange(count) < minor_share * count)
    assert ("separate modes" in format_summary(replace_draws(bound_record, values))) == has_modes
