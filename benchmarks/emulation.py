"""Emulated calibrations: runs needed on a budget, real and large tables, and surmise beside orthocal.

    python -m benchmarks.emulation [budget] [designs] [real] [large] [surmise]

`real` and the ion channel read ../shared/data; `surmise` needs the `benchmark` extra. Each timed table is
fitted in a separate process, to isolate its peak memory.
"""

import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from threadpoolctl import threadpool_limits

import orthocal as oc
from benchmarks.problems import GOH, ION_CHANNEL_PARAMS, ONE_PARAMETER, SEVERAL_INPUTS, Problem, ion_channel
from benchmarks.run_tables import (
    build_curve_runs,
    build_scattered_runs,
    read_flyer_plate_arguments,
    read_flyer_plate_by_shot_arguments,
    read_spot_weld_arguments,
    sample_latin_hypercube,
)

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


def build_synthetic_arguments(problem, row_count, seed=1):
    rng = np.random.default_rng(seed)
    x = problem.design(row_count, rng)
    y, loss = problem.measure(x, rng), oc.Loss(over=problem.domain)
    return {"model": problem.model, "x": x, "y": y, "params": problem.params, "loss": loss}


def read_ion_channel_arguments():
    trace = pd.read_csv(DATA_DIRECTORY / "ion_channel" / "ion_channel.csv")
    x, y = trace["log_time"].to_numpy(), trace["normalized_current"].to_numpy()
    return {"model": ion_channel, "x": x, "y": y, "params": ION_CHANNEL_PARAMS}


def compare_with_direct_fit(arguments, runs):
    """The runs made, and the worst error of a mean, of an sd and of a 95% interval's width."""
    direct = oc.calibrate(**arguments, seed=1, ess=4000).record.theta
    record = oc.calibrate(**arguments, budget=oc.Budget(runs, journal=False), seed=2, ess=4000).record
    emulated_widths, direct_widths = (
        np.ptp(np.quantile(samples, [0.025, 0.975], axis=0), axis=0) for samples in (record.theta, direct)
    )
    return (
        record.emulation.spending.spent,
        np.max(np.abs(record.theta.mean(axis=0) - direct.mean(axis=0)) / direct.std(axis=0)),
        np.max(np.abs(record.theta.std(axis=0) / direct.std(axis=0) - 1)),
        np.max(np.abs(emulated_widths / direct_widths - 1)),
    )


def print_budget_table():
    cases = {"Ion channel": ([read_ion_channel_arguments()], 150)}
    for name in ("Pedagogical", "Gu-Wang"):
        cases[name] = [build_synthetic_arguments(ONE_PARAMETER[name], 30, seed) for seed in range(5)], 40
    cases["Reactor"] = [build_synthetic_arguments(SEVERAL_INPUTS["Reactor"], 60)], 150
    print("| problem | data sets | budget | runs made | worst mean, in sds | worst sd |\n" + "|---" * 6 + "|")
    for name, (data_sets, runs) in cases.items():
        run_count, mean_shift, sd_error, _ = np.max(
            [compare_with_direct_fit(arguments, runs) for arguments in data_sets], axis=0
        )
        print(
            f"| {name} | {len(data_sets)} | {runs} | {run_count:.0f} | {mean_shift:.2f} | {sd_error:.0%} |",
            flush=True,
        )


def print_design_seed_table():
    """A budget's runs come from one fixed seed. Other seeds show how far the result depends on it."""
    print("| design | runs made | worst mean, in sds | worst sd | worst width |\n" + "|---" * 5 + "|")
    for seed in range(100, 120):
        with mock.patch("orthocal.acquisition.sequential_design.DESIGN_SEED", seed):
            run_count, mean_shift, sd_error, width = compare_with_direct_fit(
                read_ion_channel_arguments(), 150
            )
        print(f"| {seed} | {run_count} | {mean_shift:.2f} | {sd_error:.0%} | {width:.0%} |", flush=True)


def ringing(x, height, decay, frequency, phase, drift):
    return height * np.exp(-decay * x) * np.cos(frequency * x + phase) + drift * x


RINGING = Problem(
    lambda x: ringing(x, 2, 0.6, 5, 0.3, 0.1) + 0.05 * np.sin(x**2),
    ringing,
    [(0, 4)],
    {"height": (1, 3), "decay": (0.2, 1.5), "frequency": (3, 7), "phase": (-1, 1), "drift": (-0.5, 0.5)},
    0.05,
)


def build_large_scattered_arguments():
    problem = SEVERAL_INPUTS["Reactor"]
    return build_synthetic_arguments(problem, 100) | {"model": build_scattered_runs(problem, 2000)}


def build_large_curve_arguments():
    arguments = build_synthetic_arguments(RINGING, 1000)
    return arguments | {"model": build_curve_runs(RINGING, 1000, arguments["x"]), "loss": None}


TABLES = {
    "Spot weld": lambda: read_spot_weld_arguments(DATA_DIRECTORY),
    "Al-5083": lambda: read_flyer_plate_arguments(DATA_DIRECTORY),
    "Al-5083 by shot": lambda: read_flyer_plate_by_shot_arguments(DATA_DIRECTORY),
    "300 scattered runs, 10,000 rows": lambda: (
        build_synthetic_arguments(GOH, 10_000) | {"model": build_scattered_runs(GOH, 300)}
    ),
    "2,000 scattered runs": build_large_scattered_arguments,
    "1,000 curves of 1,000 points": build_large_curve_arguments,
}


def time_call(function):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def time_table(name, seed):
    arguments, calibrate = TABLES[name](), oc.calibrate
    fit, wall, cpu = time_call(lambda: calibrate(**arguments, seed=seed))
    ess = min(fit.record.diagnostics[parameter].ess for parameter in fit.record.parameter_names)
    # `getrusage` would report the parent's peak if that were higher.
    peak_megabytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return f"| {name}, seed {seed} | {wall:.1f} | {cpu:.1f} | {peak_megabytes:.0f} | {ess:.0f} | {fit.converged} |"


def print_timing_table(*names, seeds=(1,)):
    print("| table | seconds | CPU seconds | peak MB | min ESS | converged |\n" + "|---" * 6 + "|")
    for name, seed in product(names, seeds):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(time_table, name, seed).result(), flush=True)


PTLMC = {
    "sampler": "PTLMC",
    "nChains": 16,
    "samplesPerChain": 400,
    "nSamples": 16 * 400,
    "nTemperatures": 32,
    "maxTemperature": 30,
    "theta0": None,
    "verbose": False,
}


def compare_with_surmise():
    """surmise is given the true noise, and models no bias."""
    from surmise import set_RNG
    from surmise.calibration import calibrator
    from surmise.emulation import emulator

    arguments = build_synthetic_arguments(GOH, 100)
    x, y, theta = arguments["x"], arguments["y"], sample_latin_hypercube(GOH.params.values(), 300, 0)
    values = np.array([GOH.model(x, *point) for point in theta])
    rng = np.random.default_rng(0)
    set_RNG(rng)

    class Prior:
        @staticmethod
        def lpdf(theta):
            return np.where(((theta > 0) & (theta < 1)).all(axis=1), 0.0, -np.inf)[:, None]

        @staticmethod
        def rnd(count):
            return rng.random((count, 2))

    def fit_with_surmise():
        fitted = emulator(x=x, theta=theta, f=values.T, method="PCGP")
        noise = np.full(len(y), GOH.noise_sd**2)
        result = calibrator(
            emu=fitted, y=y, x=x, thetaprior=Prior, yvar=noise, method="directbayeswoodbury", args=PTLMC
        )
        return result.info["thetarnd"].T.reshape(2, PTLMC["nChains"], -1)

    def fit_with_orthocal():
        runs = oc.Runs(x, dict(zip(GOH.params, theta.T, strict=True)), values)
        fit = oc.calibrate(runs, x, y, GOH.params, seed=int(rng.integers(1000)))
        return np.array([fit.draws[name] for name in GOH.params])

    fit_with_orthocal()  # imports are left out of both
    print("| | seconds | CPU seconds | min ESS | ESS per CPU second |\n" + "|---" * 5 + "|")
    for name, function in {"surmise": fit_with_surmise, "orthocal": fit_with_orthocal}.items():
        with threadpool_limits(1):
            draws, wall, cpu = zip(*(time_call(function) for _ in range(3)), strict=True)
        ess = np.mean([array_stats.ess(samples).min() for samples in draws])
        print(f"| {name} | {np.mean(wall):.2f} | {np.mean(cpu):.2f} | {ess:.0f} | {ess / np.mean(cpu):.0f} |")


CASES = {
    "budget": print_budget_table,
    "designs": print_design_seed_table,
    "real": lambda: print_timing_table("Spot weld", "Al-5083", "Al-5083 by shot", seeds=(1, 2, 3)),
    "large": lambda: print_timing_table(
        "2,000 scattered runs", "1,000 curves of 1,000 points", "300 scattered runs, 10,000 rows"
    ),
    "surmise": compare_with_surmise,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        CASES[case]()
