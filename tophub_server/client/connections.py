"""What urllib lacks: a limit of its own for connecting, early answers, and whole bodies."""

from __future__ import annotations

import gzip
import http.client
import io
import ssl
import urllib.request
import zlib
from functools import cached_property
from typing import IO, Any

from tophub_server.client.errors import Unreachable

CONNECT_TIMEOUT = 5.0
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class _Connection(http.client.HTTPConnection):
    def connect(self) -> None:
        """Connect within a short limit, even if the answer itself may take an hour."""
        patience = self.timeout
        self.timeout = min(patience or CONNECT_TIMEOUT, CONNECT_TIMEOUT)
        super().connect()
        self.sock.settimeout(patience)

    def request(self, *arguments: Any, **options: Any) -> None:
        """Send a request, and ignore a hang-up while its body is being sent.

        A server that refuses an upload answers early. If there is no answer, reading fails in turn.
        """
        self.connect()
        try:
            super().request(*arguments, **options)
        except (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
            return


class _SecureConnection(_Connection, http.client.HTTPSConnection):
    pass


class _Handler(urllib.request.AbstractHTTPHandler):
    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The context is made once, since loading certificates takes longer than a lookup."""
        return ssl.create_default_context()

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_Connection, request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_SecureConnection, request, context=self._tls)

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_


def opener_for(host: str) -> urllib.request.OpenerDirector:
    """Make an opener that returns every status. A redirect would turn a POST into a GET."""
    opener = urllib.request.OpenerDirector()
    opener.addheaders = []
    opener.add_handler(_Handler())
    opener.add_handler(urllib.request.UnknownHandler())
    if host not in _LOOPBACK:
        opener.add_handler(urllib.request.ProxyHandler())
    return opener


class _Body(io.RawIOBase):
    """A response body that raises if it is cut short, which http.client does not report."""

    def __init__(self, response: http.client.HTTPResponse, url: str) -> None:
        self._response, self._url = response, url
        self._content = gzip.GzipFile(fileobj=response) if _is_zipped(response) else response

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size = self._content.readinto(buffer)
        except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
            raise Unreachable(f"the answer from {self._url} broke off: {error}") from None
        if size == 0 and self._response.length:
            missing = self._response.length
            raise Unreachable(f"the answer from {self._url} broke off {missing:,} bytes short")
        if size == 0 and not _shows_its_end(self._response):
            raise Unreachable(f"the answer from {self._url} has no length, so it may be cut short")
        return size


def body_of(response: http.client.HTTPResponse, url: str) -> IO[bytes]:
    """Return the decoded body. If it is cut short, reading it raises `Unreachable`."""
    return io.BufferedReader(_Body(response, url))


def _is_zipped(response: http.client.HTTPResponse) -> bool:
    return response.headers.get("Content-Encoding") == "gzip"


def _shows_its_end(response: http.client.HTTPResponse) -> bool:
    if response.length is not None or response.chunked:
        return True
    return _is_zipped(response) or response.headers.get_content_type().endswith("json")
