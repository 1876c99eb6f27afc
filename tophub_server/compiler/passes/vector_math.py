"""Exponentials, `tanh` and `erf` as polynomials, which vectorise.

LLVM calls the C library for each element of these, and that takes a third of a transformer's time.
The polynomials are TVM's own, good to a few units in float32's last place.
"""

import math
from typing import Any

from tvm import relax, topi

from tophub_server.compiler.passes import graph as graphs
from tophub_server.compiler.passes.graph import Graph, operator

_POWERS_MULTIPLIED = (2, 3, 4)
_RESPONSE_NORM_POWER = 0.75


def as_polynomials(module: Any) -> Any:
    return graphs.rewrite(module, _rewrite)


def _rewrite(graph: Graph, call: Any) -> Any | None:
    if call.ty.dtype != "float32" or not call.args:
        return None
    name, x, op = operator(call), call.args[0], relax.op

    def number(value: float) -> Any:
        return relax.const(value, "float32")

    def apply(function: Any, value: Any, *options: Any) -> Any:
        return graph.builder.emit_te(function, graph.emit(value), *options)

    def sigmoid(value: Any) -> Any:
        return op.divide(number(1), op.add(number(1), apply(topi.fast_exp, op.negative(value))))

    def erf(value: Any) -> Any:
        return apply(topi.fast_erf, value)

    match name:
        case "exp":
            return apply(topi.fast_exp, x)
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
            if exponent is not None and exponent.ndim == 0 and exponent == _RESPONSE_NORM_POWER:
                root = graph.emit(op.sqrt(x))
                return op.multiply(root, op.sqrt(root))
    return None
