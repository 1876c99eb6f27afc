"""Hands a device program of today's TVM to the emulator."""

from collections.abc import Sequence

from tophub_server.autotvm.cuda.program import GpuProgram
from tophub_server.validation.device_code import Code, Writer
from tophub_server.validation.emulator import NotEmulated, UndefinedBehaviour, run
from tophub_server.validation.emulator.wave import ReadPolicy
from tophub_server.validation.references import Array

__all__ = ["NotEmulated", "UndefinedBehaviour", "code_of", "emulate"]


def code_of(program: GpuProgram) -> Code:
    writer = Writer()
    for tensor in program.buffers:
        writer.memory("", "global", tensor.dtype, tensor.shape)
    for kernel in program.kernels:
        for pointer, place in zip(kernel.function.params, kernel.arguments, strict=True):
            writer.places[pointer] = place
            writer.code["memories"][place]["name"] = pointer.name.removesuffix("_ptr")
        writer.kernel(kernel.function.body)
    return writer.code


def emulate(program: GpuProgram, inputs: Sequence[Array], output: Array) -> None:
    """Fill `output`, the parameter after `inputs`. Raises `UndefinedBehaviour` or `NotEmulated`.

    Our templates keep one tile in shared memory at a time, and so must never read a stale cell.
    """
    output[...] = run(code_of(program), [*inputs, output], [len(inputs)], ReadPolicy(strict=True))[
        -1
    ]
