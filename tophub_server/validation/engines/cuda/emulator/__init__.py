"""Runs a device program on the CPU, with its real grid, barriers and shared memory.

The threads of many blocks execute each statement together, as array operations. That is one of
the orders that a GPU may take. The memories prove that the order cannot matter: they report each
race, each access out of bounds and each read of a cell that holds no current value.
"""

import math
from collections.abc import Sequence

import numpy as np

from tophub_server.kernels.cuda.program import Kernel, Program
from tophub_server.validation.engines.cuda.emulator.memory import GlobalBuffer
from tophub_server.validation.engines.cuda.emulator.steps import Steps
from tophub_server.validation.engines.cuda.emulator.wave import Fault, NotEmulated, Wave
from tophub_server.validation.references import Array

__all__ = ["Fault", "NotEmulated", "emulate"]

# A wave is wide enough to spread the cost of a NumPy call, and small enough to stay in cache.
_WAVE_THREADS = 1 << 15
_WAVE_CELLS = 1 << 22


def emulate(program: Program, inputs: Sequence[Array], output: Array) -> None:
    """Fill `output`, the parameter after `inputs`. Raises `Fault` or `NotEmulated`."""
    buffers = [GlobalBuffer(array, filled=True) for array in inputs]
    between = program.buffers[len(inputs) + 1 :]
    empty = [output, *(np.zeros(tensor.shape, tensor.dtype) for tensor in between)]
    buffers += [GlobalBuffer(array, filled=False) for array in empty]
    for number, kernel in enumerate(program.kernels, 1):
        try:
            _launch(kernel, [buffers[position] for position in kernel.arguments])
        except Fault as fault:
            where = f"in kernel {number}, " if len(program.kernels) > 1 else ""
            raise Fault(f"{where}{fault}") from None


def _launch(kernel: Kernel, buffers: Sequence[GlobalBuffer]) -> None:
    steps = Steps(kernel, buffers)
    for buffer in buffers:
        buffer.begin_kernel(writes=buffer in steps.written)
    blocks = range(math.prod(kernel.launch.grid))
    most = min(_WAVE_THREADS // kernel.launch.threads, _WAVE_CELLS // max(1, steps.private_cells))
    waves = math.ceil(len(blocks) / max(1, most))
    width = math.ceil(len(blocks) / waves)
    with np.errstate(all="ignore"):
        for first in blocks[::width]:
            steps.run(Wave(kernel.launch, blocks[first : first + width]))
