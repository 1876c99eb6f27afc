"""Conditional responses."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from tophub_server.formats.text import emptied

NOT_MODIFIED: dict[int | str, dict[str, Any]] = {
    304: {"description": "`If-None-Match` holds the current `ETag`."}
}


def etag_of(sha256: str) -> str:
    """Makes an ETag of a body's hash. It is weak, since the body may be sent gzipped."""
    return f'W/"{sha256[:32]}"'


def is_current(request: Request, etag: str) -> bool:
    held = request.headers.get("if-none-match")
    return held is not None and (held == "*" or etag.removeprefix("W/") in held)


def tagged(request: Request, body: bytes) -> Response:
    etag = etag_of(hashlib.sha256(body).hexdigest())
    if is_current(request, etag):
        return Response(None, 304, {"etag": etag})
    return Response(body, 200, {"etag": etag}, "application/json")


def tagged_list(
    request: Request, name: str, items: Iterable[bytes], rest: Callable[[], Any]
) -> Response:
    """Sends `{name: items, **rest()}`, where each item is JSON, without holding it in memory."""
    file, digest = SpooledTemporaryFile(1 << 20), hashlib.sha256()  # noqa: SIM115 - sent later

    def pieces() -> Iterator[bytes]:
        yield b"{%b:[" % msgspec.json.encode(name)
        for number, item in enumerate(items):
            yield b"," * bool(number) + item
        yield b"]," + msgspec.json.encode(rest())[1:]

    with ExitStack() as unsent:
        unsent.enter_context(file)
        for piece in pieces():
            file.write(piece)
            digest.update(piece)
        headers = {"etag": etag_of(digest.hexdigest())}
        if is_current(request, headers["etag"]):
            return Response(None, 304, headers)
        headers["content-length"] = str(file.tell())
        file.seek(0)
        unsent.pop_all()
    return StreamingResponse(emptied(file), 200, headers, "application/json")
