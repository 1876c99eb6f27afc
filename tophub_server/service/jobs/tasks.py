"""What a worker and the server say to each other. All of it can travel as JSON."""

import re
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, Protocol

from pydantic import BaseModel, Field, field_validator

from tophub_server.core.targets import Target
from tophub_server.core.targets.processors import Processor, processor_of
from tophub_server.core.verdicts import Engine
from tophub_server.validation.devices import GpuAtHand, is_named, setup_for
from tophub_server.validation.triage import WorkerBackend

_WORD = r"^[ -~]{0,200}$"


class Machine(BaseModel):
    """What a worker advertises."""

    host: str = Field(pattern=_WORD)
    process: int = Field(ge=0, le=2**31)
    backends: list[WorkerBackend] = Field(
        default=[], max_length=10, description="What it validates."
    )
    slots: int | None = Field(
        default=None, ge=1, description="For all workers of this host together."
    )
    engines: list[Engine] = Field(default=[], max_length=2, description="What it tunes with.")
    cores: int = Field(default=1, ge=1, le=2**20)
    model: str | None = Field(
        default=None, pattern=_WORD, description="Its operator's word for it."
    )
    cpu: Processor | None = None
    gpu: GpuAtHand | None = None

    @field_validator("cpu", "gpu")
    @classmethod
    def _is_plain(cls, device: Processor | GpuAtHand | None) -> Processor | GpuAtHand | None:
        """What a worker says of its devices goes into pages and the names of queues."""
        for value in astuple(device) if device else ():
            words = value if isinstance(value, tuple) else [value]
            if len(words) > 1000 or not all(re.fullmatch(_WORD, str(each)) for each in words):
                raise ValueError("a device is described in short words of printable ASCII")
        return device

    @property
    def name(self) -> str:
        return f"{self.host}/{self.process}"

    @property
    def device(self) -> str:
        """The name of the queue that all workers share which can tune the same."""
        parts = [self.model, *(h.name for h in (self.cpu, self.gpu) if h), f"{self.cores}c"]
        return re.sub(r"[^\w.+-]", "_", ".".join(filter(None, [*parts, *self.engines])))

    def can_tune(self, target: Target, engine: Engine) -> bool:
        """Whether it has the target's device. The run checks again before it publishes."""
        if engine not in self.engines or self.cpu is None:
            return False
        if target.kind == "llvm":
            wanted = processor_of(target)
            is_it = is_named(target, self.model) or setup_for(target, self.cpu).evidence == "device"
            return is_it and ((wanted and wanted.cores) or 1) <= self.cores
        if self.gpu is None or target.kind != "cuda":
            return is_named(target, self.model) and "gpu" in target.keys
        return self.gpu.is_device_of(target, self.model)


class Task(BaseModel):
    """A piece of a job, in the hands of one worker."""

    id: int
    holder: str = Field(description="Proves the lease.")
    kind: str
    attempts: int
    lease_seconds: float
    payload: dict[str, Any]


class TaskSource(Protocol):
    """The server's queue, reached through its database or over HTTP."""

    def advertise(self, machine: Machine) -> None: ...

    def claim(self, machine: Machine) -> Task | None: ...

    def renew(self, task_id: int, holder: str, progress: Any) -> bool:
        """Extend a lease, and say whether it was still held."""

    def finish(self, task_id: int, holder: str, result: Any) -> None: ...

    def release(self, task_id: int, holder: str) -> None:
        """Hand a task back on an orderly stop."""


class Work(Protocol):
    """A worker's side of one kind of task."""

    def run(self, task: Task, report: Callable[[Any], None]) -> Any:
        """The result. Raises `Stopped` once `cancel` or `close` was called."""

    def lost(self, task: Task, reason: str) -> Any:
        """The result of a task that is not to be tried again."""

    def cancel(self) -> None:
        """Give up the task in hand, which has gone to another worker."""

    def rest(self) -> None:
        """Free what was kept warm, since nothing has been asked for a while."""

    def close(self) -> None: ...
