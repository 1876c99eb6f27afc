"""What is wanted and what is under way: the miss list, jobs and workers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from tophub_server.core.records.keys import freeze
from tophub_server.dashboard.documents.paging import PAGE_SIZE, Page
from tophub_server.service.app import Service
from tophub_server.store.misses import State

Item = TypeVar("Item")


def _paged(
    load: Callable[[int, int], tuple[Sequence[Item], int]], page_number: int
) -> tuple[Sequence[Item], Page]:
    """Loads a page. `load` takes a limit and an offset, and gives the items with their total."""
    listed, total = load(PAGE_SIZE, (page_number - 1) * PAGE_SIZE)
    page = Page.of(total, page_number)
    return _paged(load, page.number) if page.number < page_number else (listed, page)


def miss_list(service: Service, state: State | None, page_number: int) -> dict[str, Any]:
    """Lists the misses in a state, by default those that are open or being tuned."""
    service.catalog.refresh()
    states: tuple[State, ...] = (state,) if state else ("open", "tuning")
    listed, page = _paged(partial(service.misses.page, states=states), page_number)
    named = [_named(service, miss.to_json()) for miss in listed]
    return {"misses": named, "state": state, "page": page}


def miss_details(service: Service, name: str) -> dict[str, Any]:
    """Gives a miss, and today's answer to the very question that it counts."""
    service.catalog.refresh()
    listed, result = service.misses.explain(name)
    return {"miss": _named(service, listed.to_json()), "result": result.to_json()}


def _named(service: Service, miss: dict[str, Any]) -> dict[str, Any]:
    signature = service.registry.signature(freeze(miss["described"] or miss["workload"]))
    return miss | {"signature": signature.to_json(), "title": miss["name"] or signature.template}


def job_list(service: Service, page_number: int) -> dict[str, Any]:
    listed, page = _paged(service.queue.recent, page_number)
    pending = any(job.status != "done" for job in listed)
    return {"jobs": [job.to_json() for job in listed], "page": page, "pending": pending}


def job_details(service: Service, job_id: str, page_number: int) -> dict[str, Any]:
    """Gives a job's progress, and a page of its verdicts with the correct ones last."""
    report = service.validations.report(service.queue.find(job_id)).to_json()
    rank = {"unsupported": 1, "correct": 2}
    verdicts = sorted(report["verdicts"], key=lambda verdict: rank.get(verdict["verdict"], 0))
    page = Page.of(len(verdicts), page_number)
    pending = report["status"] != "done"
    return report | {"verdicts": page.take(verdicts), "page": page, "pending": pending}


def tuning_list(service: Service, page_number: int) -> dict[str, Any]:
    listed, page = _paged(partial(service.queue.recent, kind="tuning"), page_number)
    jobs = [_with_totals(service.tunings.report(each.job).to_json()) for each in listed]
    return {
        "jobs": [job | {"kernels": len(job["kernels"])} for job in jobs],
        "workers": [machine.model_dump() for machine in service.queue.machines()],
        "page": page,
        "pending": any(job["status"] != "done" for job in jobs),
    }


def tuning_details(service: Service, job_id: str, page_number: int) -> dict[str, Any]:
    """Gives a job's progress, and a page of its kernels, the slowest first."""
    report = _with_totals(service.tunings.report(service.queue.find(job_id, "tuning")).to_json())
    kernels = sorted(report["kernels"], key=lambda k: -(k["before_s"] or 0) * k["calls"])
    page = Page.of(len(kernels), page_number)
    pending = report["status"] != "done"
    return report | {"kernels": page.take(kernels), "page": page, "pending": pending}


def _with_totals(report: dict[str, Any]) -> dict[str, Any]:
    """Adds up the kernels that were timed before and after. A loser leaves its kernel as it was."""
    timed = [each for each in report["kernels"] if each["before_s"] and each["after_s"]]
    return report | {
        "before_s": sum(k["before_s"] * k["calls"] for k in timed),
        "after_s": sum(k["after_s" if k["kept"] else "before_s"] * k["calls"] for k in timed),
    }
