"""Runs a built model on this machine: its time, each kernel's share, and its error."""

import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from tophub_server.compiler.passes import folding, graph
from tophub_server.core.errors import BadInput

_SECONDS_TO_TIME = 1.0
_LEAST_RUNS = 3
_MOST_ELEMENTS = 1 << 30
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2
"""For a whole model in float32 and in float16. Rounding gives the former about 1e-6."""
_PACKING_SUFFIX = re.compile(r"_(prepacked|weight_prepack)$")
"""What `SplitLayoutRewritePreproc` adds to the names of a kernel's two halves."""


@dataclass(frozen=True)
class Measured:
    seconds: float
    kernel_seconds: dict[str, float]
    max_error: float
    """Against the unscheduled build, as a share of the largest output."""
    is_right: bool


def measure(module: Any, executable: Any, device: Any = None) -> Measured:
    """Run a build of `module` on seeded inputs, and compare it with the unscheduled build."""
    inputs = seeded_inputs(module)
    run = Run(executable, inputs, device)
    outputs = run.outputs()
    error = max_error(outputs, Run(unscheduled(module), inputs).outputs())
    is_coarse = any(each.dtype.kind == "f" and each.itemsize < 4 for each in (*inputs, *outputs))
    is_right = error <= (_COARSE_TOLERANCE if is_coarse else _TOLERANCE)
    return Measured(run.seconds(), run.kernel_seconds(), error, is_right)


def use_threads(count: int) -> None:
    """For every model that this thread runs. Call it before anything is built or run.

    TVM sizes its pool once, by default at half of an x86's processors, and can only shrink it.
    """
    os.environ["TVM_NUM_THREADS"] = str(count)
    tvm.get_global_func("runtime.config_threadpool")(1, count)


def check_size(module: Any) -> None:
    """Refuse, before it is built, a model that would exhaust the memory."""
    main = module["main"]
    values = [*main.params, *(each.var for block in main.body.blocks for each in block.bindings)]
    largest = max((math.prod(graph.shape(value) or ()) for value in values), default=0)
    if largest > _MOST_ELEMENTS:
        raise BadInput(
            "a tensor has over 2³⁰ elements, 4 GiB in float32, which is too large to run"
        )


def seeded_inputs(module: Any) -> list[NDArray[Any]]:
    """Normal values; for integers 0 and 1, which are fit for an index and for a mask."""
    rng, inputs = np.random.default_rng(0), []
    for parameter in module["main"].params:
        dtype, shape = np.dtype(str(parameter.ty.dtype)), graph.shape(parameter)
        values = rng.standard_normal(shape) if dtype.kind == "f" else rng.random(shape) < 0.8
        inputs.append(np.asarray(values, dtype))
    return inputs


class Run:
    """An executable, ready to be called on the same inputs again and again."""

    def __init__(self, executable: Any, inputs: Sequence[NDArray[Any]], device: Any = None) -> None:
        self._executable, self._device = executable, device or tvm.cpu()
        self._inputs = [tvm.runtime.tensor(each, self._device) for each in inputs]
        self._main = relax.VirtualMachine(executable, self._device)["main"]

    def __call__(self) -> Any:
        result = self._main(*self._inputs)
        self._device.sync()
        return result

    def outputs(self) -> list[NDArray[Any]]:
        return _arrays(self())

    def seconds(self) -> float:
        """The median of a second's runs."""
        self()
        times: list[float] = []
        deadline = time.perf_counter() + _SECONDS_TO_TIME
        while len(times) < _LEAST_RUNS or time.perf_counter() < deadline:
            start = time.perf_counter()
            self()
            times.append(time.perf_counter() - start)
        return float(np.median(times))

    def kernel_seconds(self, runs: int = 5) -> dict[str, float]:
        """The time of all of each kernel's calls within the model, the median of a few runs."""
        machine = relax.VirtualMachine(self._executable, self._device)
        times: dict[str, NDArray[Any]] = defaultdict(lambda: np.zeros(runs))
        run, start = 0, 0.0

        def watch(_function: Any, name: str, is_before: bool, *_: Any) -> int:
            nonlocal start
            self._device.sync()
            if not is_before:
                elapsed = time.perf_counter() - start
                times[_PACKING_SUFFIX.sub("", name)][run] += elapsed
            start = time.perf_counter()
            return int(relax.VMInstrumentReturnKind.NO_OP)

        machine.set_instrument(watch)
        while run < runs:
            machine["main"](*self._inputs)
            run += 1
        return {name: float(np.median(each)) for name, each in times.items()}


def unscheduled(module: Any) -> Any:
    """The model as plain `tvm.compile` builds it for this machine, with nothing folded or fused."""
    return tvm.compile(folding.for_inference(module), "llvm")


def max_error(outputs: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """The largest difference, as a share of its output's largest value."""
    worst = 0.0
    for pair in zip(outputs, expected, strict=True):
        ours, theirs = (np.asarray(each, "float64") for each in pair)
        finite = np.isfinite(theirs)
        if ours.shape != theirs.shape or not np.isfinite(ours[finite]).all():
            return np.inf
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return np.inf
        difference = np.abs(ours[finite] - theirs[finite]).max(initial=0)
        worst = max(worst, float(difference / (np.abs(theirs[finite]).max(initial=0) or 1)))
    return worst


def _arrays(result: Any) -> list[NDArray[Any]]:
    if hasattr(result, "numpy"):
        return [result.numpy()]
    if isinstance(result, int | float):
        return [np.asarray(result)]
    return [array for each in result for array in _arrays(each)]
