"""The `Simulator` interface, and the request and outcome of one run."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from orthocal.errors import InputError
from orthocal.execution.file_tracking import ScratchFileUsage
from orthocal.execution.processes import CancellationToken
from orthocal.utilities.arrays import FloatArray

Inputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Request:
    """One simulator run: the parameter values, the input columns and the names of the outputs."""

    inputs: Inputs
    theta: Mapping[str, float]
    outputs: tuple[str, ...]

    @property
    def row_count(self) -> int:
        return count_rows(self.inputs)

    def get_values(self) -> dict[str, Any]:
        """Return the parameters and inputs by name, as built-in numbers and lists."""
        return {**self.theta, **{name: column.tolist() for name, column in self.inputs.items()}}

    def build_nan_outputs(self) -> dict[str, FloatArray]:
        return {name: np.full(self.row_count, np.nan) for name in self.outputs}


@dataclass(frozen=True)
class Outcome:
    """The result of one run. `outputs` has every requested output, with NaN for missing values."""

    outputs: dict[str, FloatArray]
    failure: str | None = None
    seconds: float = 0.0
    timed_out_after: float | None = None
    # Files that the run read, besides those in the simulator's fingerprint.
    files: Sequence[str] = ()
    scratch: ScratchFileUsage = field(default_factory=ScratchFileUsage)

    @property
    def has_values(self) -> bool:
        return any(np.isfinite(values).any() for values in self.outputs.values())


class OutputParseError(Exception):
    """The simulator's output does not contain the requested values. Only that run fails."""


class Simulator(ABC):
    """A model too slow to sample directly. It is pickled to reach an executor's workers."""

    per_input = False
    timeout: float | None = None
    default_workers: int | None = None
    # The user's label for the simulator's behaviour. While it is unchanged, the journal is not verified.
    version: str | None = None

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest of the simulator's definition. Verification detects changes to its dependencies."""

    @abstractmethod
    def evaluate(self, request: Request, cancellation_token: CancellationToken) -> Outcome:
        """Run `request` once. A simulator failure is returned as an outcome; infrastructure errors raise."""

    def copy_for_calibration(self, timeout: float | None) -> Self:
        """Return a copy that may keep state between runs, with the shorter of the two timeouts."""
        simulator = copy.copy(self)
        simulator.timeout = min(filter(None, (self.timeout, validate_timeout(timeout))), default=None)
        return simulator

    def validate_request(self, request: Request) -> None:  # noqa: B027
        """Raise InputError if no request of this shape can work."""

    def takes_inputs(self, parameters: Sequence[str], inputs: Sequence[str]) -> bool:
        """Return False if the simulator never receives the inputs, and so covers only the measured rows."""
        return True

    def find_edited_file(self) -> str | None:
        """Return the path of a file that has changed since the fingerprint was computed, or None."""
        return None

    def close(self) -> None:  # noqa: B027
        """Terminate any process kept between runs."""


class ExternalSimulator(Simulator):
    """A simulator outside Python, which can only be calibrated on a budget."""

    @abstractmethod
    def describe_simulator(self) -> str:
        """Return a short description for the fit's summary."""


def count_rows(inputs: Inputs) -> int:
    return len(next(iter(inputs.values()))) if inputs else 1


def validate_timeout(timeout: object) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise InputError(f"timeout must be a positive number of seconds, or None; got {timeout!r}.")
    return float(timeout)


def validate_version(version: object) -> str | None:
    if version is None:
        return None
    if isinstance(version, bool) or not isinstance(version, str | int) or version == "":
        raise InputError(f"version must be a non-empty string such as '1.2', or None; got {version!r}.")
    return str(version)


def select_outputs(columns: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """Return the requested outputs from `columns`. A single output need not match by name."""
    candidate_names = [name for name in columns if name not in request.inputs and name not in request.theta]
    if len(request.outputs) == 1 and request.outputs[0] not in columns and len(candidate_names) == 1:
        return {request.outputs[0]: columns[candidate_names[0]]}
    if missing := [name for name in request.outputs if name not in columns]:
        raise OutputParseError(f"it has no {missing[0]!r}, only {list(columns)[:20]}")
    return {name: columns[name] for name in request.outputs}


def convert_to_floats(values: Any, name: str) -> FloatArray:
    try:
        if np.iscomplexobj(values):
            raise TypeError
        return np.array(values, dtype=float).ravel()
    except TypeError, ValueError, OverflowError:
        raise OutputParseError(f"{name!r} is not a list of real numbers") from None


def split_outputs(values: FloatArray, request: Request) -> dict[str, FloatArray]:
    """Split `values`, of shape (output_count * row_count,) in output-major order, by output name."""
    if len(values) != len(request.outputs) * request.row_count:
        raise OutputParseError(f"it has {len(values)} values, not {len(request.outputs) * request.row_count}")
    return dict(zip(request.outputs, values.reshape(-1, request.row_count), strict=True))


def build_outcome(
    request: Request,
    outputs: Mapping[str, FloatArray] | None,
    cause: str | None,
    *,
    stderr: str = "",
    timed_out_after: float | None = None,
    files: Sequence[str] = (),
) -> Outcome:
    """Return the outcome of `request`, which is a failure exactly when a value is missing.

    Args:
        request: The request that was run.
        outputs: Arrays of shape (row_count,) by output name, or None if there are none.
        cause: Why the run failed, or None if it reported no error.
        stderr: Error output to append to the failure message.
        timed_out_after: The timeout in seconds, if the run exceeded it.
        files: Paths that the run read.
    """
    values = {
        name: np.where(np.isfinite(column), column, np.nan)
        for name, column in (outputs or request.build_nan_outputs()).items()
    }
    missing_count = sum(int(np.isnan(column).sum()) for column in values.values())
    if cause and not missing_count:
        # Complete output followed by an error, such as "did not converge", is unreliable as a whole.
        values = request.build_nan_outputs()
    if missing_count and not cause:
        cause = f"gave no finite number for {missing_count} of {len(values) * request.row_count} values"
    if cause and stderr:
        cause = f"{cause}; stderr:\n{stderr}"
    return Outcome(values, cause, timed_out_after=timed_out_after, files=tuple(files))
