"""How much of a tuned record's gain over the rule is left when it is adapted to another batch."""

import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.s_tir.meta_schedule.database import MemoryDatabase, TuningRecord

from benchmarks.harness import Row
from tests.support.servers import Server
from tophub_server.client import Client
from tophub_server.compiler import records as wire
from tophub_server.compiler import running, targets
from tophub_server.compiler.rules.space import Config
from tophub_server.compiler.splitting import split
from tophub_server.compiler.suggestions import spaces
from tophub_server.integrations.meta_schedule import Database, compile_model

TRIALS = 30
WORTH_KEEPING = 1.2
BATCH = 4

LAYERS = {
    "3×3, 64 channels at 56×56": ((56, 56, 64), (3, 3, 64, 64), 1),
    "1×1, 1024 to 256 channels at 14×14": ((14, 14, 1024), (1, 1, 1024, 256), 1),
    "depthwise 3×3, 144 channels at 56×56": ((56, 56, 144), (3, 3, 1, 144), 144),
    "32 groups, 3×3, 128 channels at 56×56": ((56, 56, 128), (3, 3, 4, 128), 32),
    "64 rows times 1536×384": ((64, 1536), (1536, 384), 1),
    "8 rows times 4096×1024": ((8, 4096), (4096, 1024), 1),
    "197 rows times 64×197": ((197, 64), (64, 197), 1),
    "77 rows times 64×77": ((77, 64), (64, 77), 1),
}
"""One image's shape with channels last, the weight's shape, and the groups."""

Run = Callable[[], Any]


def measure() -> Iterator[Row]:
    target = targets.resolve(threads=1)
    running.use_threads(1)
    gains = {}
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), "--no-starter") as server:
        client = Client(server.url, server.token, cache=False)
        for number, (name, layer) in enumerate(LAYERS.items()):
            record, gains[name] = _search(layer, target)
            if gains[name] >= WORTH_KEEPING:
                client.upload(f"layer{number}", wire.stream([record]))
                database = Database(f"layer{number}", client=client, suggest=True)
                yield _kept(name, layer, target, database, gains[name])
    yield Row(
        f"Largest gain over the rule in {TRIALS} trials, at batch 1",
        max(gains.values()),
        "×",
        must=WORTH_KEEPING,
        higher_is_better=True,
        detail="; ".join(f"{name} {gain:.2f}×" for name, gain in gains.items()),
    )


def _kept(name: str, layer: Any, target: Any, database: Any, gain: float) -> Row:
    model = _model(layer, BATCH)
    by_rule, adapted = _built(model, target, None), _built(model, target, database)
    (source,) = {outcome.source for outcome in database.outcomes}
    assert source.endswith("adapted"), database.summary()
    np.testing.assert_allclose(adapted().numpy(), by_rule().numpy(), rtol=1e-3, atol=1e-3)
    rule_s, adapted_s = _least_seconds(by_rule, adapted, rounds=30)
    return Row(
        f"Share of a batch-1 record's gain that is kept at batch {BATCH}: {name}",
        100 * (rule_s / adapted_s - 1) / (gain - 1),
        "%",
        must=50,
        higher_is_better=True,
        detail=f"{gain:.2f}× the rule at batch 1; {rule_s / adapted_s:.2f}× at batch {BATCH}, "
        f"{adapted_s * 1e3:.2f} ms against {rule_s * 1e3:.2f} ms; one thread",
    )


def _search(layer: Any, target: Any) -> tuple[Any, float]:
    """A climb through the rule's space. The winner is timed again, so that luck does not count."""
    model = _model(layer, 1)
    (kernel,) = split(model, target).kernels
    space, rng = next(spaces(kernel)), random.Random(0)

    def trial(config: Config) -> tuple[Any, Run]:
        database = MemoryDatabase()
        workload = database.commit_workload(kernel.module)
        record = wire.scheduled_record(space.apply(config), workload, target, [1e-3])
        database.commit_tuning_record(record)
        return record, _built(model, target, database)

    best = space.pick()
    record, by_rule = trial(best)
    fastest, tried = by_rule, {best}
    while len(tried) <= TRIALS and (left := [c for c in space.neighbours(best) if c not in tried]):
        config = rng.choice(left)
        tried.add(config)
        candidate, run = trial(config)
        incumbent_s, candidate_s = _least_seconds(fastest, run, rounds=7)
        if candidate_s < 0.98 * incumbent_s:
            best, record, fastest = config, candidate, run
    rule_s, best_s = _least_seconds(by_rule, fastest, rounds=60)
    return TuningRecord(
        record.trace, record.workload, [best_s], target, record.args_info
    ), rule_s / best_s


def _model(layer: Any, batch: int) -> Any:
    image, weights, groups = layer
    data = relax.Var("data", relax.TensorType((batch, *image), "float32"))
    weight = relax.const(np.random.default_rng(0).standard_normal(weights, "float32") / 30)
    builder = relax.BlockBuilder()
    with builder.function("main", [data]):
        with builder.dataflow():
            if len(weights) == 2:
                value = relax.op.matmul(data, weight)
            else:
                layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
                pad = weights[0] // 2
                value = relax.op.nn.conv2d(data, weight, padding=pad, groups=groups, **layouts)
            output = builder.emit_output(relax.op.nn.relu(value))
        builder.emit_func_output(output)
    return builder.get()


def _built(model: Any, target: Any, database: Any) -> Run:
    main = relax.VirtualMachine(compile_model(model, target, database), tvm.cpu())["main"]
    shape = [int(extent) for extent in model["main"].params[0].ty.shape.values]
    data = tvm.runtime.tensor(np.random.default_rng(1).standard_normal(shape, "float32"))
    return lambda: main(data)


def _least_seconds(*runs: Run, rounds: int) -> list[float]:
    """This thread's CPU time. The runs take turns, so that a busy spell slows them all."""
    least = [float("inf")] * len(runs)
    for _ in range(rounds):
        for number, run in enumerate(runs):
            start = time.thread_time()
            run()
            least[number] = min(least[number], time.thread_time() - start)
    return least
