"""What it costs to be sure: the check in a build's time, and the guards in a library's."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import onnx

from benchmarks.harness import Row, seconds
from benchmarks.model_zoo import MODELS, inputs
from tests.support.servers import Server
from tophub_server.compiler import backends, frontend, instructions, running, targets
from tophub_server.compiler.build import build
from tophub_server.compiler.passes import guards, ieee
from tophub_server.compiler.suggestions import Rules
from tophub_server.execution import timing

_BUILDS, _ROUNDS = 3, 150


def measure() -> Iterator[Row]:
    running.use_threads(1)
    with tempfile.TemporaryDirectory() as name:
        for model, make in MODELS.items():
            onnx.save(make(), Path(name, f"{model}.onnx"))
        yield _check(Path(name))
        yield from (_guards(Path(name, f"{model}.onnx")) for model in MODELS)


def _check(folder: Path) -> Row:
    with Server(folder / "server", "--no-starter") as server:

        def timed(*options: str) -> float:
            arguments = "build", folder / "ResNet-50.onnx", "-o", folder / "model.so", *options
            return seconds(lambda: server.cli(*arguments).check_returncode())

        pairs = [(timed(), timed("--no-check")) for _ in range(_BUILDS)]
    checked, unchecked = map(min, zip(*pairs, strict=True))
    detail = f"{checked:.1f} s against {unchecked:.1f} s"
    return Row(
        "ResNet-50's build, against one unchecked",
        checked / unchecked,
        "×",
        1.3,
        1.15,
        detail=detail,
    )


def _guards(path: Path) -> Row:
    module, values = frontend.load(path).module, list(inputs(onnx.load(path)).values())
    target = targets.resolve(threads=1)
    guarded = build(module, target, [Rules()]).executable
    left_out = (ieee.keep_ieee_arithmetic, instructions.check_processor)
    lowering = tuple(step for step in backends.CPU.lowering if step not in left_out)
    with ExitStack() as stack:
        stack.enter_context(patch.object(guards, "guard", lambda module: module))
        stack.enter_context(
            patch.object(backends, "BACKENDS", [replace(backends.CPU, lowering=lowering)])
        )
        bare = build(module, target, [Rules()]).executable
    timers = [timing.timer(running.Run(each, values)) for each in (guarded, bare)]
    rounds = list(islice(timing.by_turns(timers), _ROUNDS))
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    detail = " against ".join(
        f"{statistics.median(each) * 1e3:.2f} ms" for each in zip(*rounds, strict=True)
    )
    return Row(f"{path.stem}, against a build without guards", ratio, "×", 1.02, detail=detail)
