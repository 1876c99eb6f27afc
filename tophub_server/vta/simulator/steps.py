"""A step is an instruction compiled to array operations. A trap is why a program is broken."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tophub_server.vta.isa import MemoryType

TrapKind = Literal["overflow", "hazard", "deadlock", "unordered", "stray_token", "bad_instruction"]

COUNTERS = (
    "inp_load_nbytes",
    "wgt_load_nbytes",
    "acc_load_nbytes",
    "uop_load_nbytes",
    "out_store_nbytes",
    "gemm_counter",
    "alu_counter",
)
BUFFER_NAMES = {
    MemoryType.UOP: "micro-op",
    MemoryType.INP: "input",
    MemoryType.WGT: "weight",
    MemoryType.ACC: "accumulator",
}


class Trap(Exception):
    def __init__(self, kind: TrapKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True, slots=True)
class Step:
    execute: Callable[[int], None] = lambda address: None
    """Takes the instruction's DRAM address, if it has one."""
    counter: str | None = None
    amount: int = 0
    touches: Mapping[MemoryType, range] = field(default_factory=dict)
    """The range of entries that an instruction reads or writes in each buffer."""
