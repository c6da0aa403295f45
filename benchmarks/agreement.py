"""The error of each large-data solver relative to the dense posterior.

    python -m benchmarks.agreement [WORD ...]

Each problem's data are fitted with a model that is linear in θ, whose exact posterior `dense_reference` gives.
"""

import sys
from dataclasses import replace

import numpy as np

import orthocal as oc
from benchmarks.dense_reference import Dense, build_quadrature
from benchmarks.large_problems import EGG_BOX, RIPPLED
from benchmarks.problems import GOH, ONE_PARAMETER, PEDAGOGICAL, SEVERAL_INPUTS, Problem

PARAMS = {"a": (-100, 100), "b": (-100, 100)}
BUDGET = oc.Budget(30, journal=False)
# The dense posterior assumes independent noise.
_DEFAULT_OPTIONS = {"ess": 8000, "noise": "iid"}


def line(x, a, b):
    return a + b * x.reshape(len(x), -1)[:, 0]


def build_dense_posterior(fit, domain, node_count, model=line):
    """The dense posterior of the same problem, for a model that is linear in a and b."""
    record, measured = fit.record, fit.record.outputs[0].measured
    x, y = record.x[measured.measured_rows], measured.values[measured.measured_rows]
    noise = measured.noise
    noise_sd = (
        None if noise.known_sd is None else noise.known_sd * noise.scale_factors[measured.measured_rows]
    )
    rule = None, None
    if record.bias_kind == "orthogonal":
        rule = (
            build_quadrature(domain, node_count, is_smooth=model is line)
            if len(record.loss_nodes)
            else (x, None)
        )
    return Dense(lambda x: np.column_stack([model(x, 1, 0), model(x, 0, 1)]), x, y, *rule, noise_sd)


def compute_posterior_errors(fit, dense, sample_count):
    """The largest shift of a mean in sds, the largest relative error of an sd, and that of the noise sd."""
    mean, sd, noise_sd = dense.compute_moments(fit, sample_count)
    theta = fit.record.theta
    noise_error = abs(fit.draws.get("noise_sd", np.ones(1)).mean() / noise_sd - 1)
    return (
        np.abs((theta.mean(axis=0) - mean) / sd).max(),
        np.abs(theta.std(axis=0) / sd - 1).max(),
        noise_error,
    )


def compare_with_dense(problem, row_count, node_count, sample_count=32, **options):
    """A fit on `rows` measurements against the dense one on `nodes` nodes and `count` hyperparameter values."""
    fit = replace(problem, model=line, params=PARAMS).fit(row_count, 1, **_DEFAULT_OPTIONS | options)
    return compute_posterior_errors(fit, build_dense_posterior(fit, problem.domain, node_count), sample_count)


def compare_sharp_model(feature, input_count, row_count, node_count, sample_count=32, **options):
    """As `compare_with_dense`, for a model that scales a sharp feature, and whose error is smooth."""

    def model(x, a, b):
        x = x.reshape(len(x), -1)
        return a * feature(x) + b * x[:, -1]

    def reality(x):
        x = x.reshape(len(x), -1)
        return (
            model(x, 1.5, 1)
            + 0.1 * np.sin(5 * x[:, 0])
            + 0.3 * (input_count > 1) * np.cos(4 * x[:, 1:].sum(axis=1))
        )

    problem = Problem(reality, model, [(0, 1)] * input_count, {"a": (0, 4), "b": (-2, 4)}, 0.03)
    fit = problem.fit(row_count, 1, **_DEFAULT_OPTIONS | options)
    return compute_posterior_errors(
        fit, build_dense_posterior(fit, problem.domain, node_count, model), sample_count
    )


def peak(width, input_count=1):
    return lambda x: np.exp(-0.5 * (((x[:, :input_count] - 0.43) / width) ** 2).sum(axis=1))


def pulse(x):
    return np.abs(x[:, 0] - 0.43) < 0.02


def ripple(x):
    return np.sin(30 * x[:, 0])


def switch(x):
    return x[:, 0] > 0.62


def build_fixed_hyperparameters(problem, lengthscale, sd):
    """Fixed hyperparameters, where inferring them densely would take hours."""
    return {"bias": oc.Bias(lengthscale=lengthscale, sd=sd), "noise_sd": problem.noise_sd}


def remove_model_from_reality(problem):
    problem = problem.solve_best_parameters()
    return replace(problem, reality=lambda x: problem.reality(x) - problem.model(x, *problem.best))


CASES = {
    "inducing points: Pedagogical, 2,000 rows": lambda: compare_with_dense(PEDAGOGICAL, 2000, 200),
    "inducing points: Step, 2,000 rows": lambda: compare_with_dense(ONE_PARAMETER["Step"], 2000, 600),
    "inducing points: Step, KOH, 1,000 rows": lambda: compare_with_dense(
        ONE_PARAMETER["Step"], 1000, 0, 128, bias="koh"
    ),
    "inducing points: Goh, 1,000 rows": lambda: compare_with_dense(GOH, 1000, 1600),
    "inducing points: 6 inputs, 3,000 rows, fixed hyperparameters": lambda: compare_with_dense(
        remove_model_from_reality(plant := SEVERAL_INPUTS["Plant"]),
        3000,
        16384,
        **build_fixed_hyperparameters(plant, (2, 10, 3, 6, 4, 1.8), 1),
    ),
    "inducing points: rough in 2 inputs, 3,000 rows, fixed hyperparameters": lambda: compare_with_dense(
        EGG_BOX, 3000, 4096, **build_fixed_hyperparameters(EGG_BOX, (0.13, 0.11), 0.3)
    ),
    "state space: rough, 2,000 rows": lambda: compare_with_dense(RIPPLED, 2000, 1000, 16),
    "state space: rough, over the data, 2,000 rows": lambda: compare_with_dense(
        RIPPLED, 2000, 0, 16, loss=oc.Loss(over="data")
    ),
    "state space: rough, KOH, 2,000 rows": lambda: compare_with_dense(RIPPLED, 2000, 0, 16, bias="koh"),
    "state space: rough, binned, 8,000 rows, fixed hyperparameters": lambda: compare_with_dense(
        replace(RIPPLED, noise_sd=0.1),
        8000,
        1000,
        **build_fixed_hyperparameters(replace(RIPPLED, noise_sd=0.1), 0.015, 0.3),
    ),
    "sharp: a peak of sd 0.002, 1,000 rows": lambda: compare_sharp_model(peak(0.002), 1, 1000, 4096),
    "sharp: a pulse 0.04 wide, 200 rows": lambda: compare_sharp_model(pulse, 1, 200, 4096),
    "sharp: a ridge of sd 0.05 in 3 inputs, 150 rows": lambda: compare_sharp_model(
        peak(0.05), 3, 150, 4096, 64
    ),
    "sharp: a peak of sd 0.1 in 3 inputs, 150 rows": lambda: compare_sharp_model(
        peak(0.1, 3), 3, 150, 8192, 64
    ),
    "sharp: a switch in 3 inputs, 150 rows": lambda: compare_sharp_model(switch, 3, 150, 4096, 64),
    "sharp: a ripple in 3 inputs, on a budget": lambda: compare_sharp_model(
        ripple, 3, 150, 4096, 64, budget=BUDGET
    ),
    "sharp: the switch, on a budget": lambda: compare_sharp_model(switch, 3, 150, 4096, 64, budget=BUDGET),
}

if __name__ == "__main__":
    print(f"{'':<72}{'mean, in sds':>14}{'sd':>8}{'noise sd':>10}")
    for name, case in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            mean_shift, sd_error, noise = case()
            print(f"{name:<72}{mean_shift:14.3f}{sd_error:8.1%}{noise:10.1%}", flush=True)
