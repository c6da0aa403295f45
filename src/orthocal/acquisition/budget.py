"""`Budget`: the number of simulator runs that a calibration may execute, and their settings."""

from dataclasses import dataclass
from numbers import Integral, Real
from os import PathLike
from typing import Any, Literal

from orthocal.emulation.emulators.multi_output import MAX_RUN_COUNT, MIN_RUN_COUNT
from orthocal.emulation.runs.specification import Runs
from orthocal.errors import InputError
from orthocal.execution.base import validate_version

DEFAULT_BATCH_SIZE = 8
RUNS_PER_DIMENSION = 10


@dataclass(frozen=True)
class Budget:
    """Lets orthocal choose the simulator's runs and calibrate an emulator of them.

    Attributes:
        runs: The maximum number of runs. Runs that the journal already holds count; those in `start` do not.
        batch: How many are chosen, and can run, at once. The default is 8, or more for a budget over 200.
            It never depends on the workers, so that changing them does not change the answer.
        journal: The file that records each run as it finishes, or `False` for none. The default is
            `orthocal-runs.jsonl` in the working directory.
        start: Earlier runs to build on.
        workers: How many local processes run the simulator. The default is one for each core.
        timeout: Seconds after which a Python function's run counts as failed.
        version: A label that you change whenever the simulator's results change. Without it, resuming
            repeats one journalled run to verify the others.
    """

    runs: int
    batch: int | None = None
    journal: str | PathLike[str] | Literal[False] | None = None
    start: Runs | None = None
    workers: int | None = None
    timeout: float | None = None
    version: str | None = None

    def __post_init__(self) -> None:
        if self.start is not None and not isinstance(self.start, Runs):
            raise InputError(f"A budget's `start` must be oc.Runs, not {type(self.start).__name__}.")
        validate_count(
            self.runs, "A budget's `runs`", MIN_RUN_COUNT if self.start is None else 1, MAX_RUN_COUNT
        )
        for name in ("batch", "workers"):
            if getattr(self, name) is not None:
                validate_count(getattr(self, name), f"A budget's `{name}`", 1, MAX_RUN_COUNT)
        if self.timeout is not None and not (isinstance(self.timeout, Real) and self.timeout > 0):
            raise InputError(
                f"A budget's `timeout` must be a positive number of seconds, not {self.timeout!r}."
            )
        if not (self.journal is None or self.journal is False or isinstance(self.journal, str | PathLike)):
            raise InputError(f"A budget's `journal` must be a file's path or False, not {self.journal!r}.")
        validate_version(self.version)

    @property
    def batch_size(self) -> int:
        return self.batch or DEFAULT_BATCH_SIZE * -(-self.runs // 200)

    def get_initial_batch_size(self, dimension: int) -> int:
        """Return ten runs per `dimension`, in whole batches, limited to half the budget where possible."""
        batch = self.batch_size
        target_size = min(
            batch * -(-RUNS_PER_DIMENSION * dimension // batch), max(self.runs // 2 // batch, 1) * batch
        )
        return min(self.runs, max(target_size, 2 * dimension + MIN_RUN_COUNT))


def validate_count(value: Any, label: str, minimum: int, maximum: int) -> None:
    """Raise `InputError`, naming `label`, unless `value` is an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(f"{label} must be a whole number from {minimum} to {maximum:,}, not {value!r}.")
