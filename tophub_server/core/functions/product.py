"""Finds the one reduction of a function, and follows each operand of a product to an input."""

from dataclasses import dataclass
from functools import cached_property

from tophub_server.core.functions.accesses import Operand, Unrecognised, is_zero, only, static
from tophub_server.core.functions.tree import Expression, Function, Stage

_MOST_AXES = 12


@dataclass(frozen=True)
class Reduction:
    stage: Stage

    @classmethod
    def of(cls, function: Function) -> "Reduction":
        stage = only([each for each in function.stages if each.start])
        if len(stage.axes) > _MOST_AXES or only(stage.steps).place.kind != "Load":
            raise Unrecognised
        return cls(stage)

    @property
    def cell(self) -> Expression:
        return self.stage.steps[0].place

    @property
    def operation(self) -> str:
        """That which joins a term to the result so far."""
        return self.stage.steps[0].value.kind

    @property
    def term(self) -> Expression:
        parts = self.stage.steps[0].value.operands
        return only([each for each in parts if each.value is not self.cell.value])

    @property
    def outputs(self) -> list[Expression]:
        """The variables that index the result."""
        return [axis.variable for axis in self.stage.axes if not axis.is_summed]

    @property
    def summed(self) -> list[Expression]:
        return [axis.variable for axis in self.stage.axes if axis.is_summed]

    @cached_property
    def extents(self) -> dict[Expression, int]:
        return {axis.variable: static(axis.extent) for axis in self.stage.axes}

    @cached_property
    def origin(self) -> dict[Expression, int]:
        return {axis.variable: 0 for axis in self.stage.axes}

    def moves(self, operand: Operand, variable: Expression) -> list[int]:
        """The axes of an operand along which `variable` moves."""
        return [axis for axis, slope in enumerate(operand.slopes(self.origin, variable)) if slope]


@dataclass(frozen=True)
class Product(Reduction):
    """A reduction that adds up the products of two operands."""

    data: Operand
    weight: Operand

    @classmethod
    def of(cls, function: Function) -> "Product":
        found = Reduction.of(function)
        is_sum = found.operation == "Add" and is_zero(only(found.stage.start).value)
        if not is_sum or found.term.kind != "Mul":
            raise Unrecognised
        return cls(found.stage, *(Operand.of(factor, function) for factor in found.term.operands))

    def places(self, variable: Expression) -> tuple[list[int], list[int]]:
        """The axes of the data, and those of the weight, along which `variable` moves."""
        return self.moves(self.data, variable), self.moves(self.weight, variable)
