"""Runs GPU kernels on the CPU, with their real grid, barriers and shared memory. It needs no TVM.

The threads of many blocks execute each statement together, as array operations. That is one of
the orders that a GPU may take. The memories prove that the order cannot matter: they report each
race and each access out of bounds. A cell that was never written holds a poison, NaN if it can.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tophub_server.core.targets.gpu_limits import GpuLimits, exceeded_limits
from tophub_server.core.targets.launches import Launch
from tophub_server.core.verdicts import Evidence, Verdict
from tophub_server.validation.compare import OutputComparison
from tophub_server.validation.device_code import Code, NotEmulated
from tophub_server.validation.emulator.memory import GlobalBuffer, poison, working_type
from tophub_server.validation.emulator.steps import Steps
from tophub_server.validation.emulator.wave import ReadPolicy, UndefinedBehaviour, Wave
from tophub_server.validation.failures import RecordFailed
from tophub_server.validation.references import Array

__all__ = ["NotEmulated", "UndefinedBehaviour", "check_limits", "judge", "run"]

# A wave is wide enough to spread the cost of a NumPy call, and small enough to stay in cache.
_WAVE_THREADS = 1 << 15
_WAVE_CELLS = 1 << 22


def check_limits(
    launches: Sequence[Launch], device: GpuLimits, evidence: Evidence = "static"
) -> dict[str, Any]:
    """The launches as metrics. Raises `RecordFailed` if one is too large for the device."""
    kernels = [launch.to_json() for launch in launches]
    if faults := [fault for launch in launches for fault in exceeded_limits(launch, device)]:
        raise RecordFailed(
            "device_limit",
            evidence,
            "; ".join(faults),
            metrics={"kernels": kernels, "device_limit": True},
        )
    return {"kernels": kernels}


def judge(
    code: Code,
    arguments: Sequence[Array],
    blank: Sequence[int],
    compare: Callable[[list[Array]], OutputComparison],
    strict: bool = False,
) -> Verdict:
    """The verdict on code that TVM built, which may refute its record.

    TVM computes whole tiles and then discards what lies outside the output. So to read a cell that
    was never written is a fault only if its poison reaches an output, unless `strict`.
    """
    reads = ReadPolicy(strict)
    try:
        comparison = compare(run(code, arguments, blank, reads))
    except UndefinedBehaviour as fault:
        return Verdict.of("undefined_behaviour", "emulated", str(fault))
    if reads.unwritten is None:
        return comparison.verdict("emulated")
    if comparison.ok:
        return comparison.verdict("emulated", f"{reads.unwritten}, but that reaches no output")
    return replace(comparison, reason=f"{reads.unwritten}; {comparison.reason}").verdict("emulated")


def run(
    code: Code, arguments: Sequence[Array], blank: Sequence[int], reads: ReadPolicy
) -> list[Array]:
    """What each argument holds afterwards. Those at the positions `blank` start unwritten.

    Raises `UndefinedBehaviour` or `NotEmulated`.
    """
    buffers = {
        place: GlobalBuffer(array.astype(working_type(array.dtype.name)), place not in blank)
        for place, array in enumerate(arguments)
    }
    for place, memory in enumerate(code["memories"]):
        if memory["scope"] == "global" and place not in buffers:
            buffers[place] = GlobalBuffer(np.full(memory["size"], poison(memory["dtype"])), False)
    for number, kernel in enumerate(code["kernels"], 1):
        reads.where = f"in kernel {number}, " if len(code["kernels"]) > 1 else ""
        try:
            _launch(Steps(kernel, code["memories"], buffers), reads)
        except UndefinedBehaviour as fault:
            raise UndefinedBehaviour(f"{reads.where}{fault}") from None
    with np.errstate(over="ignore"):
        return [
            buffers[place].values.astype(array.dtype).reshape(array.shape)
            for place, array in enumerate(arguments)
        ]


def _launch(steps: Steps, reads: ReadPolicy) -> None:
    launch = steps.launch
    blocks = range(math.prod(launch.grid))
    most = min(_WAVE_THREADS // launch.threads, _WAVE_CELLS // max(1, steps.private_cells))
    waves = math.ceil(len(blocks) / max(1, most))
    width = math.ceil(len(blocks) / waves)
    with np.errstate(all="ignore"):
        for first in blocks[::width]:
            steps.run(Wave(launch, blocks[first : first + width], reads))
