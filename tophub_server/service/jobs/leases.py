"""Hands tasks out. Only the present holder of one can finish it, so it counts once."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tophub_server.core.targets import parse_target
from tophub_server.service.access import EVERYTHING, Caller
from tophub_server.service.jobs.tasks import Machine, Task
from tophub_server.store import jobs
from tophub_server.store.database import Connection, Database, bump
from tophub_server.store.jobs import Job, Lease


class JobKind(Protocol):
    """The server's side of one kind of task."""

    def may_work(self, caller: Caller, job: Job) -> bool:
        """A worker's results count as its token's writes."""

    def payload(self, connection: Connection, lease: Lease) -> dict[str, Any]: ...

    def accept(self, connection: Connection, lease: Lease, result: Any, worker: Caller) -> Any:
        """The result as it is to be stored. Raises `BadInput` if it has another form."""


@dataclass(frozen=True)
class Leases:
    """A `TaskSource`, for the worker whose token is `caller`."""

    database: Database
    kinds: Mapping[str, JobKind]
    seconds: float
    caller: Caller = EVERYTHING

    def advertise(self, machine: Machine) -> None:
        with self.database.writing() as connection:
            jobs.advertise(connection, machine.name, machine.model_dump(), 2 * self.seconds)

    def claim(self, machine: Machine) -> Task | None:
        with self.database.reading() as connection:
            if self._next(connection, machine) is None:
                return None
        with self.database.writing() as connection:
            bump(connection, "claims")
            task_id, holder = self._next(connection, machine), f"{machine.host}/{uuid.uuid4().hex}"
            lease = task_id and jobs.claim(connection, task_id, holder, self.seconds)
            if not lease:
                return None
            return Task(
                id=lease.task_id,
                holder=holder,
                kind=lease.job.kind,
                attempts=lease.attempts,
                lease_seconds=self.seconds,
                payload=self.kinds[lease.job.kind].payload(connection, lease),
            )

    def renew(self, task_id: int, holder: str, progress: Any) -> bool:
        with self.database.writing() as connection:
            return jobs.renew(connection, holder, self.seconds, progress)

    def finish(self, task_id: int, holder: str, result: Any) -> None:
        with self.database.writing() as connection:
            # Renewing locks the task, so that it is not queued again before it is finished.
            is_held = jobs.renew(connection, holder, self.seconds)
            if lease := is_held and jobs.lease_of(connection, task_id, holder):
                kind = self.kinds[lease.job.kind]
                jobs.finish(connection, lease, kind.accept(connection, lease, result, self.caller))

    def release(self, task_id: int, holder: str) -> None:
        with self.database.writing() as connection:
            if lease := jobs.lease_of(connection, task_id, holder):
                jobs.release(connection, lease)

    def _next(self, connection: Connection, machine: Machine) -> int | None:
        """Work for one device is timed, so its machine does nothing else meanwhile."""
        held = jobs.held_by(connection, f"{machine.host}/")
        if any(held) or (machine.slots and len(held) >= machine.slots):
            return None
        allowed = None
        if self.caller.scope != EVERYTHING.scope:
            unfinished = jobs.unfinished(connection)
            allowed = {
                job.id for job in unfinished if self.kinds[job.kind].may_work(self.caller, job)
            }
        if (task_id := jobs.next_queued(connection, machine.backends, allowed)) or held:
            return task_id
        for task_id, job, target in jobs.waiting_for_devices(connection) if machine.engines else ():
            if (allowed is None or job.id in allowed) and machine.can_tune(
                parse_target(target), job.engine
            ):
                return task_id
        return None
