"""What a worker and the server say to each other. All of it can travel as JSON."""

import re
from collections.abc import Callable
from typing import Any, Protocol

from pydantic import BaseModel, Field

from tophub_server.core.targets import UNKNOWN_MODEL, Target
from tophub_server.core.targets.cpus import cpu_of
from tophub_server.core.targets.gpu_limits import plain_model
from tophub_server.core.verdicts import Engine
from tophub_server.validation.processors import Processor, setup_for
from tophub_server.validation.triage import WorkerBackend

_WORD = r"^[ -~]{0,200}$"


class Hardware(BaseModel):
    """A device, as the TVM on its machine describes it."""

    name: str = Field(pattern=_WORD)
    triple: str = Field(pattern=_WORD)
    cpu: str | None = Field(default=None, pattern=_WORD)
    features: list[str] | None = Field(default=None, max_length=1000)
    version: str | None = Field(
        default=None, pattern=_WORD, description="A GPU's compute capability."
    )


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
    cpu: Hardware | None = None
    gpu: Hardware | None = None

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
        is_named = self.model is not None and self.model in (
            target.model,
            target.options.get("mcpu"),
        )
        if target.kind == "llvm":
            cpu, wanted = self.cpu, cpu_of(target)
            processor = Processor(cpu.name, cpu.triple, cpu.cpu, cpu.features)
            has_cores = ((wanted and wanted.cores) or 1) <= self.cores
            return has_cores and (is_named or setup_for(target, processor).evidence == "device")
        if self.gpu is None or target.kind != "cuda":
            return is_named and "gpu" in target.keys
        arch = "sm_" + (self.gpu.version or "").replace(".", "")
        is_model = plain_model(target.model) in (UNKNOWN_MODEL, plain_model(self.gpu.name))
        return target.options.get("arch", arch).rstrip("af") == arch and (is_named or is_model)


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
