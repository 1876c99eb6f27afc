"""TVM's CUDA convolution templates, which its ROCm, OpenCL and Vulkan back ends use too."""

from collections.abc import Callable
from functools import partial

from tvm.s_tir import Schedule

from tophub_server.autotvm.convolution import definition
from tophub_server.autotvm.cuda import depthwise, direct, transposed, winograd
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Config
from tophub_server.core.targets import launches


def _build(schedule: Callable[..., object], conv: Convolution, config: Config) -> Schedule:
    sch = Schedule(definition(conv))
    schedule(sch, sch.get_sblock("output"), config)
    return sch


TEMPLATES: dict[str, Callable[[Convolution, Config], Schedule]] = {
    launches.DIRECT: partial(_build, direct.schedule),
    launches.WINOGRAD: winograd.build,
    launches.DEPTHWISE: partial(_build, depthwise.schedule),
    launches.TRANSPOSED_2D: partial(_build, transposed.schedule_2d),
    launches.TRANSPOSED_1D: transposed.build_1d,
}
"""For each template, what makes its scheduled function of data, kernel and output."""
