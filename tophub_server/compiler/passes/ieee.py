"""Holds kernels to IEEE arithmetic where TVM's own is looser.

Its `max` and `min`, and so its ReLU, turn a NaN into the other operand, and it cancels
`(x + y) - y` to `x`. This runs on scheduled kernels, so that a record of a function still fits it.
"""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tophub_server.compiler.analysis.blocks import find


def keep_ieee_arithmetic(module: Any) -> Any:
    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[name] = function.with_body(_body(function.body))
    return module


def _body(body: Any) -> Any:
    # A GPU's running maximum passes over a NaN already, and is shared among threads only as it is.
    is_gpu = "gpu" in tvm.target.Target.current().keys
    running = {each.buffer for each in find(body, tirx.BufferStore) if _is_running(each)}

    def mend(store: Any) -> Any:
        value = store.value
        if _is_running(store):
            # It must pass over a NaN, as a pool does, and a processor's gives the second operand.
            operands = value.a, _mended(value.b)
            value = type(value)(*(operands if is_gpu else operands[::-1]))
        elif store.buffer in running and isinstance(value, tirx.FloatImm) and not is_gpu:
            # It would start from the last finite number, and so never give an infinity.
            is_last = abs(value.value) == tirx.max_value(str(value.ty.dtype)).value
            value = tirx.const(value.value * math.inf, str(value.ty.dtype)) if is_last else value
        else:
            value = _mended(value)
        return tirx.BufferStore(store.buffer, value, store.indices)

    return tvm_ffi.structural_map(body, (tirx.BufferStore, mend))


def _is_running(store: Any) -> bool:
    """Whether it is a step of a reduction to the largest or the smallest."""
    value = store.value
    if not isinstance(value, tirx.Max | tirx.Min) or isinstance(value.b, tirx.FloatImm):
        return False
    return isinstance(value.a, tvm.ir.expr.TensorLoad) and bool(
        value.a.source.same_as(store.buffer)
    )


def _mended(value: Any) -> Any:
    return tvm_ffi.structural_map(
        value, [((tirx.Max, tirx.Min, tirx.Sub), _operation), (tvm.ir.Call, _call)]
    )


def _call(node: Any) -> Any:
    return _is_nan(node.args[0]) if getattr(node.op, "name", "").endswith(".isnan") else node


def _is_nan(x: Any) -> Any:
    """By its bits, since TVM gives up the vectors of a loop that has its own test."""
    bits, infinity = (64, 0x7FF << 52) if str(x.ty.dtype) == "float64" else (32, 0xFF << 23)
    number = tirx.reinterpret(f"int{bits}", x.astype(f"float{bits}"))
    return (number & tirx.max_value(f"int{bits}")) > tirx.const(infinity, f"int{bits}")


def _operation(node: Any) -> Any:
    dtype = str(node.ty.dtype)
    if "float" not in dtype:
        return node
    if isinstance(node, tirx.Sub):
        return tirx.Add(node.a, tirx.Mul(node.b, tirx.const(-1, dtype)))
    # The larger expression stands as few times as it can, or a chain of these would grow fast.
    a, b = sorted((node.a, node.b), key=lambda each: len(find(each, tvm.ir.Expr)))
    if "gpu" not in tvm.target.Target.current().keys:
        result = type(node)(a, b)
    else:
        result = tirx.Select(b < a if isinstance(node, tirx.Max) else a < b, a, b)
    if isinstance(a, tirx.FloatImm):
        return result
    return tirx.Select(_is_nan(a), a, result)
