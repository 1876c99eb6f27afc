"""How much of what TVM 0.26 tuned is kept on today's TVM, and what signatures cost an upload."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import exports
from benchmarks.harness import ROOT, Row
from tests.support.servers import Server
from tophub_server.core.functions.graphs import function_of
from tophub_server.core.functions.outlines import outline_of
from tophub_server.execution import timing

_OLD_PYTHON = Path(os.environ.get("TOPHUB_TEST_TVM026_PYTHON", ROOT / ".venv-tvm026/bin/python"))


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(os.environ.get("TOPHUB_BENCH_KEEP") or name)
        model, tuned = exports.path_of("resnet18_open"), folder / "tuned-by-0.26"
        with Server(Path(name, "server"), "--no-starter") as server:

            def stock(python: object, *arguments: object) -> str:
                command = [python, ROOT / "benchmarks/stock_tvm.py", *arguments]
                environment = server.env | {"TVM_NUM_THREADS": "1"}
                printed = subprocess.check_output([*map(str, command)], env=environment, text=True)
                return printed.splitlines()[-1]

            if not tuned.exists():
                stock(_OLD_PYTHON, "tune", model, tuned)
            server.cli("upload", tuned, "--package", "old").check_returncode()
            old, new = (
                [float(stock(python, "time", model, *each)) for each in ((), [source])]
                for python, source in ((_OLD_PYTHON, tuned), (sys.executable, "old"))
            )
        kept = (new[0] / new[1]) / (old[0] / old[1])
        detail = "; ".join(
            f"{plain * 1e3:.0f} to {fast * 1e3:.0f} ms on {release}"
            for release, (plain, fast) in (("0.26", old), ("0.27", new))
        )
        yield Row("ResNet-18's speed-up that is kept", kept, "×", 0.9, 1, True, detail)
        yield _signatures(tuned / "database_workload.json")


def _signatures(workloads: Path) -> Row:
    def seconds(module: str) -> float:
        read = timing.timer(lambda: outline_of(function_of(module)), clock=time.thread_time)
        return min(read() for _ in range(5))

    times = [seconds(json.loads(line)[1]) for line in workloads.read_text().splitlines()]
    detail = f"the mean of its {len(times)} workloads; the slowest takes {max(times) * 1e3:.1f} ms"
    return Row("A signature", statistics.mean(times) * 1e3, " ms", 5, detail=detail)
