"""What workers call. A worker gets the tasks of the packages that its token may write."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path
from pydantic import BaseModel, Field

from tophub_server.api.context import AnyCaller, Served
from tophub_server.api.problems import documented
from tophub_server.service.errors import Forbidden
from tophub_server.service.jobs.leases import Leases
from tophub_server.service.jobs.tasks import Machine, Task

router = APIRouter(tags=["workers"], responses=documented(400, 403))


class Workers(BaseModel):
    workers: list[Machine]


class Claim(BaseModel):
    task: Task | None


class Holding(BaseModel):
    holder: str = Field(pattern=r"^[ -~]{1,300}$")


class TaskProgress(BaseModel):
    stage: str = Field(pattern=r"^[a-z]{1,40}$")
    kernel: str = Field(max_length=1000)
    share: float = Field(allow_inf_nan=False)
    trials: int
    speedup: float = Field(allow_inf_nan=False)


class Renewal(Holding):
    progress: TaskProgress | None = None


class Renewed(BaseModel):
    held: bool


class Finished(Holding):
    result: Any


async def _leases(served: Served, caller: AnyCaller) -> Leases:
    caller.require_some_package()
    if caller.draft:
        raise Forbidden("the token of a task takes no other tasks")
    return replace(served.service.leases, caller=caller)


Own = Annotated[Leases, Depends(_leases)]
TaskId = Annotated[int, Path(ge=1, le=2**31 - 1)]


@router.get("/v1/workers")
def list_workers(served: Served, _: AnyCaller) -> Workers:
    """The workers that are alive, with their devices."""
    return Workers(workers=served.service.queue.machines())


@router.post("/v1/workers", status_code=204)
def advertise_worker(leases: Own, machine: Machine) -> None:
    leases.advertise(machine)


@router.post("/v1/tasks/claims")
def claim_task(leases: Own, machine: Machine) -> Claim:
    return Claim(task=leases.claim(machine))


@router.post("/v1/tasks/{task}/renewal")
def renew_task(leases: Own, task: TaskId, body: Renewal) -> Renewed:
    progress = body.progress and body.progress.model_dump()
    return Renewed(held=leases.renew(task, body.holder, progress))


@router.post("/v1/tasks/{task}/result", status_code=204)
def finish_task(leases: Own, task: TaskId, body: Finished) -> None:
    """The result of a holder whose lease has run out is dropped."""
    leases.finish(task, body.holder, body.result)


@router.post("/v1/tasks/{task}/release", status_code=204)
def release_task(leases: Own, task: TaskId, body: Holding) -> None:
    leases.release(task, body.holder)
