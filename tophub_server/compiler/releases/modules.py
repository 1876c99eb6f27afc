"""Builds a function that was read from JSON anew, from this release's nodes."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import tvm
from tvm import s_tir, tirx

from tophub_server.core.functions import tree

_SPACES = ("prim", "tirx")
"""Those of the functions that an expression may call."""


def module_of(function: tree.Function) -> Any:
    """It raises one of TVM's errors for what this release cannot express."""
    builder = _Builder()
    stages = _sequence([*map(builder.stage, function.stages)])
    temporaries = [*map(builder.buffer, function.temporaries)]
    root = s_tir.SBlock([], [], [], "root", stages, alloc_buffers=temporaries)
    attributes = {"global_symbol": "main", "s_tir": True, "tirx.noalias": True}
    main = tirx.PrimFunc(
        [*map(builder.buffer, function.operands)], s_tir.SBlockRealize([], True, root)
    )
    return tvm.IRModule({"main": main.with_attrs(attributes)})


def index_map_of(index_map: tree.IndexMap) -> Any:
    builder, inverse = _Builder(), index_map.inverse and index_map_of(index_map.inverse)
    return tirx.IndexMap(builder.all(index_map.variables), builder.all(index_map.indices), inverse)


class _Builder:
    def __init__(self) -> None:
        self.expression, self.buffer = cache(self._expression), cache(self._buffer)

    def all(self, expressions: Sequence[tree.Expression]) -> list[Any]:
        return [*map(self.expression, expressions)]

    def stage(self, stage: tree.Stage) -> Any:
        block = s_tir.SBlock(
            [*map(self._axis, stage.axes)],
            [*map(self._region, stage.reads)],
            [*map(self._region, stage.writes)],
            stage.name,
            _sequence([*map(self._step, stage.steps)]),
            _sequence([*map(self._step, stage.start)]) if stage.start else None,
        )
        nest = s_tir.SBlockRealize(self.all([axis.value for axis in stage.axes]), True, block)
        for loop in reversed(stage.loops):
            variable, extent = self.all([loop.variable, loop.extent])
            start = tirx.IntImm(loop.variable.dtype, 0)
            nest = tirx.For(variable, start, extent, tirx.ForKind.SERIAL, nest)
        return nest

    def _axis(self, axis: tree.Axis) -> Any:
        variable, extent = self.all([axis.variable, axis.extent])
        values = tvm.ir.Range.from_min_extent(tirx.IntImm(axis.variable.dtype, 0), extent)
        role = tirx.IterVar.CommReduce if axis.is_summed else tirx.IterVar.DataPar
        return tirx.IterVar(values, variable, role)

    def _region(self, region: tree.Region) -> Any:
        ranges = [tvm.ir.Range.from_min_extent(*self.all(each)) for each in region.ranges]
        return tirx.BufferRegion(self.buffer(region.buffer), ranges)

    def _step(self, step: tree.Step) -> Any:
        place, value = step.place, self.expression(step.value)
        if place.kind == "Var":
            return tirx.Bind(self.expression(place), value)
        return tirx.BufferStore(self.buffer(place.value), value, self.all(place.operands))

    def _buffer(self, buffer: tree.Buffer) -> Any:
        return tirx.decl_buffer(self.all(buffer.shape), buffer.dtype, buffer.name, layout=None)

    def _expression(self, expression: tree.Expression) -> Any:
        kind, dtype, value = expression.kind, expression.dtype, expression.value
        operands = self.all(expression.operands)
        if kind == "Var":
            return tirx.Var(value, dtype)
        if kind == "Load":
            return tirx.BufferLoad(self.buffer(value), operands)
        if kind == "Call":
            return tirx.call_intrin(dtype, _operator(value), *operands)
        if kind in ("IntImm", "FloatImm"):
            return getattr(tirx, kind)(dtype, value)
        return getattr(tirx, kind)(*[dtype] * (kind == "Cast"), *operands)


def _operator(name: str) -> str:
    known = set(map(str, tvm.get_global_func("ir.ListOpNames")()))
    for space in _SPACES:
        if f"{space}.{name}" in known:
            return f"{space}.{name}"
    raise ValueError(f"TVM {tvm.__version__} has no function {name}")


def _sequence(statements: list[Any]) -> Any:
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
