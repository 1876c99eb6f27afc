"""Versions as files, at the addresses that TVM itself downloads from."""

from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from tophub_server.api import schemas
from tophub_server.api.context import PackageName, Served, VersionName
from tophub_server.api.etags import NOT_MODIFIED, etag_of, is_current
from tophub_server.api.problems import documented
from tophub_server.core.errors import BadInput
from tophub_server.core.registry import Release, parse_release
from tophub_server.core.versions import Number, parse_file_name, parse_source
from tophub_server.service.errors import NotFound
from tophub_server.service.packages.channel import ChannelFile
from tophub_server.store.versions import Version

_TEXT = "text/plain"
_NO_SNIFFING = {"x-content-type-options": "nosniff"}
_LOG: dict[int | str, dict[str, Any]] = {
    200: {"description": "A tuning log.", "content": {_TEXT: {"schema": {"type": "string"}}}},
    **NOT_MODIFIED,
}

router = APIRouter(tags=["files"], responses=documented(404))

FileName = Annotated[str, Path(examples=["starter-cpu_v0.02.log"])]


def _named(file: str) -> tuple[str, Number]:
    try:
        return parse_file_name(file)
    except BadInput as error:
        raise NotFound(str(error)) from None


@router.get(
    "/v1/packages/{package}/versions/{version}/log", response_class=Response, responses=_LOG
)
def get_log(
    request: Request,
    served: Served,
    package: PackageName,
    version: VersionName,
    for_tvm: str | None = None,
    team: Annotated[str | None, Query(alias="with", description="Needs `for_tvm`.")] = None,
) -> Response:
    """Get the stored bytes, or with `for_tvm` the version as that release asks for it."""
    if team is not None:
        return _with_team(request, served, package, version, parse_release(for_tvm or ""), team)
    found = served.readable(package, version)
    if for_tvm is not None:
        file = served.service.channel.for_release(found, parse_release(for_tvm))
        return _channel_response(request, file, found)
    return _download(request, served.service.downloads.stored(found), f'W/"{found.sha256}"', found)


def _with_team(
    request: Request, served: Served, package: str, version: str, release: Release, team: str
) -> Response:
    """The server need not have the package itself: a team may have tuned all that it uses."""
    name, number = parse_source(team)
    own = served.readable(name, str(number or "newest"))
    is_absent = version == "newest" and not served.service.catalog.newest(package)
    base = None if is_absent else served.readable(package, version)
    file = served.service.channel.with_team(package, base, own, release)
    return _channel_response(request, file, base or own)


def _channel_response(request: Request, file: ChannelFile, version: Version) -> Response:
    response = _download(request, file.chunks(), etag_of(file.sha256), version)
    if response.status_code == 200:
        response.headers["content-length"] = str(file.size)
    return response


def _download(request: Request, chunks: Iterator[bytes], etag: str, version: Version) -> Response:
    headers = {"x-tophub-version": str(version), "etag": etag, **_NO_SNIFFING}
    if is_current(request, etag):
        return Response(None, 304, headers)
    return StreamingResponse(chunks, 200, headers, _TEXT)


@router.get("/tophub/{file}", response_class=Response, responses=_LOG)
def get_pinned_file(request: Request, served: Served, file: FileName) -> Response:
    """Get the stored bytes, where `TOPHUB_LOCATION=…/tophub` makes TVM fetch them."""
    package, number = _named(file)
    return get_log(request, served, package, str(number))


@router.get("/tophub/for/{release}/{file}", response_class=Response, responses=_LOG)
def get_channel_file(
    request: Request,
    served: Served,
    release: Annotated[str, Path(examples=["0.19"])],
    file: FileName,
) -> Response:
    """Get the newest version, whichever is named, keyed for that release, less refuted records."""
    return get_log(request, served, _named(file)[0], "newest", release)


@router.get("/tophub/for/{release}/with/{team}/{file}", response_class=Response, responses=_LOG)
def get_channel_file_with_team(
    request: Request,
    served: Served,
    release: Annotated[str, Path(examples=["0.19"])],
    team: Annotated[str, Path(examples=["starter-cpu"])],
    file: FileName,
) -> Response:
    """The channel, with a team's records in place of the package's where both have the operator."""
    package = _named(file)[0]
    return get_log(request, served, package, "newest", release, team)


@router.get("/v1/packages/{package}/logs", response_model=schemas.KeptLogs)
def list_kept_logs(served: Served, package: PackageName) -> dict[str, Any]:
    """Every log that was imported or uploaded, with who sent it."""
    served.service.catalog.refresh().versions(package)
    return {"logs": served.service.downloads.kept_logs(package)}


@router.get("/v1/packages/{package}/logs/{log_id}", response_class=Response, responses=_LOG)
def get_kept_log(served: Served, package: PackageName, log_id: int) -> Response:
    """A log as it was sent, with the trials that lost."""
    chunks = served.service.downloads.kept_log(package, log_id)
    return StreamingResponse(chunks, 200, _NO_SNIFFING, _TEXT)
