"""Seeded random graphs against onnxruntime. It prints each that is not right to stderr."""

import sys
from collections import Counter
from collections.abc import Iterator

from benchmarks.harness import Row
from benchmarks.onnx_cases import outcomes

GRAPHS = 5000


def measure() -> Iterator[Row]:
    found = outcomes("tests.support.random_graphs", ({"seed": seed} for seed in range(GRAPHS)))
    for arguments, kind, reason in found:
        if kind != "right":
            print(kind, arguments["seed"], reason, file=sys.stderr)
    counts = Counter(kind for _, kind, _ in found)
    detail = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
    faults = counts["wrong"] + counts["crashed"]
    yield Row("Random graphs that are wrong, or crash", faults, "", must=0, detail=detail)
