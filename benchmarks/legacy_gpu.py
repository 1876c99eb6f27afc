"""The legacy engine on GPU records without a GPU: its verdicts, and the time to reach one."""

import os
import random
import statistics
from collections import Counter
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import DATA, LEGACY_PYTHON, Row, seconds
from tests.support.cuda import gpu_runs
from tophub_server.core.records import Record
from tophub_server.core.verdicts import Verdict
from tophub_server.formats.log import read_file
from tophub_server.validation.case import ValidationOptions
from tophub_server.validation.runner import Runner, RunnerSettings

SAMPLE = int(os.environ.get("TOPHUB_BENCHMARK_DRAWS", "20"))
"""From each log. With 1,000, every record is run."""
LOGS = {
    "tophub/mali_v0.06.log": ("mali",),
    "wild/autotvm02_cuda_rtx2070.json": ("conv3d", "group_conv"),
    "wild-operators/cuda_int8_format01.log": ("conv2d",),
}


def measure() -> Iterator[Row]:
    with Runner(RunnerSettings(ValidationOptions(python=str(LEGACY_PYTHON)), jobs=1)) as runner:
        yield _agreement(runner)
        for name, words in LOGS.items():
            records = read_file(DATA / name).records
            records = [each for each in records if any(word in each.template for word in words)]
            random.Random(0).shuffle(records)
            yield _validation_time(runner, name, records[:SAMPLE])


def _agreement(runner: Runner) -> Row:
    """A 3D convolution with output_padding reads past its input even where PoCL was lucky."""
    rows = gpu_runs(DATA)
    verdicts = runner.validate([record for record, _ in rows])
    differing = sum(
        verdict.verdict != ("wrong_result" if row["wrong_outputs"] else "correct")
        for (record, row), verdict in zip(rows, verdicts, strict=True)
        if row["wrong_outputs"] or not ("conv3d_tr" in record.template and any(record.key[-1]))
    )
    return Row("Verdicts that differ from runs on PoCL", differing, "", 0, detail=f"of {len(rows)}")


def _validation_time(runner: Runner, name: str, records: list[Record]) -> Row:
    verdicts: list[Verdict] = []

    def validate(record: Record) -> None:
        verdicts.extend(runner.validate([record]))

    times = [seconds(partial(validate, record)) for record in records]
    tally = Counter(verdict.verdict for verdict in verdicts)
    detail = f"{dict(tally)}; the slowest {max(times):.1f} s"
    median = statistics.median(times)
    return Row(f"Median legacy validation, {name}", median, " s", 5, 2, detail=detail)
