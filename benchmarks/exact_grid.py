"""Coverage of the exact posterior, summed on a grid, with the coverage study's data at n = 10.

It shares no code with orthocal, so it separates the effect of the default priors from sampler error.

python -m benchmarks.exact_grid
"""

import numpy as np

from benchmarks.problems import ONE_PARAMETER
from tests.support.dense_reference import compute_distribution_functions

# Each grid spans the global minimum's basin.
GRIDS = {"Gu-Wang": (1.6, 2.2), "Exact": (0.7, 3.3), "Decay": (0.7, 1.05)}

if __name__ == "__main__":
    for name, limits in GRIDS.items():
        problem, grid = ONE_PARAMETER[name], np.linspace(*limits, 301)
        x = problem.design(10, None)
        datasets = np.array([problem.measure(x, np.random.default_rng([seed, 10])) for seed in range(1000)])
        cdf_at_best = np.array(
            [
                np.interp(problem.best[0], grid, cdf)
                for cdf in compute_distribution_functions(problem, x, datasets, grid)
            ]
        )
        print(f"{name}: {np.mean(np.abs(cdf_at_best - 0.5) < 0.475):.3f}")
