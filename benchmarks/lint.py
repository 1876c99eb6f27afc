"""Lint, reading included, beside TVM 0.19's `load_from_file`, which only reads."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import DATA, LEGACY_PYTHON, Row
from tophub_server.core.targets.kinds import PINNED_PACKAGES

REPEATS = 5

# Each side runs in a fresh process, so that no cache is warm, and is timed after its imports.
_TIMED = """
import logging, sys, time
{imports}
logging.disable(logging.WARNING)
start = time.process_time()
count = sum({count} for path in sys.argv[1:])
print(count, time.process_time() - start)
"""
_OURS = _TIMED.format(
    imports="""
from tophub_server.cli.commands.lint import lint_source
from tophub_server.core.registry import BUILTIN, DEFAULT_RELEASE
""",
    count="lint_source(path, BUILTIN, DEFAULT_RELEASE)[0]",
)
_TVM = _TIMED.format(
    imports="from tvm.autotvm.record import load_from_file",
    count="len(list(load_from_file(path)))",
)


def measure() -> Iterator[Row]:
    pinned = [DATA / "tophub" / f"{name}_{v}.log" for name, v in PINNED_PACKAGES.items()]
    yield _compared("the ten pinned packages", pinned)
    with tempfile.TemporaryDirectory() as folder:
        # A tuner tries many configs for each key; this repeats published ones 20 times.
        trials = Path(folder) / "trials.log"
        lines = (DATA / "tophub" / "cuda_v0.08.log").read_bytes().splitlines(keepends=True)
        trials.write_bytes(b"".join(line * 20 for line in lines))
        yield _compared("20 trials a key", [trials])


def _compared(name: str, files: list[Path]) -> Row:
    rates = [
        (_rate(sys.executable, _OURS, files), _rate(LEGACY_PYTHON, _TVM, files))
        for _ in range(REPEATS)
    ]
    ours, theirs = map(max, zip(*rates, strict=True))
    return Row(
        f"Records a second, lint over TVM 0.19's load_from_file: {name}",
        ours / theirs,
        "×",
        must=5,
        goal=10,
        higher_is_better=True,
        detail=f"{ours:,.0f} and {theirs:,.0f} records a CPU second, best of {REPEATS}",
    )


def _rate(python: str | Path, program: str, files: list[Path]) -> float:
    environment = os.environ | {"TOPHUB_LOCATION": "NONE", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [python, "-c", program, *files], env=environment, capture_output=True, text=True, check=True
    )
    count, seconds = done.stdout.split()[-2:]
    return int(count) / float(seconds)
