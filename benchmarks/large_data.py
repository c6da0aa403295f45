"""The time and memory of large fits, of everything done with a fit, and of refusing what is too large.

    python -m benchmarks.large_data [--data ../shared/data] [WORD ...]

Words choose the cases whose names hold one of them. Each case runs in a fresh process, on one core, at the
default ESS. Times leave out imports; memory is the process's peak, imports included.
"""

import argparse
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from threadpoolctl import threadpool_limits

import orthocal as oc
from benchmarks.large_problems import RIPPLED, build_spectrum_problem, decay, ripples
from benchmarks.problems import (
    GOH,
    ION_CHANNEL_PARAMS,
    ONE_PARAMETER,
    PEDAGOGICAL,
    SEVERAL_INPUTS,
    ion_channel_matrix,
)
from examples import herg


def print_timing(name, action):
    """Print one row of the table, and return what `action` returns."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = action()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    note = "" if not isinstance(result, oc.Fit) or result.converged else "  NOT CONVERGED"
    print(f"{name:<52}{cpu:8.1f}{wall:8.1f}{megabytes:8.0f}{note}", flush=True)
    return result


def time_fit(problem, row_count, name, data_directory, **options):
    return print_timing(name, lambda: problem.fit(row_count, 1, **options))


def solve_channel_by_expm(x, t1, t2, t3):
    return expm(np.exp(x) * ion_channel_matrix(t1, t2, t3))[0, 3]


def solve_channel_by_ivp(x, t1, t2, t3):
    matrix, times = ion_channel_matrix(t1, t2, t3), np.exp(x)
    return solve_ivp(lambda t, state: matrix @ state, (0, times[-1]), [0, 0, 0, 1], t_eval=times).y[0]


def time_ion_channel(model, name, data_directory):
    x, y = np.loadtxt(data_directory / "ion_channel" / "ion_channel.csv", delimiter=",", skiprows=1).T
    print_timing(name, lambda: oc.calibrate(model, x, y, ION_CHANNEL_PARAMS, seed=1))


def time_herg(name, data_directory):
    result = print_timing(name, lambda: herg.calibrate(data_directory / "herg_sine_wave" / "cell5.csv"))
    relative_errors = [np.median(result.draws[key]) / value - 1 for key, value in herg.PUBLISHED.items()]
    print(f"  medians at most {np.abs(relative_errors).max():.2%} from the published fit")
    with warnings.catch_warnings(action="ignore"):  # it says that the bias is drawn from its prior
        validate_protocol = partial(
            herg.validate_protocol, result, data_directory / "herg_action_potential" / "cell5.csv"
        )
        covered, width, error = print_timing("  predict the action potential", validate_protocol)
    print(f"  {covered:.1%} within 95% bands {width:.3f} nA wide; RMS error {error:.4f} nA")
    time_fit_methods(result, None)


def time_fit_methods(result, points):
    with tempfile.TemporaryDirectory() as directory:
        print_timing("  predict", lambda: result.predict(points).interval())
        print_timing("  loo", result.loo)
        print_timing("  report", lambda: result.report(Path(directory, "fit.html")))
        print_timing("  save", lambda: result.save(Path(directory, "fit.nc")))
        print_timing("  load", lambda: oc.load(Path(directory, "fit.nc")))


def time_fit_and_methods(problem, row_count, name, data_directory):
    time_fit_methods(
        time_fit(problem, row_count, name, data_directory), problem.design(100_000, np.random.default_rng(0))
    )


def time_three_outputs(row_count, name, data_directory):
    def model(x, a, k):
        return {"left": decay(x, a, k), "made": a - decay(x, a, k), "rate": k * decay(x, a, k)}

    rng = np.random.default_rng(0)
    x = rng.random(row_count)
    biases = {"left": ripples(x), "made": 0.2 * x**2, "rate": 0.3 * np.sin(7 * x)}
    y = {key: values + biases[key] + rng.normal(0, 0.05, row_count) for key, values in model(x, 3, 2).items()}
    print_timing(name, lambda: oc.calibrate(model, x, y, RIPPLED.params, seed=1))


def time_emulated_fit(problem, row_count, run_count, name, data_directory):
    rng = np.random.default_rng(0)
    grid = np.linspace(*problem.domain[0], 100)
    params = {key: rng.uniform(*bounds, run_count) for key, bounds in problem.params.items()}
    curves = problem.model(grid, **{key: values[:, None] for key, values in params.items()})
    x = problem.design(row_count, rng)
    y = problem.measure(x, rng)
    print_timing(name, lambda: oc.calibrate(oc.Runs(grid, params, curves), x, y, problem.params, seed=1))


def time_rejection(row_count, input_count, name, data_directory):
    rng = np.random.default_rng(0)
    x, y = rng.random((row_count, input_count)), rng.random(row_count)

    def capture_input_error():
        try:
            oc.calibrate(lambda x, t: t * x[:, 0], x, y, {"t": (0, 1)})
        except oc.InputError as error:
            return error
        raise AssertionError("calibrate did not raise InputError.")

    print(f"  {print_timing(name, capture_input_error)}")


CASES = {
    "target: Pedagogical, 100,000 rows": partial(time_fit, PEDAGOGICAL, 100_000),
    "target: Pedagogical, 1,000,000 rows": partial(time_fit, PEDAGOGICAL, 1_000_000),
    "target: Goh, 20,000 rows": partial(time_fit, GOH, 20_000),
    "target: 6 inputs, 8 parameters, 5,000 rows": partial(
        time_fit_and_methods, SEVERAL_INPUTS["Plant"], 5000
    ),
    "target: 20 parameters, 500 rows": partial(time_fit, build_spectrum_problem(6), 500),
    "target: ion channel, expm at each point": partial(time_ion_channel, solve_channel_by_expm),
    "target: ion channel, solve_ivp": partial(time_ion_channel, solve_channel_by_ivp),
    "target: hERG": time_herg,
    "growth: Pedagogical, 10,000 rows": partial(time_fit, PEDAGOGICAL, 10_000),
    "growth: Goh, 200,000 rows": partial(time_fit, GOH, 200_000),
    "growth: 20 parameters, 50,000 rows": partial(time_fit, build_spectrum_problem(6), 50_000),
    "growth: rough trace, 10,000 rows": partial(time_fit, RIPPLED, 10_000),
    "growth: rough trace, 100,000 rows": partial(time_fit, RIPPLED, 100_000),
    "growth: rough trace, 1,000,000 rows": partial(time_fit_and_methods, RIPPLED, 1_000_000),
    "other: Decay, 30 rows": partial(time_fit_and_methods, ONE_PARAMETER["Decay"], 30),
    "other: Step, 100,000 rows": partial(time_fit, ONE_PARAMETER["Step"], 100_000),
    "other: KOH, Gu-Wang, 100,000 rows": partial(time_fit, ONE_PARAMETER["Gu-Wang"], 100_000, bias="koh"),
    "other: Sobolev, Decay, 100,000 rows": partial(
        time_fit, ONE_PARAMETER["Decay"], 100_000, loss=oc.Loss(order=1)
    ),
    "other: Sobolev, Goh, 20,000 rows": partial(time_fit, GOH, 20_000, loss=oc.Loss(order=1)),
    "other: over the data, 3 inputs, 50,000 rows": partial(
        time_fit, SEVERAL_INPUTS["Reactor"], 50_000, loss=oc.Loss(over="data")
    ),
    "other: three outputs, 100,000 rows": partial(time_three_outputs, 100_000),
    "other: 60 runs emulated, Decay, 20,000 rows": partial(
        time_emulated_fit, ONE_PARAMETER["Decay"], 20_000, 60
    ),
    "limit: rough trace over the data, 5,000,000 rows": partial(
        time_fit, RIPPLED, 5_000_000, loss=oc.Loss(over="data")
    ),
    "limit: Goh, 1,000,000 rows": partial(time_fit, GOH, 1_000_000),
    "refused: 6,000,000 rows": partial(time_rejection, 6_000_000, 1),
    "refused: 2 inputs, 2,000,000 rows": partial(time_rejection, 2_000_000, 2),
    "refused: 50 inputs": partial(time_rejection, 10_000, 50),
}


def run_case(name, data_directory):
    PEDAGOGICAL.fit(10, 0)  # so that the imports are done
    with threadpool_limits(1):
        CASES[name](name, data_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    arguments = parser.parse_args()
    print(f"{'':<52}{'CPU s':>8}{'wall s':>8}{'MB':>8}", flush=True)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in CASES:
            if any(word in name for word in arguments.words or [""]):
                pool.submit(run_case, name, arguments.data).result()


if __name__ == "__main__":
    main()
