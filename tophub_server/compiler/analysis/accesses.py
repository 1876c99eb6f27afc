"""Which element of an input an operand reads, through the stages that pad, spread or flip it."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tophub_server.core.integers import OPERATORS

Point = Mapping[Any, Any]
"""A value for each block variable: a number, or an array of them."""

_WITHOUT_ROUNDING = {**OPERATORS, "FloorDiv": operator.truediv}


class Unrecognised(Exception):
    """The function is not made of the expressions that a convolution is made of."""


@dataclass(frozen=True)
class Stage:
    """A block that copies one element, or writes zero where `condition` fails."""

    block: Any
    load: Any
    condition: Any | None


@dataclass(frozen=True)
class Operand:
    load: Any
    stages: tuple[Stage, ...]
    """From the one that the product reads, back to the one that reads the input."""

    @classmethod
    def of(cls, factor: Any, blocks: list[Any]) -> "Operand":
        while kind(factor) == "Cast":
            factor = factor.value
        if kind(factor) != "TensorLoad":
            raise Unrecognised
        stages: list[Stage] = []
        load = factor
        while stage := _stage_writing(load.source, blocks):
            if len(stages) == len(blocks):
                raise Unrecognised  # The stages copy from one another in a circle.
            stages.append(stage)
            load = stage.load
        return cls(factor, tuple(stages))

    @property
    def source(self) -> Any:
        return (self.stages[-1].load if self.stages else self.load).source

    def read(self, point: Point) -> tuple[list[Any], Any]:
        """The index into `source`, and whether it is read rather than taken as zero."""
        return self._follow(point, OPERATORS)

    def slopes(self, origin: Point, variable: Any) -> list[float]:
        """How far the index moves on each axis as `variable` grows by one, without rounding."""
        moved = self.position({**origin, variable: 1})
        return [after - before for before, after in zip(self.position(origin), moved, strict=True)]

    def position(self, point: Point) -> list[float]:
        return self._follow(point, _WITHOUT_ROUNDING)[0]

    def _follow(self, point: Point, operators: Mapping[str, Any]) -> tuple[list[Any], Any]:
        index = [_evaluate(axis, point, operators) for axis in self.load.indices]
        is_read: Any = True
        for stage in self.stages:
            point = dict(zip(stage.block.body.indices, index, strict=True))
            if stage.condition is not None:
                is_read = np.logical_and(is_read, _evaluate(stage.condition, point, operators))
            index = [_evaluate(axis, point, operators) for axis in stage.load.indices]
        return index, is_read


def kind(node: Any) -> str:
    return type(node).__name__


def is_zero(value: Any) -> bool:
    return kind(value) in ("IntImm", "FloatImm") and bool(value.value == 0)


def _stage_writing(buffer: Any, blocks: list[Any]) -> Stage | None:
    for block in blocks:
        store = block.body
        if kind(store) != "BufferStore" or not store.buffer.same_as(buffer):
            continue
        value, condition = store.value, None
        if is_choice(value) and is_zero(value.args[2]):
            condition, value = value.args[0], value.args[1]
        if kind(value) == "TensorLoad" and all(kind(index) == "Var" for index in store.indices):
            return Stage(block, value, condition)
    return None


def is_choice(value: Any) -> bool:
    return kind(value) == "Call" and getattr(value.op, "name", "").endswith("if_then_else")


def _evaluate(expression: Any, point: Point, operators: Mapping[str, Any]) -> Any:
    name = kind(expression)
    if name == "IntImm":
        return expression.value
    if name == "Var" and expression in point:
        return point[expression]
    if name == "Cast":
        return _evaluate(expression.value, point, operators)
    if name not in operators:
        raise Unrecognised
    left, right = (_evaluate(side, point, operators) for side in (expression.a, expression.b))
    return operators[name](left, right)


def only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise Unrecognised
    return items[0]
