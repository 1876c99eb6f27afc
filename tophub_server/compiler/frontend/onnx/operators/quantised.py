"""Operators on quantised tensors, each as the real operator between two changes of scale."""

import math
from typing import Any

import numpy as np
from tvm import relax

from tophub_server.compiler.frontend.onnx.node import MICROSOFT, Node, converts
from tophub_server.compiler.frontend.onnx.operators.products import matmul, transposed_as_stated
from tophub_server.compiler.frontend.onnx.operators.quantisation import (
    dequantised,
    dynamically_quantised,
    quantised,
    spread,
)
from tophub_server.compiler.frontend.onnx.operators.windows import averaged, convolve
from tophub_server.compiler.frontend.values import Value, apply, concat, constant, reduce, where


def _centred(x: Value, zero: Value | None, dtype: str, axis: int = -1) -> Value:
    """The steps from the zero point, of which there may be one for each place on `axis`."""
    if zero is None:
        return x.cast(dtype)
    return x.cast(dtype) - _placed(zero, x, axis).cast(dtype)


def _placed(parameter: Value, x: Value, axis: int) -> Value:
    if parameter.size == 1:
        return parameter.reshape([])
    return parameter.along(x.axis(axis), x.rank) if parameter.rank == 1 else parameter


def scaled_product(
    a: Value, b: Value, a_zero: Value | None, b_zero: Value | None, scale: Value
) -> Value:
    """Steps are small whole numbers, which float32 multiplies exactly, and faster than int32."""
    return matmul(_centred(a, a_zero, "float32", -2), _centred(b, b_zero, "float32")) * scale


def _real(node: Node, place: int) -> Value:
    """An input that is followed by its scale and its zero point."""
    zero = node.optional(place + 2)
    return dequantised(node[place], node[place + 1].reshape([]), zero and zero.reshape([]))


def _requantised(node: Node, x: Value, place: int, dtype: str) -> Value:
    zero = node.optional(place + 1) or constant(0, dtype)
    return quantised(x, node[place].reshape([]).cast("float32"), zero.reshape([]))


def _in_steps(total: Value, scale: Value, zero: Value) -> Value:
    return quantised(total * scale, constant(1, "float32"), zero.reshape([]))


@converts("MatMulInteger")
def product_of_bytes(node: Node) -> Value:
    a, b = (
        _centred(node[0], node.optional(2), "int32", -2),
        _centred(node[1], node.optional(3), "int32"),
    )
    return matmul(a, b)


@converts("MatMulInteger16", domain=MICROSOFT)
def product_of_shorts(node: Node) -> Value:
    dtype = "uint32" if node[0].dtype == node[1].dtype == "uint16" else "int32"
    return matmul(node[0].cast(dtype), node[1].cast(dtype))


@converts("ConvInteger")
def convolution_of_bytes(node: Node) -> Value:
    x, weights = (
        _centred(node[0], node.optional(2), "int32"),
        _centred(node[1], node.optional(3), "int32", 0),
    )
    return convolve(node, x, weights)


@converts("QLinearConv", wide=True)
def convolution(node: Node) -> Value:
    x, weights = _centred(node[0], node[2], "float32"), _centred(node[3], node[5], "float32", 0)
    total = convolve(node, x, weights)
    total = (
        total + bias.cast("float32").along(1, total.rank) if (bias := node.optional(8)) else total
    )
    return _in_steps(total, _placed(node[1] * node[4] / node[6], total, 1), node[7])


@converts("QLinearMatMul", wide=True)
def product(node: Node) -> Value:
    scale = _placed(node[1], node[0], -2) * _placed(node[4], node[3], -1) / node[6].reshape([])
    return _in_steps(
        scaled_product(node[0], node[3], node[2], node[5], scale), constant(1, "float32"), node[7]
    )


@converts("QGemm", domain=MICROSOFT)
def general_product(node: Node) -> Value:
    a, b = transposed_as_stated(node, node[0], node[3])
    total = matmul(_centred(a, node[2], "float32"), _centred(b, node[5], "float32"))
    total = total + bias.cast("float32") if (bias := node.optional(6)) else total
    scale = node.attribute("alpha", 1.0) * node[1] * node[4]
    return _in_steps(total, scale / node[7], node[8]) if node.optional(7) else total * scale


@converts("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domain=MICROSOFT, wide=True)
def product_to_real(node: Node) -> Value:
    if node.op_type == "DynamicQuantizeMatMul":
        a, scale, zero = dynamically_quantised(node[0])
        result, bias = (
            scaled_product(a, node[1], zero, node.optional(3), scale * node[2]),
            node.optional(4),
        )
    else:
        zeros, bias = (node.optional(4), node.optional(5)), node.optional(6)
        result = scaled_product(node[0], node[1], *zeros, node[2] * node[3])
    return result + bias if bias else result


@converts("MatMulNBits", domain=MICROSOFT, wide=True)
def product_of_few_bits(node: Node) -> Value:
    bits, block = node.choice("bits", 4, 2, 8), node.attribute("block_size")
    depth, width = node.attribute("K"), node.attribute("N")
    node.attribute("accuracy_level", 0)  # It only allows coarser arithmetic than this.

    def unpacked(packed: Any) -> Any:
        return _unpacked(packed.reshape(width, -1), bits)

    scales = node.known(2).reshape(width, -1, 1)
    zeros = node.known(3) if node.optional(3) else np.full(scales.shape, 2 ** (bits - 1), "float32")
    zeros = unpacked(zeros)[:, : scales.shape[1]] if zeros.dtype == "uint8" else zeros
    weights = (
        unpacked(node.known(1)).reshape(width, -1, block) - zeros.reshape(scales.shape)
    ) * scales
    result = matmul(node[0], Value(weights.reshape(width, -1)[:, :depth].T))
    return result + bias if (bias := node.optional(5)) else result


@converts("GatherBlockQuantized", domain=MICROSOFT, wide=True)
def rows_of_few_bits(node: Node) -> Value:
    table, scales, bits = node.known(0), node[2], node.choice("bits", 4, 2, 8)
    is_packed = table.dtype == "uint8"
    zeros = node.known(3) if node.optional(3) else np.array(2 ** (bits - 1) * is_packed)
    if is_packed:
        table = _unpacked(table, bits)
        zeros = _unpacked(zeros, bits)[..., : scales.shape[-1]] if zeros.ndim else zeros
    steps, zero = (Value(each.astype("float32")) for each in (table, zeros))
    along = node.attribute("quantize_axis", 1), node.attribute("block_size", 128)
    zero = spread(zero, steps, *along) if zero.rank else zero
    real = (steps - zero) * spread(scales, steps, *along)
    return real.take(node[1], real.axis(node.attribute("gather_axis", 0)))


def _unpacked(packed: Any, bits: int) -> Any:
    """The fields of the bytes along the last axis, the lowest first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype="uint8")
    return (fields & (2**bits - 1)).reshape(*packed.shape[:-1], -1).astype("float32")


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def arithmetic(node: Node) -> Value:
    name = "add" if node.op_type == "QLinearAdd" else "multiply"
    return _requantised(node, apply(name, _real(node, 0), _real(node, 3)), 6, node[0].dtype)


@converts("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domain=MICROSOFT)
def activation(node: Node) -> Value:
    x = _real(node, 0)
    if node.op_type == "QLinearSoftmax":
        axis = x.axis(node.attribute("axis", -1))
        rows = (
            x.reshape([*x.shape[:axis], math.prod(x.shape[axis:])])
            if node.attribute("opset") < 13
            else x
        )
        result = Value(relax.op.nn.softmax(rows.expr, axis)).reshape(x.shape)
    elif node.op_type == "QLinearSigmoid":
        result = apply("sigmoid", x)
    else:
        result = where(x < 0, x * node.attribute("alpha", 0.01), x)
    return _requantised(node, result, 3, node[0].dtype)


@converts("QLinearGlobalAveragePool", "QLinearAveragePool", domain=MICROSOFT)
def pool(node: Node) -> Value:
    is_last = node.attribute("channels_last", 0)
    x = _real(node, 0).moved(-1, 1) if is_last else _real(node, 0)
    result = reduce("mean", x, range(2, x.rank)) if "Global" in node.op_type else averaged(node, x)
    return _requantised(node, result.moved(1, -1) if is_last else result, 3, node[0].dtype)


@converts("QLinearConcat", domain=MICROSOFT)
def concatenate(node: Node) -> Value:
    parts = [_real(node, place) for place in range(2, len(node.inputs), 3)]
    return _requantised(
        node, concat(parts, parts[0].axis(node.attribute("axis"))), 0, node[2].dtype
    )


@converts("QLinearWhere", domain=MICROSOFT)
def choose(node: Node) -> Value:
    return _requantised(node, where(node[0], _real(node, 1), _real(node, 4)), 7, node[1].dtype)
