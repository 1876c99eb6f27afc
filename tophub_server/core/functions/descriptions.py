"""The operator of a known family that a function computes, as a key of `FAMILY.meta_schedule`."""

import math
from contextlib import suppress

from tophub_server.core.functions.accesses import (
    UNRECOGNISED,
    Operand,
    Unrecognised,
    only,
    static,
    tensor_of,
)
from tophub_server.core.functions.convolution import convolution_of
from tophub_server.core.functions.product import Product, Reduction
from tophub_server.core.functions.tree import Function
from tophub_server.core.operators.conv import Conv
from tophub_server.core.operators.conv_transpose import ConvTranspose
from tophub_server.core.operators.family import Impossible, Unreadable
from tophub_server.core.operators.matmul import BatchMatmul, Dense
from tophub_server.core.operators.signatures import Tensor
from tophub_server.core.records.keys import Key
from tophub_server.core.registry import BUILTIN

_POOLS = {"Max": "max", "Add": "sum"}


def of(function: Function) -> Key | None:
    for describe in (_convolution, _matrix_product, _pool):
        with suppress(*UNRECOGNISED, Unreadable, Impossible):
            return describe(function)
    return None


def _convolution(function: Function) -> Key:
    """The operands are described as the function takes them, in their own order of axes."""
    if (found := convolution_of(function)) is None:
        raise Unrecognised
    family = ConvTranspose if found.conv.transposed else Conv
    data, kernel = (tensor_of(each.source).as_argument() for each in (found.data, found.kernel))
    own = {"data": data, "kernel": kernel, "layout": found.layout}
    return BUILTIN.key(f"{family.name}.meta_schedule", found.conv.arguments | own)


def _matrix_product(function: Function) -> Key:
    """Leading axes are merged: into the rows if they share the weight, or else into one batch."""
    product = Product.of(function)
    data, weight = tensor_of(product.data.source), tensor_of(product.weight.source)
    in_data, in_weight = map(only, product.places(only(product.summed)))
    moved = [product.places(variable) for variable in product.outputs]
    transpose_a, transpose_b = in_data != len(data.shape) - 1, in_weight == len(weight.shape) - 1
    is_in_matrices = in_data >= len(data.shape) - 2 and in_weight >= len(weight.shape) - 2
    if not is_in_matrices or any(in_data in left or in_weight in right for left, right in moved):
        raise Unrecognised
    if len(weight.shape) == 2 and not (transpose_a and len(data.shape) > 2):
        family, tensors = Dense.name, (_merged(data, 2), weight)
    elif min(len(data.shape), len(weight.shape)) > 2:
        family, tensors = BatchMatmul.name, (_merged(data, 3), _merged(weight, 3))
        if len({tensor.shape[0] for tensor in tensors} - {1}) > 1:
            raise Unrecognised
    else:
        raise Unrecognised
    flags = int(transpose_a), int(transpose_b)
    return (
        f"{family}.meta_schedule",
        *map(Tensor.as_argument, tensors),
        product.cell.dtype,
        *flags,
    )


def _pool(function: Function) -> Key:
    """A maximum or a sum over windows. The padding before each axis comes first."""
    found = Reduction.of(function)
    data = Operand.of(found.term, function, any_filling=True)
    tensor, start, axes = tensor_of(data.source), data.position(found.origin), []
    for tap in found.summed:
        axis = only(found.moves(data, tap))
        output = only([each for each in found.outputs if found.moves(data, each) == [axis]])
        stride, dilation = (data.slopes(found.origin, each)[axis] for each in (output, tap))
        after = static(data.load.value.shape[axis]) - tensor.shape[axis] + start[axis]
        axes.append([*map(round, (found.extents[tap], stride, dilation, -start[axis], after))])
    window, strides, dilations, leading, trailing = zip(*axes, strict=True)
    fields = _POOLS[found.operation], window, strides, leading + trailing, dilations
    return "pool.meta_schedule", tensor.as_argument(), *fields


def _merged(tensor: Tensor, rank: int) -> Tensor:
    kept = tensor.shape[1 - rank :]
    return Tensor((math.prod(tensor.shape) // math.prod(kept), *kept), tensor.dtype)
