"""Models with a narrow peak, a pulse or a switch, which few quadrature nodes or inducing points would miss."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orthocal as oc
from benchmarks.agreement import BUDGET, compare_sharp_model, peak, pulse, ripple, switch
from benchmarks.problems import LINE
from orthocal.loss.measure import Marginal, Measure

FIXED_HYPERPARAMETERS = {"bias": oc.Bias(lengthscale=(0.3, 0.5, 0.5), sd=0.3), "noise_sd": 0.03, "ess": 4000}


@pytest.mark.parametrize(("feature", "rows"), [(peak(0.005), 400), (pulse, 200)], ids=["peak", "pulse"])
def test_one_input_agrees_with_the_dense_posterior(feature, rows):
    assert np.less(compare_sharp_model(feature, 1, rows, 1024, 16, ess=1500), (0.2, 0.08, 0.02)).all()


@pytest.mark.parametrize("feature", [peak(0.05), peak(0.1, 3), switch], ids=["ridge", "peak", "switch"])
def test_three_inputs_agree_with_the_dense_posterior(feature):
    assert np.less(compare_sharp_model(feature, 3, 100, 4096, **FIXED_HYPERPARAMETERS)[:2], (0.4, 0.15)).all()


def test_a_budget_resolves_a_ripple_that_its_grid_of_nodes_does_not():
    with ThreadPoolExecutor(1) as thread:
        errors = compare_sharp_model(
            ripple, 3, 100, 4096, budget=BUDGET, executor=thread, **FIXED_HYPERPARAMETERS
        )
    assert np.less(errors[:2], (0.5, 0.1)).all()


def test_a_spectral_line_on_a_wrong_baseline():
    fit, best = LINE.fit(500, 1, ess=400), LINE.solve_best_parameters().best
    theta = fit.record.theta
    assert (np.abs(theta.mean(axis=0) - best) < 3 * theta.std(axis=0)).all()
    assert theta[:, 3].std() == pytest.approx(0.03 / 500**0.5, rel=0.2)
    assert not fit.warnings


def test_a_coarse_grid_of_curves_widens_the_answer_by_its_error():
    """A ripple that the grid barely samples, against the same runs on a grid that resolves it."""

    def model(x, a):
        return a * (1 + np.abs(np.sin(9 * x)))

    x, values = np.linspace(0, 1, 13), np.linspace(0, 3, 8)
    options = {"loss": oc.Loss(over=(0, 1)), "bias": oc.Bias(lengthscale=0.3, sd=0.5), "noise_sd": 0.002}
    y = model(x, 1.5) + 0.8 * np.cos(5 * x)
    coarse, fine = (
        oc.calibrate(
            oc.Runs(grid, {"a": values}, model(grid, values[:, None])), x, y, {"a": (0, 3)}, seed=1, **options
        ).draws["a"]
        for grid in (x, np.linspace(0, 1, 601))
    )
    assert abs(coarse.mean() - fine.mean()) > 3 * fine.std()
    assert abs(coarse.mean() - fine.mean()) < 2.5 * coarse.std()


@given(st.integers(1, 3), st.integers(1, 3), st.integers(3, 6))
def test_thinned_nodes_are_the_smaller_set(inputs, boxes, power):
    cells = [(Marginal(k, k + 1),) * inputs for k in range(boxes)] + [(Marginal(9, 9),) * inputs]
    measure = Measure("", tuple(cells), is_quasi_random=True)
    nodes, weights = measure.compute_nodes(64)
    weights = weights * measure.compute_thinning_factors(64, 2**power)
    np.testing.assert_allclose(nodes[weights > 0], measure.compute_nodes(2**power)[0])
    np.testing.assert_allclose(weights[weights > 0], measure.compute_nodes(2**power)[1])
