"""Bulk ESS per second beside PyMC with nutpie fitting Kennedy and O'Hagan's model, in one run, on one core.

orthocal is charged its whole `calibrate` call at ess=4000. PyMC is charged nutpie's sampling alone, not its
compilation. Both use the same priors, and are credited with their worst parameter's ESS over CPU time.

pip install -e ".[benchmark]"; python -m benchmarks.peers [TEXT IN THE CASES' NAMES]
"""

import sys
import time

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats
from threadpoolctl import threadpool_limits

import orthocal as oc
from benchmarks.problems import GOH, PEDAGOGICAL


def build_priors(problem, x):
    """orthocal's defaults, with the noise's flat prior made proper."""
    theta = {name: pm.Uniform(name, *bounds) for name, bounds in problem.params.items()}
    input_ranges = np.ptp(x.reshape(len(x), -1), axis=0)
    lengthscales = pm.LogNormal("lengths", np.log(0.5 * len(input_ranges) ** 0.5 * input_ranges), 0.8)
    noise = pm.HalfNormal("noise", 10)
    return theta, lengthscales, noise, noise * pm.HalfCauchy("ratio", 5)


def build_dense_koh(problem, x, y):
    columns = x.reshape(len(x), -1).T
    with pm.Model() as model:
        theta, lengthscales, noise, sd = build_priors(problem, x)
        covariance = sd**2
        for k, column in enumerate(columns):
            s = 5**0.5 * np.abs(column[:, None] - column) / lengthscales[k]
            covariance = covariance * (1 + s + s**2 / 3) * pt.exp(-s)
        pm.MvNormal("y", problem.model(x, **theta), cov=covariance + noise**2 * np.eye(len(x)), observed=y)
    return model


def build_marginal_hsgp(problem, x, y, basis_size=30, half_width=1.5):
    """A Hilbert-space basis with its weights integrated out. The model is linear, so no step costs O(n)."""
    frequencies = np.pi * np.arange(1, basis_size + 1) / (2 * half_width)
    basis = np.sin(frequencies * (x[:, None] - 0.5 + half_width)) / half_width**0.5
    with pm.Model() as model:
        theta, lengthscales, noise, sd = build_priors(problem, x)
        t, rate = theta["t"], 5**0.5 / lengthscales[0]
        scale = sd / noise * pt.sqrt(16 / 3 * rate**5 / (rate**2 + frequencies**2) ** 3)
        cholesky_factor = pt.linalg.cholesky(scale[:, None] * (basis.T @ basis) * scale + np.eye(basis_size))
        explained = pt.linalg.solve_triangular(
            cholesky_factor, scale * (basis.T @ y - t * (basis.T @ x)), lower=True
        )
        quadratic_form = y @ y - 2 * t * (x @ y) + t**2 * (x @ x) - explained @ explained
        pm.Potential(
            "y",
            -len(x) * pt.log(noise)
            - pt.log(pt.diag(cholesky_factor)).sum()
            - quadratic_form / (2 * noise**2),
        )
    return model


def measure_ess_rate(sample, names):
    start = time.process_time()
    draws = sample()
    seconds = time.process_time() - start
    return min(float(array_stats.ess(np.asarray(draws[name]), method="bulk")) for name in names) / seconds


def compare_ess_rates(problem, row_count, build_peer_model):
    rng = np.random.default_rng(row_count)
    x = problem.design(row_count, rng)
    y = problem.measure(x, rng)
    compiled = nutpie.compile_pymc_model(build_peer_model(problem, x, y))

    def sample_with_orthocal(seed):
        return oc.calibrate(
            problem.model, x, y, problem.params, loss=oc.Loss(problem.domain), ess=4000, seed=seed
        ).draws

    with threadpool_limits(1):
        # PyMC is not charged for imports or other costs of a first call.
        nutpie.sample(compiled, draws=5, tune=5, chains=1, progress_bar=False)
        pymc_rate = measure_ess_rate(
            lambda: (
                nutpie.sample(compiled, draws=1000, chains=2, cores=1, seed=1, progress_bar=False).posterior
            ),
            problem.params,
        )
        sample_with_orthocal(0)  # imports
        return np.median(
            [
                measure_ess_rate(lambda seed=seed: sample_with_orthocal(seed), problem.params)
                for seed in range(1, 6)
            ]
        ), pymc_rate


CASES = {
    "Pedagogical, n = 30; dense": (PEDAGOGICAL, 30, build_dense_koh),
    "Pedagogical, n = 200; dense": (PEDAGOGICAL, 200, build_dense_koh),
    "Pedagogical, n = 1,000; HSGP, integrated by hand": (PEDAGOGICAL, 1000, build_marginal_hsgp),
    "Goh, n = 100; dense": (GOH, 100, build_dense_koh),
}

if __name__ == "__main__":
    print("| case; PyMC's model | orthocal | PyMC | ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        if all(text in name for text in sys.argv[1:]):
            orthocal_rate, pymc_rate = compare_ess_rates(*case)
            print(
                f"| {name} | {orthocal_rate:,.0f} | {pymc_rate:,.0f} | {orthocal_rate / pymc_rate:,.0f}× |",
                flush=True,
            )
