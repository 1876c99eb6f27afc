"""Running and timing a kernel, between guards that show a stray access."""

import math
from typing import Any

import msgspec

from tophub_server.autotvm.cpu.rendering import Rendering
from tophub_server.autotvm.cpu.unscheduled import unscheduled
from tophub_server.compiler.analysis.blocks import tensor_of
from tophub_server.core.operators.family import Operator
from tophub_server.core.targets.processors import Processor
from tophub_server.execution.devices import TvmDevice
from tophub_server.execution.guards import Argument
from tophub_server.execution.protocol import running, summary
from tophub_server.validation.case import Case, rpc_address
from tophub_server.validation.compare import poisoned
from tophub_server.validation.devices import CpuSetup, setup_for
from tophub_server.validation.engines.cpu.compiler import build
from tophub_server.validation.failures import RecordFailed
from tophub_server.validation.references import Array

MAX_UNSCHEDULED_PRODUCTS = 10**10
"""The unscheduled operator takes a few nanoseconds for each; past this it is not timed."""

_unscheduled_times: dict[tuple[object, ...], float] = {}


def device_for(case: Case) -> tuple[TvmDevice, CpuSetup]:
    device = TvmDevice(rpc_address(case.options.rpc))
    processor = msgspec.convert(device.processor(case.target.options.get("mtriple")), Processor)
    return device, setup_for(case.target, processor, case.options.device)


def run(module: Any, arguments: list[Argument], device: TvmDevice, setup: CpuSetup) -> list[Any]:
    """Run a record's kernel once. Gives each argument's contents and damage."""
    # Fetching the function is what makes LLVM generate its code, which is no part of the run.
    function = module["main"]
    try:
        with running(setup.evidence):
            function(*(argument.tensor for argument in arguments))
            return [argument.inspect() for argument in arguments]
    except RuntimeError as error:
        # A lost connection looks no different from a crash, so it is evidence of nothing.
        evidence = None if device.session else setup.evidence
        reason = f"the kernel failed as it ran: {summary(error)}"
        raise RecordFailed("run_failed", evidence, reason) from None


def seconds(module: Any, arguments: list[Argument], device: TvmDevice) -> float:
    return device.seconds(module, "main", [argument.tensor for argument in arguments])


def arguments_of(
    kernel: Rendering, data: Array, weights: Array, device: TvmDevice
) -> list[Argument]:
    output = tensor_of(kernel.function.params[-1])
    return [
        Argument("data", kernel.pack_data(data), device),
        Argument("weights", kernel.pack_weights(weights), device),
        Argument("output", poisoned(output.shape, output.dtype), device, writable=True),
    ]


def unscheduled_seconds(
    operator: Operator, data: Array, weights: Array, device: TvmDevice, setup: CpuSetup
) -> float | None:
    """The time of the operator with no schedule, measured once for all of its records."""
    if math.prod(operator.output_shape) * operator.terms > MAX_UNSCHEDULED_PRODUCTS:
        return None
    key = operator, setup.device, setup.options
    if key not in _unscheduled_times:
        kernel = unscheduled(operator)
        module = device.load(build(kernel.function, setup.options))
        arguments = arguments_of(kernel, data, weights, device)
        _unscheduled_times[key] = seconds(module, arguments, device)
    return _unscheduled_times[key]
