"""The emulators against dense kriging, written out here from the textbook formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import qmc

from orthocal.acquisition.variance_reduction import select_variance_reducing_points
from orthocal.emulation.emulators import principal_components
from orthocal.emulation.emulators.curves import CurveEmulator
from orthocal.emulation.emulators.scattered import ScatteredEmulator
from orthocal.emulation.gaussian_process.hyperparameters import train_gaussian_process
from orthocal.emulation.gaussian_process.kernels import (
    KERNEL_NAMES,
    compute_correlation,
    compute_correlation_and_derivative,
    compute_derivative_variance,
)
from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.emulation.shepard_interpolation import interpolate_if_expensive
from orthocal.emulation.space_filling import sample_space_filling_design
from tests.support.emulation import compute_dense_kriging, compute_reference_correlation


def build_product_points(points, thetas):
    return np.array([[*point, *theta] for theta in thetas for point in points])


def evaluate_simulator(x, a, b):
    return np.sin(5 * a * x) + np.abs(b - 0.4) ** 1.5 * x


def train_scattered_emulator(seed, run_count=25):
    design = qmc.LatinHypercube(3, seed=seed).random(run_count)
    values = evaluate_simulator(*design.T)
    return ScatteredEmulator.from_runs(design[:, :1], design[:, 1:], values), values


def train_curve_emulator(seed, has_missing_values=False, run_count=20, points=12):
    theta, grid = qmc.LatinHypercube(2, seed=seed).random(run_count), np.linspace(0, 1, points)
    values = evaluate_simulator(grid, theta[:, :1], theta[:, 1:])
    if has_missing_values:
        values[:3, 5:] = values[3:6, 9:] = np.nan
    return CurveEmulator.from_runs(grid[:, None], theta, values), values


@pytest.mark.parametrize("kernel", KERNEL_NAMES)
def test_correlations_equal_their_bessel_form(kernel):
    points, origin = np.linspace(0.01, 4, 30)[:, None], np.zeros((1, 1))
    value, derivative = compute_correlation_and_derivative(kernel, points, origin)
    assert value == pytest.approx(compute_reference_correlation(kernel, points, origin))
    assert compute_correlation(kernel, points, origin) == pytest.approx(value)
    forward, backward = (
        compute_reference_correlation(kernel, np.sqrt(points**2 + step), origin) for step in (1e-6, -1e-6)
    )
    assert derivative == pytest.approx((forward - backward) / 2e-6, abs=1e-6)
    assert compute_derivative_variance(kernel) == pytest.approx(
        2 * (1 - compute_reference_correlation(kernel, origin + 1e-3, origin)) / 1e-6, 1e-2
    )


@given(st.integers(0, 1000))
def test_scattered_emulator_is_dense_kriging(seed):
    emulator, values = train_scattered_emulator(seed)
    rng = np.random.default_rng(seed)
    points, theta, process = rng.random((5, 1)), rng.random((1, 2)), emulator.process
    mean, unit_covariance = compute_dense_kriging(
        process, process.training_points, values - values.mean(), build_product_points(points, theta)
    )
    covariance = emulator.variance * (unit_covariance + process.nugget * np.eye(5))
    predictor = emulator.bind_inputs(points)
    assert predictor.compute_mean(theta)[0] == pytest.approx(mean + values.mean(), abs=1e-7)
    assert predictor.compute_covariance(theta) == pytest.approx(covariance, abs=1e-8)
    error_factor = predictor.build_error_factor(predictor.select_error_directions(theta, noise_sd=1e-9))
    factor = error_factor.basis @ error_factor.expand_core(error_factor.compute_core(theta))[0]
    assert factor @ factor.T == pytest.approx(covariance, abs=1e-8)


@pytest.mark.parametrize("kind", ["scattered", "curves", "missing"])
def test_gradients_match_finite_differences(kind):
    emulator = (
        train_scattered_emulator(1)[0]
        if kind == "scattered"
        else train_curve_emulator(1, has_missing_values=kind == "missing")[0]
    )
    predictor, theta = (
        emulator.bind_inputs(np.linspace(0, 1, 12)[::2, None]),
        np.array([[0.3, 0.6], [0.8, 0.1]]),
    )
    weights = np.linspace(1, 2, 6)
    total = predictor.compute_total_variance(theta, weights)
    assert total[0, 0] == pytest.approx(weights @ np.diag(predictor.compute_covariance(theta[:1])), 1e-5)
    for index, step in enumerate(1e-4 * np.eye(2)):
        derivative = (predictor.compute_mean(theta + step) - predictor.compute_mean(theta - step)) / 2e-4
        assert predictor.compute_gradient(theta)[:, :, index] == pytest.approx(derivative, abs=1e-5)
        difference = predictor.compute_total_variance(
            theta + step, weights
        ) - predictor.compute_total_variance(theta - step, weights)
        assert total[:, 1 + index] == pytest.approx(difference[:, 0] / 2e-4, 1e-3)


@pytest.mark.parametrize("kind", ["scattered", "curves"])
def test_gradient_covariance_matches_finite_differences(kind):
    points, theta, step = np.linspace(0, 1, 12)[::3, None], np.array([0.35, 0.7]), 1e-3
    functional = np.array([1.0, -2, 0.5, 1])
    stencil = theta + step * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    differences = np.array([[2 * step, 0, 0, 0, 0], [0, 1, -1, 0, 0], [0, 0, 0, 1, -1]]) / (2 * step)
    emulator = train_scattered_emulator(2)[0] if kind == "scattered" else train_curve_emulator(2)[0]
    process = emulator.process
    if kind == "scattered":
        new_points, functionals = (
            build_product_points(points, stencil),
            np.kron(differences, functional) * np.sqrt(emulator.variance),
        )
    else:
        size = np.linalg.norm(functional @ emulator.components[::3] @ emulator.score_covariance_factor)
        new_points, functionals = stencil, differences * size
    expected = (
        functionals
        @ compute_dense_kriging(process, process.training_points, np.zeros(len(process)), new_points)[1]
        @ functionals.T
    )
    actual = emulator.bind_inputs(points).compute_functional_covariance(theta[None], functional[None])[0]
    assert actual == pytest.approx(expected, abs=0.01 * expected.max())


@given(st.integers(0, 1000))
def test_partial_curves_match_dense_kriging_on_the_observed_runs(seed):
    emulator, values = train_curve_emulator(seed, has_missing_values=True)
    theta, process = np.random.default_rng(seed).random((1, 2)), emulator.process
    predictor = emulator.bind_inputs(emulator.grid)
    variance = np.diag(predictor.compute_covariance(theta))
    for point in (2, 7, 11):
        is_observed = ~np.isnan(values[:, point])
        observed = values[is_observed, point]
        mean, unit_covariance = compute_dense_kriging(
            process, process.training_points[is_observed], observed - observed.mean(), theta
        )
        scale = (
            np.sum((emulator.components[point] @ emulator.score_covariance_factor) ** 2) / is_observed.mean()
        )
        assert predictor.compute_mean(theta)[0, point] == pytest.approx(mean[0] + observed.mean(), abs=1e-4)
        assert variance[point] == pytest.approx(
            scale * (unit_covariance[0, 0] + process.nugget), rel=1e-3, abs=1e-10
        )


def test_covariance_includes_truncation_error(monkeypatch):
    monkeypatch.setattr(principal_components, "MAX_COMPONENT_COUNT", 2)
    emulator, values = train_curve_emulator(3, run_count=60)
    predictor, design = emulator.bind_inputs(emulator.grid), emulator.process.training_points
    truncation_variance = np.mean((predictor.compute_mean(design) - values) ** 2, axis=0)
    assert truncation_variance.max() > 1e-3
    assert np.diag(predictor.compute_covariance(design[:1])) == pytest.approx(
        truncation_variance, rel=0.05, abs=1e-4
    )


@pytest.mark.parametrize("run_count", [8, 80])
@pytest.mark.parametrize("batch_size", [1, 7, 3000])
def test_the_mean_does_not_depend_on_a_previous_gradient_call(run_count, batch_size):
    emulator, _ = train_curve_emulator(1, run_count=run_count)
    predictor = emulator.bind_inputs(emulator.grid)
    theta = np.random.default_rng(0).random((batch_size, 2))
    expected = predictor.compute_mean(theta)
    predictor.compute_gradient(theta)
    assert np.array_equal(predictor.compute_mean(theta), expected)


def test_leave_one_out_equals_refitting():
    emulator, values = train_scattered_emulator(4)
    process, centred = emulator.process, values - values.mean()
    errors = [
        centred[run]
        - compute_dense_kriging(
            process,
            np.delete(process.training_points, run, 0),
            np.delete(centred, run),
            process.training_points[[run]],
        )[0]
        for run in range(len(values))
    ]
    assert emulator.cross_validation.rmse == pytest.approx(np.sqrt(np.mean(np.square(errors))), 1e-5)


def test_training_selects_kernel_and_nugget():
    design = qmc.LatinHypercube(2, seed=0).random(90)
    smooth = np.sin(4 * design[:, :1]) * design[:, 1:]
    noisy_process = train_gaussian_process(
        design, 0, smooth + np.random.default_rng(0).normal(0, 0.05, smooth.shape)
    )
    assert train_gaussian_process(design, 0, smooth).kernel == "gaussian"
    assert train_gaussian_process(design, 0, np.abs(design[:, :1] - design[:, 1:]) - 0.3).kernel in (
        "matern32",
        "matern52",
    )
    assert noisy_process.nugget > 1e-3 > 1e-8 > train_gaussian_process(design, 0, smooth).nugget


@pytest.mark.parametrize("points", [6, 30, 400])
def test_off_grid_error_is_within_predicted_sd(points):
    emulator, _ = train_curve_emulator(5, run_count=80, points=points)
    off_grid, theta = np.linspace(0.03, 0.97, 25), np.array([[0.7, 0.8]])
    predictor = emulator.bind_inputs(off_grid[:, None])
    error = predictor.compute_mean(theta)[0] - evaluate_simulator(off_grid, *theta[0])
    assert np.all(np.abs(error) < 3 * np.sqrt(np.diag(predictor.compute_covariance(theta))))
    assert np.abs(error).max() < (0.05 if points == 6 else 0.003)


def test_negligible_variance_gives_rank_zero():
    emulator, _ = train_curve_emulator(6, run_count=80)
    predictor, typical = emulator.bind_inputs(emulator.grid), np.full((1, 2), 0.5)
    high_noise_rank, low_noise_rank = (
        predictor.build_error_factor(predictor.select_error_directions(typical, noise_sd)).rank
        for noise_sd in (1.0, 1e-4)
    )
    assert high_noise_rank == 0 < low_noise_rank


@pytest.mark.parametrize("kind", ["scattered", "curves", "coarse"])
def test_sampled_errors_match_joint_covariance(kind):
    emulator = (
        train_scattered_emulator(7)[0]
        if kind == "scattered"
        else train_curve_emulator(7, points=5 if kind == "coarse" else 23)[0]
    )
    points, theta = np.linspace(0, 1, 12)[:, None], np.full((20_000, 2), 0.6)
    predictor, rng = emulator.bind_inputs(points[::2]), np.random.default_rng(0)
    directions = predictor.select_error_directions(theta[:1], noise_sd=1e-4)
    error_factor = predictor.build_error_factor(directions)
    latents = rng.standard_normal((len(theta), error_factor.rank))
    errors = np.empty((len(theta), 12))
    errors[:, ::2] = (
        latents @ (error_factor.basis @ error_factor.expand_core(error_factor.compute_core(theta[:1]))[0]).T
    )
    errors[:, 1::2] = predictor.sample_errors(directions, points[1::2], theta=theta, latents=latents, rng=rng)
    expected = emulator.bind_inputs(points).compute_covariance(theta[:1])
    assert np.cov(errors.T) == pytest.approx(expected, abs=0.03 * expected.max())


def test_shepard_interpolant_is_exact_at_anchors_and_accurate_elsewhere():
    anchors = qmc.Sobol(2, seed=0).random(128)
    interpolant = interpolate_if_expensive(np.exp, 1e9, anchors, np.ones(2))
    off_grid = np.random.default_rng(0).random((50, 2))
    assert interpolant(anchors) == pytest.approx(np.exp(anchors))
    assert interpolant(off_grid) == pytest.approx(np.exp(off_grid), rel=0.1)
    assert interpolate_if_expensive(np.exp, 10, anchors, np.ones(2)) is np.exp


def test_variance_reduction_matches_brute_force_and_avoids_failed_runs():
    rng = np.random.default_rng(0)
    process = GaussianProcess(rng.random((8, 2)), 0, "matern52", np.full(2, 0.4), 1e-8)
    design = rng.random((40, 2))
    remaining_variances = [
        np.trace(
            compute_dense_kriging(process, np.vstack([process.training_points, site]), np.zeros(9), design)[1]
        )
        for site in design
    ]
    selected, _ = select_variance_reducing_points([(process, 1.0)], design, failed_count=0, batch_size=4)
    assert selected[0] == np.argmin(remaining_variances)
    with_failure = np.vstack([design[selected[0]], design])
    assert list(
        select_variance_reducing_points([(process, 1.0)], with_failure, failed_count=1, batch_size=3)[0] - 1
    ) == list(selected[1:])


def test_space_filling_design_is_stratified_and_augmentation_avoids_existing_points():
    rng = np.random.default_rng(0)
    first = sample_space_filling_design(20, 3, rng)
    assert np.all(np.arange(20) == np.sort(np.floor(first * 20), axis=0).T)
    augmentation = sample_space_filling_design(3, 1, rng, existing_points=np.linspace(0, 0.5, 20)[:, None])
    assert augmentation.min() > 0.6
