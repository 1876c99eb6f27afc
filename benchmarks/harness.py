"""What every benchmark shares: the result row, and where data and TVM 0.19 are."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("TOPHUB_TEST_DATA", ROOT.parent / "shared" / "data"))
LEGACY_PYTHON = Path(os.environ.get("TOPHUB_TEST_LEGACY_PYTHON", ROOT / ".venv-tvm019/bin/python"))


@dataclass(frozen=True)
class Row:
    measure: str
    value: float
    unit: str
    """Such as `×`, ` s` or ` MiB`."""
    must: float
    goal: float | None = None
    higher_is_better: bool = False
    detail: str = ""
    """The figures behind the value, ours and the peer's."""

    def reaches(self, bound: float) -> bool:
        return self.value >= bound if self.higher_is_better else self.value <= bound


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    return statistics.median(seconds(work) for _ in range(repeats))
