"""CPU validation: our build of a record against TVM 0.19's, and the time to reach a verdict."""

import os
import random
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import DATA, LEGACY_PYTHON, Row, seconds
from tophub_server.autotvm.defaults.cpu import adapt
from tophub_server.core.records import Record
from tophub_server.core.registry import BUILTIN
from tophub_server.core.targets import parse_target
from tophub_server.formats.log import read_file
from tophub_server.validation.runner import Runner, RunnerSettings

PACKAGES = ("llvm_v0.04.log", "arm_cpu_v0.08.log")
BUILDS_OF_EACH_TEMPLATE = 5
ROUNDS = 3
VALIDATIONS = 31
PEER = Path(__file__).parent / "peers" / "autotvm_cpu.py"


def measure() -> Iterator[Row]:
    records = [record for name in PACKAGES for record in read_file(DATA / "tophub" / name).records]
    yield _build_speed(records)
    yield _validation_time(random.Random(0).sample(records, VALIDATIONS))
    yield _suggestion_time(records)


def _build_speed(records: list[Record]) -> Row:
    """Both builds are for this processor, on one thread, of the function that AutoTVM times."""
    os.environ.update(TVM_NUM_THREADS="1", TOPHUB_LOCATION="NONE")
    by_template = defaultdict(list)
    for record in records:
        by_template[record.template].append(record)
    pipe = subprocess.PIPE
    with subprocess.Popen([LEGACY_PYTHON, PEER], stdin=pipe, stdout=pipe) as peer:
        ratios = {
            template: [
                _ratio(record, peer)
                for record in random.Random(0).sample(group, BUILDS_OF_EACH_TEMPLATE)
            ]
            for template, group in by_template.items()
        }
    every = [ratio for group in ratios.values() for ratio in group]
    means = (f"{name} {statistics.geometric_mean(group):.2f}" for name, group in ratios.items())
    return Row(
        "Run time of our CPU build over TVM 0.19's, geometric mean",
        statistics.geometric_mean(every),
        "×",
        must=1.25,
        goal=1.0,
        detail=f"{len(every)} records, from {min(every):.2f} to {max(every):.2f}; "
        + ", ".join(means),
    )


def _ratio(record: Record, peer: subprocess.Popen[bytes]) -> float:
    ours = _our_timer(record)
    _ask(peer, record.text.strip())
    rounds = [(ours(), _ask(peer, b"")) for _ in range(ROUNDS)]
    return min(time for time, _ in rounds) / min(time for _, time in rounds)


def _ask(peer: subprocess.Popen[bytes], line: bytes) -> float:
    assert peer.stdin and peer.stdout
    peer.stdin.write(line + b"\n")
    peer.stdin.flush()
    return float(peer.stdout.readline())


def _our_timer(record: Record) -> Callable[[], float]:
    import tvm

    from tophub_server.autotvm.cpu import render
    from tophub_server.validation.engines.cpu.compiler import build

    function = render(BUILTIN.signature(record.key), record.config).function
    module = build(function, (("mcpu", tvm.target.codegen.llvm_get_system_cpu()),))
    arrays = [
        tvm.runtime.tensor(np.ones([int(extent) for extent in buffer.shape], str(buffer.dtype)))
        for buffer in function.params
    ]
    timer = module.time_evaluator("main", tvm.cpu(), number=1, repeat=2)
    return lambda: timer(*arrays).min


def _validation_time(records: list[Record]) -> Row:
    verdicts = []
    with Runner(RunnerSettings(jobs=1)) as runner:
        times = [seconds(lambda r=r: verdicts.extend(runner.validate([r]))) for r in records]
    assert all(verdict.verdict == "correct" for verdict in verdicts), verdicts
    return Row(
        "Median time to validate a published CPU record",
        statistics.median(times),
        " s",
        must=3.0,
        detail=f"{len(records)} seeded records in one child; the first, which starts it, "
        f"took {times[0]:.1f} s and the slowest other {max(times[1:]):.1f} s",
    )


def _suggestion_time(records: list[Record]) -> Row:
    stored = [(BUILTIN.signature(record.key), record.config) for record in records]
    target = parse_target("llvm -mcpu=core-avx2")
    times = [
        seconds(partial(adapt, asked, target, stored[index + 1 : index + 6]))
        for index, (asked, _) in enumerate(stored)
    ]
    return Row(
        "Time to fit a CPU suggestion, 99th percentile",
        statistics.quantiles(times, n=100)[-1] * 1e3,
        " ms",
        must=50.0,
        detail=f"{len(times):,} published workloads",
    )
