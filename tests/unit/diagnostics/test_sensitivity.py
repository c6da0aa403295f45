"""Sobol indices against closed forms."""

import numpy as np
import pytest
from scipy import stats

import orthocal as oc
from tests.support.text import unwrapped

X = np.linspace(0, 1, 12)


def compute_indices(model, x, y, params, **options):
    return oc.calibrate(model, x, y, params, seed=1, ess=50, **{"noise_sd": 5.0} | options).sensitivity()


def test_ishigami():
    def ishigami(a, b, c):
        return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)

    found = compute_indices(
        ishigami, None, [3.0, 4.0, 2.0], dict.fromkeys("abc", (-np.pi, np.pi)), bias="none"
    )
    alone_a, alone_b, together = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.01 * np.pi**8 * 8 / 225
    whole = alone_a + alone_b + together
    assert list(found.first_order.values()) == pytest.approx([alone_a / whole, alone_b / whole, 0], abs=0.01)
    expected = np.array([alone_a + together, alone_b, together]) / whole
    assert list(found.total.values()) == pytest.approx(expected, abs=0.01)
    assert 0 < found.error < 0.02


@pytest.mark.parametrize(
    ("options", "mean_square"),
    [
        ({"loss": oc.Loss(over=(0, 2))}, 4 / 3),
        ({"loss": oc.Loss(over="data")}, (X**2).mean()),
        ({"bias": "koh"}, (X**2).mean()),
    ],
)
def test_variances_are_averaged_over_the_domain(options, mean_square):
    params = {"a": stats.norm(1e9, 1), "b": stats.Normal(mu=0, sigma=2), "idle": (0, 1)}
    found = compute_indices("a + b*x + 0*idle", X, 1e9 + X, params, **options)
    share = 1 / (1 + 4 * mean_square)
    assert found.total == pytest.approx({"a": share, "b": 1 - share, "idle": 0}, abs=0.01)
    assert "hardly depends on idle" in unwrapped(found)


def test_outputs_are_pooled_by_the_losss_weights():
    def model(x, a, b):
        return {"u": a + 0 * x, "v": 100 * b + 0 * x}

    loss = oc.Loss(weights={"u": 3, "v": 1e-4})
    found = compute_indices(
        model, X, {"u": X, "v": 100 * X}, {"a": (0, 1), "b": (0, 1)}, loss=loss, bias="none"
    )
    assert found.first_order == pytest.approx({"a": 0.75, "b": 0.25}, abs=0.01)
    assert found.by_output["v"].total == pytest.approx({"a": 0, "b": 1}, abs=0.01)


def test_a_driven_model_runs_through_its_whole_history():
    def integrator(x, gain, start):
        return start + gain * np.cumsum(x["push"])

    push = np.tile([1.0, 0.0], 200) / 100
    x, params = {"time": np.arange(400.0), "push": push}, {"gain": (0, 1), "start": (0, 1)}
    found = compute_indices(integrator, x, 0.5 * np.cumsum(push), params, drivers="push", bias="none")
    assert found.total["start"] == pytest.approx(1 / (1 + (np.cumsum(push) ** 2).mean()), abs=0.02)


def test_failed_runs_are_counted_and_left_out():
    found = compute_indices(
        lambda x, a, b: np.where(b < 0.5, a + b + 0 * x, np.nan), X, X, {"a": (0, 1), "b": (0, 1)}
    )
    assert found.failed == pytest.approx(found.runs / 2, rel=0.01)
    assert found.total == pytest.approx({"a": 0.8, "b": 0.2}, abs=0.04)
    assert "runs failed" in unwrapped(found)
