"""GPU records without a GPU: the time to reach a verdict, and to suggest a config."""

import os
import random
import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import DATA, Row, seconds
from tophub_server.autotvm.defaults.cuda import adapt
from tophub_server.core.records import Record
from tophub_server.core.registry import BUILTIN
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.launches import PLANS
from tophub_server.core.verdicts import Verdict
from tophub_server.formats.log import read_file
from tophub_server.validation.runner import Runner, RunnerSettings

VALIDATIONS = 51


def measure() -> Iterator[Row]:
    log = read_file(DATA / "tophub" / "cuda_v0.10.log")
    records = [record for record in log.records if record.template in PLANS]
    yield _validation_time(random.Random(0).sample(records, VALIDATIONS))
    yield _suggestion_time(records)


def _validation_time(records: list[Record]) -> Row:
    """Scheduling, static bounds, lowering, NVRTC, the reference and checked emulation."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    verdicts: list[Verdict] = []
    with Runner(RunnerSettings(jobs=1)) as runner:
        times = [seconds(lambda r=r: verdicts.extend(runner.validate([r]))) for r in records]
    for verdict in verdicts:
        assert (verdict.verdict, verdict.evidence) == ("correct", "emulated"), verdict
        assert "arch" in verdict.metrics, verdict.reason
    return Row(
        "Median time to validate a published CUDA record without a GPU",
        statistics.median(times),
        " s",
        must=5.0,
        goal=2.0,
        detail=f"{len(records)} seeded records in one child; the first, which starts it, "
        f"took {times[0]:.1f} s and the slowest other {max(times[1:]):.1f} s",
    )


def _suggestion_time(records: list[Record]) -> Row:
    """Each workload starts from the schedule of another, drawn at random."""
    rng, target = random.Random(0), parse_target("cuda -model=tx2")
    times = []
    for record in records:
        donor = rng.choice([other for other in records if other.template == record.template])
        nearest = [(BUILTIN.signature(donor.key), donor.config)]
        times.append(seconds(partial(adapt, BUILTIN.signature(record.key), target, nearest)))
    return Row(
        "Time to fit a CUDA suggestion, 99th percentile",
        statistics.quantiles(times, n=100)[-1] * 1e3,
        " ms",
        must=50.0,
        detail=f"{len(times):,} published workloads",
    )
