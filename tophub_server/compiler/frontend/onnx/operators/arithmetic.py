"""Element-wise arithmetic, comparisons, logic and casts."""

import functools
import math
import operator
from typing import Any

import numpy as np
from tvm import relax, tirx

from tophub_server.compiler.frontend.onnx.node import Node, converts, dtype_of
from tophub_server.compiler.frontend.values import Value, apply, compute, where

_UNARY = {
    **{
        name: name.lower()
        for name in """Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Sigmoid Sin Sinh
        Sqrt Tan Tanh""".split()  # noqa: SIM905
    },
    "Neg": "negative",
    "Not": "logical_not",
    "BitwiseNot": "bitwise_not",
}
_BINARY = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_COMPARISONS = {
    "Equal": Value.equals,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_OF_MANY = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


@converts(*_UNARY, wide=True)
def unary(node: Node) -> Value:
    x, name = node[0], _UNARY[node.op_type]
    if x.is_empty or (name == "abs" and x.dtype.startswith("uint")):
        return x
    return apply(name, x)


@converts(*_BINARY)
def binary(node: Node) -> Value:
    return apply(_BINARY[node.op_type], node[0], node[1])


@converts(*_COMPARISONS)
def comparison(node: Node) -> Any:
    return _COMPARISONS[node.op_type](node[0], node[1])


@converts(*_OF_MANY)
def of_many(node: Node) -> Any:
    return functools.reduce(functools.partial(apply, _OF_MANY[node.op_type]), node.inputs)


@converts("Mean", wide=True)
def mean(node: Node) -> Any:
    return functools.reduce(operator.add, node.inputs) / len(node.inputs)


@converts("Floor", "Ceil", "Round", wide=True)
def rounding(node: Node) -> Value:
    return apply(node.op_type.lower(), node[0]) if node[0].is_float else node[0]


@converts("Reciprocal")
def reciprocal(node: Node) -> Value:
    return 1 / node[0]


@converts("Sign", wide=True)
def sign(node: Node) -> Value:
    x = node[0]
    return where(x > 0, 1, x if x.dtype.startswith("uint") else where(x < 0, -1, x))


@converts("Where")
def choose(node: Node) -> Value:
    return where(node[0], node[1], node[2])


@converts("IsNaN", wide=True)
def is_nan(node: Node) -> Value:
    return apply("isnan", node[0])


@converts("IsInf", wide=True)
def is_infinite(node: Node) -> Value:
    x = node[0]
    found = Value(np.zeros((), bool)).broadcast(x.shape)
    for name, infinity in (("detect_positive", math.inf), ("detect_negative", -math.inf)):
        if node.attribute(name):
            found |= x.equals(infinity)
    return found


def log1p(x: Value) -> Value:
    """In Kahan's form, in which the rounding of 1 + x cancels."""
    whole = 1 + x
    plain = apply("log", whole)
    return where(whole.equals(1), x, where(abs(x) < 1, plain * (x / (whole - 1)), plain))


@converts("Expm1", "Log1p", wide=True)
def near_zero(node: Node) -> Value:
    x = node[0]
    if node.op_type == "Log1p":
        return log1p(x)
    whole = apply("exp", x)
    exact = where(abs(x) < 1, (whole - 1) * (x / apply("log", whole)), whole - 1)
    return where(whole.equals(1), x, exact)


@converts("Mod", wide=True)
def remainder(node: Node) -> Value:
    a, b = node[0], node[1]
    if node.choice("fmod", 0, 1):
        return apply("mod", a, b)
    if not a.is_float:
        return apply("floor_mod", a, b)
    rest = apply("mod", a, b)
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@converts("Pow", wide=True)
def power(node: Node) -> Value:
    base, exponent = node[0], node[1]
    if base.is_float and (exponent.dtype == base.dtype or exponent.known is not None):
        return apply("power", base, exponent.cast(base.dtype))
    is_number = exponent.known is not None and exponent.size == 1 and exponent.rank <= base.rank
    if is_number and (times := node.known(1).item()) in (2, 3):  # Exact, past 2⁵³ too.
        return base * base if times == 2 else base * base * base
    return apply("power", base.cast("float64"), exponent.cast("float64")).cast(base.dtype)


@converts("BitShift")
def shift(node: Node) -> Value:
    """A processor takes the count modulo the width, where the standard shifts every bit out."""
    x, count, bits = node[0], node[1], np.dtype(node[0].dtype).itemsize * 8
    is_left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    fits = (count >= 0) & (count < bits)
    shifted = apply("left_shift" if is_left else "right_shift", x, where(fits, count, bits - 1))
    return where(fits, shifted, 0) if is_left or x.dtype.startswith("u") else shifted


@converts("Cast", "CastLike")
def cast(node: Node) -> Value:
    # These two concern only the 8-bit floats, which `dtype_of` refuses.
    node.attribute("saturate", None), node.attribute("round_mode", None)
    x = node[0]
    dtype = dtype_of(node.attribute("to")) if node.op_type == "Cast" else node[1].dtype
    if x.is_float and "int" in dtype and np.dtype(dtype).itemsize < 4:
        x = x.cast("int32")  # Out of range, this wraps as C does; a direct cast is undefined.
    if x.dtype != dtype and "bfloat16" in (x.dtype, dtype):
        x = x.cast("float32")
    return x.cast(dtype)


@converts("BitCast")
def bit_cast(node: Node) -> Value:
    x, dtype = node[0], dtype_of(node.attribute("to"))
    if "bool" in (x.dtype, dtype):
        return x.cast(dtype)
    return compute("bit_cast", x.shape, lambda at, x: tirx.reinterpret(dtype, x[at]), x)


@converts("Clip")
def clip(node: Node) -> Value:
    x = node[0]
    for place, name, function in ((1, "min", "maximum"), (2, "max", "minimum")):
        bound = node.optional(place) or node.attribute(name, None)
        if isinstance(bound, Value):
            bound = bound.reshape([])
            if bound.is_float:  # A bound that is NaN is no bound.
                none = -math.inf if place == 1 else math.inf
                bound = where(apply("isnan", bound.cast("float64")), none, bound)
        x = x if bound is None else apply(function, x, bound)
    return x


@converts("Relu")
def relu(node: Node) -> Value:
    return Value(relax.op.nn.relu(node[0].expr))
