"""The key that says what a function computes, so that a server can tell without running TVM."""

import math

from tophub_server.compiler.analysis.accesses import Unrecognised
from tophub_server.compiler.analysis.convolution import Recognised
from tophub_server.compiler.analysis.product import Product, tensor_of
from tophub_server.core.operators.conv import Conv
from tophub_server.core.operators.conv_transpose import ConvTranspose
from tophub_server.core.operators.matmul import BatchMatmul, Dense
from tophub_server.core.operators.signatures import Tensor
from tophub_server.core.records.keys import Key
from tophub_server.core.registry import BUILTIN


def of_convolution(found: Recognised) -> Key:
    """The operands are described as the function takes them, in their own order of axes."""
    family = ConvTranspose if found.conv.transposed else Conv
    data, kernel = (tensor_of(each.source).as_argument() for each in (found.data, found.kernel))
    own = {"data": data, "kernel": kernel, "layout": found.layout}
    return BUILTIN.key(f"{family.name}.meta_schedule", found.conv.arguments | own)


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
    return (f"{family}.meta_schedule", *map(Tensor.as_argument, tensors), product.out_dtype, *flags)


def _merged(tensor: Tensor, rank: int) -> Tensor:
    kept = tensor.shape[1 - rank :]
    return Tensor((math.prod(tensor.shape) // math.prod(kept), *kept), tensor.dtype)
