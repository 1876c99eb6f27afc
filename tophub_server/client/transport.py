"""One request, with a time limit and bounded retries."""

from __future__ import annotations

import http.client
import json
import random
import re
import socket
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from typing import IO, Any, Callable, Iterator, Mapping, NamedTuple, TypeVar

from tophub_server import __version__
from tophub_server.client.connections import body_of, opener_for
from tophub_server.client.errors import PASSING_STATUSES, ServerError, TopHubError, Unreachable

FIRST_PAUSE = 0.2
LONGEST_PAUSE = 5.0
_MAX_PROBLEM_BYTES = 16 << 20
_VISIBLE_ASCII = re.compile(r"[!-~]+")

_T = TypeVar("_T")


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """The headers' names are in lower case."""
    body: IO[bytes]


class _Retry(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, error: TopHubError, pause: float = 0.0) -> None:
        self.error, self.pause = error, pause


class Transport:
    def __init__(self, url: str, token: str | None, timeout: float, retries: int) -> None:
        if timeout <= 0 or retries < 0:
            raise ValueError("timeout must be positive, and retries zero or more")
        self.url, self.timeout, self.retries = url.strip().rstrip("/"), timeout, retries
        self._opener = opener_for(_host(self.url))
        self._headers = {"Accept-Encoding": "gzip", "User-Agent": f"tophub-client/{__version__}"}
        if token and token.strip():
            if not (token.strip().isascii() and token.strip().isprintable()):
                raise TopHubError("the token holds a line break or a character outside ASCII")
            self._headers["Authorization"] = f"Bearer {token.strip()}"

    def json(self, method: str, path: str, document: Any = None, **options: Any) -> Any:
        if document is not None:
            options["body"] = json.dumps(document).encode()
        _, content = self.fetch(method, path, **options)
        try:
            return json.loads(content) if content else None
        except ValueError:
            raise self.stranger() from None

    def stranger(self) -> Unreachable:
        return Unreachable(f"{self.url} does not answer like a TopHub server")

    def fetch(self, method: str, path: str, **options: Any) -> tuple[Reply, bytes]:
        """Return the reply and its whole body. The options are those of `open`."""

        def attempt() -> tuple[Reply, bytes]:
            with self._send(method, path, **options) as response:
                reply = self._reply(response)
                try:
                    return reply, reply.body.read()
                except Unreachable as error:
                    raise _failure(error, error.__context__) from None

        return self._retrying(attempt)

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[Reply]:
        """Yield the reply, to be read in pieces. A 304 is a reply like any other.

        The options are `query`, `headers`, `timeout` and `body`: JSON as bytes, or a seekable file.
        """
        with self._retrying(lambda: self._send(method, path, **options)) as response:
            yield self._reply(response)

    def _retrying(self, attempt: Callable[[], _T]) -> _T:
        failures = 0
        while True:
            try:
                return attempt()
            except _Retry as retry:
                if failures == self.retries or retry.pause > LONGEST_PAUSE:
                    raise retry.error from None
                # At random, so that the builds of a farm do not all come back at once.
                backoff = min(FIRST_PAUSE * 2**failures, LONGEST_PAUSE) * random.uniform(0.5, 1)
                time.sleep(max(retry.pause, backoff))
                failures += 1

    def _send(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> http.client.HTTPResponse:
        given = {name: v for name, v in (query or {}).items() if v is not None and v is not False}
        parameters = "?" + urllib.parse.urlencode(given, True, errors="replace") if given else ""
        headers = {**self._headers, **_describe(body), **(headers or {})}
        request = urllib.request.Request(self.url + path + parameters, body, headers, method=method)
        try:
            response: http.client.HTTPResponse = self._opener.open(
                request, timeout=timeout or self.timeout
            )
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            failure = Unreachable(f"cannot reach the server at {self.url}: {cause}")
            raise _failure(failure, cause) from None
        if response.status < 300 or response.status == 304:
            return response
        with response:
            refusal = ServerError(response.status, self._problem(response))
        if response.status in PASSING_STATUSES:
            pause = response.headers.get("Retry-After", "")
            raise _Retry(refusal, float(pause) if pause.isdecimal() else 0.0)
        raise refusal

    def _reply(self, response: http.client.HTTPResponse) -> Reply:
        headers = {name.lower(): value for name, value in response.headers.items()}
        return Reply(response.status, headers, body_of(response, self.url))

    def _problem(self, response: http.client.HTTPResponse) -> dict[str, Any]:
        if response.status < 400:
            place = response.headers.get("Location", "another address")
            return {"detail": f"{self.url} redirects to {place}; use the server's own address"}
        try:
            document = json.loads(body_of(response, self.url).read(_MAX_PROBLEM_BYTES))
        except (Unreachable, ValueError):
            document = None
        if isinstance(document, dict) and "detail" in document:
            return document
        return {"detail": f"{self.url} answered {response.status} {response.reason}"}


def _host(url: str) -> str:
    try:
        parts = urllib.parse.urlsplit(url)
        has_host = parts.hostname is not None and parts.port != 0
    except ValueError as error:
        raise TopHubError(f"the server's address cannot be read: {error}") from None
    if parts.username is not None:
        raise TopHubError("the server's address cannot hold a user or password; use a token")
    is_plain = _VISIBLE_ASCII.fullmatch(url) and not (parts.query or parts.fragment)
    if not (parts.scheme in ("http", "https") and has_host and is_plain):
        raise TopHubError(f"{url!r} is no server address; write it like http://127.0.0.1:8000")
    return str(parts.hostname)


def _describe(body: bytes | IO[bytes] | None) -> dict[str, str]:
    """Return the headers for a body. Rewind a file, since this may be a second attempt."""
    if body is None:
        return {}
    if isinstance(body, bytes):
        return {"Content-Type": "application/json"}
    size = body.seek(0, 2)
    body.seek(0)
    return {"Content-Type": "application/octet-stream", "Content-Length": str(size)}


def _failure(error: Unreachable, cause: object) -> Exception:
    """Mark an error for a retry, unless its cause is a timeout or a bad certificate."""
    is_final = isinstance(cause, (socket.timeout, ssl.SSLCertVerificationError))
    return error if is_final else _Retry(error)
