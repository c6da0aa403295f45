"""The report's time and size, on fits that stretch it in each direction: python -m benchmarks.report

The targets are 5 s and 2 MB. The first case also pays for importing Matplotlib.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import orthocal as oc
from benchmarks.problems import GOH, PEDAGOGICAL, SEVERAL_INPUTS


def draw_noise(sd, count):
    return np.random.default_rng(1).normal(0, sd, count)


def fit_many_outputs_and_parameters():
    """Fills every section of the page to its limit."""

    def model(x, **theta):
        return {f"y{k}": theta[f"a{k}"] * np.sin((k + 1) * x) + theta[f"b{k}"] for k in range(6)}

    x, names = np.linspace(0, 1, 2500), [f"{letter}{k}" for k in range(6) for letter in "ab"]
    y = {
        name: v + 0.3 * x**3 + draw_noise(0.1, len(x))
        for name, v in model(x, **dict.fromkeys(names, 1)).items()
    }
    return oc.calibrate(model, x, y, dict.fromkeys(names, (-3, 3)), seed=1)


def fit_slow_ode():
    def model(x, k):
        return solve_ivp(lambda _, y: -k * y, (0, 3), [5.0], t_eval=x, max_step=0.01).y[0]

    x = np.linspace(0, 3, 30)
    return oc.calibrate(
        model, x, 3.5 * np.exp(-1.7 * x) + 1.5 + draw_noise(0.1, 30), {"k": (0, 3)}, ess=400, seed=1
    )


def fit_long_driven_series():
    def model(x, rate, gain):
        return lfilter([gain * rate], [1, rate - 1], x["drive"])

    time = np.arange(80_000.0)
    x = {"time": time, "drive": np.sign(np.sin(time / 2000))}
    drift = lfilter([2e-4], [1, -1.98, 0.9801], draw_noise(1, len(time)))
    y = model(x, 0.002, 2) + drift + np.random.default_rng(2).normal(0, 0.02, len(time))
    return oc.calibrate(model, x, y, {"rate": (5e-4, 0.01), "gain": (0, 5)}, drivers="drive", seed=1)


def fit_scattered_runs():
    x, t = np.random.default_rng(1).random((2, 2000))
    return PEDAGOGICAL.fit(
        30, 1, model=oc.Runs(x, {"t": 2 + 4 * t}, (2 + 4 * t) * x + 0.2 * np.sin(9 * x * t))
    )


CASES = {
    "30 rows": lambda: PEDAGOGICAL.fit(30, 1),
    "1,000,000 rows": lambda: PEDAGOGICAL.fit(1_000_000, 1),
    "2 inputs, 20,000 rows": lambda: GOH.fit(20_000, 1),
    "6 inputs, 8 parameters, 5,000 rows": lambda: SEVERAL_INPUTS["Plant"].fit(5000, 1),
    "6 outputs, 12 parameters, 2,500 rows": fit_many_outputs_and_parameters,
    "a driven trace of 80,000 rows": fit_long_driven_series,
    "an ODE solved in 300 steps, 30 rows": fit_slow_ode,
    "an emulator of 2,000 scattered runs": fit_scattered_runs,
}

if __name__ == "__main__":
    print("| fit | report, s | CPU, s | size, kB |\n|---|---|---|---|")
    for name, build_fit in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            fit = build_fit()
            with TemporaryDirectory() as directory:
                wall, cpu = time.perf_counter(), time.process_time()
                byte_count = fit.report(Path(directory) / "fit.html").stat().st_size
                wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"| {name} | {wall:.1f} | {cpu:.1f} | {byte_count / 1000:.0f} |", flush=True)
