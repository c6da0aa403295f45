"""Calibrations that choose their own runs, and `design`, which leaves the running to the user."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import orthocal as oc
from benchmarks.problems import GOH, ION_CHANNEL_PARAMS, ONE_PARAMETER, SEVERAL_INPUTS, ion_channel
from benchmarks.run_tables import build_curve_runs
from orthocal.model_sources.selection import select_model_source
from orthocal.problem import build_problem
from tests.support.emulation import DECAY, GRID, Y, assert_same_posterior, fit_decay, get_warning_codes
from tests.support.paths import PROJECT_DIRECTORY
from tests.support.simulators import compile_line, logged
from tests.support.text import unwrapped


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def thread_executor():
    """Spares each test the start of worker processes."""
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture(scope="module")
def direct_fit():
    return fit_decay(DECAY.model)


def logging_model(x, t):
    with open("calls", "a") as log:
        print(t, file=log)
    return DECAY.model(x, t)


def read_calls():
    return Path("calls").read_text().split()


def test_a_budget_gives_the_direct_fit_and_stops_early(direct_fit):
    result = fit_decay(logging_model, budget=40)
    assert_same_posterior(result, direct_fit)
    usage = result.record.emulation.spending
    assert usage.is_settled
    assert usage.spent == len(read_calls()) <= 24
    assert result.record.loss_description == direct_fit.record.loss_description
    assert not result.warnings
    assert "more would not help" in unwrapped(result)


def test_the_summary_says_when_the_budget_ran_out_too_soon(thread_executor):
    result = fit_decay(DECAY.model, budget=4, executor=thread_executor, ess=100)
    assert "4 of the budget of 4, which ran out before the answer settled" in unwrapped(result)


@pytest.mark.parametrize("budget", [4, 6, 9, 13])
def test_the_budget_is_never_exceeded(budget, thread_executor):
    fit_decay(logging_model, budget=budget, executor=thread_executor, ess=100)
    assert len(read_calls()) == budget


def test_the_global_minimum_is_found_among_several(thread_executor):
    problem = ONE_PARAMETER["Gu-Wang"]
    assert_same_posterior(problem.fit(30, 1, budget=40, executor=thread_executor), problem.fit(30, 1))


def test_the_real_ion_channel_on_a_budget(data, thread_executor):
    series = pd.read_csv(data / "ion_channel" / "ion_channel.csv")
    arguments = (
        ion_channel,
        series["log_time"].values,
        series["normalized_current"].values,
        ION_CHANNEL_PARAMS,
    )
    emulated = oc.calibrate(*arguments, budget=150, executor=thread_executor, seed=1)
    assert_same_posterior(emulated, oc.calibrate(*arguments, seed=1))


def test_two_inputs(thread_executor):
    emulated = GOH.fit(30, 1, budget=48, executor=thread_executor, ess=1000)
    assert_same_posterior(emulated, GOH.fit(30, 1, ess=1000))


def test_with_four_inputs_the_loss_takes_few_of_the_runs_nodes(thread_executor):
    beam = SEVERAL_INPUTS["Beam"]
    problem = replace(beam, params={"a": (1, 3), "b": 0.45, "c": 1.4, "d": 2.57, "e": -0.7, "f": (0, 1)})
    emulated, direct_fit = (
        problem.fit(40, 1, budget=24, executor=thread_executor, ess=1000),
        problem.fit(40, 1, ess=1000),
    )
    assert_same_posterior(emulated, direct_fit)
    assert emulated.record.numerics.node_count <= 256
    assert emulated.record.numerics.node_shift > 0


def test_no_run_is_made_on_a_bound(thread_executor):
    x = np.linspace(0, 2, 25)
    y = 2 * x + 0.03 * np.sin(6 * x) + np.random.default_rng(0).normal(0, 0.02, 25)
    params = {"a": (0, 3), "b": (1, 3)}
    result = oc.calibrate("b*x*exp(-a*x)", x, y, params, budget=80, executor=thread_executor, seed=1, ess=200)
    assert result.record.emulation.theta["a"].min() > 0
    assert result.record.parameters[0].bound_probabilities[0] > 0.3


def test_runs_follow_the_data_far_into_an_unbounded_prior(thread_executor):
    params = {"t": stats.norm(2, 0.25)}
    assert_same_posterior(
        fit_decay(DECAY.model, params, budget=60, executor=thread_executor), fit_decay(DECAY.model, params)
    )


def test_resuming_repeats_one_run_and_gives_the_same_draws(thread_executor):
    options = {"budget": 40, "executor": thread_executor, "ess": 100}
    uninterrupted = fit_decay(logging_model, **options)
    journal = Path("orthocal-runs.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    for cut in (9, len(lines) - 3, len(lines)):
        journal.write_text("".join(lines[:cut]))
        Path("calls").write_text("")
        assert np.array_equal(fit_decay(logging_model, **options).draws["t"], uninterrupted.draws["t"])
        assert len(read_calls()) == 1 + sum(json.loads(line)["kind"] == "run" for line in lines[cut:])


@pytest.mark.parametrize("factor", [1, 0.8])
def test_resuming_with_an_idle_worker_gives_the_current_simulators_answer(factor, thread_executor):
    def calibrate_scaled(scale, executor):
        return fit_decay(lambda x, t: logging_model(x, scale * t), budget=24, executor=executor, ess=200)

    original_draws = calibrate_scaled(1, thread_executor).draws["t"]
    journal = Path("orthocal-runs.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-2]))
    Path("calls").write_text("")
    with ThreadPoolExecutor(3) as executor:
        resumed = calibrate_scaled(factor, executor)
    assert resumed.record.emulation.spending.spent <= 24
    if factor == 1:
        assert np.array_equal(resumed.draws["t"], original_draws)
        assert len(read_calls()) == 2 + 1
    else:
        assert factor * resumed.draws["t"].mean() == pytest.approx(original_draws.mean(), rel=0.005)
        assert "set aside" in unwrapped(str(resumed))


def test_another_seed_prior_or_budget_builds_on_the_journal(thread_executor, direct_fit):
    fit_decay(logging_model, budget=12, executor=thread_executor, ess=100)
    fit_decay(logging_model, budget=12, executor=thread_executor, ess=100, seed=None)
    narrower = fit_decay(logging_model, {"t": (0.5, 2)}, budget=12, executor=thread_executor, ess=100)
    assert len(read_calls()) == 12 + 2  # each resume repeats one run
    assert narrower.record.emulation.runs == 11  # one run checked the inputs
    larger = fit_decay(logging_model, budget=40, executor=thread_executor)
    assert larger.record.emulation.runs == len(read_calls()) - 4 == len(set(read_calls()))
    assert_same_posterior(larger, direct_fit)


def test_runs_that_a_resumed_calibration_would_not_choose_are_still_used(thread_executor, monkeypatch):
    fit_decay(logging_model, budget=16, executor=thread_executor, ess=100)
    monkeypatch.setattr("orthocal.acquisition.sequential_design.DESIGN_SEED", 1)
    assert fit_decay(logging_model, budget=16, executor=thread_executor, ess=100).record.emulation.runs == 15
    assert len(read_calls()) == 16 + 1


def test_a_changed_function_gets_new_runs(thread_executor):
    def scaled(factor):
        return lambda x, t: DECAY.model(x, factor * t)

    first, second = (
        fit_decay(scaled(k), budget=16, executor=thread_executor, ess=100).draws["t"].mean() for k in (1, 0.5)
    )
    assert second == pytest.approx(2 * first, rel=0.02)


def test_earlier_runs_are_a_start(thread_executor):
    result = fit_decay(
        logging_model,
        budget=oc.Budget(8, start=build_curve_runs(DECAY, 16, GRID[::-1])),
        executor=thread_executor,
    )
    assert result.record.emulation.runs == 16 + len(read_calls()) == 24
    assert_same_posterior(result, fit_decay(DECAY.model, loss=oc.Loss(over="data")))


def test_failed_runs_are_avoided_and_reported(thread_executor, direct_fit):
    def failing_model(x, t):
        if t > 1.5:
            raise RuntimeError("too stiff")
        return DECAY.model(x, t)

    result = fit_decay(failing_model, budget=40, executor=thread_executor)
    assert_same_posterior(result, direct_fit)
    failures = result.record.emulation.failures
    assert 0 < len(failures) <= 9
    assert all(run.theta["t"] > 1.5 and "too stiff" in run.reason for run in failures)
    assert "too stiff" in unwrapped(result)


def test_a_simulator_that_fails_where_it_fits_is_flagged(thread_executor):
    result = fit_decay(
        lambda x, t: DECAY.model(x, t) if t > 1 else x * np.nan, budget=40, executor=thread_executor, ess=100
    )
    assert "failed-runs" in get_warning_codes(result)


def test_a_simulator_that_always_fails_costs_one_batch(thread_executor):
    with pytest.raises(oc.SimulatorError, match=r"Only 0 of 15 runs.*ZeroDivisionError"):
        fit_decay(lambda x, t: 1 / 0, budget=200, executor=thread_executor)


@pytest.mark.parametrize("model", [lambda x, t: t * np.cumsum(x), lambda x, t: t * GRID])
def test_a_model_that_depends_on_its_other_inputs_is_refused(model, thread_executor):
    for budget in (20, 30):  # the second finds the first's runs in the journal
        with pytest.raises(oc.InputError, match=r"Loss\(over='data'\)"):
            fit_decay(model, budget=budget, executor=thread_executor)


def test_drivers(thread_executor):
    def driven(x, t):
        return 5 * np.exp(-t * np.cumsum(x["step"]))

    x = {"time": GRID, "step": np.diff(GRID, prepend=0)}
    arguments = {"x": x, "y": Y, "params": DECAY.params, "drivers": "step", "seed": 1}
    result = oc.calibrate(driven, **arguments, budget=24, executor=thread_executor)
    assert_same_posterior(result, oc.calibrate(driven, **arguments))
    with pytest.raises(oc.InputError, match="cannot predict under others"):
        result.predict({"time": GRID, "step": x["step"] / 2}, "model")


@pytest.mark.parametrize("per_input", [False, True])
def test_a_compiled_program(per_input, tmp_path, monkeypatch):
    monkeypatch.setenv("LINE_LOG", str(tmp_path / "log"))
    problem = ONE_PARAMETER["Pedagogical"]
    program = oc.Command([compile_line(tmp_path), "{t}", "{x}"], per_input=per_input)
    result = problem.fit(15, 1, model=program, budget=48)
    assert_same_posterior(result, problem.fit(15, 1))
    assert len(logged(tmp_path / "log", "start")) == result.record.emulation.spending.spent < 48
    with pytest.raises(oc.InputError, match="give a budget"):
        problem.fit(15, 1, model=program)


def test_a_program_that_knows_only_the_measured_rows(tmp_path):
    x, y = np.array([2, 1, 3, 1.0]), np.array([4.1, 1.9, 6.2, 2.05])
    program = oc.Command([compile_line(tmp_path), "{t}", *x])
    arguments = {"x": x, "y": y, "params": {"t": (1, 3)}, "noise_sd": 0.1, "seed": 1}
    line = oc.calibrate("t*x", **arguments, loss=oc.Loss(oc.Points([1, 2, 3])))
    assert_same_posterior(oc.calibrate(program, **arguments, budget=12), line)


def test_a_program_receives_integer_inputs_and_fixed_integers_as_integers(tmp_path):
    script = 'echo "$2 $3" >> "$0"; t=$1; shift 2; for n; do awk "BEGIN {{ print $t * $n }}"; done'
    program = oc.Command(["sh", "-c", script, tmp_path / "log", "{t}", "{steps}", "{n}"])
    params, loss = {"t": (1, 3), "steps": 200}, oc.Loss(over="data")
    select_model_source(
        program, build_problem({"n": np.array([1, 2, 3])}, [2.1, 3.9, 6.0], params, loss=loss), budget=8
    ).describe_cost(2000)
    assert (tmp_path / "log").read_text() == "200 1\n"


def test_describe_cost_makes_one_run_that_the_calibration_reuses(thread_executor):
    assert (
        "One run took"
        in select_model_source(
            logging_model, build_problem(GRID, Y, DECAY.params), budget=12, executor=thread_executor
        ).describe_cost(2000)[0]
    )
    assert len(read_calls()) == 1
    fit_decay(logging_model, budget=12, executor=thread_executor, ess=100)
    assert len(read_calls()) == 12 + 1  # the first run is repeated for verification


@pytest.mark.parametrize("per_input", [False, True])
def test_manual_designs_converge_to_the_direct_fit(per_input):
    def run(design):
        rows = design if per_input else design.merge(pd.DataFrame({"x": GRID}), how="cross")
        return rows.assign(y=DECAY.model(rows["x"], rows["t"]))

    loss = oc.Loss(over="data")
    table = run(oc.design(DECAY.params, 10, x=GRID, per_input=per_input, loss=loss))
    for _ in range(6):
        design = oc.design(DECAY.params, x=GRID, y=Y, runs=oc.Runs(table), loss=loss)
        if not design.attrs["is_needed"]:
            break
        # Up to three quarters of a batch are allocated to distant posterior mass, so the median distance is
        # unbounded. The bound applies to the nearest runs instead.
        assert design["t"].sub(DECAY.best[0]).abs().quantile(0.2) < 0.15
        table = pd.concat([table, run(design)])
    assert "enough" in design.attrs["advice"]
    assert_same_posterior(fit_decay(oc.Runs(table), loss=loss), fit_decay(DECAY.model, loss=loss))


def test_a_first_design_fills_the_priors():
    params = {"k": stats.loguniform(1e-3, 1e3), "fixed": 2, "a": (0, 1)}
    design = oc.design(params)
    assert list(design) == ["k", "fixed", "a"]
    assert design.equals(oc.design(params))
    assert not design.equals(oc.design(params, seed=1))
    assert (design["fixed"] == 2).all()
    assert np.histogram(np.log10(design["k"]), 4, (-3, 3))[0].tolist() == [5] * 4
    rigs = oc.design(params, 12, x={"rig": ["old", "new"] * 3, "time": np.arange(6)}, per_input=True)["rig"]
    assert rigs.value_counts().to_dict() == {"old": 6, "new": 6}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "whole number"),
        ({"per_input": True}, "Give x"),
        ({"runs": "runs.csv"}, "oc.Runs"),
        ({"runs": build_curve_runs(DECAY, 5, GRID)}, "Give x and y"),
    ],
)
def test_invalid_design_arguments_raise_input_error(options, message):
    with pytest.raises(oc.InputError, match=message):
        oc.design(DECAY.params, **options)


def run_example(name):
    return runpy.run_path(str(PROJECT_DIRECTORY / "examples" / name))["fit"]


def test_the_example_of_a_table_of_runs():
    minutes = np.linspace(0, 30, 16)
    excess = 45 * np.exp(-0.05 * minutes) + 25 * np.exp(-0.2 * minutes)
    best = optimize.curve_fit(lambda x, a, b: a * np.exp(-b * x), minutes, excess, (60, 0.1))[0]
    theta = run_example("run_table.py").record.theta
    assert (np.abs(theta.mean(axis=0) - best) < 3 * theta.std(axis=0)).all()
    assert (theta.std(axis=0) < 0.02 * best).all()


def test_the_example_of_an_external_program(tmp_path):
    compile_line(tmp_path)  # skips where there is no compiler
    height = np.linspace(0.5, 5, 200)
    time = 9 / 9.81 * np.arccosh(np.exp(9.81 * height / 81))
    best = optimize.curve_fit(lambda x, g: np.sqrt(2 * x / g), height, time, 9)[0]
    draws = run_example("external_program.py").draws["g"]
    assert abs(draws.mean() - best) < 3 * draws.std() < 0.3
