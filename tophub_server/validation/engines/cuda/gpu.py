"""Runs and times a compiled program on an NVIDIA GPU.

It goes through the driver, so it needs no CUDA installation. TVM's own runtime needs CUDA 13,
which has dropped every GPU of the published logs.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tophub_server.kernels.cuda.program import Kernel, Program
from tophub_server.validation.compare import poisoned
from tophub_server.validation.references import Array

_BATCH_SECONDS = 0.02
_LONGEST_BATCH = 1000
_BATCHES = 5
_DEFAULT_STREAM = 0


class DriverError(Exception):
    """The GPU could not be made ready, which says nothing about the kernel."""


class KernelFailed(Exception):
    """The GPU refused a launch, or stopped a kernel."""


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    arch: str
    handle: Any


@dataclass(frozen=True, slots=True)
class _Call:
    """A kernel that is ready to launch."""

    kernel: Kernel
    function: Any
    pointers: Array
    parameters: Array
    """The address of each of `pointers`, which is how the driver takes arguments."""


@cache
def find_gpu() -> Gpu | None:
    """The first GPU that `CUDA_VISIBLE_DEVICES` leaves visible."""
    try:
        _call("cuInit", 0)
        handle = _call("cuDeviceGet", 0)
        name = _call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        major, minor = (_capability(handle, part) for part in ("MAJOR", "MINOR"))
    except (ImportError, RuntimeError, DriverError):
        return None
    return Gpu(name, f"sm_{major}{minor}", handle)


def run(gpu: Gpu, program: Program, cubin: bytes, inputs: Sequence[Array], output: Array) -> float:
    """Fill `output`, and return the seconds of one run. Raises `KernelFailed` or `DriverError`."""
    between = program.buffers[len(inputs) + 1 :]
    arrays = [*inputs, output, *(poisoned(tensor.shape, tensor.dtype) for tensor in between)]
    with _context(gpu) as cleanup:
        module = _call("cuModuleLoadData", cubin)
        cleanup.callback(_driver().cuModuleUnload, module)
        memory = [_upload(np.ascontiguousarray(array), cleanup) for array in arrays]
        calls = [_prepare(module, kernel, memory) for kernel in program.kernels]
        events = [_event(cleanup), _event(cleanup)]
        try:
            _seconds(calls, 1, events)
            _call("cuMemcpyDtoH", output.ctypes.data, memory[len(inputs)], output.nbytes)
            timed = kernels_of_each_inference(program)
            return _time([call for call in calls if call.kernel.name in timed], events)
        except DriverError as error:
            raise KernelFailed(str(error)) from None


def kernels_of_each_inference(program: Program) -> list[str]:
    """Leave out those that see only weights: a model runs them once, and AutoTVM skips them."""
    from_data, names = {0}, []
    for kernel in program.kernels:
        if from_data.intersection(kernel.arguments):
            from_data.update(kernel.arguments)
            names.append(kernel.name)
    return names


@contextmanager
def _context(gpu: Gpu) -> Iterator[ExitStack]:
    """Releasing the context destroys it, so a kernel's failure does not outlive its run."""
    with ExitStack() as cleanup:
        context = _call("cuDevicePrimaryCtxRetain", gpu.handle)
        cleanup.callback(_driver().cuDevicePrimaryCtxRelease, gpu.handle)
        _call("cuCtxSetCurrent", context)
        yield cleanup


def _upload(array: Array, cleanup: ExitStack) -> Any:
    pointer = _call("cuMemAlloc", array.nbytes)
    cleanup.callback(_driver().cuMemFree, pointer)
    _call("cuMemcpyHtoD", pointer, array.ctypes.data, array.nbytes)
    return pointer


def _event(cleanup: ExitStack) -> Any:
    event = _call("cuEventCreate", 0)
    cleanup.callback(_driver().cuEventDestroy, event)
    return event


def _prepare(module: Any, kernel: Kernel, memory: Sequence[Any]) -> _Call:
    function = _call("cuModuleGetFunction", module, kernel.name.encode())
    pointers = np.array([int(memory[position]) for position in kernel.arguments], np.uint64)
    addresses = [pointers.ctypes.data + pointers.itemsize * i for i in range(len(pointers))]
    return _Call(kernel, function, pointers, np.array(addresses, np.uint64))


def _time(calls: Sequence[_Call], events: Sequence[Any]) -> float:
    once = max(_seconds(calls, 1, events), _BATCH_SECONDS / _LONGEST_BATCH)
    runs = math.ceil(_BATCH_SECONDS / once)
    return statistics.median(_seconds(calls, runs, events) for _ in range(_BATCHES)) / runs


def _seconds(calls: Sequence[_Call], runs: int, events: Sequence[Any]) -> float:
    start, end = events
    _call("cuEventRecord", start, _DEFAULT_STREAM)
    for call in list(calls) * runs:
        shape = (*call.kernel.launch.grid, *call.kernel.launch.block)
        arguments = call.parameters.ctypes.data
        _call("cuLaunchKernel", call.function, *shape, 0, _DEFAULT_STREAM, arguments, 0)
    _call("cuEventRecord", end, _DEFAULT_STREAM)
    _call("cuEventSynchronize", end)
    return float(_call("cuEventElapsedTime", start, end)) / 1000


def _capability(handle: Any, part: str) -> int:
    name = f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"
    attribute = getattr(_driver().CUdevice_attribute, name)
    return int(_call("cuDeviceGetAttribute", attribute, handle))


@cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None
