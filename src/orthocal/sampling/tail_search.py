"""A proposal that searches for posterior mass: local Laplace approximations at the least explored draws.

This is incremental mixture importance sampling (Raftery and Bao 2010, Biometrics 66, 1162). A linearisation soon
leaves a curved ridge, so one that predicts much mass is followed by a profile trace (Bates and Watts 1988, §6.1).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthocal.sampling.importance import AdaptationContext, PooledSample
from orthocal.sampling.mixture import Mixture, combine_mixtures
from orthocal.utilities.arrays import FloatArray, compute_qr_factor

# Placing the components.
# There are two start points for each dimension up to this number, since each costs a linearisation.
_MAX_START_COUNT = 8
# A linearisation is averaged over this many hyperparameter values, which is enough to place a component.
_HYPERPARAMETER_VALUE_COUNT = 4
# Tempering the target favours the outer draws as start points.
_INVERSE_TEMPERATURE = 0.85
# A component is this much wider than its Laplace approximation, so that it reaches beyond the known draws.
_COMPONENT_INFLATION = 1.4

# Profile traces. Step lengths are in sds along the ridge, and deviations in sds across it.
# A trace starts at a draw whose weight is this multiple of the posterior mean weight: the tail is underexplored.
_MIN_WEIGHT_RATIO = 2.0
# It ends where the linearisation predicts less than this fraction of the mode's mass.
_MIN_RELATIVE_MASS = 0.01
# The steps of all traces together, each of which costs a linearisation.
_MAX_STEP_COUNT = 30
_INITIAL_STEP_LENGTH = 0.5
# Longer steps would leave parts of the ridge between the components uncovered.
_MAX_STEP_LENGTH = 1.5
# Bounds the change of the step length after one step, for stability.
_STEP_FACTOR_RANGE = (0.1, 2)
# The step length is controlled to give this deviation from the ridge.
_TARGET_DEVIATION = 2.5
# A step that deviates more is rejected, since the linearisation there does not describe the ridge.
_MAX_DEVIATION = 8.0


@dataclass(frozen=True)
class LocalLaplaceApproximation:
    """The Gaussian for θ with the target linearised at `point`, and the log of its mass relative to the mode's."""

    point: FloatArray
    mean: FloatArray
    covariance_factor: FloatArray
    log_relative_mass: float

    @classmethod
    def from_point(cls, context: AdaptationContext, point: FloatArray) -> LocalLaplaceApproximation:
        """Linearise at `point` (dimension,), and average over the first few hyperparameter values."""
        values, hyperparameters = slice(_HYPERPARAMETER_VALUE_COUNT), context.hyperparameters
        gaussians = context.target.linearise_at(
            point, [block[values] for block in hyperparameters.conditioned]
        )
        factors = gaussians.covariance_factors / np.sqrt(len(gaussians.means))
        covariance_factor = compute_qr_factor(factors.mT.reshape(-1, len(point))).T
        log_relative_mass = np.mean(gaussians.log_marginal - hyperparameters.log_marginal[values])
        return cls(point, gaussians.means.mean(axis=0), covariance_factor, float(log_relative_mass))

    @cached_property
    def sds(self) -> FloatArray:
        return np.asarray(np.linalg.norm(self.covariance_factor, axis=1))

    def compute_z_score(self, axis: int) -> float:
        """Return the distance of `point` from the mean along parameter `axis`, in sds."""
        return float((self.point - self.mean)[axis] / self.sds[axis])

    def has_significant_mass(self, axis: int) -> bool:
        """Return whether a ridge along `axis` with the density at `point` would hold significant mass."""
        log_mass = self.log_relative_mass - 0.5 * self.compute_z_score(axis) ** 2
        return bool(log_mass > np.log(_MIN_RELATIVE_MASS))

    def compute_conditional_mean(self, axis: int, step: float = 0) -> FloatArray:
        """Return the mean of θ given that parameter `axis` is `step` sds beyond its value at `point`."""
        direction = self.covariance_factor @ self.covariance_factor[axis] / self.sds[axis]
        return np.asarray(self.mean + (self.compute_z_score(axis) + step) * direction)

    def build_ridge_component(self, axis: int, length: float) -> Mixture:
        """Return a component on the ridge, with its extent along parameter `axis` multiplied by `length`."""
        factor = self.covariance_factor
        direction = factor[axis] / self.sds[axis]
        shortened = factor - (1 - length) * np.outer(factor @ direction, direction)
        return Mixture.from_component(self.compute_conditional_mean(axis), _COMPONENT_INFLATION * shortened)


def build_tail_proposal(context: AdaptationContext, sample: PooledSample, draw_count: int) -> Mixture:
    """Return a mixture for `draw_count` further draws, at and beyond the least explored points of `sample`."""
    points, weights, log_intensity = sample.points, sample.weights, sample.log_mixture_intensity
    mean = weights @ points
    sds = np.sqrt(weights @ (points - mean) ** 2) + 1e-300
    start_count = min(2 * len(mean), _MAX_START_COUNT)
    tracer = _ProfileTracer(context)
    all_components = []
    for _ in range(start_count):
        index = np.argmax(_INVERSE_TEMPERATURE * sample.log_target - log_intensity)
        start = LocalLaplaceApproximation.from_point(context, points[index])
        components = [Mixture.from_component(start.point, _COMPONENT_INFLATION * start.covariance_factor)]
        # The draw's weight once the components that were already added are counted.
        weight = np.exp(sample.log_mixture_intensity[index] - log_intensity[index]) * weights[index]
        if weight > _MIN_WEIGHT_RATIO * weights @ weights:
            z_scores = (start.point - mean) / sds
            axis = int(np.abs(z_scores).argmax())
            outward = float(np.sign(z_scores[axis]))
            # A ridge that was missed at one end may extend further still at the other.
            components += tracer.trace_profile(start, axis, outward)
            components += tracer.trace_profile(start, axis, -outward)
        all_components += components
        log_added = combine_mixtures(components).compute_log_density(points) + np.log(
            draw_count / start_count
        )
        log_intensity = np.logaddexp(log_intensity, log_added)
    return combine_mixtures(all_components)


class _ProfileTracer:
    """Traces each direction at most once, within a shared number of steps."""

    def __init__(self, context: AdaptationContext) -> None:
        self._context = context
        self._remaining_step_count = _MAX_STEP_COUNT
        self._traced_directions: set[tuple[int, float]] = set()

    def trace_profile(self, start: LocalLaplaceApproximation, axis: int, sign: float) -> list[Mixture]:
        """Return components along the ridge from `start`, as parameter `axis` moves in the direction `sign`."""
        if (axis, sign) in self._traced_directions:
            return []
        self._traced_directions.add((axis, sign))
        components, current, step_length = [], start, _INITIAL_STEP_LENGTH
        while self._remaining_step_count and current.has_significant_mass(axis):
            self._remaining_step_count -= 1
            predicted = current.compute_conditional_mean(axis, sign * step_length)
            clipped = np.clip(predicted, *self._context.target.bounds)
            candidate = LocalLaplaceApproximation.from_point(self._context, clipped)
            correction = candidate.compute_conditional_mean(axis) - clipped
            deviation = np.linalg.norm(np.linalg.solve(candidate.covariance_factor, correction))
            if deviation < _MAX_DEVIATION:
                step_length *= current.sds[axis] / candidate.sds[axis]
                components.append(candidate.build_ridge_component(axis, min(0.5 * step_length, 1)))
                current = candidate
                if (clipped != predicted).any():
                    break
            # The deviation of a curve from its tangent grows as the square of the step length.
            factor = np.clip(np.sqrt(_TARGET_DEVIATION / (deviation + 1e-9)), *_STEP_FACTOR_RANGE)
            step_length = min(step_length * factor, _MAX_STEP_LENGTH)
        return components
