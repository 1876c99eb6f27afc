"""Quantisation: between real numbers and the integers that stand for them."""

import numpy as np

from tophub_server.compiler.frontend.onnx.node import MICROSOFT, Node, converts, dtype_of
from tophub_server.compiler.frontend.values import (
    HALF,
    Unsupported,
    Value,
    apply,
    arange,
    clamp,
    constant,
    reduce,
    where,
)


def spread(parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point of a whole tensor, of each place on an axis, or of each block."""
    if parameter.size == 1 and not block:
        return parameter.reshape([])
    axis = x.axis(axis)
    if block:
        return parameter.take(arange(x.shape[axis]) / block, axis)
    return parameter.along(axis, x.rank)


def quantised(x: Value, scale: Value, zero: Value) -> Value:
    if zero.is_float or zero.dtype not in ("int8", "uint8", "int16", "uint16"):
        raise Unsupported(f"quantising to {zero.dtype} is not supported")
    limits = np.iinfo(zero.dtype)
    steps = apply("round", x / scale)
    steps = steps.cast("float32") if steps.dtype in HALF else steps
    return (
        clamp(steps + zero.cast(steps.dtype), limits.min, limits.max).cast("int32").cast(zero.dtype)
    )


def dequantised(x: Value, scale: Value, zero: Value | None) -> Value:
    if x.known is not None and x.is_float:  # A weight in one of the 8-bit or 4-bit floats.
        x, zero = x.cast("float32"), zero and zero.cast("float32")
    else:
        x, zero = x.cast("int32"), zero and zero.cast("int32")
    return (x - zero if zero else x).cast("float32") * scale.cast("float32")


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantise(node: Node) -> Value:
    x, along = node[0], (node.attribute("axis", 1), node.attribute("block_size", 0))
    node.attribute("saturate", None)  # It concerns only the 8-bit floats, which are refused.
    dtype = dtype_of(code) if (code := node.attribute("output_dtype", 0)) else "uint8"
    zero = spread(given, x, *along) if (given := node.optional(2)) else constant(0, dtype)
    precision = dtype_of(code) if (code := node.attribute("precision", 0)) else node[1].dtype
    precision = precision if "float" in precision else "float32"
    return quantised(x.cast(precision), spread(node[1], x, *along).cast(precision), zero)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantise(node: Node) -> Value:
    x, along = node[0], (node.attribute("axis", 1), node.attribute("block_size", 0))
    dtype = dtype_of(code) if (code := node.attribute("output_dtype", 0)) else node[1].dtype
    zero = node.optional(2)
    return dequantised(x, spread(node[1], x, *along), zero and spread(zero, x, *along)).cast(dtype)


def dynamically_quantised(x: Value) -> tuple[Value, Value, Value]:
    """As `uint8` over its own range, with the scale and the zero point."""
    low = apply("minimum", reduce("min", x, range(x.rank), keep=False), 0)
    high = apply("maximum", reduce("max", x, range(x.rank), keep=False), 0)
    scale = where(high.equals(low), 1, (high - low) / 255)
    zero = quantised(-low, scale, constant(0, "uint8"))
    return quantised(x, scale, zero), scale, zero


@converts("DynamicQuantizeLinear")
def quantise_by_range(node: Node) -> tuple[Value, Value, Value]:
    return dynamically_quantised(node[0])
