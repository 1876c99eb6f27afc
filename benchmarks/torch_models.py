"""PyTorch's two ways in: a `.pt2` beside the ONNX build, and `torch.compile` beside PyTorch's."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import tvm

from benchmarks import exports, networks
from benchmarks.harness import Row
from tests.support.servers import free_port, tophub
from tophub_server.compiler import running
from tophub_server.execution import timing
from tophub_server.integrations.pytorch import FallbackWarning

_ROUNDS = 15


def measure() -> Iterator[Row]:
    os.environ["TOPHUB_URL"] = f"http://127.0.0.1:{free_port()}"
    torch.set_num_threads(1)
    running.use_threads(1)
    models = {
        "ResNet-18": (networks.resnet(18), [exports.image(224)]),
        "DistilBERT": (networks.distilbert(), [*exports.tokens(exports.MINILM).values()]),
    }
    for name, (net, inputs) in models.items():
        tensors = tuple(map(torch.from_numpy, inputs))
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            yield _exported(name, net.eval(), tensors, Path(folder))
            yield from _compiled(name, net, tensors)


def _exported(name: str, net: torch.nn.Module, tensors: tuple, folder: Path) -> Row:
    torch.export.save(torch.export.export(net, tensors), folder / "model.pt2")
    torch.onnx.export(net, tensors, folder / "model.onnx", verbose=False)
    runs = []
    for file in ("model.pt2", "model.onnx"):
        library = folder / f"{file}.so"
        tophub("build", folder / file, "--threads", "1", "-o", library).check_returncode()
        inputs = [each.numpy() for each in tensors]
        runs.append(running.Run(tvm.runtime.load_module(str(library)), inputs))
    return _row(f"{name}'s .pt2, against its ONNX build", *_times(runs), 1.1)


def _compiled(name: str, net: torch.nn.Module, tensors: tuple) -> Iterator[Row]:
    forms = torch.compile(net, backend="tophub"), net, torch.compile(net, backend="inductor")
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        for form in forms:
            torch.testing.assert_close(form(*tensors), net(*tensors), rtol=1e-3, atol=1e-4)
    ours, eager, inductor = _times([partial(form, *tensors) for form in forms])
    yield _row(f"{name} under torch.compile, against eager PyTorch", ours, eager, 1, 0.8)
    yield _row("The same, against Inductor", ours, inductor, 1, 0.8)


def _times(runs: Sequence[Callable[[], object]]) -> list[float]:
    timers = [timing.timer(run, clock=time.thread_time) for run in runs]
    return [*map(min, zip(*islice(timing.by_turns(timers), _ROUNDS), strict=True))]


def _row(measure: str, ours: float, theirs: float, must: float, goal: float | None = None) -> Row:
    detail = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms"
    return Row(measure, ours / theirs, "×", must, goal, detail=detail)
