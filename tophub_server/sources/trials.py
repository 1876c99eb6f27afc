"""The trials that this process has measured, and the records of a database of TVM's own."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir.meta_schedule.database import Workload

from tophub_server.compiler import records, traces
from tophub_server.compiler.kernels import Kernel
from tophub_server.compiler.plan import Offer, Source
from tophub_server.core.findings import Finding
from tophub_server.formats.meta_schedule import FAILED_COST
from tophub_server.sources.checks import RecordChecks, StoredTrace


def mean(seconds: Sequence[float] | None) -> float:
    """Infinite for a failed trial."""
    return sum(seconds) / len(seconds) if seconds and min(seconds) < FAILED_COST else math.inf


def cost(record: Any) -> float:
    return mean(_seconds(record))


def is_valid(record: Any) -> bool:
    return 0 < cost(record) < math.inf


def offer_of(trial: Any) -> Offer:
    """A trial of this process, which its tuner has already built and run."""
    module = trial.workload.mod
    schedule = tvm.s_tir.Schedule(module)
    trial.trace.apply_to_schedule(schedule, remove_postproc=False)
    source = "this process's tuning"
    return Offer("hit", source, schedule, module, _seconds(trial), "own", is_proven=False)


class OwnTrials:
    def __init__(self) -> None:
        self.all: list[Any] = []
        self.unsent: list[Any] = []
        """Those that the server has yet to get."""
        self._valid: dict[tuple[int, str], list[Any]] = defaultdict(list)

    def add(self, record: Any) -> bool:
        """Whether it is the best so far for its workload and target."""
        self.all.append(record)
        self.unsent.append(record)
        if not is_valid(record):
            return False
        rivals = self._valid[_key(record.workload.mod, record.target)]
        rivals.append(record)
        rivals.sort(key=cost)
        return rivals[0] is record

    def best(self, kernel: Kernel) -> list[Any]:
        """The valid trials of a kernel, the fastest first."""
        return self._valid.get(_key(kernel.module, kernel.target), [])


@dataclass(frozen=True)
class TvmDatabase(Source):
    database: Any
    checks: RecordChecks = field(default_factory=RecordChecks)

    def offers(self, kernel: Kernel) -> Iterator[Offer | Finding]:
        if (record := self._record(kernel)) is None:
            return
        workload = [str(part) for part in Workload(record.workload.mod).as_json()]
        stored = StoredTrace(
            traces.to_json(record.trace), module=workload[1], workload=lambda: workload
        )
        check, source = self.checks.of(kernel, stored), type(self.database).__name__
        yield from check.findings(f"the record of {source}")
        if check.trace is not None:
            yield Offer("hit", source, *check.schedule(kernel, stored), _seconds(record))

    def is_tuned(self, kernel: Kernel) -> bool:
        return self._record(kernel) is not None

    def _record(self, kernel: Kernel) -> Any:
        return self.database.query_tuning_record(kernel.module, kernel.target, kernel.name)


def _seconds(record: Any) -> list[float]:
    return [float(each.value) for each in record.run_secs or ()]


def _key(module: Any, target: Any) -> tuple[int, str]:
    return tvm_ffi.structural_hash(module), records.target_text(target)
