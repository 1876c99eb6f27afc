"""Computes with 16-bit floats in float32. A float16 sum of ones stops growing at 2,048."""

from collections.abc import Collection
from typing import Any

import tvm
from tvm import relax

from tophub_server.compiler.passes import graph as graphs
from tophub_server.compiler.passes.graph import Graph, operator

NARROWED = "narrowed"
"""Names a 16-bit value that stands for a float32 one, which later arithmetic may read instead."""

_HALF = ("float16", "bfloat16")
_PRODUCTS = (*graphs.CONVOLUTIONS, *graphs.TRANSPOSED_CONVOLUTIONS, "matmul")
_OTHER_SUMS = (
    *("sum", "mean", "prod", "variance", "std", "cumsum", "cumprod", "collapse_sum_to"),
    *("nn.softmax", "nn.log_softmax", "nn.layer_norm", "nn.group_norm", "nn.instance_norm"),
    *("nn.rms_norm", "nn.attention", "nn.attention_bias", "einsum"),
    *(f"nn.{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3)),
)
_ALL = {*_PRODUCTS, *_OTHER_SUMS, *graphs.ELEMENT_WISE, *graphs.POOLS, "nn.prelu"} - {"where"}


def widen_sums(module: Any) -> Any:
    """For a device that multiplies 16-bit floats well. A product keeps its narrow operands."""
    return _widen(module, _OTHER_SUMS)


def widen_arithmetic(module: Any) -> Any:
    """For a device that would convert at each step. What passes between steps stays wide."""
    return _widen(module, _ALL)


def _widen(module: Any, widened: Collection[str]) -> Any:
    def rewrite(graph: Graph, call: Any) -> Any | None:
        name, dtype = operator(call), str(getattr(call.ty, "dtype", ""))
        if name not in (*widened, *_PRODUCTS):
            return None
        arguments = [_wide(graph, each) for each in call.args] if name in widened else call.args
        is_same = all(new.same_as(old) for new, old in zip(arguments, call.args, strict=True))
        if name == "astype":
            return None if is_same or dtype in _HALF else graphs.with_arguments(call, *arguments)
        if is_same and dtype not in _HALF:
            return None
        result = relax.Call(
            call.op, arguments, _widened(call.attrs) if dtype in _HALF else call.attrs
        )
        if dtype not in _HALF:
            return result
        return graph.builder.emit(relax.op.astype(graph.emit(result), dtype), NARROWED)

    return graphs.rewrite(module, rewrite, static_only=False)


def _widened(attributes: Any) -> Any:
    """With float32 for the type of the result, if they state that."""
    info = getattr(attributes, "__tvm_ffi_type_info__", None)
    fields = {each.name: getattr(attributes, each.name) for each in (info.fields if info else ())}
    changed = dict.fromkeys(fields.keys() & {"out_dtype", "dtype"}, tvm.DataType("float32"))
    return tvm.ir.make_node(info.type_key, **fields | changed) if info and changed else attributes


def _wide(graph: Graph, value: Any) -> Any:
    if isinstance(value, relax.Tuple):
        return relax.Tuple([_wide(graph, each) for each in value.fields])
    if str(getattr(value.ty, "dtype", "")) not in _HALF:
        return value
    variable = value
    while isinstance(variable, relax.Var):
        bound = graph.builder.lookup_binding(variable)
        if variable.name.startswith(NARROWED) and operator(bound) == "astype":
            return bound.args[0]
        variable = bound
    if (known := graph.constant(value)) is not None:
        return graphs.constant(known.astype("float32"))
    return graph.emit(relax.op.astype(value, "float32"))
