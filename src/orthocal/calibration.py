"""`calibrate`: the pipeline from arguments to a fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from orthocal.bias.specification import Bias
from orthocal.diagnostics.warnings.collection import find_warnings
from orthocal.errors import InputError
from orthocal.fit import Fit
from orthocal.loss.specification import Loss
from orthocal.model_sources.base import ModelSource
from orthocal.model_sources.selection import select_model_source
from orthocal.noise.specification import Noise
from orthocal.posterior.target import CalibrationTarget
from orthocal.problem import build_problem, read_seed
from orthocal.results.builder import build_record
from orthocal.sampling.driver import sample_posterior
from orthocal.sampling.target import InitialApproximation
from orthocal.utilities.progress import Progress
from orthocal.utilities.threads import limit_blas_threads

DEFAULT_ESS = 2000
MAX_ESS = 200_000


def calibrate(
    model: Any,
    x: Any,
    y: Any,
    params: Mapping[str, Any],
    *,
    bias: str | Bias = "orthogonal",
    loss: Loss | None = None,
    noise_sd: Any = None,
    noise: str | Noise | Mapping[str, str | Noise] | None = None,
    transform: str | Mapping[str, str | None] | None = None,
    drivers: str | Sequence[str] | None = None,
    jacobian: Callable[..., Any] | None = None,
    ess: int = DEFAULT_ESS,
    seed: int | None = None,
    budget: Any = None,
    executor: Any = None,
) -> Fit:
    """Sample the posterior of a model's parameters, bias and noise, and return it as a `Fit`.

    Args:
        model: a function `model(x, **params)`, a formula, `Runs`, a `Command` or a `UMBridge`.
        x: the inputs: (n,), (n, d), a mapping or DataFrame of named columns, or None.
        y: the measurements: (n,), or a mapping or DataFrame of outputs. NaN means "not measured",
            and text such as "<0.05" or ">100" a value beyond a detection limit.
        params: for each name, `(low, high)`, a SciPy distribution, or a number to hold it fixed.
        bias: "orthogonal", "projected", "koh", "none", or a `Bias`.
        loss: the loss that the parameters minimise; by default, L² over the box that the measured inputs span.
        noise_sd: None to infer it, a number, one for each row, "relative", a SciPy distribution as its prior,
            or a mapping of these by output.
        noise: "auto" to infer whether the noise follows the signal, is autocorrelated or has outliers; "iid"
            for none of these; a `Noise`; or a mapping of these by output. The default is "auto", or "iid" for an
            output whose `noise_sd` is a number, an array or "relative".
        transform: "log", "sqrt", or a mapping of these by output: the scale of the loss, the bias and the noise,
            and so of `noise_sd`. The model, `y` and predictions stay in the user's units.
        drivers: columns of x that drive the model but are not inputs of the bias.
        jacobian: called like the model; returns each parameter's name → ∂f/∂name at each input.
        ess: the bulk effective sample size to reach for every parameter.
        seed: the same seed gives the same draws.
        budget: the maximum number of simulator runs, or a `Budget`. The model is then emulated.
        executor: a `concurrent.futures.Executor` or Dask client on which to run the model.

    Raises:
        InputError: an argument is invalid. The message names it and the remedy.
        SimulatorError: the model fails too often for a posterior to be computed.
    """
    seed = read_seed(seed)
    if not isinstance(ess, int | float | np.number) or not 1 <= ess <= MAX_ESS:
        raise InputError(
            f"ess is {ess!r}. Give a number from 1 to {MAX_ESS:,}; the default is {DEFAULT_ESS}."
        )
    problem = build_problem(
        x,
        y,
        params,
        bias=bias,
        loss=loss,
        noise_sd=noise_sd,
        noise=noise,
        transform=transform,
        drivers=drivers,
    )
    source = select_model_source(model, problem, x=x, jacobian=jacobian, budget=budget, executor=executor)
    return _run_pipeline(source, int(ess), seed)


def _run_pipeline(source: ModelSource, target_ess: int, seed: int) -> Fit:
    rng = np.random.default_rng(seed)
    with Progress() as progress, limit_blas_threads():
        prepared = source.prepare_model(seed, rng, progress)
        initial = prepared.posterior
        target = CalibrationTarget(initial.pilot.problem, initial.posterior)
        approximation = InitialApproximation(initial.modes, initial.hyperparameter_sample)
        result = sample_posterior(target, approximation, target_ess=target_ess, rng=rng, progress=progress)
        sample = result.target.build_sample(result.trace, result.convergence)
        record = build_record(replace(initial, posterior=result.target.posterior), sample, seed, rng)
        record, model = prepared.complete_record(record)
        warnings = (
            *find_warnings(record, model, initial.pilot.lengthscales),
            *prepared.find_warnings(record),
        )
    return Fit(replace(record, warnings=warnings), model)
