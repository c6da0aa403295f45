"""How often 95% intervals from a table of runs cover the real simulator's θ*, and how wide they are.

    python -m benchmarks.emulated_coverage [REPLICATES [FIRST_SEED [PROBLEM ...]]]

Each replicate has new measurements and a new table. 200 replicates take about 45 minutes on one core.
"""

import sys
import time
from dataclasses import replace

import numpy as np

from benchmarks.problems import GOH, ONE_PARAMETER, SEVERAL_INPUTS
from benchmarks.run_tables import build_curve_runs, build_scattered_runs, sample_latin_hypercube


def build_bounded_problem(name, low, high):
    """With a prior that ends at or short of the free best fit, so that θ* is on a bound."""
    problem = ONE_PARAMETER[name]
    return replace(problem, params={"t": (low, high)}, best=(np.clip(problem.best[0], low, high),))


# Each problem, its number of measurements, and the sizes of its tables: of scattered runs, and of curves.
STUDIES = {
    "Decay": (ONE_PARAMETER["Decay"], 20, (15, 40, 150), (5, 12)),
    "Gu-Wang": (ONE_PARAMETER["Gu-Wang"], 20, (15, 40, 150), (6, 20)),
    "Goh": (GOH, 100, (40, 300), (6, 30)),
    "Tuo-Wu": (ONE_PARAMETER["Tuo-Wu"], 20, (30,), (6,)),
    "Reactor": (SEVERAL_INPUTS["Reactor"], 60, (70,), (12,)),
    "Decay-bound": (build_bounded_problem("Decay", 0.8571, 2.5), 20, (15,), ()),
    "Gu-Wang-bound": (build_bounded_problem("Gu-Wang", 1.9, 2.5), 20, (25,), ()),
}


def build_curve_table(problem, row_count, run_count, seed):
    """On an even grid in one input. In several, at the measured inputs and at others that fill the domain."""
    if len(problem.domain) == 1:
        return build_curve_runs(problem, run_count, np.linspace(*problem.domain[0], 101), seed)
    measured_inputs = problem.design(row_count, np.random.default_rng([seed, row_count]))
    return build_curve_runs(
        problem, run_count, np.vstack([measured_inputs, sample_latin_hypercube(problem.domain, 256, 0)]), seed
    )


def run_replicate(problem, row_count, kind, run_count, seed):
    models = {
        "scattered": lambda: build_scattered_runs(problem, run_count, seed),
        "curves": lambda: build_curve_table(problem, row_count, run_count, seed),
        "direct": lambda: problem.model,
    }
    fit = problem.fit(row_count, seed, model=models[kind](), ess=400)
    low, high = np.quantile(fit.record.theta, [0.025, 0.975], axis=0)
    return (low <= problem.best) & (problem.best <= high), high - low, fit.converged


def main(replicate_count="200", first_seed="0", *names):
    print("| problem | runs | coverage | median width | converged | CPU s a fit |\n|---|---|---|---|---|---|")
    seeds = range(int(first_seed), int(first_seed) + int(replicate_count))
    for name in names or STUDIES:
        problem, row_count, scattered_run_counts, curve_run_counts = STUDIES[name]
        problem = problem if problem.best else problem.solve_best_parameters()
        for kind, run_counts in {
            "scattered": scattered_run_counts,
            "curves": curve_run_counts,
            "direct": ("",),
        }.items():
            for run_count in run_counts:
                start_time = time.process_time()
                results = [run_replicate(problem, row_count, kind, run_count, seed) for seed in seeds]
                covered, widths, converged = zip(*results, strict=True)
                cells = [
                    ", ".join(f"{fraction:.3f}" for fraction in np.mean(covered, axis=0)),
                    ", ".join(f"{width:.3g}" for width in np.median(widths, axis=0)),
                    f"{np.mean(converged):.3f}",
                    f"{(time.process_time() - start_time) / len(results):.2f}",
                ]
                print(f"| {name} | {run_count} {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
