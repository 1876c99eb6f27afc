"""Whole models built with no tuning and an empty server, beside onnxruntime.

`python -m benchmarks.models FOLDER build|time` runs one half, and keeps the builds in FOLDER.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import ROOT, Row, median_seconds, seconds
from tests.support.servers import Server

THREADS = (1, 2)
_ROUNDS, _RUNS = 5, 7
_SETTLE_SECONDS = 0.1
"""Both runtimes' idle threads spin for a while, and would take a core from the other's."""


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        build(Path(name))
        yield from compare(Path(name))


def build(folder: Path) -> None:
    """As a user does: `tophub build MODEL -o LIBRARY`."""
    import onnx

    from benchmarks.model_zoo import MODELS

    took = {}
    with Server(folder / "server", "--no-starter") as server:
        server.env["TOPHUB_CACHE"] = str(folder / "cache")
        for name, make in MODELS.items():
            model, library = folder / f"{name}.onnx", folder / f"{name}.so"
            onnx.save(make(), model)
            arguments = ("build", model, "-o", library, "--threads", max(THREADS))
            took[name] = seconds(lambda: server.cli(*arguments).check_returncode())  # noqa: B023
    (folder / "build.json").write_text(json.dumps(took))


def compare(folder: Path) -> Iterator[Row]:
    errors = []
    for threads in THREADS:
        # TVM sizes its thread pool once in a process.
        command = [sys.executable, "-m", "benchmarks.models", folder, "child"]
        environment = os.environ | {"TVM_NUM_THREADS": str(threads)}
        results = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
        on = "one thread" if threads == 1 else f"{threads} threads"
        for name, (ours, theirs, error) in results.items():
            errors.append(error)
            detail = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms"
            yield Row(f"{name}, {on}, against onnxruntime", ours / theirs, "×", 2.5, detail=detail)
        mean = statistics.geometric_mean(ours / theirs for ours, theirs, _ in results.values())
        yield Row(f"Geometric mean of those, {on}", mean, "×", must=1.5, goal=1.2)
    detail = "as a share of the largest output"
    yield Row("Largest difference from onnxruntime", max(errors), "", must=1e-5, detail=detail)
    took = json.loads((folder / "build.json").read_text())
    detail = ", ".join(f"{name} {each:.0f} s" for name, each in took.items())
    yield Row("`tophub build` of ResNet-50", took["ResNet-50"], " s", must=60, detail=detail)


def _time_model(folder: Path, name: str) -> tuple[float, float, float]:
    """Our time, onnxruntime's, and the difference of the outputs. The two take turns."""
    import onnx
    import onnxruntime
    import tvm

    from benchmarks.model_zoo import inputs
    from tests.support.outputs import max_error
    from tophub_server.compiler.running import Run

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["TVM_NUM_THREADS"])
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(folder / f"{name}.onnx", options)
    values = inputs(onnx.load(folder / f"{name}.onnx"))
    ours = Run(tvm.runtime.load_module(str(folder / f"{name}.so")), list(values.values()))
    error = max_error(ours.outputs(), session.run(None, values))

    def turn(work: object) -> float:
        time.sleep(_SETTLE_SECONDS)
        return median_seconds(work, _RUNS)

    rounds = [(turn(ours), turn(lambda: session.run(None, values))) for _ in range(_ROUNDS)]
    return *map(min, zip(*rounds, strict=True)), error


if __name__ == "__main__":
    from benchmarks.__main__ import show

    folder, step = Path(sys.argv[1]).resolve(), sys.argv[2]
    if step == "build":
        build(folder)
    elif step == "child":
        names = json.loads((folder / "build.json").read_text())
        print(json.dumps({name: _time_model(folder, name) for name in names}))
    else:
        print("\n".join(map(show, compare(folder))))
