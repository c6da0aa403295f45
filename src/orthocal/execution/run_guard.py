"""Checks for wrong results that arise during a calibration, which verification on resuming cannot detect."""

from dataclasses import replace

from orthocal.errors import SimulatorError
from orthocal.execution.base import ExternalSimulator, Outcome, Simulator
from orthocal.execution.file_tracking import FileDigestCache, ScratchFileUsage


class SharedFileError(SimulatorError):
    """Concurrent runs passed data through one file, so the results of `run_keys` are invalid."""

    run_keys: tuple[str, ...] = ()


class RunGuard:
    """Validates the outcomes of one calibration. The caller serialises calls."""

    def __init__(self, simulator: Simulator, *, watches_opened_files: bool) -> None:
        self._simulator = simulator
        self._watches_opened_files = watches_opened_files
        self._digests = FileDigestCache()
        self._first_digests: dict[str, list[str]] = {}
        self._scratch_by_key: dict[str, ScratchFileUsage] = {}

    def validate_outcome(self, key: str, outcome: Outcome) -> Outcome:
        """Return the outcome to journal, or raise SimulatorError if it may be wrong."""
        edited_path = self._simulator.find_edited_file()
        # A function's files are observed, not named by the user, so they do not identify its runs.
        if not isinstance(self._simulator, ExternalSimulator):
            edited_path = edited_path or self._find_edited_file(outcome)
            outcome = replace(outcome, files=())
        if edited_path:
            raise SimulatorError(
                f"{edited_path} changed during the calibration, and runs of two versions cannot be mixed. "
                "Give the command again; restoring the file brings back the runs made so far."
            )
        if outcome.scratch.files:
            self._check_scratch_files(key, outcome.scratch)
        return outcome

    def _find_edited_file(self, outcome: Outcome) -> str | None:
        for path in outcome.files if self._watches_opened_files else ():
            if (digest := self._digests(path)) is None:  # It is temporary, or only on a remote worker.
                continue
            # Coarse timestamps can make a run's own output look like an input, so only a file that is
            # identical in two runs counts as one.
            first_digests = self._first_digests.setdefault(path, [])
            if len(first_digests) < 2:
                first_digests.append(digest)
            elif first_digests[0] == first_digests[1] != digest:
                return path
        return None

    def _check_scratch_files(self, key: str, scratch: ScratchFileUsage) -> None:
        shared_files = {
            other: scratch.find_shared_files(files) for other, files in self._scratch_by_key.items()
        }
        if invalid_keys := tuple(other for other, paths in shared_files.items() if paths):
            error = SharedFileError(
                f"Runs at the same time all use the file {min(shared_files[invalid_keys[0]])}, and so mix up "
                "their results. Have the model work in a tempfile.TemporaryDirectory(), or pass "
                "oc.Budget(runs, workers=1)."
            )
            error.run_keys = invalid_keys
            raise error
        self._scratch_by_key[key] = scratch
