"""The stored data of an emulated fit, from which its emulator is described, plotted and rebuilt."""

from dataclasses import dataclass

from orthocal.emulation.emulators.cross_validation import CrossValidation
from orthocal.emulation.emulators.multi_output import Emulator
from orthocal.emulation.emulators.predictor import ErrorDirections
from orthocal.execution.journal.status import JournalStatus
from orthocal.utilities.arrays import FloatArray


@dataclass(frozen=True)
class FailedRun:
    """A run that gave no values, or only some."""

    theta: dict[str, float]
    reason: str  # with the end of its standard error; empty for a row of the user's table


@dataclass(frozen=True)
class BudgetUsage:
    """How a budget was used."""

    budget: int
    spent: int
    is_settled: bool  # whether more runs would not have helped

    @property
    def is_exhausted(self) -> bool:
        """Whether a larger budget would have made more runs. Repeated failures stop a design with runs left."""
        return not self.is_settled and self.spent >= self.budget


@dataclass(frozen=True)
class ErrorBasis:
    """The basis to which one output's sampled latent error variables refer."""

    points: FloatArray  # the measured inputs, in unit coordinates
    directions: ErrorDirections
    reference_theta: FloatArray | None  # the θ whose covariance they scale; None means each draw's θ


@dataclass(frozen=True)
class Emulation:
    """The runs of an emulated fit, its emulator, and the emulator's accuracy."""

    runs: int  # failed ones included
    failed: int
    partial: int
    failures: tuple[FailedRun, ...]  # the failed and the partial runs
    theta: dict[str, FloatArray]  # of the runs that gave values
    emulator: Emulator
    error_bases: tuple[ErrorBasis, ...]
    share: dict[str, float]  # of each parameter's posterior width that exact knowledge would remove
    notes: tuple[str, ...] = ()  # sentences on what was left out, such as a prior's part beyond the runs
    spending: BudgetUsage | None = None
    whole: Emulator | None = None  # of all the runs, if `emulator` excludes implausible ones
    journal_status: JournalStatus | None = None

    @property
    def quality(self) -> dict[str, CrossValidation]:
        """Each output's leave-one-out check."""
        return {name: output.cross_validation for name, output in self.emulator.outputs.items()}
