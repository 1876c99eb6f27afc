"""Stores once a weight that one kernel packs and another reads as it is, as a tied embedding is.

The other kernel is made to read the packed copy.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tophub_server.compiler.analysis.blocks import find
from tophub_server.compiler.passes import graph as graphs
from tophub_server.compiler.passes.graph import Graph, operator

_LEAST_BYTES = 1 << 16
_PACKING_SUFFIX = "_weight_prepack"


@dataclass(frozen=True)
class _Packing:
    call: Any
    weights: Any
    place: Callable[[list[Any]], list[Any]]
    """Where an element of the weights lies in the packed copy."""


def share_packed_weights(module: Any) -> Any:
    """It runs once packing is split off, and before that is folded."""
    packings = [*_packings(module)]

    def rewrite(graph: Graph, call: Any) -> Any | None:
        if operator(call) != "call_tir" or call.args[0].name_hint.endswith(_PACKING_SUFFIX):
            return None
        function, arguments = module[call.args[0]], list(call.args[1].fields)
        for at, argument in enumerate(arguments):
            for packing, order in _holders(packings, graph.constant(argument)):
                if (changed := _reading_packed(function, at, packing, order)) is not None:
                    function, arguments[at] = changed, graph.emit(packing.call)
                    break
        if function.same_as(module[call.args[0]]):
            return None
        name = graph.builder.add_func(
            function.without_attr("global_symbol"), call.args[0].name_hint
        )
        return relax.Call(
            call.op, [name, relax.Tuple(arguments), *call.args[2:]], call.attrs, call.ty_args
        )

    return graphs.rewrite(module, rewrite) if packings else module


def _packings(module: Any) -> Iterator[_Packing]:
    blocks = module["main"].body.blocks if "main" in module else ()
    for call in (each.value for block in blocks for each in block.bindings):
        if operator(call) != "call_tir" or not call.args[0].name_hint.endswith(_PACKING_SUFFIX):
            continue
        weights = graphs.array_of(call.args[1].fields[0])
        place = _place_of(module[call.args[0]])
        if weights is not None and weights.ndim == 2 and weights.nbytes >= _LEAST_BYTES and place:
            yield _Packing(call, weights, place)


def _place_of(function: Any) -> Callable[[list[Any]], list[Any]] | None:
    """If it is one copy that reads the weights at its own axes."""
    stores, loads = (
        find(function.body, kind) for kind in (tirx.BufferStore, tvm.ir.expr.TensorLoad)
    )
    if (
        len(stores) != 1
        or len(loads) != 1
        or not all(isinstance(i, tvm.ir.Var) for i in loads[0].indices)
    ):
        return None
    axes = list(loads[0].indices)
    if not set(find(stores[0].indices, tvm.ir.Var)) <= set(axes):
        return None

    def place(indices: list[Any]) -> list[Any]:
        given = {
            axis: index.astype(str(axis.ty.dtype))
            for axis, index in zip(axes, indices, strict=True)
        }
        return [tvm_ffi.structural_map(each, (tvm.ir.Var, given.get)) for each in stores[0].indices]

    return place


def _holders(packings: list[_Packing], array: Any) -> Iterator[tuple[_Packing, int]]:
    """Each packing of these very values, with 1 if it has their axes in the same order, else -1."""
    for packing in packings if array is not None else ():
        for order, weights in ((1, packing.weights), (-1, packing.weights.T)):
            is_alike = (weights.shape, weights.dtype) == (array.shape, array.dtype)
            if is_alike and np.array_equal(weights[0], array[0]) and np.array_equal(weights, array):
                yield packing, order


def _reading_packed(function: Any, at: int, packing: _Packing, order: int) -> Any | None:
    """Only a kernel without a sum, which reads each element once, loses nothing by it."""
    old = function.params[at]
    if any(
        a.iter_type == a.CommReduce
        for b in find(function.body, tvm.s_tir.SBlock)
        for a in b.iter_vars
    ):
        return None
    new = tirx.decl_buffer(list(packing.call.ty.shape.values), old.dtype, "packed")

    def load(node: Any) -> Any:
        if not node.source.same_as(old):
            return node
        return tirx.BufferLoad(new, packing.place(list(node.indices)[::order]))

    def region(node: Any) -> Any:
        return (
            tirx.BufferRegion(new, [tvm.ir.Range(0, e) for e in new.shape])
            if node.source.same_as(old)
            else node
        )

    body = tvm_ffi.structural_map(
        function.body, [(tvm.ir.expr.TensorLoad, load), (tvm.ir.expr.TensorRegion, region)]
    )
    parameters = [new if each.same_as(old) else each for each in function.params]
    return tirx.PrimFunc(parameters, body, function.ret_type, attrs=function.attrs)
