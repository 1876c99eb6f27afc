"""The pages that an address alone describes."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from tophub_server.core.errors import BadInput
from tophub_server.dashboard import exports
from tophub_server.dashboard.documents import activity, coverage, packages, records, search
from tophub_server.dashboard.documents.diffs import Filter, Review
from tophub_server.dashboard.documents.paging import PAGE_SIZE
from tophub_server.dashboard.rendering import HEADERS, render, respond, wants_json
from tophub_server.dashboard.site import PageNumber, Served, Site
from tophub_server.service import long_reads
from tophub_server.store.misses import State

router = APIRouter()


@router.get("/")
def package_list(request: Request, site: Served, page: PageNumber = 1) -> Response:
    return respond(request, "packages.html", packages.package_list(site.library, page))


@router.get("/packages/{package}")
def package_history(request: Request, site: Served, package: str, page: PageNumber = 1) -> Response:
    return respond(request, "package.html", packages.package_history(site.library, package, page))


@router.get("/packages/{package}/events")
def event_log(request: Request, site: Served, package: str, page: PageNumber = 1) -> Response:
    return respond(request, "events.html", packages.event_log(site.library, package, page))


@router.get("/packages/{package}/devices")
def devices(
    request: Request,
    site: Served,
    package: str,
    version: str = "",
    operator: str = "",
    target: str = "",
    page: PageNumber = 1,
) -> Response:
    document = coverage.coverage(site.library, package, version, operator, target, page)
    return respond(request, "devices.html", document)


@router.get("/packages/{package}/versions/{version}")
def version_details(
    request: Request, site: Served, package: str, version: str, code: str = "", page: PageNumber = 1
) -> Response:
    document = packages.version_details(site.library, package, version, code, page)
    return respond(request, "version.html", document, described=document)


@router.get("/packages/{package}/versions/{version}/lines/{line}")
def record_details(
    request: Request, site: Served, package: str, version: str, line: int, page: PageNumber = 1
) -> Response:
    document = records.record_details(site.library, package, version, line, page)
    return respond(request, "record.html", document)


@dataclass(frozen=True)
class _DiffAddress:
    package: str
    only: Annotated[Filter, Depends()]
    old: Annotated[str, Query(alias="from")] = ""
    new: Annotated[str, Query(alias="to")] = ""

    def review(self, site: Site) -> Review:
        return Review.of(site.library, self.package, self.old, self.new, self.only)


DiffAddress = Annotated[_DiffAddress, Depends()]


@router.get("/packages/{package}/diff")
def diff(request: Request, site: Served, asked: DiffAddress, page: PageNumber = 1) -> Response:
    document = asked.review(site).page(page)
    return respond(request, "diff.html", document, old=document["from"], new=document["to"])


@router.get("/packages/{package}/drafts/{name}")
def draft(
    request: Request,
    site: Served,
    package: str,
    name: str,
    only: Annotated[Filter, Depends()],
    page: PageNumber = 1,
) -> Response:
    return diff(request, site, _DiffAddress(package, only, "", f"draft:{name}"), page)


@router.get("/packages/{package}/diff.csv")
def diff_as_csv(site: Served, asked: DiffAddress) -> Response:
    return _download(site, asked, exports.as_csv, "csv", "text/csv")


@router.get("/packages/{package}/diff.json")
def diff_as_json(site: Served, asked: DiffAddress) -> Response:
    return _download(site, asked, exports.as_json, "json", "application/json")


def _download(
    site: Site, asked: _DiffAddress, write: exports.Writer, suffix: str, media_type: str
) -> Response:
    review = asked.review(site)
    chunks = exports.stream(site.service, review, write)
    name = f"{review.new.package}_{review.old.number}_to_{review.new.number}.{suffix}".replace(
        ":", "-"
    )
    headers = HEADERS | {"content-disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(chunks, 200, headers, media_type)


@router.get("/records")
def record_list(
    request: Request, site: Served, asked: Annotated[search.Search, Depends()], page: PageNumber = 1
) -> Response:
    document = search.search_records(site.library, asked, page)
    if document["errors"]:
        if wants_json(request):
            raise BadInput("; ".join(document["errors"].values()))
        return render(request, "records.html", document, 422)
    return respond(request, "records.html", document)


@router.get("/misses")
def miss_list(
    request: Request, site: Served, state: State | Literal[""] = "", page: PageNumber = 1
) -> Response:
    is_long = site.service.misses.is_long_read(PAGE_SIZE)
    listed = long_reads.read(site.service, activity.miss_list, state or None, page, is_long=is_long)
    return respond(request, "misses.html", listed)


@router.get("/misses/{miss}")
def miss_details(request: Request, site: Served, miss: str) -> Response:
    return respond(request, "miss.html", activity.miss_details(site.service, miss))


@router.get("/tuning")
def tuning_list(request: Request, site: Served, page: PageNumber = 1) -> Response:
    return respond(request, "tunings.html", activity.tuning_list(site.service, page))


@router.get("/tuning/{job}")
def tuning_details(request: Request, site: Served, job: str, page: PageNumber = 1) -> Response:
    document = activity.tuning_details(site.service, job, page)
    return respond(request, "tuning.html", document, job=document)


@router.get("/docs")
def api_reference(request: Request) -> Response:
    return respond(request, "reference.html", request.app.openapi())


@router.get("/jobs")
def job_list(request: Request, site: Served, page: PageNumber = 1) -> Response:
    return respond(request, "jobs.html", activity.job_list(site.service, page))


@router.get("/jobs/{job}")
def job_details(request: Request, site: Served, job: str, page: PageNumber = 1) -> Response:
    document = activity.job_details(site.service, job, page)
    return respond(request, "job.html", document, job=document)
