"""A function that TVM asks about, and a schedule that it might be given."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tvm.s_tir.meta_schedule.database import MemoryDatabase, Workload

from tophub_server.compiler.analysis.descriptions import describe
from tophub_server.compiler.analysis.recognise import Recognised, recognise
from tophub_server.core.records.hashed import FUNCTION
from tophub_server.core.records.keys import Key
from tophub_server.core.targets import Target, parse_asked_target
from tophub_server.core.targets.devices import Fit
from tophub_server.integrations.meta_schedule import wire
from tophub_server.integrations.meta_schedule.outcomes import Status

CALLS: ContextVar[int] = ContextVar("calls", default=1)
"""Of the function that TVM is asking about, which its interface to a database cannot pass on."""


@dataclass
class Question:
    module: Any
    target: Any
    name: str | None = None
    calls: int = 1
    """How often one run of the model calls it."""

    @cached_property
    def workload(self) -> Any:
        return Workload(self.module)

    @cached_property
    def hash(self) -> str:
        return str(self.workload.as_json()[0])

    @cached_property
    def anchor_hash(self) -> str:
        """The hash of its largest sum, under which an `anchor-block` database stores a function."""
        return str(MemoryDatabase("anchor-block").commit_workload(self.module).as_json()[0])

    @cached_property
    def target_text(self) -> str:
        return wire.target_text(self.target)

    @cached_property
    def parsed_target(self) -> Target:
        return parse_asked_target(self.target_text)

    @cached_property
    def convolution(self) -> Recognised | None:
        return recognise(self.module["main"])

    @cached_property
    def described(self) -> Key | None:
        return describe(self.module["main"]) or self.arguments

    @cached_property
    def arguments(self) -> Key | None:
        infos = wire.arguments(self.module) or ()
        tensors = [("TENSOR", tuple(map(int, info.shape)), str(info.dtype)) for info in infos]
        return (FUNCTION, *tensors) if tensors else None

    def unmeasured(self, schedule: Any) -> Any:
        return wire.scheduled_record(schedule, self.workload, self.target, costs=None)


@dataclass
class Answer:
    status: Status = "miss"
    record: Any = None
    source: str | None = None
    fit: Fit | None = None
    device: str | None = None
    """The name of the device that the record was tuned on."""
    reasons: list[str] = field(default_factory=list)
    """Why there is no record, or what was passed over on the way to it."""

    @property
    def suits(self) -> bool:
        """There is a record, and it is not for another kind of processor."""
        return self.record is not None and self.fit != "foreign"
