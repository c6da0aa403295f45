"""The pilot fit together with the form of the noise, which the sampler then holds fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthocal.bias.factorisation import Hyperparameters
from orthocal.data.measurements import Output
from orthocal.models.base import Model
from orthocal.noise.autocorrelation import Autocorrelation
from orthocal.noise.base import NoiseModel
from orthocal.noise.gaussian import SignalNoise
from orthocal.posterior.noise_inference.censoring.pilot import run_censored_pilot
from orthocal.posterior.noise_inference.censoring.selection import exclude_censored_region, mask_censored_rows
from orthocal.posterior.noise_inference.output_fit import OutputFit, split_by_output
from orthocal.posterior.noise_inference.row_sample import (
    RowSample,
    linearise_samples,
    mask_other_rows,
    sample_rows,
    select_window,
)
from orthocal.posterior.pilot.base import Pilot
from orthocal.posterior.pilot.inducing_points import run_pilot
from orthocal.posterior.problem import InferenceProblem, build_inference_problem
from orthocal.posterior.search import SearchResult, search_least_squares
from orthocal.problem import Problem
from orthocal.utilities.arrays import IntArray

# Each round reveals the outliers that larger ones masked, and lets the variance function follow the better fit.
_MAX_ROUNDS = 8
# The pilot is not repeated for a smaller root-mean-square change in the log of the rows' sds.
_MIN_LOG_SD_CHANGE = 0.1
# Nor for a smaller factor in an outlier's sd, which leaves its pull on the fit below that of an ordinary row.
_MIN_INFLATION_GROWTH = 3
# In sds. No normal noise gives a larger residual.
_MAX_MARGINAL_INFLATION = 7
# A rough bias is preferred to autocorrelated noise if its log marginal likelihood is higher by this much.
_DECISIVE_LOG_BAYES_FACTOR = 7


@dataclass(frozen=True)
class _Iterate:
    """A pilot fit, the least-squares search that it started from, and each output's sample of rows."""

    pilot: Pilot
    search: SearchResult
    samples: Sequence[RowSample]

    def split_by_output(self) -> list[OutputFit]:
        return list(map(exclude_censored_region, split_by_output(self.pilot, self.samples)))

    def refit_pilot(self, noises: Sequence[NoiseModel]) -> _Iterate:
        return replace(self, pilot=run_pilot(_replace_noises(self.pilot.problem, noises), self.search))


def run_pilot_with_noise(
    problem: InferenceProblem, search: SearchResult, rng: np.random.Generator
) -> tuple[Pilot, SearchResult]:
    """Return the pilot fit, whose problem has each output's inferred noise, and its least-squares search.

    That is `search`, unless rows were down-weighted or censored.
    """
    if not _needs_inference(problem):
        return run_pilot(problem, search), search
    samples = sample_rows(problem, search)
    if problem.measurements.has_censored_rows:
        noises = _select_correlation_on_uncensored_rows(problem, samples, rng)
        result = _fit_row_sds(_replace_noises(problem, noises), search, samples, rng)
        return result.pilot, result.search
    if all(len(sample.row_indices) == len(sample.series.row_indices) for sample in samples):
        result = _add_autocorrelation(_fit_row_sds(problem, search, samples, rng))
        return result.pilot, result.search
    noises, estimates = _select_correlation_on_subsets(problem, search, samples, rng)
    result = _fit_row_sds(_replace_noises(problem, noises), search, samples, rng, estimates)
    return result.pilot, result.search


def _select_correlation_on_uncensored_rows(
    problem: InferenceProblem, samples: Sequence[RowSample], rng: np.random.Generator
) -> list[NoiseModel]:
    """Return each output's noise with its correlation. Pseudo-observations would favour independent noise."""
    outputs = problem.measurements.outputs
    if all(output.noise.specification.correlation == "none" for output in outputs):
        return [output.noise for output in outputs]
    uncensored = _replace_outputs(problem, list(map(mask_censored_rows, outputs)))
    series = []
    for output, sample in zip(outputs, samples, strict=True):
        rows = sample.series.row_indices
        series.append(replace(sample.series, row_indices=rows[~np.isin(rows, output.censored_rows)]))
    search = search_least_squares(uncensored, rng)
    return _select_correlation_on_subsets(
        uncensored, search, linearise_samples(uncensored, search, series), rng
    )[0]


def _select_correlation_on_subsets(
    problem: InferenceProblem, search: SearchResult, samples: Sequence[RowSample], rng: np.random.Generator
) -> tuple[list[NoiseModel], Sequence[Hyperparameters]]:
    """Return each output's noise with its correlation, and estimates of the hyperparameters.

    Taking correlated noise for a rough bias is slow on a long series, so this uses the samples. They are too sparse
    to resolve a fine ripple in the bias, so a correlation must also appear in a contiguous window.
    """
    masked = _mask_rows(problem, [sample.row_indices for sample in samples])
    pilot = _add_autocorrelation(_fit_row_sds(masked, search, samples, rng)).pilot
    autocorrelations = _get_autocorrelations(pilot)
    if any(autocorrelations):
        window = _mask_rows(problem, [select_window(sample.series) for sample in samples])
        window_fit = _add_autocorrelation(_fit_row_sds(window, search, sample_rows(window, search), rng))
        pairs = zip(autocorrelations, _get_autocorrelations(window_fit.pilot), strict=True)
        autocorrelations = [autocorrelation if in_window else None for autocorrelation, in_window in pairs]
    noises = [
        replace(output.noise, autocorrelation=autocorrelation)
        for output, autocorrelation in zip(problem.measurements.outputs, autocorrelations, strict=True)
    ]
    return noises, pilot.hyperparameters


def _get_autocorrelations(pilot: Pilot) -> list[Autocorrelation | None]:
    return [output.noise.autocorrelation for output in pilot.problem.measurements.outputs]


def _mask_rows(problem: InferenceProblem, row_indices: Sequence[IntArray]) -> InferenceProblem:
    outputs = map(mask_other_rows, problem.measurements.outputs, row_indices, strict=True)
    return _replace_outputs(problem, list(outputs))


def infer_noise(problem: Problem, model: Model) -> Problem:
    """Return `problem` with each output's noise inferred from its residuals against `model`."""
    if not _needs_inference(problem):
        return problem
    inference_problem, rng = build_inference_problem(problem, model), np.random.default_rng(0)
    pilot, _ = run_pilot_with_noise(inference_problem, search_least_squares(inference_problem, rng), rng)
    return replace(
        problem,
        measurements=pilot.problem.measurements,
        loss=pilot.problem.loss,
        noise_priors=pilot.problem.noise_priors,
        is_noise_fitted=True,
    )


def _needs_inference(problem: Problem) -> bool:
    is_form_fixed = all(output.noise.specification.is_form_fixed for output in problem.measurements.outputs)
    return not problem.is_noise_fitted and (problem.measurements.has_censored_rows or not is_form_fixed)


def _fit_row_sds(
    problem: InferenceProblem,
    search: SearchResult,
    samples: Sequence[RowSample],
    rng: np.random.Generator,
    estimates: Sequence[Hyperparameters] = (),
) -> _Iterate:
    """Alternate between the pilot fit and the outliers and variance functions, until they agree."""
    pilot, search = run_censored_pilot(problem, search, samples, estimates)
    tried_outliers = []
    for _ in range(_MAX_ROUNDS):
        previous = [replace(output.noise, censoring=None) for output in pilot.problem.measurements.outputs]
        noises = [fit.select_row_sds() for fit in _Iterate(pilot, search, samples).split_by_output()]
        has_new_outliers = any(map(_differ_in_outliers, previous, noises, strict=True))
        tried_outliers.append(_get_outlier_rows(previous))
        is_settled = not has_new_outliers or _ends_cycle(tried_outliers, previous, noises)
        if is_settled and not any(map(_differ_in_variance, previous, noises, strict=True)):
            break
        next_problem, estimates = _replace_noises(pilot.problem, noises), pilot.hyperparameters
        del pilot  # its interpolation weights are large
        if has_new_outliers:  # a gross error can have led the search to a bound or another minimum
            search, estimates = _search_without_outliers(problem, noises, rng), ()
            samples = linearise_samples(problem, search, [sample.series for sample in samples])
        pilot, search = run_censored_pilot(next_problem, search, samples, estimates)
    return _Iterate(pilot, search, samples)


def _search_without_outliers(
    problem: InferenceProblem, noises: Sequence[NoiseModel], rng: np.random.Generator
) -> SearchResult:
    """The summary reports this as plain least squares, so it takes only the outliers from `noises`."""
    pairs = zip(problem.measurements.outputs, noises, strict=True)
    plain_noises = [replace(output.noise, outliers=noise.outliers) for output, noise in pairs]
    return search_least_squares(_replace_noises(problem, plain_noises), rng)


def _get_outlier_rows(noises: Sequence[NoiseModel]) -> set[tuple[int, int]]:
    return {(index, row) for index, noise in enumerate(noises) for row in noise.outliers.row_indices}


def _ends_cycle(
    tried: Sequence[set[tuple[int, int]]], previous: Sequence[NoiseModel], noises: Sequence[NoiseModel]
) -> bool:
    """A row can be flagged in every other round. The iteration then stops with it only if its residual is large."""
    proposed = _get_outlier_rows(noises)
    if proposed == tried[-1] or proposed not in tried:
        return False
    pairs = zip(previous, noises, strict=True)
    max_log_change = max(np.nanmax(np.abs(np.log(new.row_sds / old.row_sds))) for old, new in pairs)
    return bool(max_log_change < np.log(_MAX_MARGINAL_INFLATION)) == (len(proposed) > len(tried[-1]))


def _differ_in_outliers(previous: NoiseModel, noise: NoiseModel) -> bool:
    """A gross error's size in sds grows as the fit recovers from it."""
    if set(noise.outliers.row_indices) != set(previous.outliers.row_indices):
        return True
    rows = noise.outliers.row_indices
    return bool((noise.row_sds[rows] > _MIN_INFLATION_GROWTH * previous.row_sds[rows]).any())


def _differ_in_variance(previous: NoiseModel, noise: NoiseModel) -> bool:
    log_ratios = np.log(noise.scale_factors / previous.scale_factors)
    return type(noise) is not type(previous) or bool(np.nanstd(log_ratios) > _MIN_LOG_SD_CHANGE)


def _add_autocorrelation(independent: _Iterate) -> _Iterate:
    """The evidence resolves only a smooth bias, so its choice is checked against the pilot with independent noise."""
    noises = [fit.add_autocorrelation(fit.output.noise) for fit in independent.split_by_output()]
    if all(noise.autocorrelation is None for noise in noises):
        return independent
    correlated = independent.refit_pilot(noises)
    log_marginal = correlated.pilot.compute_log_marginal()
    correlated = _refit_variance_functions(correlated)
    log_marginal = max(log_marginal, correlated.pilot.compute_log_marginal())
    is_required = any(noise.specification.correlation == "ar1" for noise in noises)
    log_bayes_factor = independent.pilot.compute_log_marginal() - log_marginal
    if log_bayes_factor > _DECISIVE_LOG_BAYES_FACTOR and not is_required:
        return independent
    return correlated


def _refit_variance_functions(correlated: _Iterate) -> _Iterate:
    """Fit them to the signal of a pilot with `correlated` noise, and select the correlation again.

    With independent noise the fitted signal contains the correlated part. Measurements divided by an sd that follows
    it look smoother than they are, which overstates the correlation and moves θ.
    """
    fits = correlated.split_by_output()
    noises = [fit.select_variance_function(fit.output.noise) for fit in fits]
    if not any(isinstance(noise, SignalNoise) for noise in [*noises, *(fit.output.noise for fit in fits)]):
        return correlated
    return correlated.refit_pilot(
        [fit.add_autocorrelation(noise) for fit, noise in zip(fits, noises, strict=True)]
    )


def _replace_noises(problem: InferenceProblem, noises: Sequence[NoiseModel]) -> InferenceProblem:
    pairs = zip(problem.measurements.outputs, noises, strict=True)
    # The sites' variances belong with their means, which are in the outputs' values.
    outputs = [
        replace(output, noise=replace(noise, censoring=output.noise.censoring)) for output, noise in pairs
    ]
    return _replace_outputs(problem, outputs)


def _replace_outputs(problem: InferenceProblem, outputs: Sequence[Output]) -> InferenceProblem:
    measurements = problem.measurements.replace_outputs(outputs)
    return build_inference_problem(
        replace(problem, measurements=measurements, loss=problem.loss.reweight_outputs(measurements)),
        problem.model,
    )
