"""Failure rates, over consecutive seeds, of fits whose emulator has too few runs to be accurate.

`benchmarks.emulated_coverage` measures coverage over many more seeds.
"""

from dataclasses import replace

import pytest

from benchmarks.problems import GOH, ONE_PARAMETER
from benchmarks.run_tables import build_scattered_runs

pytestmark = pytest.mark.slow


def fit_few_runs(problem, run_count, *, measurement_count=20, seed_count=8):
    for seed in range(seed_count):
        yield problem.fit(
            measurement_count, seed, model=build_scattered_runs(problem, run_count, seed), ess=200
        )


def test_the_posterior_on_a_ridge_is_not_biased_towards_the_design_centre():
    """Goh's θ* is near the end of a ridge, where the emulator's error is larger than at the centre."""
    failure_count = sum(
        ((fit.record.theta < GOH.best).mean(axis=0) <= 0.025).any()
        for fit in fit_few_runs(GOH, 40, measurement_count=100, seed_count=5)
    )
    # Each parameter's one-sided test fails for 2.5% of seeds if the posterior is calibrated,
    # so more than one seed fails with probability 0.023.
    assert failure_count <= 1


def test_intervals_cover_the_best_fit_when_the_runs_cannot_resolve_the_simulator():
    problem = ONE_PARAMETER["Gu-Wang"]
    failure_count = sum(
        not 0.05 < (fit.draws["t"] < problem.best[0]).mean() < 0.95 for fit in fit_few_runs(problem, 15)
    )
    # A calibrated 90% interval fails more often than this with probability 0.038.
    assert failure_count <= 2


def test_a_best_fit_on_the_bound_is_detected():
    problem = replace(ONE_PARAMETER["Decay"], params={"t": (1, 2.5)})
    failure_count = sum(
        fit.record.parameters[0].bound_probabilities[0] <= 0.3 for fit in fit_few_runs(problem, 15)
    )
    assert failure_count <= 1


def test_the_interval_includes_a_bound_that_the_runs_cannot_exclude():
    problem = replace(
        ONE_PARAMETER["Gu-Wang"], params={"t": (1.9, 2.5)}
    )  # the unconstrained best fit is 1.877
    failure_count = sum(fit.estimates()["t"].low != 1.9 for fit in fit_few_runs(problem, 25))
    assert failure_count <= 1
