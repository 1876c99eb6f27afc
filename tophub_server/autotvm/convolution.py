"""Tensor expressions that the convolution templates share, in any number of dimensions."""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.family import Operator


def placeholders(operator: Operator) -> tuple[Any, Any]:
    data, kernel = operator.operands
    return (
        te.placeholder(data.shape, data.dtype, name="data"),
        te.placeholder(kernel.shape, kernel.dtype, name="kernel"),
    )


def definition(conv: Convolution, copies_input: bool = True) -> Any:
    """The unscheduled function. Its sum is the block `output`: n, f, positions, channel, taps."""
    data, weights = placeholders(conv)
    source = padded(conv, data) if copies_input else data
    inputs, outputs = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    offset, tap = te.reduce_axis((0, inputs), "channel"), taps(conv)

    def element(n: Any, f: Any, *position: Any) -> Any:
        group, column = (f // outputs, f % outputs) if conv.groups > 1 else (0, f)
        channel = group * inputs + offset
        if conv.transposed or conv.kernel.shape[1] != inputs:
            # TVM lays a depthwise kernel out like a transposed one: input channel first.
            weight = weights(channel, column, *flipped(conv, tap))
        else:
            weight = weights(f, offset, *tap)
        value = source(n, channel, *window(conv, position, tap))
        return te.sum(product(conv, value, weight), axis=[offset, *tap])

    return te.create_prim_func([data, weights, te.compute(conv.output_shape, element, "output")])


def padded_size(conv: Convolution) -> tuple[int, ...]:
    """The spatial size of what the kernel slides over.

    A transposed convolution is a stride-1 convolution, with the kernel flipped, over the input
    spread out by its strides and padded. `output_padding` lengthens the trailing pad.
    """
    if conv.transposed:
        sizes = zip(conv.output_size, conv.kernel_size, strict=True)
        return tuple(output + kernel - 1 for output, kernel in sizes)
    return tuple(
        size + conv.padding[axis] + conv.padding[conv.rank + axis]
        for axis, size in enumerate(conv.input_size)
    )


def padded(conv: Convolution, data: Any, size: Sequence[int] | None = None) -> Any:
    """The stage `padded`: `data` amid zeros, of `padded_size` unless `size` is given."""
    size = padded_size(conv) if size is None else size
    end = 2 + conv.rank

    def element(*index: Any) -> Any:
        located = [_locate(conv, axis, index[2 + axis], size[axis]) for axis in range(conv.rank)]
        value = data(*index[:2], *(position for position, _ in located), *index[end:])
        conditions = [condition for _, tests in located for condition in tests]
        if not conditions:
            return value
        return tirx.if_then_else(tirx.all(*conditions), value, tirx.const(0, data.dtype))

    shape = list(data.shape)
    return te.compute((*shape[:2], *size, *shape[end:]), element, name="padded")


def _locate(conv: Convolution, axis: int, index: Any, extent: int) -> tuple[Any, list[Any]]:
    """Where a padded position lies in the input, and the conditions for it to lie there."""
    before, spacing = conv.padding[axis], 1
    if conv.transposed:
        before, spacing = conv.kernel_size[axis] - 1 - before, conv.strides[axis]
    end = before + (conv.input_size[axis] - 1) * spacing + 1
    conditions = []
    if before > 0:
        conditions.append(index >= before)
    if end < extent:
        conditions.append(index < end)
    if spacing > 1:
        conditions.append(tirx.indexmod(index - before, spacing).equal(0))
    return tirx.indexdiv(index - before, spacing), conditions


def taps(conv: Convolution) -> list[Any]:
    """A reduction axis for each of the kernel's spatial axes."""
    return [te.reduce_axis((0, size), f"k{axis}") for axis, size in enumerate(conv.kernel_size)]


def window(conv: Convolution, position: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
    """The place in the padded input that an output position reads at a kernel tap."""
    strides = (1,) * conv.rank if conv.transposed else conv.strides
    axes = zip(position, strides, tap, conv.dilation, strict=True)
    return [output * stride + offset * dilation for output, stride, offset, dilation in axes]


def flipped(conv: Convolution, tap: Sequence[Any]) -> list[Any]:
    """The kernel element that a tap stands for: mirrored if the convolution is transposed."""
    if not conv.transposed:
        return list(tap)
    return [size - 1 - offset for size, offset in zip(conv.kernel_size, tap, strict=True)]


def product(operator: Operator, left: Any, right: Any) -> Any:
    return left.astype(operator.out_dtype) * right.astype(operator.out_dtype)
