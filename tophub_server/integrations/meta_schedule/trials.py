"""The trials that this process has measured, and those that the server has yet to get."""

import math
from collections import defaultdict
from typing import Any

import tvm_ffi

from tophub_server.formats.meta_schedule import FAILED_COST
from tophub_server.integrations.meta_schedule import wire


def cost(record: Any) -> float:
    """Mean seconds; infinite for a failed trial."""
    seconds = [float(each.value) for each in record.run_secs or ()]
    return sum(seconds) / len(seconds) if seconds and min(seconds) < FAILED_COST else math.inf


def is_valid(record: Any) -> bool:
    return 0 < cost(record) < math.inf


class Trials:
    def __init__(self) -> None:
        self.all: list[Any] = []
        self.unsent: list[Any] = []
        self._valid: dict[tuple[int, str], list[Any]] = defaultdict(list)

    def add(self, record: Any) -> bool:
        """Whether it is the best so far for its workload and target."""
        self.all.append(record)
        self.unsent.append(record)
        if not is_valid(record):
            return False
        rivals = self._valid[_key(record.workload, record.target)]
        rivals.append(record)
        rivals.sort(key=cost)
        return rivals[0] is record

    def best(self, workload: Any, target: Any) -> list[Any]:
        return self._valid.get(_key(workload, target), [])


def _key(workload: Any, target: Any) -> tuple[int, str]:
    return tvm_ffi.structural_hash(workload.mod), wire.target_text(target)
