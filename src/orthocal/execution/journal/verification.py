"""Finding the journalled runs that belong to the current simulator, by repeating one of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthocal.errors import SimulatorError
from orthocal.execution.base import Outcome, Request
from orthocal.execution.journal.comparison import are_outputs_equal, compute_tolerances, is_within_scatter
from orthocal.execution.journal.file import Entry, RunGroup
from orthocal.utilities.arrays import FloatArray

# An unreliable simulator may fail a repeat by chance, so this many different runs are tried.
MAX_PROBE_ATTEMPTS = 3
RANDOM_REPEAT_COUNT = 4


@dataclass(frozen=True)
class RequestSchema:
    """The names and fixed values in a calibration's requests. Other runs are neither used nor repeated."""

    input_names: tuple[str, ...]
    parameter_names: tuple[str, ...]
    fixed_values: Mapping[str, float]

    def accepts_request(self, request: Request) -> bool:
        return (
            tuple(request.inputs) == self.input_names
            and set(request.theta) == set(self.parameter_names)
            and all(request.theta[name] == value for name, value in self.fixed_values.items())
        )

    def convert_request(self, request: Request) -> Request:
        """Apply the current parameter order and types: a simulator may treat 200 and 200.0 differently."""
        theta = {**request.theta, **self.fixed_values}
        return replace(request, theta={name: theta[name] for name in self.parameter_names})


class Verifier:
    """Compares run groups with the current simulator. A probe is a journalled run chosen for repetition."""

    def __init__(
        self,
        groups: Sequence[RunGroup],
        schema: RequestSchema | None,
        study: str | None,
        execute: Callable[[Request], Outcome],
    ) -> None:
        self._groups, self._schema, self._study, self._execute = groups, schema, study, execute
        self.repeats: dict[str, Entry] = {}  # the first repeat of each probe, by run key
        self.is_random = False

    def list_probes(self, group: RunGroup) -> list[Entry]:
        """Return the runs of `group` that can verify it, best first."""

        def get_priority(entry: Entry) -> tuple[int, ...]:
            rivals = filter(None, (other.find_entry(entry.key) for other in self._groups))
            outputs = entry.outcome.outputs
            return (
                entry.key not in self.repeats,
                # One repeat then identifies the version among all those in the journal.
                -sum(not _are_identical(outputs, rival.outcome.outputs) for rival in rivals),
                entry.study != self._study,
                entry.outcome.failure is not None,
                not any(np.nan_to_num(values).any() for values in outputs.values()),
                # The earliest run also reveals an edit made while the later ones were running.
                entry.line,
            )

        entries = {**group.entries, **group.repeats}.values()
        usable = [entry for entry in entries if _is_comparable(entry.outcome) and self._is_in_schema(entry)]
        return sorted(usable, key=get_priority)

    def _is_in_schema(self, entry: Entry) -> bool:
        return self._schema is None or self._schema.accepts_request(entry.request)

    def build_request(self, probe: Entry) -> Request:
        return self._schema.convert_request(probe.request) if self._schema else probe.request

    def add_repeat(self, probe: Entry, outcome: Outcome) -> None:
        self.repeats[probe.key] = replace(probe, outcome=outcome, study=self._study)

    def select_group(self, candidates: Sequence[RunGroup]) -> RunGroup | None:
        """Return the first of `candidates` that the simulator reproduces, exactly or within its scatter."""
        mismatches = []
        for group in candidates:
            if probe := self._repeat_probe(group):
                if self.is_reproduced(group, probe):
                    return group
                mismatches.append((group, probe))
        return self._select_within_scatter(mismatches) if mismatches else None

    def is_reproduced(self, group: RunGroup, probe: Entry) -> bool:
        repeated = self.repeats[probe.key].outcome
        tolerances = _compute_group_tolerances(group, probe)
        return _is_comparable(repeated) and are_outputs_equal(
            probe.outcome.outputs, repeated.outputs, tolerances
        )

    def _repeat_probe(self, group: RunGroup) -> Entry | None:
        """Return a probe of `group` whose repeat gave values, or None if there is none."""
        probes = self.list_probes(group)[:MAX_PROBE_ATTEMPTS]
        for probe in probes:
            if probe.key not in self.repeats:
                self.add_repeat(probe, self._execute(self.build_request(probe)))
            if _is_comparable(self.repeats[probe.key].outcome):
                return probe
        # Another study's runs may be invalid requests for this simulator, but this study's are not.
        if probes and not group.is_legacy and probes[0].study == self._study:
            raise SimulatorError(
                f"The journal cannot be verified: {len(probes)} run(s) that succeeded before now fail. The "
                f"run at {dict(probes[0].request.theta)} {self.repeats[probes[0].key].outcome.failure}\n"
                "No run is lost. Correct the simulator and resume, or name another journal."
            )
        return None

    def _select_within_scatter(self, mismatches: list[tuple[RunGroup, Entry]]) -> RunGroup | None:
        """Distinguish a changed simulator from a random one, which does not reproduce its own repeat."""
        first_group, probe = mismatches[0]
        tolerances = _compute_group_tolerances(first_group, probe)
        samples = [self.repeats[probe.key].outcome.outputs]
        for _ in range(RANDOM_REPEAT_COUNT - 1):
            if _is_comparable(outcome := self._execute(self.build_request(probe))):
                if len(samples) == 1 and are_outputs_equal(samples[0], outcome.outputs, tolerances):
                    return None
                samples.append(outcome.outputs)
        self.is_random = len(samples) > 1
        consistent_groups = [
            group
            for group, entry in mismatches
            if self.is_random and entry.key == probe.key
            if is_within_scatter(entry.outcome.outputs, samples, tolerances)
        ]
        return max(consistent_groups, key=lambda group: len(group.entries), default=None)


def _is_comparable(outcome: Outcome) -> bool:
    return outcome.has_values and outcome.timed_out_after is None


def _are_identical(first: Mapping[str, FloatArray], second: Mapping[str, FloatArray]) -> bool:
    return all(np.array_equal(first[name], second[name], equal_nan=True) for name in first)


def _compute_group_tolerances(group: RunGroup, probe: Entry) -> dict[str, FloatArray]:
    other_runs = [
        entry.outcome.outputs
        for entry in group.entries.values()
        if entry.key != probe.key
        and entry.request.row_count == probe.request.row_count
        and entry.outcome.has_values
    ]
    return compute_tolerances(probe.outcome.outputs, other_runs)
