"""Whether the outputs of a repeated run agree with the journalled ones."""

from collections.abc import Mapping, Sequence

import numpy as np

from orthocal.utilities.arrays import FloatArray

Outputs = Mapping[str, FloatArray]

RELATIVE_TOLERANCE = 1e-6
# Relative to an output's largest value; covers cancellation in values that should be zero.
ROUNDING_TOLERANCE = 1e-12
# In standard deviations of four repeats. By Student's t with 3 degrees of freedom, an unchanged random
# simulator exceeds it with probability 0.013 for one statistic.
SCATTER_LIMIT = 6.0


def compute_tolerances(reference: Outputs, other_runs: Sequence[Outputs]) -> dict[str, FloatArray]:
    """Return the negligible difference for each value of `reference`, given runs with the same row count.

    The scale is capped by the variation between runs, so that a large offset cannot hide a change.
    """
    tolerances = {}
    for name, values in reference.items():
        scale = magnitude = np.abs(np.nan_to_num(values))
        if other_runs:
            differences = np.abs([outputs[name] - values for outputs in other_runs])
            scale = np.minimum(magnitude, np.median(np.nan_to_num(differences, nan=np.inf), axis=0))
        tolerances[name] = RELATIVE_TOLERANCE * scale + ROUNDING_TOLERANCE * magnitude.max()
    return tolerances


def are_outputs_equal(first: Outputs, second: Outputs, tolerances: Outputs) -> bool:
    return all(
        np.isclose(first[name], second[name], rtol=0, atol=tolerance, equal_nan=True).all()
        for name, tolerance in tolerances.items()
    )


def is_within_scatter(reference: Outputs, repeats: Sequence[Outputs], tolerances: Outputs) -> bool:
    """Return whether `reference` could be one more of the `repeats` of a random simulator.

    Two statistics are tested: the RMS deviation, and the mean deviation, in which independent noise
    averages out but a systematic shift does not.
    """
    blocks = []
    for name, tolerance in tolerances.items():
        values = np.array([outputs[name] for outputs in (reference, *repeats)])
        is_finite = np.isfinite(values).all(axis=0)
        if is_finite.any():
            deviations = values[:, is_finite] - values[1:, is_finite].mean(axis=0)
            scatter = np.sqrt(deviations[1:].var(axis=0, ddof=1).mean())
            blocks.append(deviations / max(scatter, tolerance.max(), np.finfo(float).tiny ** 0.25))
    if not blocks:
        return False
    scores = np.hstack(blocks)
    mean_scores = scores.mean(axis=1)
    # Rounded outputs can give equal means by chance, so independent noise sets a lower bound.
    mean_scatter = max(mean_scores[1:].std(ddof=1), scores.shape[1] ** -0.5)
    rms_score = np.sqrt(np.mean(scores[0] ** 2))
    return bool(max(rms_score, abs(mean_scores[0]) / mean_scatter) <= SCATTER_LIMIT)
