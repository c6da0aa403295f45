"""Importance samples of θ, and their pooling by deterministic mixture weights (Cornuet et al. 2012, AMIS)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from orthocal.sampling.mixture import Mixture
from orthocal.sampling.proposals import Proposal
from orthocal.sampling.target import HyperparameterSample, Target
from orthocal.sampling.weights import log_sum_exp, resample_distinct
from orthocal.utilities.arrays import FloatArray, split_into_batches
from orthocal.utilities.progress import Progress

# The size of a round.
# A round has enough draws to fit this many mixture components.
_COMPONENTS_PER_ROUND = 12
# Fewer draws estimate a proposal's efficiency too poorly, and save little time.
_MIN_ROUND_SIZE = 512
# The array elements in one batch of evaluations, which bounds memory.
_BATCH_SIZE = 2_000_000

# The assessment of a proposal.
# Enough particles to resolve a tail that holds 0.1% of the mass.
_PARTICLE_COUNT = 6000
# An independence sampler stalls where the importance ratio exceeds this.
_WEIGHT_THRESHOLD = 5.0
# Ratios are clipped here, so that one particle cannot dominate an estimate.
_MAX_WEIGHT = 50.0


@dataclass(frozen=True)
class ImportanceSample:
    """`points` (points, dimension) from one proposal, and the unnormalised `log_target` (points,) at each."""

    proposal: Proposal
    points: FloatArray
    log_target: FloatArray

    @cached_property
    def log_weights(self) -> FloatArray:
        return self.log_target - self.proposal.compute_log_density(self.points)


@dataclass(frozen=True)
class ResampledParticles:
    """Weighted points that represent the posterior. Each `log_proposal` is a log density at them, (points,)."""

    points: FloatArray
    log_target: FloatArray  # with the normalisation of a proposal's log density
    weights: FloatArray  # sum to one

    def estimate_efficiency(self, log_proposal: FloatArray) -> float:
        """Return the proposal's effective sample size per draw."""
        return 1 / max(1.0, float(self.weights @ self._compute_importance_ratios(log_proposal)))

    def compute_excess_weight(self, log_proposal: FloatArray) -> float:
        """Return the posterior mean of `max(ratio - _WEIGHT_THRESHOLD, 0)`, for the importance ratio.

        It approximates the autocorrelation time that poorly covered regions add to an independence sampler.
        """
        ratios = self._compute_importance_ratios(log_proposal)
        return float(self.weights @ np.maximum(ratios - _WEIGHT_THRESHOLD, 0))

    def _compute_importance_ratios(self, log_proposal: FloatArray) -> FloatArray:
        return np.asarray(np.exp(np.minimum(self.log_target - log_proposal, np.log(_MAX_WEIGHT))))


@dataclass(frozen=True)
class PooledSample:
    """Several importance samples, weighted as one sample from the mixture of their proposals.

    A draw with a large weight under its own proposal loses that weight once a later proposal covers it.
    """

    samples: tuple[ImportanceSample, ...]
    log_proposals: FloatArray  # (samples, points): each sample's proposal at all the points

    @classmethod
    def from_samples(cls, samples: Sequence[ImportanceSample]) -> PooledSample:
        """Pool `samples`, whose proposals must be normalised if there are several."""
        points = np.vstack([sample.points for sample in samples])
        log_proposals = [sample.proposal.compute_log_density(points) for sample in samples]
        return cls(tuple(samples), np.array(log_proposals))

    def append_sample(self, latest: ImportanceSample, max_sample_count: int) -> PooledSample:
        """Return the pool with `latest`, and without the oldest samples beyond `max_sample_count` (2 or more)."""
        retained = self.samples[1 - max_sample_count :]
        retained_point_count = sum(len(sample.points) for sample in retained)
        at_retained_points = self.log_proposals[1 - max_sample_count :, -retained_point_count:]
        at_latest_points = [sample.proposal.compute_log_density(latest.points) for sample in retained]
        retained_rows = np.hstack([at_retained_points, at_latest_points])
        samples = (*retained, latest)
        latest_row = latest.proposal.compute_log_density(np.vstack([sample.points for sample in samples]))
        return PooledSample(samples, np.vstack([retained_rows, latest_row]))

    @cached_property
    def points(self) -> FloatArray:
        return np.vstack([sample.points for sample in self.samples])

    @cached_property
    def log_target(self) -> FloatArray:
        return np.concatenate([sample.log_target for sample in self.samples])

    @cached_property
    def log_mixture_intensity(self) -> FloatArray:
        """The log of the expected number of draws per unit volume, at each point."""
        return log_sum_exp(self.log_proposals + np.log([[len(sample.points)] for sample in self.samples]))

    @property
    def log_weights(self) -> FloatArray:
        return self.log_target - self.log_mixture_intensity

    @property
    def weights(self) -> FloatArray:
        """The normalised weights."""
        return np.asarray(np.exp(self.log_weights - log_sum_exp(self.log_weights)))

    def resample_particles(self, rng: np.random.Generator) -> ResampledParticles:
        """Return a smaller representation of the posterior, at which proposals are cheap to compare."""
        log_evidence = log_sum_exp(self.log_weights)
        indices, multiplicities = resample_distinct(self.weights, _PARTICLE_COUNT, rng)
        log_target = self.log_target[indices] - log_evidence
        return ResampledParticles(self.points[indices], log_target, multiplicities / _PARTICLE_COUNT)


@dataclass(frozen=True)
class AdaptationContext:
    """What every round of importance sampling uses."""

    target: Target
    hyperparameters: HyperparameterSample
    rng: np.random.Generator
    progress: Progress = field(default_factory=Progress)

    def get_round_size(self, mixture: Mixture) -> int:
        """Return the draw count for fitting mixtures like `mixture`: a multiple of the hyperparameter values."""
        value_count = self.hyperparameters.value_count
        min_size = max(_MIN_ROUND_SIZE, _COMPONENTS_PER_ROUND * mixture.points_per_component)
        return value_count * int(np.ceil(min_size / value_count))

    def draw_importance_sample(self, proposal: Proposal, count: int) -> ImportanceSample:
        """Draw `count` points from `proposal`. `count` is a multiple of the number of hyperparameter values."""
        points = proposal.sample_points(count, self.rng)
        return ImportanceSample(proposal, points, self._compute_log_target(points))

    def _compute_log_target(self, points: FloatArray) -> FloatArray:
        """Pair equal consecutive groups of `points` with the hyperparameter values, and normalise each group."""
        target, hyperparameters = self.target, self.hyperparameters
        group_size = len(points) // hyperparameters.value_count
        log_targets = []
        for batch in split_into_batches(
            hyperparameters.value_count, group_size * target.evaluation_size, _BATCH_SIZE
        ):
            batch_points = points[batch.start * group_size : batch.stop * group_size]
            evaluation, log_prior = target.evaluate_parameters(batch_points)
            shape = batch.stop - batch.start, group_size
            grouped = tuple(array.reshape(*shape, *array.shape[1:]) for array in evaluation)
            conditioned = [block[batch] for block in hyperparameters.conditioned]
            draw = target.compute_likelihood(grouped, conditioned, self.rng)
            normalised = draw.log_likelihood - hyperparameters.log_marginal[batch, None]
            log_targets.append(np.where(draw.is_allowed, normalised, -np.inf).ravel() + log_prior)
        return np.concatenate(log_targets)


@dataclass(frozen=True)
class AdaptationResult:
    """An adapted proposal for θ, and the states from which to start the chains.

    Attributes:
        context: Holds the target and hyperparameters that the proposal suits, which adaptation may have revised.
        proposal: The proposal.
        efficiency: Its effective sample size per draw.
        initial_points: (chains, dimension).
        initial_coordinates: For each block, (chains, block dimension).
        pooled_sample: The last rounds of draws.
    """

    context: AdaptationContext
    proposal: Proposal
    efficiency: float
    initial_points: FloatArray
    initial_coordinates: list[FloatArray]
    pooled_sample: PooledSample
