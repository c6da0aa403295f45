"""Calibrating from a table of runs: against dense formulas, and against the simulator itself."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import orthocal as oc
from benchmarks.problems import ONE_PARAMETER, PEDAGOGICAL
from benchmarks.run_tables import (
    build_curve_runs,
    build_scattered_runs,
    read_spot_weld_arguments,
    sample_latin_hypercube,
)
from orthocal.emulation import uncertain_model
from orthocal.emulation.runs.matching import match_runs
from orthocal.emulation.training import train_emulator
from orthocal.model_sources.selection import select_model_source
from orthocal.posterior.laplace import compute_log_posterior
from orthocal.problem import build_problem
from orthocal.sampling import probit_adaptation
from orthocal.utilities.progress import Progress
from tests.support.emulation import (
    DECAY,
    GRID,
    Y,
    assert_same_posterior,
    compute_dense_kriging,
    fit_decay,
    get_warning_codes,
)
from tests.support.text import unwrapped


class DenseReference:
    """The slides' formulas, with every covariance written out and gradients by differences."""

    x, noise_sd, bias_sd, length = np.linspace(0.2, 2.8, 7), 0.05, 0.4, 1.3
    nodes, weights = np.linspace(0.1, 2.9, 9), np.arange(1, 10) / 45
    y, likely = DECAY.reality(x), 0.9

    def __init__(self, emulator):
        self.emulator, self.output = emulator, emulator.outputs["y"]
        process = self.output.process
        self.values = DECAY.model(
            *(axis.to_physical(u) for axis, u in zip(self.axes, process.training_points.T, strict=True))
        )

    @property
    def axes(self):
        return (*self.emulator.input_axes, *self.emulator.parameter_axes)

    def emulate(self, x, t):
        """m_f and c_f."""
        pairs = zip(self.axes, np.broadcast_arrays(x, t), strict=True)
        new, process = np.hstack([axis.to_unit(values) for axis, values in pairs]), self.output.process
        mean, covariance = compute_dense_kriging(
            process, process.training_points, self.values - self.values.mean(), new
        )
        return mean + self.values.mean(), self.output.variance * covariance

    def kernel(self, first, second):
        s = np.sqrt(5) * np.abs(first[:, None] - second) / self.length
        return self.bias_sd**2 * (1 + s + s**2 / 3) * np.exp(-s)

    def split(self, t, reference):
        """c_f at `t` along the gradient, and at the reference across it."""
        gradient = self.emulate(self.x, t + 1e-4)[0] - self.emulate(self.x, t - 1e-4)[0]
        along = np.outer(gradient, gradient) / (gradient @ gradient)
        across = np.eye(len(self.x)) - along
        return (
            along @ self.emulate(self.x, t)[1] @ along + across @ self.emulate(self.x, reference)[1] @ across
        )

    def log_likelihood(self, t, reality):
        """θ minimises the expected loss, or else the real simulator's against this estimate of `reality`."""
        step, count = 2e-3, len(self.nodes)
        means, covariance = self.emulate(np.tile(self.nodes, 2), np.repeat([t + step, t - step], count))
        difference = np.hstack([np.eye(count), -np.eye(count)]) / (2 * step)
        constraint, target, constraint_variance = self.weights * (difference @ means), 0.0, 0.0
        if reality is None:
            target = 0.5 * self.weights @ difference @ np.diag(covariance)
        else:
            along = self.weights * (reality - self.emulate(self.nodes, t)[0]) @ difference
            constraint_variance = along @ covariance @ along
        h = self.kernel(self.x, self.nodes) @ constraint
        big_h = constraint @ self.kernel(self.nodes, self.nodes) @ constraint + constraint_variance
        mean, model_covariance = self.emulate(self.x, t)
        if reality is not None:
            model_covariance = self.split(t, self.likely)
        total = self.kernel(self.x, self.x) - np.outer(h, h) / big_h + model_covariance
        total += self.noise_sd**2 * np.eye(len(self.x))
        return stats.multivariate_normal(mean + h * target / big_h, total).logpdf(self.y)


@pytest.mark.parametrize("expected", [True, False])
@pytest.mark.parametrize("seed", [0, 1])
def test_the_likelihood_equals_the_dense_formulas(expected, seed, monkeypatch):
    realities = []
    original = uncertain_model.UncertainModel._bind_simulator_loss_moments
    monkeypatch.setattr(
        uncertain_model.UncertainModel,
        "_bind_simulator_loss_moments",
        lambda self, rules, reality: (
            realities.append(reality / rules[0].weight_factor) or original(self, rules, reality)
        ),
    )
    bias = oc.Bias(lengthscale=DenseReference.length, sd=DenseReference.bias_sd)
    loss = oc.Loss(oc.Points(DenseReference.nodes, DenseReference.weights), expected=expected)
    problem = build_problem(
        DenseReference.x,
        DenseReference.y,
        DECAY.params,
        bias=bias,
        loss=loss,
        noise_sd=DenseReference.noise_sd,
    )
    trained = train_emulator(match_runs(build_scattered_runs(DECAY, 10, seed), problem), problem)
    # With so little noise, no direction of error is dropped.
    pilot_estimate = uncertain_model.PilotEstimate(np.array([[DenseReference.likely]]), np.array([1e-6]))
    prepared = trained.initialise_posterior(pilot_estimate, np.random.default_rng(0), Progress())
    theta, posterior = np.linspace(0.6, 2.2, 9), prepared.posterior
    factors = [factor[:1] for factor in prepared.hyperparameter_sample.factors]
    actual = compute_log_posterior(
        posterior, factors, posterior.parameter_space.transform.to_standardised(theta[:, None])
    )
    dense = DenseReference(trained.mean_model.emulator)
    reference = np.array([dense.log_likelihood(t, None if expected else realities[-1]) for t in theta])
    assert np.ptp(reference) > 3
    assert np.ptp(actual - reference) < 2e-3 * np.ptp(reference)


@pytest.mark.parametrize("count", [7, 60])
def test_without_a_bias_the_likelihood_equals_the_dense_formula(count):
    """There are no inducing points, and with many inputs it spans few of their directions."""
    x = np.linspace(0.2, 2.8, count).repeat(2)
    y = DECAY.model(x, 1.1) + 0.05 * np.random.default_rng(0).standard_normal(len(x))
    problem = build_problem(x, y, DECAY.params, bias="none", noise_sd=0.05)
    trained = train_emulator(match_runs(build_scattered_runs(DECAY, 14, 0), problem), problem)
    pilot_estimate = uncertain_model.PilotEstimate(np.array([[DenseReference.likely]]), np.array([1e-3]))
    prepared = trained.initialise_posterior(pilot_estimate, np.random.default_rng(0), Progress())
    theta, posterior = np.linspace(0.6, 2.2, 9), prepared.posterior
    actual = compute_log_posterior(
        posterior,
        prepared.hyperparameter_sample.factors,
        posterior.parameter_space.transform.to_standardised(theta[:, None]),
    )
    dense = DenseReference(trained.mean_model.emulator)
    dense.x = x
    reference = [
        stats.multivariate_normal(
            dense.emulate(x, t)[0], dense.split(t, DenseReference.likely) + 0.05**2 * np.eye(len(x))
        ).logpdf(y)
        for t in theta
    ]
    assert np.ptp(reference) > 3
    assert np.ptp(actual - reference) < 2e-3 * np.ptp(reference)


def test_the_expected_loss_is_minimised_when_noise_is_negligible():
    x = np.linspace(0, 3, 40)
    runs, loss = build_scattered_runs(DECAY, 10, 3), oc.Loss(over="data", expected=True)
    result = oc.calibrate(runs, x, DECAY.reality(x), DECAY.params, loss=loss, noise_sd=1e-3, seed=1, ess=400)
    dense, theta = DenseReference(result.record.emulation.emulator), np.linspace(0.55, 1.5, 96)
    losses = [
        np.sum((DECAY.reality(x) - m) ** 2) + np.trace(c) for m, c in (dense.emulate(x, t) for t in theta)
    ]
    low, high = np.quantile(result.draws["t"], [0.025, 0.975])
    assert low < theta[np.argmin(losses)] < high
    assert "expected L²" in result.record.loss_description


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "koh"},
        {"bias": "none"},
        {"loss": oc.Loss(over="data"), "noise_sd": "relative"},
        {"loss": oc.Loss(over=stats.beta(2, 3, scale=3))},
        {"loss": oc.Loss(over=(0, 3), order=1)},
        {"loss": oc.Loss(over=oc.Points(np.linspace(0, 2, 300)), expected=True)},
    ],
    ids=["koh", "none", "data", "distribution", "sobolev", "points"],
)
def test_ample_runs_give_the_direct_fit(options):
    assert_same_posterior(
        fit_decay(build_scattered_runs(DECAY, 80), **options), fit_decay(DECAY.model, **options)
    )


def test_curves_define_the_loss_on_their_grid_and_predict_between_its_points():
    grid = np.linspace(0, 3, 25) ** 2 / 3
    emulated, direct = (
        fit_decay(build_curve_runs(DECAY, 12, grid)),
        fit_decay(DECAY.model, loss=oc.Loss(oc.Points(grid))),
    )
    assert "the runs' grid of 25 points" in str(emulated).replace("\n", " ")
    assert_same_posterior(emulated, direct)
    actual, reference = (result.predict([0.31, 1.7]) for result in (emulated, direct))
    assert (np.abs(actual.mean - reference.mean) < 0.3 * reference.sd).all()
    assert emulated.record.emulation.share["t"] < 0.02


def test_few_runs_widen_the_answer_and_the_predictions_and_say_so():
    few, direct = fit_decay(build_scattered_runs(DECAY, 12, 1)), fit_decay(DECAY.model)
    low, high = np.quantile(few.draws["t"], [0.025, 0.975])
    assert low < DECAY.best[0] < high
    width_fraction = few.record.emulation.share["t"]
    assert width_fraction == pytest.approx(1 - direct.draws["t"].std() / few.draws["t"].std(), abs=0.2)
    assert "emulator-dominates" in get_warning_codes(few)
    assert f"due to the emulator: t {width_fraction:.0%}" in unwrapped(few)
    # The emulator's error is large, but the measurements pin down its sum with the bias.
    reality = few.predict()
    assert (reality.sd < 0.1).all()
    assert (np.abs(reality.mean - DECAY.reality(GRID)) < 3 * reality.sd).all()


def test_a_nearly_flat_emulator_does_not_extrapolate_far_beyond_a_bound():
    """This design's runs show almost no gradient in t. test_few_runs.py has the rate over consecutive seeds."""
    seed = 42
    problem = ONE_PARAMETER["Gu-Wang"]
    result = problem.fit(20, seed, model=build_scattered_runs(problem, 15, seed), ess=200)
    assert 0.05 < (result.draws["t"] < problem.best[0]).mean() < 0.95


@pytest.mark.parametrize(
    "runs",
    [build_scattered_runs(DECAY, 12, 1), build_curve_runs(DECAY, 4, GRID, 2)],
    ids=["scattered", "curves"],
)
def test_each_predicted_draw_has_the_emulator_error_that_was_sampled(runs):
    result = fit_decay(runs, ess=200)
    record, rng = result.record, np.random.default_rng(0)
    assert record.emulation.error_bases[0].reference_theta is not None
    theta, inside = (
        record.theta[record.thinned_draws.draw_indices],
        (np.abs(record.thinned_draws.unclipped_points[:, 0]) < 0.5),
    )
    model = result.model.sample_predictions(record.x, theta, record.thinned_draws.model_error, rng)[:, 0]
    assert np.abs(model - result.model.bind_inputs(record.x)(theta)[:, 0]).max() > 0.2
    # What the likelihood found negligible beside the noise is drawn afresh.
    np.testing.assert_allclose((Y - model)[inside], record.outputs[0].bias.residuals[inside], atol=0.02)


def two_outputs(x, rate, height):
    level = np.where(x["rig"] == "old", 1.0, 1.5)
    return {
        "mass": height * level * np.exp(-rate * x["time"]),
        "heat": 1e6 * height * np.sin(rate * x["time"]),
    }


def test_several_outputs_at_text_levels_in_a_long_table_with_failed_and_partial_runs():
    x = pd.DataFrame({"rig": ["old", "new"] * 6, "time": np.repeat(np.linspace(0.1, 2, 6), 2)})
    params, rng = {"rate": (0.3, 1.5), "height": (1, 3)}, np.random.default_rng(0)
    y = {
        name: values * (1 + 0.05 * x["time"] + 0.01 * rng.standard_normal(12))
        for name, values in two_outputs(x, 0.8, 2).items()
    }
    y["heat"][:3] = np.nan
    table = pd.concat(
        [
            x.assign(rate=a, height=b, **two_outputs(x, a, b))
            for a, b in sample_latin_hypercube(params.values(), 40, 0)
        ],
        ignore_index=True,
    )
    table.loc[:11, ["mass", "heat"]] = table.loc[20:23, "mass"] = np.nan
    emulated = oc.calibrate(oc.Runs(table), x, y, params, seed=1, ess=1000)
    direct = oc.calibrate(two_outputs, x, y, params, loss=oc.Loss(oc.Points(x)), seed=1, ess=1000)
    assert_same_posterior(emulated, direct)
    emulation = emulated.record.emulation
    assert (emulation.runs, emulation.failed, emulation.partial) == (40, 1, 1)
    assert emulation.failures[0].theta in table[["rate", "height"]].iloc[[0, 12]].to_dict("records")


def test_prior_truncation_is_reported():
    result = fit_decay(build_curve_runs(DECAY, 12, GRID), {"t": stats.norm(1, 3)})
    assert "of the prior of t lies beyond the runs" in unwrapped(result)
    assert "beyond-runs" not in get_warning_codes(result)
    short = fit_decay(build_curve_runs(replace(DECAY, params={"t": (1.2, 2.5)}), 12, GRID))
    assert "beyond-runs" in get_warning_codes(short)
    assert short.draws["t"].min() > 0.85
    with pytest.raises(oc.InputError, match="Check its units"):
        fit_decay(build_curve_runs(DECAY, 12, GRID), {"t": (400, 2500)})


def test_inputs_beyond_the_runs_are_never_extrapolated_in_silence():
    result = fit_decay(build_curve_runs(DECAY, 12, GRID[:-2]))
    assert "beyond-runs" in get_warning_codes(result)
    with pytest.warns(UserWarning, match="extrapolating"):
        result.predict([3.2])
    with pytest.raises(oc.InputError, match="too far to extrapolate"):
        result.predict([30])
    with pytest.raises(oc.InputError, match="too far to extrapolate"):
        fit_decay(build_curve_runs(DECAY, 12, GRID / 1000))


def test_a_best_fit_past_the_users_bound_is_on_the_bound():
    problem = replace(PEDAGOGICAL, params={"t": (2, 3.2)})
    result = problem.fit(20, 1, model=build_scattered_runs(problem, 30), ess=400)
    assert result.record.parameters[0].bound_probabilities[1] > 0.95
    assert "beyond-runs" not in get_warning_codes(result)


@pytest.mark.parametrize("seed", range(5))
def test_mass_far_from_the_best_fit_of_the_emulator_mean_is_found(seed):
    problem, rng = replace(ONE_PARAMETER["Exact"], params={"t": (2, 4)}), np.random.default_rng([4, 20])
    x, loss = problem.design(20, rng), oc.Loss(problem.domain)
    runs = build_scattered_runs(problem, 15, 4)  # their mean fits best at 3.8, and the simulator at 2
    result = oc.calibrate(runs, x, problem.measure(x, rng), problem.params, loss=loss, seed=seed, ess=200)
    assert (result.draws["t"] < 2.5).mean() > 0.1


@pytest.mark.parametrize(
    ("effect", "is_logarithmic"), [(lambda t: t, False), (np.log, True)], ids=["smooth", "logarithmic"]
)
def test_runs_that_crowd_towards_zero_get_the_axis_that_predicts_them(effect, is_logarithmic):
    rates = np.append(np.geomspace(1e-5, 0.1, 12), np.linspace(0.4, 3, 5))
    runs = oc.Runs(GRID, {"t": rates}, np.exp(-GRID) * effect(rates)[:, None])
    problem = build_problem(GRID, Y, {"t": (0, 3)})
    assert (
        train_emulator(match_runs(runs, problem), problem)
        .mean_model.emulator.parameter_axes[0]
        .is_logarithmic
        == is_logarithmic
    )


def test_units_and_the_order_of_the_runs_do_not_matter():
    x, t = sample_latin_hypercube([(0, 3), (0.4, 2.5)], 25, 0).T
    plain = fit_decay(oc.Runs(x, {"t": t}, DECAY.model(x, t)))
    runs = oc.Runs(1e9 + x[::-1], {"t": 1e-9 * t[::-1]}, 1e9 * DECAY.model(x, t)[::-1])
    scaled = oc.calibrate(runs, 1e9 + GRID, 1e9 * Y, {"t": (0.4e-9, 2.5e-9)}, seed=1, ess=1000)
    scaled.draws["t"] *= 1e9
    assert_same_posterior(scaled, plain)


def test_a_posterior_that_fills_the_box_is_sampled_exactly(monkeypatch):
    """Six parameters and six numbers, three of them hardly informative, against rejection sampling from the prior."""
    params, filters, original = dict.fromkeys("abcdef", (0, 1)), [], probit_adaptation.add_rejection_filter
    monkeypatch.setattr(probit_adaptation, "_MAX_INSIDE_FRACTION", 1.1)
    monkeypatch.setattr(
        probit_adaptation,
        "add_rejection_filter",
        lambda *arguments: filters.append(1) or original(*arguments),
    )

    def model(a, b, c, d, e, f):
        return {"u": a * b + c, "v": c + d**2 + 0.1 * f, "w": e + 0.2 * a} | {
            name: 0.05 * value for name, value in zip("xyz", (b, d, f), strict=True)
        }

    theta, y = (
        sample_latin_hypercube(params.values(), 90, 0),
        {"u": [0.5], "v": [1.0], "w": [0.1], "x": [0.0], "y": [0.0], "z": [0.1]},
    )
    runs = oc.Runs(None, dict(zip(params, theta.T, strict=True)), model(*theta.T))
    result = oc.calibrate(runs, None, y, params, bias="none", noise_sd=0.08, seed=1)
    prior = np.random.default_rng(0).random((400_000, 6))
    weights = np.exp(
        -0.5 * sum((values - y[name]) ** 2 for name, values in model(*prior.T).items()) / 0.08**2
    )
    mean = np.average(prior, axis=0, weights=weights)
    sd = np.sqrt(np.average((prior - mean) ** 2, axis=0, weights=weights))
    assert len(filters) == 1
    assert result.converged
    assert (np.abs(result.record.theta.mean(axis=0) - mean) < 0.1 * sd).all()
    assert result.record.theta.std(axis=0) == pytest.approx(sd, rel=0.07)


def test_the_real_spot_welds(data):
    result = oc.calibrate(**read_spot_weld_arguments(data), seed=1)
    low, high = np.quantile(result.draws["tuning"], [0.1, 0.9])
    assert result.converged
    assert low < 3.2 < high  # the published estimate
    assert result.draws["noise_sd"].mean() == pytest.approx(0.448, rel=0.05)  # of the replicates


def test_many_measured_inputs_need_no_matrix_of_all_their_pairs():
    problem = replace(DECAY, noise_sd=0.5)
    tracemalloc.start()
    emulated = problem.fit(6000, 1, model=build_scattered_runs(DECAY, 60), ess=400)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 6000**2
    assert emulated.record.emulation.error_bases[0].reference_theta is not None
    assert_same_posterior(emulated, problem.fit(6000, 1, ess=1000))


def test_too_many_inputs_for_scattered_runs_are_refused():
    with pytest.raises(oc.InputError, match="the limit is 20,000"):
        DECAY.fit(30_000, 1, model=build_scattered_runs(DECAY, 20))


def test_describe_cost_reports_the_runs_without_sampling():
    assert (
        "12 runs, of which 0 failed"
        in select_model_source(
            build_curve_runs(DECAY, 12, GRID), build_problem(GRID, Y, DECAY.params)
        ).describe_cost(2000)[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 20}, "takes no budget"),
        ({"jacobian": np.sin}, "jacobian is not used"),
        ({"loss": oc.Loss(order=1, expected=True)}, "L² only"),
        ({"params": {"t": (0.4, 2.5), "y": 1}}, "both a parameter and a column"),
        ({"params": {"rate": (0.4, 2.5)}}, "vary the parameter 't'"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    with pytest.raises(oc.InputError, match=message):
        fit_decay(build_curve_runs(DECAY, 12, GRID), **options)
