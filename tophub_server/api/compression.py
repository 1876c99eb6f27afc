"""Responses are gzipped for callers that ask."""

from starlette.middleware.gzip import GZipMiddleware
from starlette.types import ASGIApp

SMALLEST_COMPRESSED = 4096


def compressing(app: ASGIApp) -> ASGIApp:
    return GZipMiddleware(app, SMALLEST_COMPRESSED, compresslevel=1)
