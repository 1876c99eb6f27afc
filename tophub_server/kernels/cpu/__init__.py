"""AutoTVM's CPU convolution templates, on today's TVM."""

from collections.abc import Callable

from tophub_server.core.operators import Convolution
from tophub_server.core.records import Config
from tophub_server.kernels.cpu import depthwise, nchwc, spatial_pack, winograd
from tophub_server.kernels.cpu.kernel import Kernel

TEMPLATES: dict[str, Callable[[Convolution, Config], Kernel]] = {
    "conv2d_NCHWc.x86": nchwc.convolution,
    "depthwise_conv2d_NCHWc.x86": nchwc.depthwise,
    "conv2d_nchw_spatial_pack.arm_cpu": spatial_pack.convolution,
    "conv2d_transpose_nchw.arm_cpu": spatial_pack.transposed,
    "conv2d_nchw_winograd.arm_cpu": winograd.convolution,
    "depthwise_conv2d_nchw.arm_cpu": depthwise.convolution,
}
