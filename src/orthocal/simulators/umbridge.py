"""A model behind a UM-Bridge server (protocol 1.0) as a simulator.

The `umbridge` package's client has no timeout and cannot be interrupted, so this speaks the protocol itself.
"""

import contextlib
import http.client
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from orthocal.errors import InputError, SimulatorError, suggest_name
from orthocal.execution.base import (
    ExternalSimulator,
    Outcome,
    OutputParseError,
    Request,
    build_outcome,
    convert_to_floats,
    split_outputs,
    validate_timeout,
)
from orthocal.execution.journal.file import compute_digest
from orthocal.execution.operating_system import POLL_SECONDS
from orthocal.execution.processes import CancellationToken, remove_control_characters
from orthocal.simulators.http_client import HttpRequest
from orthocal.simulators.server_queue import ServerQueue

MIN_METADATA_TIMEOUT_SECONDS = 3600.0


class UMBridge(ExternalSimulator):
    """A UM-Bridge model. Its input vectors, concatenated, take the parameters and then any input columns.

    Args:
        url: The server, such as `http://localhost:4242`.
        name: The model's name, if the server has several.
        config: Passed on to the model.
        timeout: Seconds after which a run is abandoned and counts as failed.
        per_input: Send one request for each (x, θ).
        version: Any text that you change whenever the model changes. Without it, a journalled run is
            repeated on resuming, to see whether the model is still the same.
    """

    # Servers work on one request at a time unless set up otherwise, and time in their queue would count.
    default_workers = 1

    def __init__(
        self,
        url: str,
        name: str | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        timeout: float | None = 3600,
        per_input: bool = False,
        version: str | None = None,
    ) -> None:
        try:
            address = urlsplit(url)
            if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
                raise ValueError
        except ValueError, TypeError, AttributeError:
            raise InputError("url must look like 'http://localhost:4242'.") from None
        if address.username is not None:
            raise InputError("url must not hold a user name or password: UM-Bridge has no log-in.")
        try:
            self.config = json.loads(json.dumps(dict(config or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"config must be a mapping that can be written as JSON: {error}.") from None
        self.url, self.name, self.version = url.rstrip("/"), name, version
        self.timeout, self.per_input = validate_timeout(timeout), bool(per_input)
        self._queue = ServerQueue(self.url)
        self._input_sizes: list[int] = []
        self._output_sizes: list[int] = []

    def __repr__(self) -> str:
        return f"UMBridge({self.url!r}, {self.name!r})"

    def describe_simulator(self) -> str:
        return f"the UM-Bridge model {f'{self.name!r} ' if self.name else ''}at {self.url}"

    def fingerprint(self) -> str:
        self._load_model_info()
        # A named version is the same model wherever it is served, as when a cluster gives it a new host.
        identity = [self.url] if self.version is None else ["version", str(self.version)]
        return compute_digest(
            [identity, self.name, self.config, self.per_input, self._input_sizes, self._output_sizes]
        )

    def _load_model_info(self) -> None:
        try:
            info = self._fetch_metadata("Info", None)
            if info["protocolVersion"] != 1.0:
                raise InputError(
                    f"{self.url} speaks UM-Bridge {info['protocolVersion']}; only 1.0 is supported."
                )
            if self.name is None and len(info["models"]) == 1:
                self.name = info["models"][0]
            if self.name not in info["models"]:
                advice = suggest_name(self.name or "", info["models"])
                raise InputError(
                    f"{self.url} needs the name of one of its models; got {self.name!r}. {advice}"
                )
            if not self._fetch_metadata("ModelInfo", {"name": self.name})["support"].get("Evaluate"):
                raise InputError(f"The model {self.name!r} at {self.url} does not support Evaluate.")
            model = {"name": self.name, "config": self.config}
            self._input_sizes = list(map(int, self._fetch_metadata("InputSizes", model)["inputSizes"]))
            self._output_sizes = list(map(int, self._fetch_metadata("OutputSizes", model)["outputSizes"]))
        except (OutputParseError, TimeoutError, KeyError, TypeError) as error:
            raise SimulatorError(f"{self.url} does not answer as a UM-Bridge server does: {error}.") from None

    def takes_inputs(self, parameters: Sequence[str], inputs: Sequence[str]) -> bool:
        """Input sizes are fixed, so only a model that takes one row at a time can be asked at any rows."""
        return self.per_input

    def validate_request(self, request: Request) -> None:
        self._build_input_vectors(request)
        if sum(self._output_sizes) != len(request.outputs) * request.row_count:
            raise InputError(
                f"The UM-Bridge model returns {sum(self._output_sizes)} values, but {len(request.outputs)} "
                f"output(s) at {request.row_count} row(s) need {len(request.outputs) * request.row_count}. If it takes "
                "one row of inputs at a time, pass per_input=True."
            )

    def _build_input_vectors(self, request: Request) -> list[list[float]]:
        values = [float(value) for value in request.theta.values()]
        if self.per_input or sum(self._input_sizes) != len(values):
            for name, column in request.inputs.items():
                if column.dtype.kind == "U":
                    raise InputError(f"UM-Bridge carries only numbers, and the input {name!r} is text.")
                values += column.astype(float).tolist()
        if sum(self._input_sizes) != len(values):
            raise InputError(
                f"The UM-Bridge model takes {sum(self._input_sizes)} numbers, but there are "
                f"{len(request.theta)} parameter(s) and {len(request.inputs)} input(s) at {request.row_count} "
                "row(s). List its parameters in order, fixed ones too; if it takes one row of inputs at "
                "a time, pass per_input=True."
            )
        remaining = iter(values)
        return [list(islice(remaining, size)) for size in self._input_sizes]

    def evaluate(self, request: Request, cancellation_token: CancellationToken) -> Outcome:
        body = {"name": self.name, "input": self._build_input_vectors(request), "config": self.config}
        try:
            http_request = HttpRequest(f"{self.url}/Evaluate", json.dumps(body))
            self._queue.wait_for_response(http_request, self.timeout, cancellation_token)
            vectors = _parse_response(*http_request.get_response())["output"]
            values = np.concatenate([convert_to_floats(vector, "output") for vector in vectors])
            return build_outcome(request, split_outputs(values, request), None)
        except TimeoutError:
            return build_outcome(
                request, None, f"timed out after {self.timeout:g} s", timed_out_after=self.timeout
            )
        except SimulatorError:
            raise  # It is a ValueError, but an unreachable or blocked server is not a failure at this θ.
        except (OutputParseError, KeyError, TypeError, ValueError) as error:
            return build_outcome(
                request, None, remove_control_characters(f"got no usable reply from the server: {error}")
            )

    def _fetch_metadata(self, endpoint: str, body: object) -> Any:
        timeout = self.timeout or math.inf
        if endpoint != "Info":
            # The cluster load balancer submits a job to answer these, however short a run is.
            timeout = max(timeout, MIN_METADATA_TIMEOUT_SECONDS)
        http_request = HttpRequest(f"{self.url}/{endpoint}", None if body is None else json.dumps(body))
        try:
            while not http_request.finished.wait(POLL_SECONDS):
                if time.perf_counter() - http_request.start_time > timeout:
                    raise TimeoutError(f"/{endpoint} timed out after {timeout:g} s")
        finally:
            http_request.abort()
        return _parse_response(*http_request.get_response())


def _parse_response(status: int, text: str) -> Any:
    if status == http.client.OK:
        # The Python server prints its lists with repr, which spells NaN and infinity in its own way.
        json_text = re.sub(
            r"(?<=[\[ ,-])(nan|inf)(?=[,\]])", lambda match: "NaN" if match[0] == "nan" else "Infinity", text
        )
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(reply := json.loads(json_text), dict) and "error" not in reply:
                return reply
    raise OutputParseError(f"HTTP {status}, {' '.join(text[:500].split())}")
