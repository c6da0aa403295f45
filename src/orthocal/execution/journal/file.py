"""The journal file: an append-only log of finished runs, with one JSON record per line."""

import contextlib
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from orthocal.errors import InputError, SimulatorError
from orthocal.execution.base import Inputs, Outcome, Request
from orthocal.execution.file_tracking import FileDigestCache

FORMAT = "orthocal-journal"
VERSION = 2
HEADERS = {
    version: json.dumps({"format": FORMAT, "version": version}).encode() + b"\n" for version in (1, VERSION)
}
# Disk space that is reserved and released when the disk is full, so that finished runs can still be written.
RESERVE_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    key: str
    request: Request
    outcome: Outcome
    study: str | None
    line: int = 0


@dataclass(eq=False)
class RunGroup:
    """The runs of one version of one simulator."""

    identifier: str = field(default_factory=lambda: uuid.uuid4().hex)
    version: str | None = None
    is_provisional: bool = False  # its runs finished before the simulator was verified
    is_legacy: bool = False  # written in format 1, which has no comparable fingerprint
    entries: dict[str, Entry] = field(default_factory=dict)
    repeats: dict[str, Entry] = field(default_factory=dict)  # of other groups' runs, for verification only
    inputs: dict[str, Inputs] = field(default_factory=dict)
    last_used_line: int = 0

    def find_entry(self, key: str) -> Entry | None:
        return self.repeats.get(key) or self.entries.get(key)


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def compute_inputs_key(inputs: Inputs) -> str:
    return compute_digest([(name, column.tolist()) for name, column in inputs.items()])


def compute_run_key(request: Request) -> str:
    return combine_keys(compute_inputs_key(request.inputs), request.theta)


def combine_keys(inputs: str, theta: Mapping[str, float]) -> str:
    """Return a run's key from the key of its `inputs`, which is slow to compute for many rows."""
    # The order of the parameters counts: Dakota drivers and UM-Bridge models go by position.
    # Equal integers and floats share a key, as in format 1, where every value is a float.
    values = [(name, float(value) if float(value) == value else value) for name, value in theta.items()]
    return compute_digest([inputs, values])


class Journal:
    """The run groups that may belong to a simulator with this `fingerprint`. The caller serialises writes."""

    def __init__(self, path: str | os.PathLike[str], fingerprint: str, output_names: Sequence[str]) -> None:
        self.path = Path(path).absolute()
        self._fingerprint = fingerprint
        self._output_names = tuple(output_names)
        self._digests = FileDigestCache()
        self._groups: dict[str, RunGroup] = {}
        self._declarations: dict[str, dict[str, Any]] = {}
        self._run_keys: dict[str, set[str]] = {}  # of every group in the file
        self._line_count = 0
        with contextlib.ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._file = stack.enter_context(open(self.path, "a+b", buffering=0))
                self._check_header()
                self._load_records()
            except OSError as error:
                raise InputError(
                    f"The journal {self.path} cannot be written: {error.strerror}. Free some space, or name "
                    "another file with oc.Budget(runs, journal=...)."
                ) from error
            self._reserve = stack.enter_context(contextlib.ExitStack())
            with contextlib.suppress(OSError):
                reserve_file = self._reserve.enter_context(
                    tempfile.TemporaryFile(dir=self.path.parent, buffering=0)
                )
                reserve_file.write(os.urandom(RESERVE_BYTES))
            self.close = stack.pop_all().close

    def _check_header(self) -> None:
        self._file.seek(0)
        start = self._file.read(200) or b""
        if HEADERS[VERSION].startswith(start):
            self._write_bytes(HEADERS[VERSION][len(start) :])
            return
        header = _parse_record(start.partition(b"\n")[0])
        if header.get("format") != FORMAT:
            raise InputError(f"{self.path} is not a journal of runs. It is untouched; name another file.")
        if header.get("version") not in tuple(HEADERS):
            raise InputError(
                f"The journal {self.path} has format version {header.get('version')}, but orthocal reads "
                f"up to version {VERSION}. Upgrade orthocal, or name another file."
            )
        if start.startswith(HEADERS[1]):
            # Format 2 only adds record kinds, so the upgrade changes one byte of the header.
            with open(self.path, "r+b") as file:
                file.write(HEADERS[VERSION])

    def _load_records(self) -> None:
        with open(self.path, "rb") as lines:
            for line in lines:
                self._line_count += 1
                # A damaged record costs that one run, which is made again.
                with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
                    self._load_record(_parse_record(line))

    def _load_record(self, record: dict[str, Any]) -> None:
        identifier, kind = record["simulator"], record["kind"]
        self._update_index(identifier, record)
        if self._declarations.get(identifier, {}).get("fingerprint", self._fingerprint) != self._fingerprint:
            self._groups.pop(identifier, None)
            return
        group = self._groups.setdefault(identifier, RunGroup(identifier, is_legacy=True))
        if kind == "group":
            group.version, group.is_provisional = record["version"], record["provisional"]
            group.is_legacy = False
            group.last_used_line = self._line_count if record["preferred"] else 0
        elif kind == "inputs":
            columns = {name: np.array(column) for name, column in record["columns"].items()}
            group.inputs[compute_inputs_key(columns)] = columns
        elif kind == "void":
            for key in record["keys"]:
                group.entries.pop(key, None)
        elif self._is_applicable(record):
            entries = {"run": group.entries, "repeat": group.repeats}[kind]
            entries[record["key"]] = _decode_entry(record, group.inputs, self._line_count)
            group.last_used_line = self._line_count

    def _update_index(self, identifier: str, record: dict[str, Any]) -> None:
        run_keys = self._run_keys.setdefault(identifier, set())
        if record["kind"] == "group":
            self._declarations[identifier] = record
        elif record["kind"] == "run":
            run_keys.add(record["key"])
        elif record["kind"] == "void":
            run_keys.difference_update(record["keys"])

    def _is_applicable(self, record: dict[str, Any]) -> bool:
        return tuple(record["outputs"]) == self._output_names and all(
            self._digests(name) == digest for name, digest in record["files"].items()
        )

    def list_groups(self) -> list[RunGroup]:
        """Return the loaded groups, most recently used first, with legacy groups last."""
        return sorted(self._groups.values(), key=lambda group: (group.is_legacy, -group.last_used_line))

    def count_runs(self) -> int:
        return sum(map(len, self._run_keys.values()))

    def declare_group(self, group: RunGroup, is_preferred: bool = True) -> None:
        """Record the fingerprint and version of `group`, and whether the next resume should try it first."""
        group.is_legacy = False
        record = self._encode_declaration(group, is_preferred)
        is_current = self._declarations.get(group.identifier) == {"simulator": group.identifier, **record}
        if not (is_current and self.list_groups()[:1] == [group]):
            self._append_records(group, [record])

    def _encode_declaration(self, group: RunGroup, is_preferred: bool) -> dict[str, Any]:
        return {
            "kind": "group",
            "fingerprint": self._fingerprint,
            "version": group.version,
            "provisional": group.is_provisional,
            "preferred": is_preferred,
        }

    def add_entry(self, group: RunGroup, entry: Entry, kind: str = "run") -> None:
        records = [] if group.identifier in self._declarations else [self._encode_declaration(group, True)]
        if (inputs := compute_inputs_key(entry.request.inputs)) not in group.inputs:
            columns = {name: column.tolist() for name, column in entry.request.inputs.items()}
            records.append({"kind": "inputs", "id": inputs, "columns": columns})
        files = {name: self._digests(name) for name in entry.outcome.files}
        self._append_records(
            group, [*records, {"kind": kind, "inputs": inputs, **_encode_entry(entry), "files": files}]
        )
        group.inputs[inputs] = entry.request.inputs
        (group.entries if kind == "run" else group.repeats)[entry.key] = replace(entry, line=self._line_count)

    def void_entries(self, group: RunGroup, keys: list[str]) -> None:
        """Invalidate the runs `keys`, so that the next calibration repeats them."""
        self._append_records(group, [{"kind": "void", "keys": keys}])
        for key in keys:
            group.entries.pop(key, None)

    def _append_records(self, group: RunGroup, records: list[dict[str, Any]]) -> None:
        records = [{"simulator": group.identifier, **record} for record in records]
        text = "".join(json.dumps(record) + "\n" for record in records)
        try:
            self._write_lines(text.encode())
        except OSError as error:
            self._reserve.close()
            with contextlib.suppress(OSError):
                self._write_lines(text.encode())
            raise SimulatorError(
                f"The journal {self.path} cannot be written: {error.strerror}. The runs in it are safe: free "
                "some space and give the same command again to resume."
            ) from error
        self._line_count += len(records)
        for record in records:
            self._update_index(group.identifier, record)

    def _write_lines(self, lines: bytes) -> None:
        # A partial record from any process is terminated with a newline, so that it cannot corrupt the next.
        self._file.seek(-1, os.SEEK_END)
        self._write_bytes(lines if self._file.read(1) == b"\n" else b"\n" + lines)

    def _write_bytes(self, content: bytes) -> None:
        while content:
            content = content[self._file.write(content) :]
        os.fsync(self._file.fileno())


def _encode_entry(entry: Entry) -> dict[str, Any]:
    outcome = entry.outcome
    return {
        "key": entry.key,
        "study": entry.study,
        "theta": dict(entry.request.theta),
        "outputs": {
            name: np.where(np.isnan(values), None, values).tolist()
            for name, values in outcome.outputs.items()
        },
        "failure": outcome.failure,
        "seconds": round(outcome.seconds, 3),
        "timed_out_after": outcome.timed_out_after,
    }


def _decode_entry(record: dict[str, Any], inputs: Mapping[str, Inputs], line: int) -> Entry:
    request = Request(inputs[record["inputs"]], record["theta"], tuple(record["outputs"]))
    outputs = {
        name: np.array(values, float).reshape(request.row_count) for name, values in record["outputs"].items()
    }
    outcome = Outcome(
        outputs, record["failure"], record["seconds"], record["timed_out_after"], tuple(record["files"])
    )
    return Entry(record["key"], request, outcome, record["study"], line)


def _parse_record(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError, RecursionError:
        return {}
    return record if isinstance(record, dict) else {}
