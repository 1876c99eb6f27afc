"""AutoTVM's CPU templates, on today's TVM."""

from collections.abc import Callable

from tophub_server.autotvm.cpu import dense, depthwise, nchwc, spatial_pack, winograd
from tophub_server.autotvm.cpu.rendering import Rendering, Unimplemented
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.matmul import MatrixProduct
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Config
from tophub_server.core.registry import BUILTIN

_CONVOLUTIONS: dict[str, Callable[[Convolution, Config], Rendering]] = {
    "conv2d_NCHWc.x86": nchwc.convolution,
    "depthwise_conv2d_NCHWc.x86": nchwc.depthwise,
    "conv2d_nchw_spatial_pack.arm_cpu": spatial_pack.convolution,
    "conv2d_transpose_nchw.arm_cpu": spatial_pack.transposed,
    "conv2d_nchw_winograd.arm_cpu": winograd.convolution,
    "depthwise_conv2d_nchw.arm_cpu": depthwise.convolution,
}
_PRODUCTS = {"dense_nopack.x86": dense.unpacked, "dense_pack.x86": dense.packed}
TEMPLATES = (*_CONVOLUTIONS, *_PRODUCTS)


def render(signature: Signature, config: Config) -> Rendering:
    """The kernel of one of `TEMPLATES`. Raises `UnusableConfig` or `Unimplemented`."""
    name = signature.template
    if name in _CONVOLUTIONS:
        layouts = BUILTIN.templates[name].layouts
        return _CONVOLUTIONS[name](Convolution.of(signature, layouts), config)
    product = MatrixProduct.from_fields(dict(signature.fields))
    if signature["bias"] or len(product.data.shape) != 2 or len(product.weight.shape) not in (2, 3):
        raise Unimplemented("a bias, or data of more than two axes")
    return _PRODUCTS[name](product, config)
