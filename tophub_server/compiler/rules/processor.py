"""What the rules need to know about a CPU target."""

from dataclasses import dataclass
from typing import Any

import tvm

from tophub_server.core.targets.cpus import cpu_of
from tophub_server.core.targets.parsing import parse_target

CACHE_BYTES = 256 * 1024
"""What a kernel may expect to keep in a core's own cache. Targets do not state its size."""

_UNSTATED_CORES = 8
_LEAST_PARALLEL_WORK = 16_384
"""Below this many operations, waking the other threads costs more than they save."""


@dataclass(frozen=True)
class Processor:
    vector_bytes: int
    registers: int
    cores: int

    @classmethod
    def of(cls, target: Any) -> "Processor":
        cpu = cpu_of(parse_target(str(target)))
        assert cpu is not None
        return cls(cpu.vector_bytes, cpu.vector_registers, cpu.cores or _UNSTATED_CORES)

    def lanes(self, dtype: Any) -> int:
        return max(1, self.vector_bytes * 8 // max(8, int(tvm.DataType(str(dtype)).bits)))

    def is_worth_threads(self, operations: int) -> bool:
        return self.cores > 1 and operations >= _LEAST_PARALLEL_WORK
