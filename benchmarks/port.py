"""A Relax model built from ported `llvm_v0.04` records, beside its unscheduled build."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.s_tir.meta_schedule.database import MemoryDatabase
from tvm.s_tir.meta_schedule.relax_integration import compile_relax

from benchmarks.harness import DATA, Row, median_seconds
from examples.relax_model import RESNET_STAGE
from tests.support.servers import Server
from tophub_server.client import Client
from tophub_server.integrations.meta_schedule import Database


def measure() -> Iterator[Row]:
    processor = str(tvm.target.codegen.llvm_get_system_cpu())
    target = {"kind": "llvm", "mcpu": processor}
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), "--no-starter") as server:
        server.import_file(DATA / "tophub/llvm_v0.04.log")
        database = Database(client=Client(server.url, cache=False), strict=True)
        ported = compile_relax(database, RESNET_STAGE.module(), target, None)
    unscheduled = compile_relax(MemoryDatabase(), RESNET_STAGE.module(), target, None)

    # The unscheduled build has no parallel loop, so more threads would flatter the ratio.
    tvm.get_global_func("runtime.config_threadpool")(1, 1)
    ours, plain = _seconds(ported, repeats=21), _seconds(unscheduled, repeats=5)
    yield Row(
        "Ported Relax model, speed against the unscheduled build",
        plain / ours,
        "×",
        must=10,
        higher_is_better=True,
        detail=f"{ours * 1e3:.1f} ms against {plain * 1e3:.0f} ms; three convolution, bias and "
        f"ReLU layers of ResNet-18, one thread of {processor}",
    )


def _seconds(executable: Any, repeats: int) -> float:
    RESNET_STAGE.check(executable)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    image = tvm.runtime.tensor(RESNET_STAGE.input)
    return median_seconds(lambda: main(image), repeats)
