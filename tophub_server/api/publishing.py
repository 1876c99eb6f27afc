"""Writing packages: upload, import, revert, yank and retire."""

from functools import partial
from typing import Annotated

import anyio.to_thread
from fastapi import APIRouter, Query, Request, Response

from tophub_server.api import schemas
from tophub_server.api.context import (
    FILE_BODY,
    PackageName,
    Served,
    VersionName,
    Writer,
    json_response,
    spooled_body,
)
from tophub_server.api.problems import documented
from tophub_server.core.errors import BadInput
from tophub_server.core.verdicts import Engine
from tophub_server.core.versions import parse_number
from tophub_server.formats.text import chunks_of
from tophub_server.service.publishing.transaction import Published
from tophub_server.service.publishing.upload import Upload
from tophub_server.service.publishing.withdrawal import Yanked

router = APIRouter(
    prefix="/v1/packages/{package}",
    tags=["publishing"],
    responses=documented(400, 403, 404, 409, 507),
)

UNCHANGED = {"description": "It changes nothing.", "model": schemas.Version}
Remeasured = Annotated[
    bool, Query(description="The trials were timed beside the stored records, and replace them.")
]


def respond(published: Published) -> Response:
    return json_response(published.to_json(), 201 if published.is_new else 200)


@router.post(
    "/versions",
    status_code=201,
    response_model=schemas.Version,
    responses={200: UNCHANGED},
    openapi_extra=FILE_BODY,
)
async def publish(
    request: Request,
    served: Served,
    caller: Writer,
    package: PackageName,
    version: Annotated[str | None, Query(description="Import the body as this version.")] = None,
    message: str = "",
    model: Annotated[str | None, Query(description="For records that name no device.")] = None,
    replace: Annotated[bool, Query(description="Keep nothing of the newest version.")] = False,
    validate: Annotated[bool, Query(description="Publish only what runs correctly.")] = False,
    engine: Annotated[Engine, Query(description="The engine that validates.")] = "current",
    force: Annotated[bool, Query(description="Publish despite error findings.")] = False,
    remeasured: Remeasured = False,
) -> Response:
    """Upload a tuning log, which may be gzipped, or with `version` import it byte for byte."""
    service = served.service
    if version is None:
        screen = service.validations.screen(package, caller, engine) if validate else None
        upload = Upload(package, caller.name, message, model, replace, force, screen, remeasured)
        work = partial(service.uploads.publish, upload)
    elif model or replace or validate or remeasured:
        raise BadInput("an import is stored as it is; model, replace and validate are for uploads")
    else:
        number = parse_number(version)
        work = partial(
            service.imports.publish,
            package,
            number,
            publisher=caller.name,
            message=message,
            force=force,
        )
    async with spooled_body(request, service.settings.max_log_bytes) as body:
        published = await anyio.to_thread.run_sync(
            work, chunks_of(body), limiter=served.threads.publishers
        )
    return respond(published)


@router.post(
    "/reverts", status_code=201, response_model=schemas.Version, responses={200: UNCHANGED}
)
def revert(served: Served, caller: Writer, package: PackageName, body: schemas.Revert) -> Response:
    """Publish an earlier version's records as the newest."""
    earlier = served.service.catalog.version(package, body.to)
    return respond(served.service.withdrawals.revert(earlier, body.reason, caller.name))


def _respond_to_yank(served: Served, yanked: Yanked) -> Response:
    findings = [*yanked.findings, *served.service.catalog.findings(yanked.version)]
    made = yanked.published.to_json() if yanked.published and yanked.published.is_new else None
    return json_response(yanked.version.to_json(findings) | {"published": made})


@router.post("/versions/{version}/yank", response_model=schemas.Yanked)
def yank(
    served: Served, caller: Writer, package: PackageName, version: VersionName, body: schemas.Yank
) -> Response:
    """`newest` skips a yanked version; those who pin it still get it."""
    found = served.service.catalog.version(package, version)
    yanked = served.service.withdrawals.yank(found, body.reason, caller.name, body.withdraw)
    return _respond_to_yank(served, yanked)


@router.delete("/versions/{version}/yank", response_model=schemas.Yanked)
def undo_yank(
    served: Served, caller: Writer, package: PackageName, version: VersionName
) -> Response:
    found = served.service.catalog.version(package, version)
    return _respond_to_yank(served, served.service.withdrawals.unyank(found, caller.name))


@router.post(
    "/versions/{version}/retirements",
    status_code=201,
    response_model=schemas.Version,
    responses={200: UNCHANGED},
)
def retire(
    served: Served,
    caller: Writer,
    package: PackageName,
    version: VersionName,
    body: schemas.Retirement,
) -> Response:
    """Stop serving one schedule, and publish a version with the runner-up in its place."""
    found, withdrawals = (
        served.service.catalog.version(package, version),
        served.service.withdrawals,
    )
    return respond(withdrawals.retire(found, body.line, body.reason, caller.name, body.measurement))


@router.delete(
    "/versions/{version}/retirements/{line}",
    status_code=201,
    response_model=schemas.Version,
    responses={200: UNCHANGED},
)
def undo_retirement(
    served: Served,
    caller: Writer,
    package: PackageName,
    version: VersionName,
    line: int,
    reason: str = "",
) -> Response:
    """Serve a retired record again, and publish a version with it if it is still the best."""
    found = served.service.catalog.version(package, version)
    return respond(served.service.withdrawals.unretire(found, line, caller.name, reason))
