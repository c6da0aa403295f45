"""A table of finished runs, calibrated through its emulator."""

from dataclasses import dataclass
from typing import override

import numpy as np

from orthocal.emulation.description import describe_cross_validation
from orthocal.emulation.runs.matching import match_runs
from orthocal.emulation.runs.specification import Runs
from orthocal.emulation.training import TrainedEmulator, train_emulator
from orthocal.model_sources.base import ModelSource, PreparedModel
from orthocal.model_sources.emulator import PreparedEmulator
from orthocal.problem import Problem
from orthocal.utilities.progress import Progress
from orthocal.utilities.threads import limit_blas_threads


@dataclass(frozen=True)
class RunTableSource(ModelSource):
    """Fits one emulator to `runs`."""

    runs: Runs
    problem: Problem

    @override
    def prepare_model(self, seed: int, rng: np.random.Generator, progress: Progress) -> PreparedModel:
        progress.set_status("Fitting the emulator")
        trained = self._train_emulator()
        posterior = trained.initialise_posterior(None, np.random.default_rng([seed, 2]), progress)
        return PreparedEmulator.from_posterior(posterior, trained)

    @override
    def describe_cost(self, ess: int) -> list[str]:
        with limit_blas_threads():
            trained = self._train_emulator()
        table, outputs = trained.table, trained.mean_model.emulator.outputs
        failed_count = table.is_failed.sum() + table.unlocated_count
        return [
            f"There are {len(table) + table.unlocated_count:,} runs, of which {failed_count:,} failed.",
            describe_cross_validation(
                {name: output.cross_validation for name, output in outputs.items()}, self.problem.measurements
            ),
            *trained.prior_truncations.values(),
            *trained.extrapolations,
        ]

    def _train_emulator(self) -> TrainedEmulator:
        return train_emulator(match_runs(self.runs, self.problem), self.problem)
