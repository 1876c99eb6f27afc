"""The miss list, the functions of its entries, and the trials that tuning has made."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Body, Query, Request, Response

from tophub_server.api import schemas
from tophub_server.api.context import AnyCaller, Drafter, PackageName, Served, json_response
from tophub_server.api.etags import NOT_MODIFIED, tagged_list
from tophub_server.api.problems import documented
from tophub_server.core.errors import BadInput
from tophub_server.core.records.keys import parse_workload
from tophub_server.service import long_reads
from tophub_server.service.app import Service
from tophub_server.store.misses import STATES, State
from tophub_server.store.trials import Trial

router = APIRouter(tags=["tuning"], responses=documented(400, 403, 404, 507))


@router.get("/v1/misses", response_model=schemas.Misses, responses=NOT_MODIFIED)
def list_misses(
    request: Request,
    served: Served,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
    state: Literal[State, "all"] = "open",
) -> Response:
    """List what lookups missed, with the most time at stake first."""
    misses, states = served.service.misses, STATES if state == "all" else [state]
    is_long = misses.is_long_read(limit)
    listed = long_reads.stream(served.service, _listed, limit, offset, states, is_long=is_long)
    return tagged_list(request, "misses", listed, lambda: {"total": misses.total(states)})


def _listed(service: Service, limit: int, offset: int, states: list[State]) -> Iterator[bytes]:
    listed = service.misses.listed(limit, offset, states)
    return (msgspec.json.encode(miss.to_json()) for miss in listed)


@router.put("/v1/misses/{miss}/state", status_code=204)
def set_miss_state(served: Served, caller: AnyCaller, miss: str, body: schemas.MissState) -> None:
    """An answered miss opens again when a build still misses it, and `tuning` after an hour."""
    caller.require_some_package()
    served.service.misses.set_state(miss, body.state, body.reason)


@router.post("/v1/functions", status_code=204)
def send_function(
    served: Served, caller: AnyCaller, workload: Annotated[list[Any], Body()]
) -> None:
    """Keep a MetaSchedule workload, `[hash, module]`, so that its misses can be tuned."""
    try:
        text = msgspec.json.encode(workload)
    except (UnicodeError, RecursionError):
        raise BadInput("a workload is a hash and a module, both strings") from None
    served.service.misses.keep_function(text, caller.name)


@router.get("/v1/functions/{hash}", response_model=list[str])
def get_function(served: Served, _: AnyCaller, hash: str) -> Response:
    return Response(served.service.misses.function(hash), media_type="application/json")


@router.post("/v1/packages/{package}/trials", status_code=204)
def add_trials(served: Served, _: Drafter, package: PackageName, body: schemas.Trials) -> None:
    """Keep one trial for each operator, device and config. They are never served."""
    tried = [(t.workload, t.target, Trial(t.config, t.cost, t.error)) for t in body.trials]
    served.service.trials.add(package, tried)


@router.get("/v1/packages/{package}/trials", response_model=schemas.Trials)
def list_trials(
    served: Served,
    package: PackageName,
    workload: Annotated[str, Query(examples=['["meta_schedule", "7"]'])],
    target: Annotated[str, Query(examples=["llvm"])],
) -> Response:
    """List the trials of one operator on the target's device, oldest first."""
    asked = {"workload": parse_workload(workload), "target": target}
    found = served.service.trials.of(package, workload, target)
    return json_response({"trials": [asked | trial._asdict() for trial in found]})
