"""Greedy selection of the runs that most reduce an emulator's integrated variance (Cohn 1996)."""

from collections.abc import Sequence

import numpy as np

from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.utilities.arrays import FloatArray, IntArray
from orthocal.utilities.linear_algebra import compute_gram


def select_variance_reducing_points(
    weighted_processes: Sequence[tuple[GaussianProcess, float]],
    candidates: FloatArray,
    failed_count: int,
    batch_size: int,
) -> tuple[IntArray, float]:
    """Select the batch of candidates that most reduces the weighted variance summed over all candidates.

    Each selection is conditioned on the previous ones, which does not require the simulator's output.

    Args:
        weighted_processes: each output's Gaussian process, and the weight of its variance.
        candidates: (candidates, inputs + parameters) in unit coordinates.
        failed_count: the number of leading `candidates` that are failed runs. They are treated as observed,
            so that their neighbourhood is not selected again.
        batch_size: the number of candidates to select.

    Returns:
        The indices (batch_size,) into `candidates`, and the fraction of the variance that they remove.
    """
    covariances = [
        weight * _compute_posterior_covariance(process, candidates) for process, weight in weighted_processes
    ]
    nuggets = [weight * process.nugget for process, weight in weighted_processes]

    def condition_on(index: int) -> None:
        for covariance, nugget in zip(covariances, nuggets, strict=True):
            column = covariance[index] / np.sqrt(max(covariance[index, index], 0) + nugget)
            covariance -= np.outer(column, column)

    def compute_total_variance() -> float:
        return float(sum(np.trace(covariance[failed_count:, failed_count:]) for covariance in covariances))

    initial_variance = compute_total_variance() + sum(nuggets) * (len(candidates) - failed_count)
    for index in range(failed_count):
        condition_on(index)
    reducible_variance = compute_total_variance()
    selected: list[int] = []
    for _ in range(batch_size):
        reductions = np.zeros(len(candidates))
        for covariance, nugget in zip(covariances, nuggets, strict=True):
            rows = covariance[failed_count:]
            reductions += np.einsum("ij,ij->j", rows, rows) / (np.maximum(np.diag(covariance), 0) + nugget)
        reductions[[*range(failed_count), *selected]] = -1
        selected.append(int(reductions.argmax()))
        condition_on(selected[-1])
    return np.array(selected, dtype=int), (reducible_variance - compute_total_variance()) / initial_variance


def _compute_posterior_covariance(process: GaussianProcess, points: FloatArray) -> FloatArray:
    """`points` has input columns, then parameter columns. A curve emulator's process uses only the latter."""
    theta, inputs = points[:, -process.parameter_count :], points[:, : process.input_count]
    prior, cross_correlation = process.correlate_parameters(theta, theta), process.correlate_parameters(theta)
    if process.input_count:
        prior *= process.correlate_inputs(inputs, inputs)
        cross_correlation *= process.correlate_inputs(inputs)
    return prior - compute_gram(process.whiten_rows(cross_correlation))
