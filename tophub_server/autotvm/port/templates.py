"""Which AutoTVM templates port, under which keys their records stand, and why others cannot."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm

from tophub_server.autotvm.convolution import padded_size
from tophub_server.autotvm.cuda import depthwise, direct, transposed
from tophub_server.autotvm.port import cpu, gpu
from tophub_server.autotvm.port.fusion import NotPortable
from tophub_server.compiler.traces import TVM_ERRORS, cause
from tophub_server.core.functions.convolution import Recognised, spellings
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Config, UnusableConfig
from tophub_server.core.records.keys import Key
from tophub_server.core.registry import BUILTIN
from tophub_server.core.targets import launches


@dataclass(frozen=True)
class Port:
    name: str
    target_key: str
    """A target with this key is offered the template."""
    covers: Callable[[Convolution], bool]
    schedule: Callable[[Any, Recognised, Config], None] | None = None
    """None for a template that is looked up only to say that it cannot port."""
    tuned_as: Callable[[Convolution], Convolution] = lambda conv: conv


def _is_direct(conv: Convolution) -> bool:
    return conv.rank == 2 and conv.groups == 1 and not conv.transposed


def _is_depthwise(conv: Convolution) -> bool:
    is_one_each = conv.groups == conv.data.shape[1] == conv.kernel.shape[0] > 1
    return conv.rank == 2 and is_one_each and not conv.transposed


def _is_transposed(conv: Convolution, rank: int = 2) -> bool:
    return conv.rank == rank and conv.groups == 1 and conv.transposed


def _spread_out(conv: Convolution) -> Convolution:
    """x86 tunes a transposed convolution as a plain one over the spread and padded input."""
    inputs, filters, *size = conv.kernel.shape
    plain = conv.with_shapes((conv.batch, inputs, *padded_size(conv)), (filters, inputs, *size))
    return replace(plain, strides=(1, 1), padding=(0, 0, 0, 0), output_padding=(0, 0))


# In order of preference: an Arm target has the key `cpu` as well.
TEMPLATES = (
    Port("conv2d_nchw_spatial_pack.arm_cpu", "arm_cpu", _is_direct, cpu.spatial_pack),
    Port("depthwise_conv2d_nchw.arm_cpu", "arm_cpu", _is_depthwise, cpu.depthwise_arm),
    Port("conv2d_transpose_nchw.arm_cpu", "arm_cpu", _is_transposed, cpu.spatial_pack),
    Port("conv2d_nchw_winograd.arm_cpu", "arm_cpu", _is_direct),
    Port("conv2d_NCHWc.x86", "cpu", _is_direct, cpu.nchwc),
    Port("conv2d_NCHWc.x86", "cpu", _is_transposed, cpu.nchwc, _spread_out),
    Port("depthwise_conv2d_NCHWc.x86", "cpu", _is_depthwise, cpu.depthwise_nchwc),
    Port(launches.DIRECT, "gpu", _is_direct, gpu.fused(direct.schedule)),
    Port(launches.DEPTHWISE, "gpu", _is_depthwise, gpu.fused(depthwise.schedule)),
    Port(launches.TRANSPOSED_2D, "gpu", _is_transposed, gpu.fused(transposed.schedule_2d)),
    Port(
        launches.TRANSPOSED_1D,
        "gpu",
        partial(_is_transposed, rank=1),
        gpu.fused(transposed.schedule_1d),
    ),
    Port(launches.WINOGRAD, "gpu", _is_direct),
)
PORTABLE = frozenset(template.name for template in TEMPLATES if template.schedule)

_OBSTACLES = (
    (("winograd",), "Winograd is another algorithm, and a trace can only rearrange a given sum"),
    ((".vta",), "today's TVM has no VTA back end"),
    (
        ("int8", "tensorcore", "quantized", "dsp"),
        "its schedule is built around a tensor intrinsic and operands packed for it",
    ),
    (("cudnn", "cublas", "mkl", "dnnl", "nnpack", "miopen"), "it calls a library; it has no loops"),
    (("image2d",), "it keeps its operands in textures, which changes the function's signature"),
    (("dense", "matmul"), "it is a matrix product, and only convolutions port"),
)


def serves(name: str, target_keys: Sequence[str]) -> bool:
    return any(each.name == name and each.target_key in target_keys for each in TEMPLATES)


def covers(name: str, conv: Convolution) -> bool:
    is_unpacked = len(conv.data.shape) == len(conv.kernel.shape) == conv.rank + 2
    if conv.groups > 1 and conv.kernel.shape[1] > 1:
        return False  # AutoTVM's depthwise kernel has its channel multiplier on the second axis.
    is_plain = is_unpacked and conv.layout.startswith("NC")
    return is_plain and any(each.name == name and each.covers(conv) for each in TEMPLATES)


def obstacle(template: str) -> str:
    """Why a template that is not in `PORTABLE` does not port."""
    reasons = (reason for words, reason in _OBSTACLES if any(word in template for word in words))
    return next(reasons, "its schedule has not been written for today's TVM")


def candidates(found: Recognised, target_keys: Sequence[str]) -> Iterator[tuple[Port, Key]]:
    """The keys under which AutoTVM may have tuned this convolution, the preferred first."""
    if not found.is_plain_layout:
        return
    for template in TEMPLATES:
        if template.target_key in target_keys and template.covers(found.conv):
            for conv in dict.fromkeys(map(template.tuned_as, spellings(found.conv))):
                yield template, BUILTIN.key(template.name, conv.arguments)


def port(module: Any, found: Recognised, template: Port, config: Config, target: Any) -> Any:
    """A traced schedule of `module`, the function in which `found` was recognised."""
    if template.schedule is None:
        raise NotPortable(obstacle(template.name))
    schedule = tvm.s_tir.Schedule(module)
    try:
        template.schedule(schedule, found, config)
        if template.target_key == "gpu":
            gpu.check_launch(schedule.mod, target)
    except UnusableConfig as error:
        raise NotPortable(str(error)) from None
    except TVM_ERRORS as error:
        raise NotPortable(f"TVM refuses the schedule: {cause(error)}") from None
    return schedule
