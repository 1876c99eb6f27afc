"""How soon the command answers."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, seconds


def measure() -> Iterator[Row]:
    commands = (
        [str(Path(sys.executable).with_name("tophub")), "--help"],
        [sys.executable, "-c", "import fastapi"],
    )
    rounds = [[seconds(partial(subprocess.check_output, c)) for c in commands] for _ in range(15)]
    ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    name = '`tophub --help`, against `python -c "import fastapi"`'
    yield Row(name, ours / theirs, "×", 1, 0.5, detail=f"{ours:.0f} ms; {theirs:.0f} ms")
