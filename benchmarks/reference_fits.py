"""Seeded fits that span every bias, loss, solver and simulator, to show that a refactoring changes no result.

python -m benchmarks.reference_fits record DIRECTORY [NAME ...]     before the change
python -m benchmarks.reference_fits compare DIRECTORY [NAME ...]    after it
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from scipy import stats

import orthocal as oc
from benchmarks.large_problems import RIPPLED
from benchmarks.problems import GOH, LINE, ONE_PARAMETER, PEDAGOGICAL, SEVERAL_INPUTS

DECAY, GU_WANG, MACHINE = (ONE_PARAMETER[name] for name in ("Decay", "Gu-Wang", "Machine"))
OPTIONS = {"ess": 400, "seed": 1}


def calibrate_problem(problem, row_count, model=None, params=None, **options):
    rng = np.random.default_rng(row_count)
    low, high = np.array(problem.domain).T
    x = np.squeeze(rng.uniform(low, high, (row_count, len(low))))
    y = problem.reality(x) + rng.normal(0, problem.noise_sd, row_count)
    return oc.calibrate(model or problem.model, x, y, params or problem.params, **OPTIONS | options)


def calibrate_two_outputs():
    def compute_species(x, rate, speedup, initial):
        reactant = initial * np.exp(-rate * np.where(x["catalyst"] == "yes", speedup, 1) * x["time"])
        return {"reactant": reactant, "product": initial - reactant}

    x = {"time": np.tile(np.linspace(0.2, 4, 10), 4), "catalyst": np.repeat(["no", "yes"], 20)}
    rng = np.random.default_rng(1)
    y = {name: values * rng.normal(1, 0.03, 40) for name, values in compute_species(x, 0.4, 3, 1).items()}
    params = {"rate": stats.loguniform(0.01, 10), "speedup": (1, 10), "initial": 1.0}
    noise_sd = {"reactant": "relative", "product": np.linspace(0.01, 0.03, 40)}
    return oc.calibrate(compute_species, x, y, params, noise_sd=noise_sd, **OPTIONS)


def calibrate_driven():
    rng = np.random.default_rng(2)
    x = {"time": np.arange(60.0), "power": rng.random(60)}
    y = 2 * np.cumsum(x["power"]) + np.sin(x["time"] / 9) + rng.normal(0, 0.2, 60)
    return oc.calibrate(
        lambda x, gain: gain * np.cumsum(x["power"]), x, y, {"gain": (0, 5)}, drivers="power", **OPTIONS
    )


def calibrate_ridge():
    params = {"a": (0.5, 8), "b": (0.5, 8)}
    return calibrate_problem(PEDAGOGICAL, 200, lambda x, a, b: a * b * x, params, noise_sd=0.02, bias="none")


def calibrate_saturating():
    x = np.linspace(0.1, 2, 15)
    y = 5 * x / (4 + x) + np.random.default_rng(3).normal(0, 0.06, 15)
    return oc.calibrate("vmax * x / (km + x)", x, y, {"vmax": (0, 50), "km": (0, 50)}, **OPTIONS)


def calibrate_curve_table(**options):
    grid, rates = np.linspace(0, 3, 40), np.linspace(0.4, 2.5, 7)
    runs = oc.Runs(grid, {"t": rates}, DECAY.model(grid, rates[:, None]))
    return calibrate_problem(DECAY, 30, runs, **options)


def calibrate_scattered_table():
    design = np.random.default_rng(4).random((60, 4))
    theta = {"t1": design[:, 2], "t2": design[:, 3]}
    return calibrate_problem(GOH, 40, oc.Runs(design[:, :2], theta, GOH.model(design[:, :2], **theta)))


def calibrate_weakly_informed_table():
    """Eight parameters and three distinct quantities: the priors' bounds shape the posterior."""
    names = "abcdefgh"
    a, b, c, d, e, f, g, h = design = np.random.default_rng(5).random((8, 90))
    outputs = {"u": a * b + c, "v": c + d**2 + 0.1 * f, "w": e + 0.2 * a + 0.1 * g * h}
    y = {
        f"{name}{index}": [value] for name, value in (("u", 0.5), ("v", 1), ("w", 0.1)) for index in range(3)
    }
    runs = oc.Runs(None, dict(zip(names, design, strict=True)), {name: outputs[name[0]] for name in y})
    return oc.calibrate(runs, None, y, dict.fromkeys(names, (0, 1)), bias="none", noise_sd=0.1, **OPTIONS)


def calibrate_program():
    script = "import sys; t, *x = map(float, sys.argv[1:]); print(*(t * value for value in x))"
    program = oc.Command([sys.executable, "-S", "-c", script, "{t}", "{x}"])
    return calibrate_problem(PEDAGOGICAL, 20, program, budget=oc.Budget(16, workers=1, journal=False))


REFERENCE_FITS = {
    "dense": lambda: calibrate_problem(PEDAGOGICAL, 30),
    "koh": lambda: calibrate_problem(PEDAGOGICAL, 30, bias="koh"),
    "no-bias": lambda: calibrate_problem(DECAY, 300, bias="none"),
    "sobolev": lambda: calibrate_problem(DECAY, 30, loss=oc.Loss(order=1)),
    "over-data": lambda: calibrate_problem(DECAY, 2000, loss=oc.Loss(over="data")),
    "over-points": lambda: calibrate_problem(DECAY, 90, loss=oc.Loss(oc.Points(np.linspace(0, 3, 500)))),
    "two-modes": lambda: calibrate_problem(GU_WANG, 12, loss=oc.Loss(stats.beta(2, 2, scale=5))),
    "on-bound": lambda: calibrate_problem(MACHINE, 30, params={"t": (0.58, 0.65)}),
    "inducing-points": lambda: calibrate_problem(GOH, 1500),
    "four-inputs": lambda: calibrate_problem(SEVERAL_INPUTS["Beam"], 80),
    "narrow-peak": lambda: calibrate_problem(LINE, 600),
    "state-space": lambda: calibrate_problem(RIPPLED, 6000),
    "state-space-koh": lambda: calibrate_problem(RIPPLED, 3000, bias="koh"),
    "two-outputs": calibrate_two_outputs,
    "driven": calibrate_driven,
    "ridge": calibrate_ridge,
    "saturating": calibrate_saturating,
    "curve-table": calibrate_curve_table,
    "expected-loss": lambda: calibrate_curve_table(loss=oc.Loss(expected=True)),
    "scattered-table": calibrate_scattered_table,
    "weakly-informed": calibrate_weakly_informed_table,
    "function-budget": lambda: calibrate_problem(GU_WANG, 30, budget=oc.Budget(24, workers=1, journal=False)),
    "program-budget": calibrate_program,
}


def compute_results(name):
    """Return the arrays of one reference fit by key, and the CPU seconds that `calibrate` took."""
    start = time.process_time()
    fit = REFERENCE_FITS[name]()
    seconds = time.process_time() - start
    results = {f"draws:{key}": values for key, values in (fit.draws | fit.hyperparameters).items()}
    bands = fit.predict(what="measurement", draws=50)
    for output, band in (bands if isinstance(bands, dict) else {"y": bands}).items():
        results[f"prediction:{output}"] = band.draws
    results["loo:log_density"] = fit.loo().corrected.log_density
    results["warnings:codes"] = np.array([warning.code for warning in fit.warnings], dtype=str)
    return results, seconds


def describe_difference(expected, actual):
    if np.array_equal(expected, actual):
        return "identical"
    if expected.shape != actual.shape or expected.dtype.kind == "U":
        return "different"
    return f"up to {np.abs(actual - expected).max() / (expected.std() or 1):.1e} sd apart"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=list(REFERENCE_FITS))
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    compute_results("dense")  # so that imports are not timed
    for name in arguments.names:
        results, seconds = compute_results(name)
        path = arguments.directory / f"{name}.npz"
        if arguments.action == "record":
            np.savez(path, seconds=seconds, **results)
            print(f"{name:16} {seconds:5.2f} s")
            continue
        expected = np.load(path)
        differences = {key: describe_difference(expected[key], values) for key, values in results.items()}
        changed = [f"{key} {text}" for key, text in differences.items() if text != "identical"]
        print(
            f"{name:16} {expected['seconds']:5.2f} s -> {seconds:5.2f} s  {'; '.join(changed) or 'identical'}"
        )


if __name__ == "__main__":
    main()
