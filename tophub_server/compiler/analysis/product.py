"""Finds the sum of products in a function, and follows each operand back to an input."""

from dataclasses import dataclass
from typing import Any

import tvm

from tophub_server.compiler.analysis.accesses import Operand, Unrecognised, is_zero, kind, only
from tophub_server.compiler.analysis.blocks import Block, find
from tophub_server.core.operators.signatures import Tensor


@dataclass(frozen=True)
class Product:
    """The one reduction of a function, where that adds up the products of two operands."""

    block: Block
    data: Operand
    weight: Operand

    @property
    def out_dtype(self) -> str:
        return str(self.block.output.dtype)

    @property
    def outputs(self) -> list[Any]:
        """The variables that index the result."""
        return [self.block.node.iter_vars[axis].var for axis in self.block.spatial]

    @property
    def summed(self) -> list[Any]:
        """The variables that the sum runs over."""
        return [self.block.node.iter_vars[axis].var for axis in self.block.reduced]

    def places(self, variable: Any) -> tuple[list[int], list[int]]:
        """The axes of the data, and those of the weight, along which `variable` moves."""
        origin = {axis.var: 0 for axis in self.block.node.iter_vars}
        in_data, in_weight = (
            [axis for axis, slope in enumerate(operand.slopes(origin, variable)) if slope]
            for operand in (self.data, self.weight)
        )
        return in_data, in_weight


def product_of(function: Any) -> Product | None:
    nodes = find(function.body, tvm.s_tir.SBlock)
    try:
        block = Block(None, only([node for node in nodes if node.init is not None]))
        start = block.node.init
        if block.factors is None or kind(start) != "BufferStore" or not is_zero(start.value):
            return None
        return Product(block, *(Operand.of(factor, nodes) for factor in block.factors))
    except Unrecognised:
        return None


def static(extent: Any) -> int:
    if kind(extent) != "IntImm" or extent.value < 1:
        raise Unrecognised
    return int(extent.value)


def tensor_of(buffer: Any, order: list[int] | None = None) -> Tensor:
    shape = tuple(static(extent) for extent in buffer.shape)
    return Tensor(tuple(shape[axis] for axis in order) if order else shape, str(buffer.dtype))
