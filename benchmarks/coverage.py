"""How often intervals cover θ*, with default settings apart from `over`.

It prints the tables of docs/benchmarks/accuracy.md.

python -m benchmarks.coverage [--only TEXT] [--share FRACTION] [--workers N] [--bias KIND] [--orthogonal-only]
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

import numpy as np

from benchmarks import problems, two_species
from benchmarks.problems import Problem

COMPARISON_BIASES = ("koh", "none")
COMPARISON_REPLICATE_COUNT = 200


@dataclass(frozen=True)
class Setting:
    name: str
    fit: Callable  # of the seed and the bias
    best: tuple[float, ...]
    problem: Problem | None = None  # if bands for reality are to be checked
    replicates: int = 1000
    level: float = 0.95
    has_comparison: bool = True


def generate_main_settings():
    for name, problem in (problems.ONE_PARAMETER | {"Goh": problems.GOH}).items():
        for row_count in (10, 30, 200):
            yield Setting(f"{name}, n = {row_count}", partial(problem.fit, row_count), problem.best, problem)
    for sd in (0.05, 0.1, 0.25, 0.5):
        ball = replace(problems.FALLING_BALL, noise_sd=sd)
        fit = partial(ball.fit, 8, x=problems.FALLING_BALL_TIMES, noise_sd=sd)
        yield Setting(f"Falling ball, noise {sd}", fit, ball.best, ball)


def fit_on_random_design(problem, row_count, skew, seed, **options):
    """Each input is Beta(1, skew) over its domain."""
    low, high = np.array(problem.domain).T
    x = low + (high - low) * np.random.default_rng([seed, 7]).beta(1, skew, (row_count, len(low)))
    return problem.fit(row_count, seed, x=x[:, 0] if len(low) == 1 else x, **options)


def generate_further_settings():
    for name, skew in [("Pedagogical", 2), ("Gu-Wang", 2), ("Decay", 0.5), ("Decay", 3)]:
        problem = problems.ONE_PARAMETER[name]
        fit = partial(fit_on_random_design, problem, 30, skew)
        yield Setting(
            f"{name}, 30 inputs from Beta(1, {skew})", fit, problem.best, problem, 400, has_comparison=False
        )
    for name, row_count in [("Reactor", 60), ("Beam", 80), ("Plant", 120)]:
        problem = problems.SEVERAL_INPUTS[name].solve_best_parameters()
        label = f"{name}: {len(problem.domain)} inputs, {len(problem.params)} parameters, n = {row_count}"
        yield Setting(
            label,
            partial(fit_on_random_design, problem, row_count, 1),
            problem.best,
            problem,
            100,
            has_comparison=False,
        )
    for name, problem, row_count in [
        ("Line", problems.LINE.solve_best_parameters(), 500),
        ("Spot", problems.SPOT.solve_best_parameters(), 150),
    ]:
        fit = partial(fit_on_random_design, problem, row_count, 1, ess=400)
        yield Setting(f"{name}, n = {row_count}", fit, problem.best, problem, 50, has_comparison=False)
    yield Setting(
        "Two species",
        two_species.fit,
        two_species.compute_best_parameters(),
        replicates=400,
        has_comparison=False,
    )


def generate_published_settings():
    """Table 1 of Plumlee (2019), at nominal 90%."""
    designs = {"poor": np.array([0, 0.1, 0.2, 0.4, 0.6, 0.7]), "rich": np.linspace(0, 1, 12)}
    for name, params in [("Tuo-Wu", (-1, 1)), ("Pedagogical", (0, 8))]:
        problem = replace(problems.ONE_PARAMETER[name], noise_sd=0.2, params={"t": params})
        for label, x in designs.items():
            fit = partial(problem.fit, len(x), x=x * problem.domain[0][1])
            yield Setting(f"Published: {name}, {label}", fit, problem.best, level=0.9, has_comparison=False)


@cache
def get_settings():
    return [*generate_main_settings(), *generate_further_settings(), *generate_published_settings()]


def run_replicate(index, bias, seed):
    """Whether each parameter is covered, the intervals' widths, the band's coverage and the warnings."""
    setting = get_settings()[index]
    fit = setting.fit(seed, bias=bias, noise="iid")  # noise_coverage.py measures the inferred noise
    estimates = list(fit.estimates(setting.level).values())[: len(setting.best)]
    low, high = np.array([(estimate.low, estimate.high) for estimate in estimates]).T
    band = np.nan
    if setting.problem and bias not in COMPARISON_BIASES:
        x = setting.problem.design(25, np.random.default_rng(seed))
        lower, upper = fit.predict(x, draws=400).interval()
        band = np.mean((lower <= setting.problem.reality(x)) & (setting.problem.reality(x) <= upper))
    return (
        (low <= setting.best) & (setting.best <= high),
        high - low,
        band,
        [warning.code for warning in fit.warnings],
    )


def format_coverage(covered):
    fractions = np.mean(covered, axis=0)
    if len(fractions) <= 2:
        return " / ".join(f"{fraction:.3f}" for fraction in fractions)
    return f"{fractions.mean():.3f} (lowest {fractions.min():.2f})"


def build_table_row(index, fraction, main_bias, compare_biases, map_function):
    setting = get_settings()[index]
    seeds = range(max(2, round(fraction * setting.replicates)))
    covered, widths, bands, codes = zip(
        *map_function(partial(run_replicate, index, main_bias), seeds), strict=True
    )
    width = " / ".join(f"{width:.3g}" for width in np.mean(widths, axis=0)[:2])
    cells = [
        setting.name,
        len(seeds),
        format_coverage(covered),
        width,
        f"{np.mean(bands):.3f}".replace("nan", ""),
    ]
    for bias in COMPARISON_BIASES:
        seeds = (
            range(max(2, round(fraction * COMPARISON_REPLICATE_COUNT)))
            if compare_biases and setting.has_comparison
            else []
        )
        cells.append(
            format_coverage(
                [result[0] for result in map_function(partial(run_replicate, index, bias), seeds)]
            )
            if seeds
            else ""
        )
    warning_counts = ", ".join(f"{code} {count}" for code, count in Counter(chain(*codes)).most_common())
    return [*cells, f"{np.mean([bool(result) for result in codes]):.3f}", warning_counts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="settings whose names hold any of these")
    parser.add_argument("--share", type=float, default=1, help="fraction of the usual number of replicates")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--bias", choices=["orthogonal", "projected"], default="orthogonal")
    parser.add_argument("--orthogonal-only", action="store_true")
    options = parser.parse_args()
    headers = [
        "setting",
        "fits",
        "coverage",
        "width",
        "band",
        "KOH",
        "no bias",
        "warned",
        "warnings",
        "seconds",
    ]
    print("|", " | ".join(headers), "|\n" + "|---" * len(headers) + "|")
    with ProcessPoolExecutor(options.workers) as pool:
        for index, setting in enumerate(get_settings()):
            if any(text in setting.name for text in options.only):
                start = time.perf_counter()
                cells = build_table_row(
                    index,
                    options.share,
                    options.bias,
                    not options.orthogonal_only,
                    partial(pool.map, chunksize=5),
                )
                print("|", " | ".join(map(str, cells)), f"| {time.perf_counter() - start:.0f} |", flush=True)


if __name__ == "__main__":
    main()
