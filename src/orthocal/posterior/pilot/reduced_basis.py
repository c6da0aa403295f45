"""For the state-space solver: a reduced basis that spans the model's residuals and gradients over the posterior."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from orthocal.bias.solvers.bins import Bins
from orthocal.bias.solvers.state_space import ReducedBasis, StateSpaceSolver
from orthocal.models.finite_differences import FiniteDifferences
from orthocal.posterior.problem import InferenceProblem
from orthocal.posterior.response import MAX_SUM_OF_SQUARES, NodeResponse
from orthocal.sampling.mixture import Mixture
from orthocal.utilities.arrays import FloatArray, sum_squares

# Limits on the basis vectors and on their total number of elements, which bound time and memory.
_MAX_VECTOR_COUNT = 160
_MAX_ELEMENT_COUNT = 60_000_000

# Norms of projection residuals, in noise sds, which bound the error in θ in posterior sds.
# A direction above the first is added to the basis, and a draw below the second is covered.
_TRUNCATION_TOLERANCE = 0.02
_COVERAGE_TOLERANCE = 0.2
# Test draws are spread this much wider than the Gaussian approximation, to reach the real posterior's tails.
_TEST_INFLATION = 2.0


class ReducedBasisBuilder:
    """Orthonormal bases for each output's residuals, and then for each output's model at the nodes.

    The projection residual counts as noise. That can overstate the misfit of a distant θ, but never understate it.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        noise_sd: FloatArray,
        differencing: FiniteDifferences,
        nodes: NodeResponse | None = None,
    ) -> None:
        self._problem, self._differencing, self._nodes = problem, differencing, nodes
        self._replicates = problem.measurements.replicates
        self._model = problem.model.bind_inputs(problem.measurements.points)
        rules = nodes.rules if nodes else ()
        self._ends = np.cumsum(
            [len(replicates.point_indices) for replicates in self._replicates]
            + [len(rule.weight_factor) for rule in rules]
        )
        self._vectors: list[FloatArray] = []
        self._max_vector_count = int(
            np.clip(
                _MAX_ELEMENT_COUNT // self._ends[-1],
                2 * len(problem.parameter_space.names) + 4,
                _MAX_VECTOR_COUNT,
            )
        )
        self._noise_sds = [*noise_sd] + [
            sd * np.sqrt(sum_squares(rule.weight_factor) / replicates.precision.sum())
            for sd, rule, replicates in zip(noise_sd, rules, self._replicates, strict=False)
        ]
        self._origin = np.zeros(self._ends[-1])

    def _compute_responses(self, points: FloatArray) -> FloatArray:
        """Return the weighted residuals and the model at the nodes, concatenated."""
        values = self._model(self._problem.parameter_space.to_physical(points))
        with np.errstate(invalid="ignore", over="ignore"):
            parts = [
                (replicates.mean - values[:, k, replicates.point_indices]) * np.sqrt(replicates.precision)
                for k, replicates in enumerate(self._replicates)
            ]
        return np.hstack([*parts, self._nodes(points)] if self._nodes else parts)

    def reset_basis(self, centres: FloatArray, bias: FloatArray | None = None) -> None:
        """Restart from the residuals at the first centre, the `bias` at the nodes, and each centre's gradients."""
        values = self._compute_responses(centres)
        self._origin = values[0]
        self._vectors = [np.empty((0, size)) for size in np.diff(self._ends, prepend=0)]
        measured = values[0, : self._ends[len(self._replicates) - 1]]
        self._extend_bases((measured if bias is None else np.append(measured, bias))[None], is_exact=True)
        for centre, centre_values in zip(centres, values, strict=True):
            self._extend_bases(
                self._differencing.compute_gradients(
                    self._compute_responses, centre[None], centre_values[None]
                )[0],
                is_exact=True,
            )

    def add_points(self, points: FloatArray) -> None:
        """Extend the bases to span the model at `points`."""
        self._extend_bases(self._compute_responses(points) - self._origin)

    def covers_modes(self, modes: Mixture, limits: FloatArray, rng: np.random.Generator) -> bool:
        """Return whether the bases span the model at new draws around `modes`, within tolerance."""
        return (
            max(self._compute_residual_norms(self._sample_deviations(modes, limits, rng)))
            < _COVERAGE_TOLERANCE
        )

    def extend_to_modes(self, modes: Mixture, limits: FloatArray, rng: np.random.Generator) -> None:
        """Add draws around `modes` until new ones are well within tolerance, or the bases are full."""
        while True:
            deviations = self._sample_deviations(modes, limits, rng)
            if max(
                self._compute_residual_norms(deviations)
            ) <= _COVERAGE_TOLERANCE / 5 or not self._extend_bases(deviations):
                return

    def _sample_deviations(self, modes: Mixture, limits: FloatArray, rng: np.random.Generator) -> FloatArray:
        transform = self._problem.parameter_space.transform
        draw_count = min(8 + len(transform.names), max(4, 20_000_000 // self._ends[-1]))
        points = np.clip(modes.inflate_scale(_TEST_INFLATION).sample_points(draw_count, rng), *limits)
        clipped_values = self._compute_responses(np.clip(points, *transform.bounds))
        return (
            transform.extrapolate_linearly(
                self._compute_responses, points, clipped_values, self._differencing.steps
            )
            - self._origin
        )

    def _split_rows(self, rows: FloatArray) -> list[FloatArray]:
        """Split `rows` into one part for each basis, dropping those at which the model failed."""
        with np.errstate(invalid="ignore", over="ignore"):
            return np.split(rows[sum_squares(rows) < MAX_SUM_OF_SQUARES], self._ends[:-1], axis=1)

    def _compute_residual_norms(self, rows: FloatArray) -> list[float]:
        parts = zip(self._split_rows(rows), self._vectors, self._noise_sds, strict=True)
        return [
            float(np.sqrt(sum_squares(_compute_projection_residual(part, vectors)).max(initial=0)) / sd)
            for part, vectors, sd in parts
        ]

    def _extend_bases(self, rows: FloatArray, *, is_exact: bool = False) -> bool:
        """Extend the bases to span `rows`, and return whether any grew."""
        previous_count = sum(map(len, self._vectors))
        for k, part in enumerate(self._split_rows(rows)):
            if is_exact:
                part = part / np.sqrt(sum_squares(part) + 1e-300)[:, None]
            # Orthogonalise twice: normalising a small remainder would magnify one pass's rounding error.
            remainder = _compute_projection_residual(
                _compute_projection_residual(part, self._vectors[k]), self._vectors[k]
            )
            directions, singular_values, _ = np.linalg.svd(remainder.T, full_matrices=False)
            threshold = max(
                1e-9 * singular_values.max(initial=0),
                1e-9 if is_exact else _TRUNCATION_TOLERANCE * self._noise_sds[k],
            )
            self._vectors[k] = np.vstack([self._vectors[k], directions.T[singular_values > threshold]])[
                : self._max_vector_count
            ]
        return sum(map(len, self._vectors)) > previous_count

    def build_solvers(self, bins: Sequence[Bins]) -> list[StateSpaceSolver]:
        """Return a solver on the current reduced basis for each output's `bins`."""
        return [
            StateSpaceSolver(
                self._problem.kernel,
                output_bins,
                ReducedBasis.from_orthonormal_vectors(vectors, output_bins.measured_precision),
            )
            for vectors, output_bins in zip(self._vectors, bins, strict=False)
        ]

    def build_nodes(self) -> NodeResponse | None:
        """Return the nodes with their rules projected onto the reduced bases."""
        if self._nodes is None:
            return None
        problem = self._problem
        rules = [
            replace(
                rule,
                weight_factor=np.ones(len(vectors)),
                basis=ReducedBasis.from_orthonormal_vectors(vectors, rule.weight_factor**2),
            )
            for rule, vectors in zip(self._nodes.rules, self._vectors[len(self._replicates) :], strict=True)
        ]
        return NodeResponse(problem.model, problem.parameter_space.transform, problem.measurements, rules)


def _compute_projection_residual(rows: FloatArray, vectors: FloatArray) -> FloatArray:
    return np.asarray(rows - (rows @ vectors.T) @ vectors)
