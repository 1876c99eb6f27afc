"""Every error as an RFC 9457 problem document."""

import errno
import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tophub_server.core.errors import BadInput, TooLarge
from tophub_server.core.findings import Finding
from tophub_server.service.errors import (
    Conflict,
    Forbidden,
    NotFound,
    Refused,
    Unauthorized,
    Unavailable,
)
from tophub_server.store.database import DiskFull, StorageError

MEDIA_TYPE = "application/problem+json"

_STATUSES: dict[type[Exception], int] = {
    ClientDisconnect: 400,
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    TooLarge: 413,
    BadInput: 422,
    Refused: 422,
    DiskFull: 507,
    StorageError: 503,
    Unavailable: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

log = logging.getLogger("tophub")


def problem(
    status: int,
    detail: str,
    findings: Sequence[Finding] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    document = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail.encode(errors="replace").decode(),
        "findings": [finding.to_json() for finding in findings],
    }
    return Response(
        msgspec.json.encode(document), status, headers or _HEADERS.get(status), MEDIA_TYPE
    )


def explain(error: Exception) -> tuple[int, str]:
    """The status and the message that a user gets for an exception."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        return 422, "; ".join(faults)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return 507, "the server's disk is full; nothing was stored"
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, str(error) or "the connection closed before the request was whole"
    return 500, "an error in the server; its log has the cause"


async def respond(_: Request, error: Exception) -> Response:
    status, detail = explain(error)
    if status >= 500:
        log.error("%s", detail, exc_info=error if status == 500 else None)
    findings = error.findings if isinstance(error, Refused) else ()
    return problem(status, detail, findings, getattr(error, "headers", None))


HANDLED = (*_STATUSES, HTTPException, RequestValidationError, OSError, Exception)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {s: {"description": HTTPStatus(s).phrase, "content": content} for s in statuses}
