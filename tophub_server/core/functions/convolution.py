"""Reads a sum of products as a convolution, whatever is fused around it.

Block names mean nothing here. The attributes are read off the indices of the sum, and the reading
is then checked against the definition of a convolution at sampled points.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tophub_server.core.functions.accesses import (
    UNRECOGNISED,
    Operand,
    Point,
    Unrecognised,
    only,
    static,
    tensor_of,
)
from tophub_server.core.functions.product import Product
from tophub_server.core.functions.tree import Function
from tophub_server.core.operators.conv import Convolution

_SAMPLES = 1024


@dataclass(frozen=True)
class Recognised:
    conv: Convolution
    """With its tensors in the usual order of axes, whatever `layout` is."""
    layout: str
    is_plain_layout: bool
    """Whether data, kernel and output all have the usual order of axes."""
    block: str
    data: Operand
    kernel: Operand


@dataclass(frozen=True)
class _Axis:
    """One spatial axis: its two block variables, and its place in the data and the kernel."""

    output: Any
    tap: Any
    in_data: int
    in_kernel: int


@dataclass(frozen=True)
class _Roles:
    batch: Any
    out_channel: Any
    in_channel: Any
    axes: list[_Axis]
    data_order: list[int]
    """Where the batch, the channel and each spatial axis are in the data."""
    kernel_order: list[int]
    transposed: bool


def convolution_of(function: Function) -> Recognised | None:
    try:
        with np.errstate(all="ignore"):
            return _read(Product.of(function))
    except UNRECOGNISED:
        return None


def spellings(conv: Convolution) -> Iterator[Convolution]:
    """Every way to write this computation, `conv` first.

    A function shows only the difference of a trailing pad and its `output_padding`.
    """
    yield conv
    if not conv.transposed:
        return
    leading, trailing = conv.padding[: conv.rank], conv.padding[conv.rank :]
    for extra in itertools.product(*(range(stride) for stride in conv.strides)):
        changes = zip(trailing, conv.output_padding, extra, strict=True)
        pads = tuple(pad - old + new for pad, old, new in changes)
        if extra != conv.output_padding and min(pads) >= 0:
            yield replace(conv, padding=(*leading, *pads), output_padding=extra)


def _read(product: Product) -> Recognised:
    data, kernel, extents = product.data, product.weight, product.extents
    roles = _roles(product)
    conv = _attributes(roles, extents, data, kernel, product.cell.dtype)
    _check(conv, roles, extents, data, kernel)

    letters = dict(zip(roles.data_order, "NC" + "DHW"[-conv.rank :], strict=True))
    usual = list(range(conv.rank + 2))
    outputs = [roles.batch, roles.out_channel, *(axis.output for axis in roles.axes)]
    is_plain = roles.data_order == roles.kernel_order == usual
    is_plain &= [*product.cell.operands] == outputs
    layout = "".join(letters[axis] for axis in usual)
    return Recognised(conv, layout, is_plain, product.stage.name, data, kernel)


def _roles(product: Product) -> _Roles:
    data, kernel, origin = product.data, product.weight, product.origin
    outputs, summed = product.outputs, product.summed
    rank = len(outputs) - 2
    if not 1 <= rank <= 3 or len(summed) != rank + 1 or len(product.cell.operands) != rank + 2:
        raise Unrecognised
    in_data, in_kernel = {}, {}
    for variable in origin:
        in_data[variable], in_kernel[variable] = product.places(variable)
    out_channel = only([variable for variable in outputs if in_kernel[variable]])
    axes = [
        _Axis(output, tap, only(in_data[tap]), only(in_kernel[tap]))
        for output, tap in itertools.product(outputs, summed)
        if not in_kernel[output] and in_data[output] == in_data[tap]
    ]
    paired = {out_channel, *(axis.output for axis in axes), *(axis.tap for axis in axes)}
    batch = only([variable for variable in outputs if variable not in paired])
    in_channel = only([variable for variable in summed if variable not in paired])

    # A transposed convolution's kernel is mirrored, and has its input channels first.
    transposed = kernel.slopes(origin, axes[0].tap)[axes[0].in_kernel] < 0
    spatial = [axis.in_kernel for axis in axes]
    summed_axis = only(in_kernel[in_channel])
    other_axis = only([axis for axis in range(rank + 2) if axis not in (summed_axis, *spatial)])
    channels = [summed_axis, other_axis] if transposed else [other_axis, summed_axis]
    data_order = [only(in_data[batch]), only(in_data[in_channel]), *(a.in_data for a in axes)]
    if sorted(data_order) != list(range(len(data.source.shape))):
        raise Unrecognised
    if len(kernel.source.shape) != rank + 2:
        raise Unrecognised
    return _Roles(batch, out_channel, in_channel, axes, data_order, channels + spatial, transposed)


def _attributes(
    roles: _Roles, extents: Point, data: Operand, kernel: Operand, out_dtype: str
) -> Convolution:
    origin = dict.fromkeys(extents, 0)
    data_tensor = tensor_of(data.source, roles.data_order)
    read = []
    for axis, size in zip(roles.axes, data_tensor.shape[2:], strict=True):
        start = data.position(origin)[axis.in_data]
        step = data.slopes(origin, axis.output)[axis.in_data]
        if roles.transposed:
            read.append(
                _transposed_axis(size, extents[axis.output], extents[axis.tap], start, step)
            )
        else:
            dilation = data.slopes(origin, axis.tap)[axis.in_data]
            after = _padded_extent(data, axis) - size + start
            read.append((round(step), round(-start), round(after), round(dilation), 0))
    strides, leading, trailing, dilations, output_padding = zip(*read, strict=True)
    if min(*strides, *dilations) < 1 or min(*leading, *trailing) < 0:
        raise Unrecognised
    return Convolution(
        data=data_tensor,
        kernel=tensor_of(kernel.source, roles.kernel_order),
        strides=strides,
        padding=leading + trailing,
        dilation=dilations,
        output_padding=output_padding,
        groups=data_tensor.shape[1] // extents[roles.in_channel],
        out_dtype=out_dtype,
        transposed=roles.transposed,
    )


def _padded_extent(data: Operand, axis: _Axis) -> int:
    shape = data.load.value.shape
    if len(shape) != len(data.source.shape):
        raise Unrecognised
    return static(shape[axis.in_data])


def _transposed_axis(
    size: int, output: int, taps: int, start: float, step: float
) -> tuple[int, int, int, int, int]:
    """Stride, leading pad, trailing pad, dilation and `output_padding`."""
    stride = round(1 / step)
    before = taps - 1 + round(start * stride)
    trimmed = (size - 1) * stride - before + taps - output
    # Of the spellings that give this size, take equal pads if there is one, as frameworks do.
    extra = before - trimmed if 0 <= before - trimmed < stride else max(0, -trimmed)
    return stride, before, trimmed + extra, 1, extra


def _check(
    conv: Convolution, roles: _Roles, extents: Point, data: Operand, kernel: Operand
) -> None:
    """Raise unless the function reads the elements that `conv` is defined to read."""
    if conv.output_size != tuple(extents[axis.output] for axis in roles.axes):
        raise Unrecognised
    if conv.kernel_size != tuple(extents[axis.tap] for axis in roles.axes):
        raise Unrecognised
    if conv.groups < 1 or extents[roles.out_channel] % conv.groups:
        raise Unrecognised
    rng = np.random.default_rng(0)
    point = {variable: rng.integers(extent, size=_SAMPLES) for variable, extent in extents.items()}
    data_index, kernel_index, is_inside = _definition(conv, roles, extents, point)
    for operand, order, expected, expected_read in (
        (data, roles.data_order, data_index, is_inside),
        (kernel, roles.kernel_order, kernel_index, True),
    ):
        index, is_read = operand.read(point)
        same = [index[axis] == value for axis, value in zip(order, expected, strict=True)]
        if not np.all((is_read == expected_read) & (np.all(same, 0) | np.logical_not(is_read))):
            raise Unrecognised


def _definition(
    conv: Convolution, roles: _Roles, extents: Point, point: Point
) -> tuple[list[Any], list[Any], Any]:
    """The data and kernel elements of one term, and whether the data's is inside the input."""
    out_channel, in_channel = point[roles.out_channel], point[roles.in_channel]
    group, in_group = divmod(out_channel, extents[roles.out_channel] // conv.groups)
    channel = group * extents[roles.in_channel] + in_channel
    data_index = [point[roles.batch], channel]
    kernel_index = [channel, in_group] if conv.transposed else [out_channel, in_channel]
    is_inside: Any = True
    for number, axis in enumerate(roles.axes):
        output, tap = point[axis.output], point[axis.tap]
        stride, pad = conv.strides[number], conv.padding[number]
        if conv.transposed:
            tap = conv.kernel_size[number] - 1 - tap
            position, between = divmod(output + pad - tap, stride)
        else:
            position, between = output * stride + tap * conv.dilation[number] - pad, 0
        is_inside &= (between == 0) & (position >= 0) & (position < conv.input_size[number])
        data_index.append(position)
        kernel_index.append(tap)
    return data_index, kernel_index, is_inside
