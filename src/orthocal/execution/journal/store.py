"""The runs of the current simulator: which journalled group they come from, and where new ones go."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace

from orthocal.execution.base import Outcome, Request
from orthocal.execution.journal.file import Entry, Journal, RunGroup
from orthocal.execution.journal.status import JournalStatus
from orthocal.execution.journal.verification import RequestSchema, Verifier


class RunStore:
    """Until `verify_runs` is called, `entries` holds the most likely group's runs, which may be stale.

    Runs added before then go to a provisional group, since their simulator is not yet identified.
    """

    def __init__(
        self,
        journal: Journal | None,
        version: str | None,
        study: str | None,
        schema: RequestSchema | None,
        execute: Callable[[Request], Outcome],
    ) -> None:
        self._journal, self._version, self._study = journal, version, study
        self._lock = threading.RLock()
        self.status: JournalStatus | None = None
        groups = journal.list_groups() if journal else []
        self._verifier = Verifier([g for g in groups if not g.is_provisional], schema, study, execute)
        labelled = [group for group in groups if group.version is not None] if version is not None else []
        # A label that differs from the journal's labels declares a change, so nothing is verified.
        usable = [] if labelled else [group for group in groups if self._verifier.list_probes(group)]
        self._candidates = [group for group in usable if not group.is_provisional]
        self._interrupted_groups = [group for group in usable if group.is_provisional]
        self._group = RunGroup(is_provisional=True)
        self.is_verified = not usable
        if self.is_verified:
            self._activate_group(next((group for group in labelled if group.version == version), None))
        else:
            self._load_entries(self._candidates[0] if self._candidates else self._group)

    def _load_entries(self, group: RunGroup) -> None:
        self.entries, self.initial_entries = dict(group.entries), dict(group.entries)

    def get_probe_request(self) -> Request | None:
        """Return the request that can verify `entries` alone, if there is one."""
        if self.is_verified or self._interrupted_groups:
            return None
        return self._verifier.build_request(self._verifier.list_probes(self._candidates[0])[0])

    def add_probe_outcome(self, outcome: Outcome) -> None:
        """Record the outcome of `get_probe_request`, and complete the verification if it agrees."""
        group = self._candidates[0]
        probe = self._verifier.list_probes(group)[0]
        self._verifier.add_repeat(probe, outcome)
        if self._verifier.is_reproduced(group, probe):
            self.verify_runs()

    def verify_runs(self) -> bool:
        """Identify the simulator's group, repeating runs as needed. Return whether `entries` were valid."""
        if self.is_verified:
            return True
        selected = self._verifier.select_group(self._candidates)
        recovered = [group for group in self._interrupted_groups if self._verifier.select_group([group])]
        with self._lock:
            is_unchanged = [selected] == self._candidates[:1]
            self._activate_group(selected, recovered, is_unchanged)
            self.is_verified = True
        return is_unchanged

    def _activate_group(
        self, selected: RunGroup | None, recovered: Iterable[RunGroup] = (), is_unchanged: bool = True
    ) -> None:
        provisional, self._group = self._group, selected or RunGroup()
        self._group.version = self._group.version if self._version is None else self._version
        if self._journal is None:
            self._load_entries(self._group)
            return
        self._declare_groups(self._journal, selected)
        for group in recovered:
            self._move_entries(self._journal, group, is_unchanged)
        self.status = self._build_status(self._journal, len(provisional.entries))
        self._move_entries(self._journal, provisional, is_unchanged)
        for group in self._interrupted_groups:
            if group.entries:
                group.is_provisional = False
                self._journal.declare_group(group, is_preferred=False)
        # Failures that were voided for the next calibration remain known to this one.
        session_entries = self.entries if is_unchanged and self._candidates else {}
        self._load_entries(self._group)
        self.entries |= session_entries

    def _declare_groups(self, journal: Journal, selected: RunGroup | None) -> None:
        if selected is not None:
            journal.declare_group(selected)
            return
        # A later resume can then tell the versions apart with one repeat.
        for entry in self._verifier.repeats.values():
            if entry.outcome.has_values:
                journal.add_entry(self._group, entry, kind="repeat")

    def _move_entries(self, journal: Journal, source: RunGroup, keeps_study: bool) -> None:
        """Runs chosen from stale results lose their study, so that they do not replace its initial design."""
        for entry in source.entries.values():
            journal.add_entry(self._group, entry if keeps_study else replace(entry, study=None))
        if source.entries:
            journal.void_entries(source, list(source.entries))

    def _build_status(self, journal: Journal, provisional_count: int) -> JournalStatus:
        accepted_count = len(self._group.entries)
        return JournalStatus(
            accepted_count=accepted_count,
            set_aside_count=journal.count_runs() - accepted_count - provisional_count,
            was_repeated=bool(self._verifier.repeats),
            is_random=self._verifier.is_random,
            version=self._version,
        )

    def find_repeat(self, key: str) -> Outcome | None:
        """Return the outcome of `key` if this calibration has already run it for verification."""
        entry = self._verifier.repeats.get(key)
        return entry.outcome if entry and entry.outcome.has_values else None

    def add_run(self, key: str, request: Request, outcome: Outcome) -> None:
        with self._lock:
            self.entries[key] = entry = Entry(key, request, outcome, self._study)
            if self._journal:
                self._journal.add_entry(self._group, entry)

    def void_runs(self, keys: Iterable[str]) -> None:
        """Have later calibrations make these runs again."""
        with self._lock:
            if self._journal:
                self._journal.void_entries(self._group, list(keys))

    def close(self) -> None:
        with self._lock:
            if self._journal:
                self._journal.close()
                self._journal = None
