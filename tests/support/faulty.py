"""A stand-in on loopback for what a healthy server never does: hang, hang up, or lie."""

import json
import socketserver
import threading
from http.client import parse_headers
from typing import NamedTuple

import httpx
import pytest


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


def reply(status, body=b"", length=None, **headers):
    """The bytes of an answer. With `length` it claims that size; with False, none."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    if length is not False:
        headers["content_length"] = len(body) if length is None else length
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"HTTP/1.1 {status} Status\r\n{''.join(lines)}\r\n".encode() + body


HANG = object()
HANG_UP = b""


class Faulty(socketserver.ThreadingTCPServer):
    """Gives the answers of `script` in turn; then `fault` if it is set; else the upstream's."""

    daemon_threads = True

    def __init__(self, upstream=None, script=(), reads_bodies=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.upstream, self.script, self.reads_bodies = upstream, list(script), reads_bodies
        self.fault, self.requests, self.statuses = None, [], []
        self.closing = threading.Event()

    def answer(self, request):
        self.requests.append(request)
        if self.script:
            return self.script.pop(0)
        if self.fault is not None:
            return self.fault
        response = self.upstream.http.send(
            httpx.Request(
                request.method,
                self.upstream.url + request.path,
                headers=request.headers,
                content=request.body,
            )
        )
        self.statuses.append(response.status_code)
        kept = ("etag", "content-type", "x-tophub-version")
        headers = {name: value for name, value in response.headers.items() if name in kept}
        return reply(response.status_code, response.content, **headers)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        method, path, _ = self.rfile.readline().decode().split()
        headers = {name.lower(): value for name, value in parse_headers(self.rfile).items()}
        size = int(headers.get("content-length", 0)) if self.server.reads_bodies else 0
        answer = self.server.answer(Request(method, path, headers, self.rfile.read(size)))
        if answer is HANG:
            self.server.closing.wait()
        else:
            self.wfile.write(answer)


@pytest.fixture
def proxy(server):
    """The live server, until a test sets a fault."""
    with Faulty(server) as running:
        yield running
