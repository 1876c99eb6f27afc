"""Which element of an input an operand reads, through the stages that pad, spread or flip it."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tophub_server.core.functions.tree import Buffer, Expression, Function, Stage
from tophub_server.core.integers import OPERATORS
from tophub_server.core.operators.signatures import Tensor

T = TypeVar("T")
Point = Mapping[Expression, Any]
"""A value for each of a stage's variables: a number, or an array of them."""

_WITHOUT_ROUNDING = {**OPERATORS, "FloorDiv": operator.truediv}
_MOST_COPIES, _MOST_PARTS, _LARGEST = 8, 200, 2**40


class Unrecognised(Exception):
    """The function is not made of the expressions that a known operator is made of."""


UNRECOGNISED = (Unrecognised, ArithmeticError, ValueError, LookupError, TypeError)
"""What comes of reading a function as an operator that it is not."""


@dataclass(frozen=True)
class Copy:
    """A stage that copies one element, or writes a constant where `condition` fails."""

    stage: Stage
    load: Expression
    condition: Expression | None


@dataclass(frozen=True)
class Operand:
    load: Expression
    copies: tuple[Copy, ...]
    """From the one that is read, back to the one that reads the input."""

    @classmethod
    def of(cls, value: Expression, function: Function, any_filling: bool = False) -> "Operand":
        """It goes back through copies that fill with zero, or with `any_filling` any constant."""
        while value.kind == "Cast":
            (value,) = value.operands
        if value.kind != "Load":
            raise Unrecognised
        copies: list[Copy] = []
        load = value
        while copy := _copy_into(load.value, function, any_filling):
            if len(copies) == _MOST_COPIES:
                raise Unrecognised
            copies.append(copy)
            load = copy.load
        return cls(value, tuple(copies))

    @property
    def source(self) -> Buffer:
        buffer: Buffer = (self.copies[-1].load if self.copies else self.load).value
        return buffer

    def read(self, point: Point) -> tuple[list[Any], Any]:
        """The index into `source`, and whether it is read rather than filled in."""
        index, is_read = self._at(self.load, point, OPERATORS), True
        for copy in self.copies:
            point = dict(zip(copy.stage.steps[0].place.operands, index, strict=True))
            if copy.condition is not None:
                is_read = np.logical_and(is_read, _evaluate(copy.condition, point, OPERATORS))
            index = self._at(copy.load, point, OPERATORS)
        return index, is_read

    def slopes(self, origin: Point, variable: Expression) -> list[float]:
        """How far the index moves on each axis as `variable` grows by one, without rounding."""
        moved = self.position({**origin, variable: 1})
        return [after - before for before, after in zip(self.position(origin), moved, strict=True)]

    def position(self, point: Point) -> list[float]:
        index = self._at(self.load, point, _WITHOUT_ROUNDING)
        for copy in self.copies:
            point = dict(zip(copy.stage.steps[0].place.operands, index, strict=True))
            index = self._at(copy.load, point, _WITHOUT_ROUNDING)
        return index

    @staticmethod
    def _at(load: Expression, point: Point, operators: Mapping[str, Any]) -> list[Any]:
        return [_evaluate(axis, point, operators) for axis in load.operands]


def is_zero(value: Expression) -> bool:
    return value.kind in ("IntImm", "FloatImm") and bool(value.value == 0)


def static(extent: Expression) -> int:
    if extent.kind != "IntImm" or not 0 < extent.value < _LARGEST:
        raise Unrecognised
    return int(extent.value)


def tensor_of(buffer: Buffer, order: Sequence[int] | None = None) -> Tensor:
    shape = tuple(map(static, buffer.shape))
    return Tensor(tuple(shape[axis] for axis in order) if order else shape, buffer.dtype)


def only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise Unrecognised
    return items[0]


def _copy_into(buffer: Buffer, function: Function, any_filling: bool) -> Copy | None:
    for stage in function.stages:
        if len(stage.steps) != 1 or (step := stage.steps[0]).place.value is not buffer:
            continue
        value, condition = step.value, None
        if value.value == "if_then_else" and len(value.operands) == 3:
            test, chosen, filling = value.operands
            if is_zero(filling) or (any_filling and not filling.operands):
                condition, value = test, chosen
        if value.kind == "Load" and all(index.kind == "Var" for index in step.place.operands):
            return Copy(stage, value, condition)
    return None


def _evaluate(expression: Expression, point: Point, operators: Mapping[str, Any]) -> Any:
    """A stranger's module may share parts so that they never end, so their number is limited."""
    parts = 0

    def value_of(part: Expression) -> Any:
        nonlocal parts
        if part in point:
            return point[part]
        if part.kind == "IntImm" and abs(part.value) < _LARGEST:
            return part.value
        if part.kind == "Cast":
            return value_of(part.operands[0])
        if part.kind not in operators or (parts := parts + 1) > _MOST_PARTS:
            raise Unrecognised
        left, right = value_of(part.operands[0]), value_of(part.operands[1])
        if type(result := operators[part.kind](left, right)) is int and abs(result) > _LARGEST**2:
            raise Unrecognised
        return result

    return value_of(expression)
