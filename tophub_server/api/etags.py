"""Conditional responses."""

import hashlib
from typing import Any

from fastapi import Request, Response

NOT_MODIFIED: dict[int | str, dict[str, Any]] = {
    304: {"description": "`If-None-Match` holds the current `ETag`."}
}


def etag_of(body: bytes) -> str:
    # Weak, since the body may be sent gzipped.
    return f'W/"{hashlib.sha256(body).hexdigest()[:32]}"'


def is_current(request: Request, etag: str) -> bool:
    held = request.headers.get("if-none-match")
    return held is not None and (held == "*" or etag.removeprefix("W/") in held)


def tagged(request: Request, body: bytes, media_type: str = "application/json") -> Response:
    etag = etag_of(body)
    if is_current(request, etag):
        return Response(None, 304, {"etag": etag})
    return Response(body, 200, {"etag": etag}, media_type)
