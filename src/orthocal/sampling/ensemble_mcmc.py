"""Ensemble MCMC with independence proposals (Neal 2011, arXiv:1101.0387), vectorised over the chains.

A sweep forms an ensemble of each chain's θ and new proposals, updates the hyperparameters against the whole
ensemble, which nearly integrates θ out, and then draws θ from it several times. No proposal depends on the chains'
state, so the target is evaluated and conditioned in advance, in large batches.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from orthocal.sampling.mixture import Mixture
from orthocal.sampling.proposals import Proposal
from orthocal.sampling.target import Conditioned, Evaluation, Target, index_evaluation
from orthocal.sampling.trace import Trace, concatenate_traces
from orthocal.utilities.arrays import FloatArray, IntArray, split_into_batches

# Further blocks are updated against one θ, since the cost would otherwise grow as the square of their number.
_MAX_ENSEMBLE_UPDATE_COUNT = 2
# The array elements that are computed in advance for one batch of sweeps, which bounds memory.
_BATCH_SIZE = 600_000


@dataclass(frozen=True)
class SweepSchedule:
    """For each chain and sweep: the new proposals of θ, the draws, and the draws that record large arrays."""

    proposal_count: int
    draw_count: int
    thinned_count: int

    @property
    def thinned_indices(self) -> IntArray:
        """Evenly spaced indices among a sweep's draws, ending with the last."""
        offsets = np.arange(self.thinned_count) * self.draw_count // self.thinned_count
        return self.draw_count - 1 - offsets[::-1]


@dataclass(frozen=True)
class TransitionKernel:
    """What determines a sweep. `block_proposals` has None for a block without coordinates."""

    target: Target
    schedule: SweepSchedule
    proposal: Proposal
    block_proposals: Sequence[Mixture | None]


@dataclass(frozen=True)
class ChainState:
    """The current state of all chains. Every array leads with (chains,); the sequences are over the blocks."""

    points: FloatArray
    evaluation: Evaluation
    log_prior: FloatArray
    coordinates: Sequence[FloatArray]
    conditioned: Sequence[Conditioned]
    log_likelihood: FloatArray
    latents: FloatArray  # part of the state, because whether θ is allowed depends on them


def initialise_chains(
    target: Target, points: FloatArray, coordinates: Sequence[FloatArray], rng: np.random.Generator
) -> ChainState:
    """Return chains at `points` (chains, dimension) and each block's `coordinates` (chains, block dimension)."""
    evaluation, log_prior = target.evaluate_parameters(points)
    conditioned = [
        block.condition_on(values) for block, values in zip(target.blocks, coordinates, strict=True)
    ]
    draw = target.compute_likelihood(tuple(array[:, None] for array in evaluation), conditioned, rng)
    return ChainState(
        points=points,
        evaluation=evaluation,
        log_prior=log_prior,
        coordinates=coordinates,
        conditioned=conditioned,
        log_likelihood=draw.log_likelihood[:, 0],
        latents=draw.latents[:, 0],
    )


def run_chains(
    state: ChainState, kernel: TransitionKernel, sweep_count: int, rng: np.random.Generator
) -> tuple[ChainState, Trace]:
    """Apply `kernel` to `state` `sweep_count` times. Return the new state and the draws; `state` is unchanged."""
    target = kernel.target
    size_per_chain = kernel.schedule.proposal_count * target.evaluation_size
    size_per_chain += sum(block.conditioned_size for block in target.blocks)
    runner = _ChainRunner(state, kernel, rng)
    traces = [
        runner.run_batch(batch.stop - batch.start)
        for batch in split_into_batches(sweep_count, len(state.points) * size_per_chain, limit=_BATCH_SIZE)
    ]
    return runner.get_state(), concatenate_traces(traces)


@dataclass
class _BlockValues:
    """Values of one block of hyperparameters."""

    coordinates: FloatArray
    conditioned: Conditioned
    log_weights: FloatArray  # log prior − log proposal

    def __getitem__(self, index: slice) -> _BlockValues:
        return _BlockValues(self.coordinates[index], self.conditioned[index], self.log_weights[index])

    def accept_values(self, proposed: _BlockValues, indices: IntArray) -> None:
        self.coordinates[indices] = proposed.coordinates[indices]
        self.conditioned[indices] = proposed.conditioned[indices]
        self.log_weights[indices] = proposed.log_weights[indices]


@dataclass
class _Ensemble:
    """Values of θ, (chains, members), under each chain's hyperparameters. Member 0 is the chain's current θ."""

    evaluation: Evaluation
    log_weights: FloatArray  # log prior − log proposal
    log_likelihood: FloatArray  # minus infinity where θ is not allowed under its latents
    latents: FloatArray

    def compute_log_marginal(self, log_likelihood: FloatArray) -> FloatArray:
        """Return each chain's importance-sampling estimate of the marginal likelihood, up to a constant."""
        return np.asarray(np.logaddexp.reduce(log_likelihood + self.log_weights, axis=1))

    def resample_members(self, count: int, rng: np.random.Generator) -> IntArray:
        """Return member indices, (chains, count). Repeats are adjacent, so that the ESS accounts for them."""
        log_weights = self.log_likelihood + self.log_weights
        cumulative = np.cumsum(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), axis=1)
        # Systematic resampling with a random cyclic shift, so that each index alone is an exact draw.
        positions = (rng.random((len(cumulative), 1)) + np.arange(count) / count) % 1 * cumulative[:, -1:]
        rows = zip(cumulative, positions, strict=True)
        return np.array([edges[:-1].searchsorted(values, "right") for edges, values in rows])


class _ChainRunner:
    """A working copy of a `ChainState`, which the sweeps update in place."""

    def __init__(self, state: ChainState, kernel: TransitionKernel, rng: np.random.Generator) -> None:
        self._kernel, self._target, self._rng = kernel, kernel.target, rng
        self._chain_count = len(state.points)
        self._points, self._evaluation, self._log_prior = state.points, state.evaluation, state.log_prior
        self._log_likelihood, self._latents = state.log_likelihood, state.latents
        self._blocks = [
            _BlockValues(
                coordinates.copy(), deepcopy(conditioned), self._compute_log_weights(index, coordinates)
            )
            for index, (coordinates, conditioned) in enumerate(
                zip(state.coordinates, state.conditioned, strict=True)
            )
        ]

    def get_state(self) -> ChainState:
        return ChainState(
            points=self._points,
            evaluation=self._evaluation,
            log_prior=self._log_prior,
            coordinates=[block.coordinates for block in self._blocks],
            conditioned=[block.conditioned for block in self._blocks],
            log_likelihood=self._log_likelihood,
            latents=self._latents,
        )

    def run_batch(self, sweep_count: int) -> Trace:
        """Propose and evaluate everything that `sweep_count` sweeps need, and then run them."""
        chain_count, schedule = self._chain_count, self._kernel.schedule
        points, evaluation, log_prior = self._propose_points(
            sweep_count * chain_count * schedule.proposal_count
        )
        log_weights = log_prior - self._kernel.proposal.compute_log_density(points)
        proposed_blocks = self._propose_blocks(sweep_count * chain_count)
        proposed_indices = np.arange(chain_count, len(points)).reshape(sweep_count, chain_count, -1)
        current_indices, chain_axis = np.arange(chain_count), np.arange(chain_count)[:, None]
        indices, latents, coordinates = [], [], []
        for sweep in range(sweep_count):
            members = np.column_stack([current_indices, proposed_indices[sweep]])
            rows = slice(sweep * chain_count, (sweep + 1) * chain_count)
            updates = [(block_index, values[rows]) for block_index, values in proposed_blocks]
            ensemble = self._update_blocks(
                updates, index_evaluation(evaluation, members), log_weights[members]
            )
            selected = chain_axis, ensemble.resample_members(schedule.draw_count, self._rng)
            indices.append(members[selected])
            latents.append(ensemble.latents[selected])
            coordinates.append([block.coordinates.copy() for block in self._blocks])
            current_indices, self._latents = indices[-1][:, -1], latents[-1][:, -1]
            self._log_likelihood = ensemble.log_likelihood[selected][:, -1]
        self._points, self._log_prior = points[current_indices], log_prior[current_indices]
        self._evaluation = index_evaluation(evaluation, current_indices)
        draw_indices, thinned_indices = np.stack(indices, axis=1), schedule.thinned_indices
        recorded = self._target.record_draws(
            evaluation,
            indices=draw_indices,
            latents=np.stack(latents, axis=1),
            thinned_indices=thinned_indices,
        )
        by_block = tuple(np.stack(block, axis=1) for block in zip(*coordinates, strict=True))
        return Trace(points[draw_indices], by_block, recorded, thinned_indices)

    def _propose_points(self, count: int) -> tuple[FloatArray, Evaluation, FloatArray]:
        """Return the chains' current θ followed by `count` proposals, with their evaluation and log prior."""
        points = self._kernel.proposal.sample_points(count, self._rng)
        evaluation, log_prior = self._target.evaluate_parameters(points)
        evaluation = tuple(np.concatenate(pair) for pair in zip(self._evaluation, evaluation, strict=True))
        return np.vstack([self._points, points]), evaluation, np.append(self._log_prior, log_prior)

    def _propose_blocks(self, count: int) -> list[tuple[int, _BlockValues]]:
        """Return the index and `count` proposed values of each block that has coordinates."""
        proposed = []
        for index, proposal in enumerate(self._kernel.block_proposals):
            if proposal:
                coordinates = proposal.sample_points(count, self._rng)
                log_weights = self._compute_log_weights(index, coordinates)
                conditioned = self._target.blocks[index].condition_on(coordinates)
                proposed.append((index, _BlockValues(coordinates, conditioned, log_weights)))
        return proposed

    def _compute_log_weights(self, block_index: int, coordinates: FloatArray) -> FloatArray:
        proposal = self._kernel.block_proposals[block_index]
        if proposal is None:
            return np.zeros(len(coordinates))
        log_prior = self._target.blocks[block_index].compute_log_prior(coordinates)
        return log_prior - proposal.compute_log_density(coordinates)

    def _update_blocks(
        self, updates: list[tuple[int, _BlockValues]], evaluation: Evaluation, log_weights: FloatArray
    ) -> _Ensemble:
        """Update every block, and return the ensemble of these members under the new hyperparameters."""
        if len(updates) > _MAX_ENSEMBLE_UPDATE_COUNT:
            updates = [updates[index] for index in self._rng.permutation(len(updates))]
            current = _Ensemble(
                tuple(array[:, :1].copy(order="K") for array in evaluation),
                log_weights[:, :1],
                self._log_likelihood[:, None].copy(),
                self._latents[:, None].copy(),
            )
            for block_index, proposed in updates[_MAX_ENSEMBLE_UPDATE_COUNT:]:
                self._update_block(block_index, proposed, current)
            self._log_likelihood, self._latents = current.log_likelihood[:, 0], current.latents[:, 0]
        log_likelihood, latents = self._sample_latents(
            evaluation, [block.conditioned for block in self._blocks]
        )
        log_likelihood[:, 0], latents[:, 0] = self._log_likelihood, self._latents
        ensemble = _Ensemble(evaluation, log_weights, log_likelihood, latents)
        for block_index, proposed in updates[:_MAX_ENSEMBLE_UPDATE_COUNT]:
            self._update_block(block_index, proposed, ensemble)
        return ensemble

    def _update_block(self, block_index: int, proposed: _BlockValues, ensemble: _Ensemble) -> None:
        """Take one Metropolis-Hastings step in each chain, with θ summed over `ensemble`."""
        current = self._blocks[block_index]
        conditioned = [block.conditioned for block in self._blocks]
        conditioned[block_index] = proposed.conditioned
        log_likelihood, latents = self._sample_latents(ensemble.evaluation, conditioned)
        log_marginal = ensemble.compute_log_marginal(ensemble.log_likelihood)
        log_marginal_ratio = ensemble.compute_log_marginal(log_likelihood) - log_marginal
        log_acceptance = log_marginal_ratio + proposed.log_weights - current.log_weights
        accepted = np.flatnonzero(log_acceptance > -self._rng.standard_exponential(self._chain_count))
        current.accept_values(proposed, accepted)
        ensemble.log_likelihood[accepted] = log_likelihood[accepted]
        ensemble.latents[accepted] = latents[accepted]

    def _sample_latents(
        self, evaluation: Evaluation, conditioned: Sequence[Conditioned]
    ) -> tuple[FloatArray, FloatArray]:
        """Return the log likelihood, which is minus infinity where the new latents disallow θ, and the latents."""
        draw = self._target.compute_likelihood(evaluation, conditioned, self._rng)
        return np.where(draw.is_allowed, draw.log_likelihood, -np.inf), draw.latents
