"""The static check that a scheduled function stays inside its buffers.

Each index is worked out for every value of the few loops that it depends on, under the
conditions that guard it. TVM's `OOBChecker` will not do: it takes a block's declared ranges on
trust, and raises false alarms once padding is inlined.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from tophub_server.compiler.analysis.blocks import is_choice
from tophub_server.core.integers import OPERATORS

MAX_POINTS = 2**22
"""Past this many values for one index, only the two ends of the longest loops are tried."""

_BINARY = OPERATORS | {
    "Min": np.minimum,
    "Max": np.maximum,
    "NE": np.not_equal,
    "Or": np.logical_or,
}

_Values = Mapping[int, Any]
"""Arrays that broadcast together, by the depth of their loop."""


@dataclass(frozen=True, slots=True)
class _Formula:
    depths: frozenset[int]
    at: Callable[[_Values], Any]


@dataclass(frozen=True, slots=True)
class _Scope:
    variables: Mapping[Any, _Formula] = field(default_factory=dict)
    extents: tuple[int, ...] = ()
    guards: tuple[_Formula, ...] = ()

    def where(self, condition: Any) -> "_Scope":
        if isinstance(condition, tirx.And):
            return self.where(condition.a).where(condition.b)
        return replace(self, guards=(*self.guards, self.formula(condition)))

    def inside(self, loop: Any) -> "_Scope":
        depth, start, extent = len(self.extents), self.formula(loop.min), self.formula(loop.extent)
        longest = int(np.max(extent.at(self.grid(extent.depths))))
        variable = _Formula(start.depths | {depth}, lambda at: start.at(at) + at[depth])
        guards = self.guards
        if extent.depths:
            guards += (_Formula(extent.depths | {depth}, lambda at: at[depth] < extent.at(at)),)
        return _Scope({**self.variables, loop.loop_var: variable}, (*self.extents, longest), guards)

    def formula(self, node: Any) -> _Formula:
        if isinstance(node, tirx.IntImm):
            value = node.value
            return _Formula(frozenset(), lambda _: value)
        if isinstance(node, tirx.Var):
            return self.variables[node]
        if isinstance(node, tirx.Cast):
            return self.formula(node.value)
        if isinstance(node, tirx.Not):
            return self._apply(np.logical_not, node.a)
        if choice := _choice(node):
            return self._apply(np.where, *choice)
        if type(node).__name__ not in _BINARY:
            raise NotImplementedError(f"cannot bound an index that holds a {type(node).__name__}")
        return self._apply(_BINARY[type(node).__name__], node.a, node.b)

    def _apply(self, operation: Callable[..., Any], *nodes: Any) -> _Formula:
        operands = [self.formula(node) for node in nodes]
        depths = frozenset[int]().union(*(operand.depths for operand in operands))
        return _Formula(depths, lambda at: operation(*(operand.at(at) for operand in operands)))

    def grid(self, depths: frozenset[int]) -> _Values:
        axes = {depth: np.arange(self.extents[depth]) for depth in sorted(depths)}
        while math.prod(map(len, axes.values())) > MAX_POINTS:
            longest = max(axes, key=lambda depth: len(axes[depth]))
            kept = len(axes[longest]) // 4
            axes[longest] = np.delete(axes[longest], slice(kept, -max(kept, 1)))
        return dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij", sparse=True), strict=True))

    def guarded(self, index: _Formula) -> Any:
        """The values that an index takes where the guards that bear on it hold."""
        depths, guards = index.depths, list[_Formula]()
        while True:
            related = [guard for guard in self.guards if guard.depths & depths or not guard.depths]
            if len(related) == len(guards):
                break
            guards, depths = related, depths.union(*(guard.depths for guard in related))
        grid = self.grid(depths)
        values, *holds = np.broadcast_arrays(index.at(grid), *(guard.at(grid) for guard in guards))
        return values[np.all(holds, axis=0)] if holds else values


def out_of_bounds(function: Any) -> list[str]:
    """Describe each access that leaves its buffer, in a PrimFunc or an IRModule.

    It must not be lowered yet: lowering flattens the axes and trims each buffer to its uses.
    """
    module = function if isinstance(function, tvm.IRModule) else tvm.IRModule({"main": function})
    module = s_tir.transform.ConvertBlocksToOpaque()(s_tir.transform.LowerInitBlock()(module))
    bodies = [opaque.body for opaque in module.functions.values()]
    return list(dict.fromkeys(fault for body in bodies for fault in _statement(body, _Scope())))


def _statement(node: Any, scope: _Scope) -> Iterator[str]:
    if isinstance(node, tirx.SeqStmt):
        for step in node.seq:
            yield from _statement(step, scope)
    elif isinstance(node, tirx.For):
        yield from _statement(node.body, scope.inside(node))
    elif isinstance(node, s_tir.SBlockRealize):
        yield from _statement(node.block.body, scope.where(node.predicate))
    elif isinstance(node, tirx.IfThenElse):
        yield from _statement(node.then_case, scope.where(node.condition))
        if node.else_case is not None:
            yield from _statement(node.else_case, scope.where(tirx.Not(node.condition)))
    elif isinstance(node, tirx.BufferStore):
        yield from _access(node.buffer, node.indices, scope)
        yield from _expression(node.value, scope)
    elif isinstance(node, tirx.AttrStmt):
        yield from _statement(node.body, scope)
    elif isinstance(node, tirx.Evaluate):
        yield from _expression(node.value, scope)
    else:
        raise NotImplementedError(f"cannot check the bounds of a {type(node).__name__}")


def _expression(node: Any, scope: _Scope) -> Iterator[str]:
    if isinstance(node, tvm.ir.TensorLoad):
        yield from _access(node.source, node.indices, scope)
    elif choice := _choice(node):
        condition, chosen, other = choice
        # A Select evaluates both of its sides; `if_then_else` only one.
        lazy = not isinstance(node, tirx.Select)
        yield from _expression(chosen, scope.where(condition) if lazy else scope)
        yield from _expression(other, scope.where(tirx.Not(condition)) if lazy else scope)
    else:
        for operand in _operands(node):
            yield from _expression(operand, scope)


def _choice(node: Any) -> tuple[Any, ...] | None:
    if isinstance(node, tirx.Select):
        return node.condition, node.true_value, node.false_value
    if is_choice(node):
        return tuple(node.args)
    return None


def _operands(node: Any) -> list[Any]:
    if isinstance(node, tvm.ir.Call):
        return list(node.args)
    if isinstance(node, tirx.Cast):
        return [node.value]
    return [getattr(node, name) for name in ("a", "b") if hasattr(node, name)]


def _access(buffer: Any, indices: Any, scope: _Scope) -> Iterator[str]:
    for axis, (node, size) in enumerate(zip(indices, map(int, buffer.shape), strict=True)):
        index = scope.formula(node)
        if _within(index.at(scope.grid(index.depths)), size):
            continue
        values = scope.guarded(index)
        if not _within(values, size):
            yield (
                f"axis {axis} of {buffer.name} has {size} elements, "
                f"but is indexed from {values.min()} to {values.max()}"
            )


def _within(values: Any, size: int) -> bool:
    return bool(np.all((values >= 0) & (values < size)))
