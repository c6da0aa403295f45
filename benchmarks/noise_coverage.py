"""How often 95% intervals cover θ* when the noise is not independent and normal with one sd.

python -m benchmarks.noise_coverage [SCENARIO[:ROWS] ...] [--problems NAME ...] [--count 400] [--first-seed 10000]
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy.signal import lfilter

import orthocal as oc
from benchmarks.problems import ONE_PARAMETER, Problem

CORRELATION = 0.8
SD_RATIO = 20
OUTLIER_FRACTION = 0.05
CENSORED_FRACTION = 0.3


def compute_uptake(x, capacity, half_saturation):
    return capacity * x / (half_saturation + x)


def compute_inhibited_uptake(x):
    return 6 * x / (0.8 + x + x**2 / 12)


def compute_friction(x, coefficient, exponent):
    return coefficient * (0.3 + x[:, 0]) ** exponent * (1 + x[:, 1])


def compute_real_friction(x):
    return compute_friction(x, 2, 1.5) + 0.5 * np.sin(3 * x[:, 0] + 2 * x[:, 1])


def add_feature(problem, feature):
    return replace(problem, reality=lambda x: problem.reality(x) + problem.noise_sd * feature(x))


PROBLEMS = {
    "Pedagogical": ONE_PARAMETER["Pedagogical"],
    "Decay": ONE_PARAMETER["Decay"],
    # No default was tuned on these two.
    "Uptake": Problem(
        compute_inhibited_uptake,
        compute_uptake,
        [(0, 5)],
        {"capacity": (1, 10), "half_saturation": (0.02, 3)},
        0.1,
    ),
    "Friction": Problem(
        compute_real_friction,
        compute_friction,
        [(0, 1)] * 2,
        {"coefficient": (0.5, 5), "exponent": (0.3, 3)},
        0.15,
    ),
    # Real features that the model lacks, 10 noise sds high.
    "Step": add_feature(ONE_PARAMETER["Pedagogical"], lambda x: 10 * (x > 0.63)),
    "Spike": add_feature(
        ONE_PARAMETER["Pedagogical"], lambda x: 10 * np.exp(-0.5 * ((x - 0.63) / 0.015) ** 2)
    ),
}
DEFAULT_PROBLEMS = ["Pedagogical", "Decay", "Uptake", "Friction"]
# Each scenario's departures from white noise, and its options for `calibrate`.
SCENARIOS = {
    "iid": ((), {"noise": "iid"}),
    "white": ((), {}),
    "signal": (("signal",), {}),
    "ar1": (("ar1",), {}),
    "outliers": (("outliers",), {}),
    "all": (("signal", "ar1", "outliers"), {}),
    "censored": (("censored",), {}),
}
DEFAULT_CASES = [
    *(f"{scenario}:{rows}" for rows in (20, 60, 200) for scenario in ("iid", "white")),
    *(f"{scenario}:{rows}" for scenario in ("signal", "ar1", "outliers") for rows in (60, 200)),
    "all:200",
    "censored:60",
    "ar1:20000",
]


@cache
def get_problem(name):
    return PROBLEMS[name].solve_best_parameters()


def simulate_noise(signal, departures, rng):
    """Return noise of unit mean sd, and each row's sd apart from outliers."""
    noise, row_sds = rng.standard_normal(len(signal)), np.ones(len(signal))
    if "ar1" in departures:
        noise[1:] *= np.sqrt(1 - CORRELATION**2)
        noise = lfilter([1], [1, -CORRELATION], noise)
    if "outliers" in departures:
        rows = rng.choice(len(signal), round(OUTLIER_FRACTION * len(signal)), replace=False)
        noise[rows] += rng.uniform(8, 25, len(rows))
    if "signal" in departures:
        row_sds = 1 + (SD_RATIO - 1) * (signal - signal.min()) / np.ptp(signal)
        row_sds /= row_sds.mean()
    return noise * row_sds, row_sds


def compute_band_coverage(fit, x, signal, row_sds):
    """Return the probability that a new measurement is in its band, in the lowest and highest quarter of the signal."""
    from scipy.stats import norm

    rows = np.argsort(signal)[np.linspace(0, len(signal) - 1, 20).astype(int)]
    low, high = fit.predict(x[rows], what="measurement", draws=200).interval()
    distribution = norm(signal[rows], row_sds[rows])
    probabilities = distribution.cdf(high) - distribution.cdf(low)
    return [probabilities[:5].mean(), probabilities[-5:].mean()]


def run_replicate(name, scenario, row_count, seed):
    problem, (departures, options) = get_problem(name), SCENARIOS[scenario]
    rng = np.random.default_rng([seed, row_count])
    x = problem.design(row_count, rng)
    signal = problem.reality(x)
    noise, row_sds = simulate_noise(signal, departures, rng)
    start = time.process_time()
    y, loss = signal + problem.noise_sd * noise, oc.Loss(over=problem.domain)
    if "censored" in departures:
        limit = np.quantile(signal, CENSORED_FRACTION)
        options = options | {"noise": oc.Noise(detection_limits=(limit, None))}
    fit = oc.calibrate(problem.model, x, y, problem.params, loss=loss, ess=400, seed=seed, **options)
    seconds = time.process_time() - start
    draws = np.column_stack([fit.draws[parameter].ravel() for parameter in problem.params])
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    has_band = scenario == "signal"
    return {
        "covered": (low <= problem.best) & (problem.best <= high),
        "width": high - low,
        "error": draws.mean(axis=0) - problem.best,
        "band": compute_band_coverage(fit, x, signal, problem.noise_sd * row_sds) if has_band else [],
        "seconds": seconds,
    }


def format_results(replicates):
    values = {key: np.array([replicate[key] for replicate in replicates]) for key in replicates[0]}
    columns = [
        ("coverage", values["covered"].mean(axis=0), ".3f"),
        ("width", np.median(values["width"], axis=0), ".4g"),
        ("rmse", np.sqrt((values["error"] ** 2).mean(axis=0)), ".4g"),
        ("band", values["band"].mean(axis=0), ".3f"),
        ("seconds", [values["seconds"].mean()], ".2f"),
    ]
    return "  ".join(
        f"{label} {', '.join(format(number, spec) for number in numbers)}"
        for label, numbers, spec in columns
        if len(numbers)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--problems", nargs="+", default=DEFAULT_PROBLEMS, choices=PROBLEMS)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    with ProcessPoolExecutor(arguments.workers) as executor:
        for case in arguments.cases:
            scenario, row_count = case.split(":")
            for name in arguments.problems:
                replicates = executor.map(
                    partial(run_replicate, name, scenario, int(row_count)), seeds, chunksize=5
                )
                print(f"{case:14} {name:12} {format_results(list(replicates))}", flush=True)


if __name__ == "__main__":
    main()
