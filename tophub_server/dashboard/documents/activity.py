"""What is wanted and what is under way: the miss list, jobs and workers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from tophub_server.core.records.keys import freeze
from tophub_server.dashboard.documents.paging import PAGE_SIZE, Page
from tophub_server.dashboard.site import PageNumber, Served
from tophub_server.service import long_reads
from tophub_server.service.app import Service
from tophub_server.store.misses import State

Item = TypeVar("Item")
Document = dict[str, Any]


def _paged(
    load: Callable[[int, int], tuple[Sequence[Item], int]], page_number: int
) -> tuple[Sequence[Item], Page]:
    """Loads a page. `load` takes a limit and an offset, and gives the items with their total."""
    listed, total = load(PAGE_SIZE, (page_number - 1) * PAGE_SIZE)
    page = Page.of(total, page_number)
    return _paged(load, page.number) if page.number < page_number else (listed, page)


def miss_list(site: Served, state: State | Literal[""] = "", page: PageNumber = 1) -> Document:
    """Lists the misses in a state, by default those that are open or being tuned."""
    is_long = site.service.misses.is_long_read(PAGE_SIZE)
    return long_reads.read(site.service, _miss_list, state or None, page, is_long=is_long)


def _miss_list(service: Service, state: State | None, page_number: int) -> Document:
    service.catalog.refresh()
    states: tuple[State, ...] = (state,) if state else ("open", "tuning")
    listed, page = _paged(partial(service.misses.page, states=states), page_number)
    named = [_named(service, miss.to_json()) for miss in listed]
    return {"misses": named, "state": state, "page": page}


def miss_details(site: Served, miss: str) -> Document:
    """Gives a miss, and today's answer to the very question that it counts."""
    site.service.catalog.refresh()
    listed, result = site.service.misses.explain(miss)
    return {"miss": _named(site.service, listed.to_json()), "result": result.to_json()}


def _named(service: Service, miss: Document) -> Document:
    signature = service.registry.signature(freeze(miss["described"] or miss["workload"]))
    return miss | {"signature": signature.to_json(), "title": miss["name"] or signature.template}


def job_list(site: Served, page_number: PageNumber = 1) -> Document:
    listed, page = _paged(site.service.queue.recent, page_number)
    pending = any(job.status != "done" for job in listed)
    return {"jobs": [job.to_json() for job in listed], "page": page, "pending": pending}


def job_details(site: Served, job: str, page_number: PageNumber = 1) -> Document:
    """Gives a job's progress, and a page of its verdicts with the correct ones last."""
    report = site.service.validations.report(site.service.queue.find(job)).to_json()
    rank = {"unsupported": 1, "correct": 2}
    verdicts = sorted(report["verdicts"], key=lambda verdict: rank.get(verdict["verdict"], 0))
    return _with_page(report, "verdicts", verdicts, page_number)


def tuning_list(site: Served, page_number: PageNumber = 1) -> Document:
    listed, page = _paged(partial(site.service.queue.recent, kind="tuning"), page_number)
    jobs = [_with_totals(site.service.tunings.report(each.job)) for each in listed]
    return {
        "jobs": [job | {"kernels": len(job["kernels"])} for job in jobs],
        "workers": [machine.model_dump() for machine in site.service.queue.machines()],
        "page": page,
        "pending": any(job["status"] != "done" for job in jobs),
    }


def tuning_details(site: Served, job: str, page_number: PageNumber = 1) -> Document:
    """Gives a job's progress, and a page of its kernels, the slowest first."""
    report = _with_totals(site.service.tunings.report(site.service.queue.find(job, "tuning")))
    kernels = sorted(report["kernels"], key=lambda k: -(k["before_s"] or 0) * k["calls"])
    return _with_page(report, "kernels", kernels, page_number)


def _with_page(report: Document, name: str, items: Sequence[Any], number: int) -> Document:
    page = Page.of(len(items), number)
    return report | {name: page.take(items), "page": page, "pending": report["status"] != "done"}


def _with_totals(report: Document) -> Document:
    """Adds up the kernels that were timed before and after. A loser leaves its kernel as it was."""
    timed = [each for each in report["kernels"] if each["before_s"] and each["after_s"]]
    return report | {
        "before_s": sum(k["before_s"] * k["calls"] for k in timed),
        "after_s": sum(k["after_s" if k["kept"] else "before_s"] * k["calls"] for k in timed),
    }
