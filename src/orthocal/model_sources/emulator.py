"""An emulator's posterior, and what a fit's record stores about the emulator."""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from orthocal.diagnostics.warnings.emulator import find_emulator_warnings
from orthocal.emulation.model import EmulatedModel
from orthocal.emulation.record import BudgetUsage, Emulation, FailedRun
from orthocal.emulation.training import TrainedEmulator, add_interpolation_error, compute_emulator_fraction
from orthocal.emulation.uncertain_model import UncertainModel
from orthocal.execution.journal.status import JournalStatus
from orthocal.model_sources.base import PreparedModel
from orthocal.models.base import Model
from orthocal.posterior.initialisation import InitialisedPosterior
from orthocal.results.record import FitWarning, Record


@dataclass(frozen=True)
class RunHistory:
    """The metadata of runs that orthocal executed: the simulator, the causes of failures, and the cost."""

    simulator_description: str
    failures: tuple[FailedRun, ...]
    budget_usage: BudgetUsage
    journal_status: JournalStatus | None


@dataclass(frozen=True)
class PreparedEmulator(PreparedModel):
    """A posterior that includes the uncertainty of the `trained` emulator. A user's table has no `history`."""

    trained: TrainedEmulator
    history: RunHistory | None

    @classmethod
    def from_posterior(
        cls, posterior: InitialisedPosterior, trained: TrainedEmulator, history: RunHistory | None = None
    ) -> Self:
        """Add the error of interpolating the runs' grid, which only the final posterior needs."""
        return cls(add_interpolation_error(posterior), trained, history)

    @override
    def complete_record(self, record: Record) -> tuple[Record, Model]:
        model = self.posterior.pilot.problem.model
        assert isinstance(model, UncertainModel)
        errors = model.to_prediction_latents(
            record.transform.to_physical(record.thinned_draws.unclipped_points),
            record.thinned_draws.model_error,
        )
        emulation = self._build_emulation(record, model)
        record = replace(
            record, thinned_draws=replace(record.thinned_draws, model_error=errors), emulation=emulation
        )
        if self.history:
            record = replace(record, model_description=f"an emulator of {self.history.simulator_description}")
        return record, restore_emulated_model(record, emulation)

    @override
    def find_warnings(self, record: Record) -> tuple[FitWarning, ...]:
        return find_emulator_warnings(record, self.trained)

    def _build_emulation(self, record: Record, model: UncertainModel) -> Emulation:
        table = self.trained.table
        width_fractions = compute_emulator_fraction(
            self.posterior, record.transform.to_standardised(record.theta)
        )
        return Emulation(
            runs=len(table) + table.unlocated_count,
            failed=int(table.is_failed.sum()) + table.unlocated_count,
            partial=int(table.is_partial.sum()),
            failures=self._list_failures(record.parameter_names),
            theta={name: table.theta[name][~table.is_failed] for name in record.parameter_names},
            emulator=model.emulator,
            error_bases=model.error_bases,
            share=dict(zip(record.parameter_names, width_fractions.tolist(), strict=True)),
            notes=tuple(self.trained.describe_exclusions()),
            spending=self.history.budget_usage if self.history else None,
            whole=self.trained.unfiltered_emulator if self.trained.is_excluded.any() else None,
            journal_status=self.history.journal_status if self.history else None,
        )

    def _list_failures(self, parameter_names: tuple[str, ...]) -> tuple[FailedRun, ...]:
        """Return the failures whose cause is known, and then the table's other failed and partial runs."""
        table, explained = self.trained.table, self.history.failures if self.history else ()
        explained_thetas = [run.theta for run in explained]
        thetas = [
            {name: float(table.theta[name][row]) for name in parameter_names}
            for row in np.flatnonzero(table.is_failed | table.is_partial)
        ]
        return (*explained, *(FailedRun(theta, "") for theta in thetas if theta not in explained_thetas))


def restore_emulated_model(record: Record, emulation: Emulation) -> EmulatedModel:
    """Rebuild the model of an emulated fit from its `record` and that record's `emulation`."""
    return EmulatedModel(
        emulation.emulator,
        record.input_space,
        record.parameter_names,
        record.fixed_values,
        error_bases=emulation.error_bases,
        unfiltered_emulator=emulation.whole,
    )
