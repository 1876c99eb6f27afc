"""Errors as pages."""

import re
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import Request, Response

from tophub_server.dashboard.rendering import render, wants_json
from tophub_server.dashboard.site import site_of

_PAGES = re.compile(
    r"/|/(packages|records|why|misses|jobs|tuning|docs|login|logout)(/.*)?", re.DOTALL
)
_FOR_PROGRAMS = re.compile(r"/(v1|tophub|healthz|metrics)(/.*)?|.*\.json", re.DOTALL)


def wants_page(request: Request) -> bool:
    """Whether an error is a page: on the dashboard's paths, or for a browser outside the API."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if wants_json(request) or _FOR_PROGRAMS.fullmatch(path):
        return False
    return bool(_PAGES.fullmatch(path)) or "text/html" in request.headers.get("accept", "")


def error_page(request: Request, status: int, detail: str, headers: Mapping[str, str]) -> Response:
    title, package = HTTPStatus(status).phrase, request.path_params.get("package")
    is_known = package in site_of(request).service.catalog.packages()
    context = {
        "status": status,
        "detail": None if detail == title else detail,
        "package": package if is_known else None,
    }
    response = render(request, "error.html", context, status)
    response.headers.update({k: v for k, v in headers.items() if k in ("allow", "retry-after")})
    return response
