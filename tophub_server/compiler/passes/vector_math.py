"""Exponentials, `tanh` and `erf` as polynomials, which vectorise.

LLVM calls the C library for each element of these, and that takes a third of a transformer's time.
The polynomials are good to a few units in float32's last place. Those of `tanh`, `erf` and softmax
are TVM's own. Its `exp` is right only from -87 to 88, which is enough within a softmax.
"""

import functools
import math
from typing import Any

from tvm import relax, te, tirx, topi

from tophub_server.compiler.passes import graph as graphs
from tophub_server.compiler.passes.graph import Graph, operator

_POWERS_MULTIPLIED = (2, 3, 4)
_EXP_TERMS = tuple(1 / math.factorial(power) for power in range(7, -1, -1))
_LN2_HIGH = 355 / 512
"""It has so few bits that its product with an exponent is exact."""
_ROUNDER = 1.5 * 2**23
"""Adding it rounds a float32 to a whole number, which then stands in its low bits."""


def as_polynomials(module: Any) -> Any:
    return graphs.rewrite(module, _rewrite)


def exp_of(x: Any) -> Any:
    """2ⁿ × exp(rest), with 2ⁿ in two factors, so that both ends of float32's range are reached."""

    def power_of_two(exponent: Any) -> Any:
        return tirx.reinterpret("float32", (exponent + 127) << 23)

    x = tirx.max(tirx.min(x, 89.0), -104.0)
    rounded = x * math.log2(math.e) + _ROUNDER
    n = rounded + -_ROUNDER  # TVM would cancel a subtraction.
    rest = x - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    series = functools.reduce(lambda total, term: total * rest + term, _EXP_TERMS)
    exponent = tirx.reinterpret("int32", rounded) - 0x4B400000
    return series * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))


def _exp(tensor: Any) -> Any:
    return te.compute(tensor.shape, lambda *place: exp_of(tensor(*place)), "exp")


def _rewrite(graph: Graph, call: Any) -> Any | None:
    if call.ty.dtype != "float32" or not call.args:
        return None
    name, x, op = operator(call), call.args[0], relax.op

    def number(value: float) -> Any:
        return relax.const(value, "float32")

    def apply(function: Any, value: Any, *options: Any) -> Any:
        name = function.__name__.lstrip("_")
        return graph.builder.emit_te(function, graph.emit(value), *options, primfunc_name_hint=name)

    def sigmoid(value: Any) -> Any:
        return op.divide(number(1), op.add(number(1), apply(_exp, op.negative(value))))

    def erf(value: Any) -> Any:
        return apply(topi.fast_erf, value)

    match name:
        case "exp":
            return apply(_exp, x)
        case "tanh":
            return apply(topi.fast_tanh, x)
        case "erf":
            # The polynomial alone would turn a NaN into 1.
            return op.where(op.isnan(x), x, apply(topi.fast_erf, x))
        case "sigmoid":
            return sigmoid(x)
        case "nn.silu":
            return op.multiply(x, sigmoid(x))
        case "nn.gelu":
            gate = op.add(number(1), erf(op.multiply(x, number(math.sqrt(0.5)))))
            return op.multiply(op.multiply(x, number(0.5)), gate)
        case "nn.softmax":
            return apply(topi.nn.fast_softmax, x, int(call.attrs.axis))
        case "power":
            exponent = graph.constant(call.args[1])
            if exponent is not None and exponent.ndim == 0 and exponent in _POWERS_MULTIPLIED:
                return math.prod([x] * (int(exponent) - 1), start=x)
    return None
