"""TVM 0.19's transposed templates on random operators, against the faults that we declare."""

import os
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import LEGACY_PYTHON, Row
from tophub_server.core.registry import BUILTIN
from tophub_server.formats import log
from tophub_server.validation.case import ValidationOptions
from tophub_server.validation.runner import Runner, RunnerSettings

DRAWS = int(os.environ.get("TOPHUB_BENCHMARK_DRAWS", "60"))
"""For each template."""


def measure() -> Iterator[Row]:
    peer = Path(__file__).with_name("peers") / "random_transposed.py"
    environment = os.environ | {"TOPHUB_LOCATION": "NONE"}
    text = subprocess.check_output([LEGACY_PYTHON, peer, "0", str(DRAWS)], env=environment)
    records = log.read([text]).records
    with Runner(RunnerSettings(ValidationOptions(python=str(LEGACY_PYTHON)), jobs=1)) as runner:
        verdicts = runner.validate(records)
    tallies: dict[str, Counter[str]] = {}
    for record, verdict in zip(records, verdicts, strict=True):
        is_declared = BUILTIN.template_fault(BUILTIN.signature(record.key), record.config)
        outcome = verdict.verdict + (" (warned of)" if is_declared else "")
        tallies.setdefault(record.template, Counter())[outcome] += 1
    for template, tally in tallies.items():
        detail = ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common())
        silent = tally["wrong_result"] + tally["crashed"]
        yield Row(f"Faults of {template} without a warning", silent, "", 0, detail=detail)
