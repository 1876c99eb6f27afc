"""One request, with a time limit and bounded retries."""

from __future__ import annotations

import gzip
import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from typing import IO, Any, Iterator, Mapping, NamedTuple

_PASSING = (429, 502, 503, 504)


class TopHubError(Exception):
    """The base of all that the client raises."""


class Unreachable(TopHubError):
    """No answer came."""


class ServerError(TopHubError):
    """The server answered with an error; `problem` is its RFC 9457 document."""

    def __init__(self, status: int, problem: dict[str, Any]) -> None:
        super().__init__(problem.get("detail") or f"HTTP status {status}")
        self.status = status
        self.problem = problem
        self.findings: list[dict[str, Any]] = problem.get("findings", [])


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """Names are in lower case."""
    body: IO[bytes]


class Transport:
    def __init__(self, url: str, token: str | None, timeout: float, retries: int) -> None:
        if urllib.parse.urlsplit(url).scheme not in ("http", "https"):
            raise TopHubError(f"{url!r} is no server address; it starts with http:// or https://")
        self.url, self.token, self.timeout, self.retries = url.rstrip("/"), token, timeout, retries

    def json(self, method: str, path: str, document: Any = None, **options: Any) -> Any:
        if document is not None:
            options["body"] = json.dumps(document).encode()
            options["headers"] = {"Content-Type": "application/json"}
        with self.open(method, path, **options) as reply:
            content = reply.body.read()
        try:
            return json.loads(content) if content else None
        except ValueError:
            raise TopHubError(f"{self.url} does not answer like a TopHub server") from None

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Iterator[Reply]:
        """A 304 is a reply like any other. A file as `body` must be seekable."""
        given = {name: v for name, v in (query or {}).items() if v is not None and v is not False}
        url = self.url + path + ("?" + urllib.parse.urlencode(given) if given else "")
        request = urllib.request.Request(url, body, dict(headers or {}), method=method)
        request.add_header("Accept-Encoding", "gzip")
        if self.token:
            request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        if body is not None and not isinstance(body, bytes):
            request.add_header("Content-Length", str(body.seek(0, 2)))
            request.add_header("Content-Type", "application/octet-stream")
        with self._send(request, body, timeout or self.timeout) as response:
            try:
                yield Reply(
                    response.getcode(),
                    {name.lower(): value for name, value in response.headers.items()},
                    _content(response),
                )
            except (http.client.HTTPException, ConnectionError, EOFError, TimeoutError) as error:
                raise Unreachable(f"the answer from {self.url} broke off: {error}") from None

    def _send(self, request: urllib.request.Request, body: Any, timeout: float) -> Any:
        attempt = 0
        while True:
            if hasattr(body, "seek"):
                body.seek(0)
            failure: TopHubError
            try:
                return urllib.request.urlopen(request, timeout=timeout)
            except urllib.error.HTTPError as error:
                if error.code == 304:
                    return error
                failure = ServerError(error.code, _problem(error))
                if error.code not in _PASSING:
                    raise failure from None
            except (OSError, ValueError, http.client.HTTPException) as error:
                cause = getattr(error, "reason", error)
                failure = Unreachable(f"cannot reach the server at {self.url}: {cause}")
            if attempt == self.retries:
                raise failure
            time.sleep(0.2 * 2**attempt)
            attempt += 1


def _content(response: Any) -> Any:
    is_zipped = response.headers.get("Content-Encoding") == "gzip"
    return gzip.GzipFile(fileobj=response) if is_zipped else response


def _problem(error: urllib.error.HTTPError) -> dict[str, Any]:
    try:
        with error:
            document = json.load(_content(error))
    except (OSError, ValueError, EOFError, http.client.HTTPException):
        return {}
    return document if isinstance(document, dict) else {}
