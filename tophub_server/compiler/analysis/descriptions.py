"""The key that says what a function computes, so that a server can tell without running TVM."""

import math

from tophub_server.compiler.analysis.accesses import Unrecognised
from tophub_server.compiler.analysis.convolution import Recognised
from tophub_server.compiler.analysis.product import Product, tensor_key, tensor_of
from tophub_server.core.operators.conv import Conv
from tophub_server.core.operators.conv_transpose import ConvTranspose
from tophub_server.core.operators.matmul import BatchMatmul, Dense
from tophub_server.core.operators.signatures import Tensor
from tophub_server.core.records.keys import Key


def of_convolution(found: Recognised) -> Key:
    conv = found.conv
    tensors = (tensor_key(tensor_of(operand.source)) for operand in (found.data, found.kernel))
    family, own = (ConvTranspose, conv.output_padding) if conv.transposed else (Conv, conv.dilation)
    window = (conv.strides, conv.padding, own)
    return (
        f"{family.name}.meta_schedule",
        *tensors,
        *window,
        conv.groups,
        found.layout,
        conv.out_dtype,
    )


def of_matrix_product(product: Product) -> Key | None:
    """Leading axes are merged: into the rows if they share the weight, or else into one batch."""
    try:
        (inner,) = product.summed
        data, weight = tensor_of(product.data.source), tensor_of(product.weight.source)
        (in_data,), (in_weight,) = product.places(inner)
        moved = [product.places(variable) for variable in product.outputs]
    except (Unrecognised, ValueError, ZeroDivisionError):
        return None
    transpose_a, transpose_b = in_data != len(data.shape) - 1, in_weight == len(weight.shape) - 1
    is_in_matrices = in_data >= len(data.shape) - 2 and in_weight >= len(weight.shape) - 2
    if not is_in_matrices or any(in_data in left or in_weight in right for left, right in moved):
        return None
    if len(weight.shape) == 2 and not (transpose_a and len(data.shape) > 2):
        family, tensors = Dense.name, (_merged(data, 2), weight)
    elif min(len(data.shape), len(weight.shape)) > 2:
        family, tensors = BatchMatmul.name, (_merged(data, 3), _merged(weight, 3))
        if len({tensor.shape[0] for tensor in tensors} - {1}) > 1:
            return None
    else:
        return None
    flags = int(transpose_a), int(transpose_b)
    return (f"{family}.meta_schedule", *map(tensor_key, tensors), product.out_dtype, *flags)


def _merged(tensor: Tensor, rank: int) -> Tensor:
    kept = tensor.shape[1 - rank :]
    return Tensor((math.prod(tensor.shape) // math.prod(kept), *kept), tensor.dtype)
