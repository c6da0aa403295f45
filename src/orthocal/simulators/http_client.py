"""One HTTP request that runs in a background thread and can be aborted."""

import contextlib
import http.client
import socket
import threading
import time
from urllib.parse import urljoin, urlsplit

from orthocal.errors import SimulatorError
from orthocal.execution.base import OutputParseError
from orthocal.execution.output_limits import MAX_RESULT_BYTES

CONNECT_TIMEOUT_SECONDS = 30.0
MAX_REDIRECTS = 10
# The method and body are kept for 301 and 302 too, since a UM-Bridge endpoint accepts only one method.
REDIRECT_STATUSES = (301, 302, 307, 308)


class HttpRequest:
    """A POST of the JSON text `body`, or a GET if it is None. `finished` is set when it ends in any way."""

    def __init__(self, url: str, body: str | None) -> None:
        self.finished = threading.Event()
        self.start_time = time.perf_counter()
        self._body = body
        self._socket: socket.socket | None = None
        self._aborted = False
        self._result: tuple[int, str] | Exception
        threading.Thread(target=self._store_result, args=(url,), name="orthocal-http", daemon=True).start()

    def get_response(self) -> tuple[int, str]:
        """The status and text of a finished request.

        Raises SimulatorError if no connection could be made, and OutputParseError for any later failure.
        """
        if isinstance(self._result, Exception):
            raise self._result
        return self._result

    def abort(self) -> None:
        self._aborted = True
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _store_result(self, url: str) -> None:
        try:
            self._result = self._follow_redirects(url)
        except SimulatorError as error:
            self._result = error
        except Exception as error:
            self._result = OutputParseError(str(error))
        self.finished.set()

    def _follow_redirects(self, url: str) -> tuple[int, str]:
        for _ in range(MAX_REDIRECTS + 1):
            status, location, text = self._send_request(url)
            if status not in REDIRECT_STATUSES or not location:
                return status, text
            source, url = urlsplit(url), urljoin(url, location)
            if urlsplit(url).scheme not in ("https", source.scheme) or not urlsplit(url).hostname:
                raise OutputParseError(
                    f"HTTP {status} redirects from {source.scheme} to {url}, which is not followed"
                )
        raise OutputParseError(f"it redirects more than {MAX_REDIRECTS} times")

    def _send_request(self, url: str) -> tuple[int, str | None, str]:
        parts = urlsplit(url)
        connection_type = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        connection = connection_type(str(parts.hostname), parts.port, timeout=CONNECT_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            try:
                connection.connect()
            except OSError as error:
                raise SimulatorError(
                    f"The server at {parts.scheme}://{parts.netloc} cannot be reached ({error}). Start it "
                    "and give the same command again to resume from the journal."
                ) from None
            # A socket's timeout restarts with every byte, so the caller measures the total time instead.
            connection.sock.settimeout(None)
            self._socket = connection.sock
            if self._aborted:
                raise ConnectionAbortedError("the request was aborted")
            method = "GET" if self._body is None else "POST"
            target = parts._replace(scheme="", netloc="", fragment="").geturl()
            connection.request(method, target, self._body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                text = response.read(MAX_RESULT_BYTES).decode(errors="replace")
                return response.status, response.getheader("Location"), text
