"""Indices and conditions: the expressions of a kernel that read no memory.

They depend on thread coordinates and loop variables alone. So an address splits into a number,
which all threads share, and an array, which is computed once and serves many steps.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tophub_server.validation.engines.cuda.emulator.wave import ZERO, Lanes, NotEmulated, Wave

_REMEMBERED_BYTES = 48 << 20


def _quotient(a: Any, b: Any) -> Any:
    """C's division, which rounds toward zero."""
    floor = a // b
    if np.min(floor) >= 0:
        return floor
    return floor + ((floor < 0) & (floor * b != a))


def _choose(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)[()]


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": lambda a, b: a - _quotient(a, b) * b,
    "Min": np.minimum,
    "Max": np.maximum,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
    "BitwiseAnd": operator.and_,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": np.logical_not,
    "Select": _choose,
}


class Index(NamedTuple):
    """An expression that, unlike TVM's, compares and hashes by its structure."""

    kind: str
    """`Const`, `Loop`, `Coordinate` or an operator."""
    operands: tuple[Any, ...]
    loops: frozenset[int] = frozenset()
    varies: bool = False
    """Among threads."""


def constant(value: int) -> Index:
    return Index("Const", (value,))


def loop_variable(number: int) -> Index:
    return Index("Loop", (number,), frozenset([number]))


def coordinate(tag: str) -> Index:
    return Index("Coordinate", (tag,), varies=True)


def apply(kind: str, *operands: Index) -> Index:
    loops = frozenset().union(*(operand.loops for operand in operands))
    return Index(kind, operands, loops, any(operand.varies for operand in operands))


def _total(terms: list[Index]) -> Index:
    return reduce(lambda a, b: apply("Add", a, b), terms) if terms else constant(0)


class Indices:
    """Reads the integer expressions of one kernel, and turns them into functions of a wave."""

    def __init__(self) -> None:
        self.variables: dict[Any, Index] = {}
        self._remembered: dict[Index, Callable[[Wave], Lanes]] = {}

    def read(self, node: Any) -> Index:
        kind = type(node).__name__
        if kind == "IntImm":
            return constant(node.value)
        if kind == "Var":
            return self.variables[node]
        if kind in ("Add", "Sub"):
            shared, varying = self._terms(node)
            return _total([*varying, _total(shared)] if shared else varying)
        if kind == "Cast":
            return self.read(node.value)
        return apply(*self._operation(kind, node))

    def _operation(self, kind: str, node: Any) -> tuple[Any, ...]:
        if kind == "Select":
            return kind, *map(self.read, (node.condition, node.true_value, node.false_value))
        if kind == "Not":
            return kind, self.read(node.a)
        if kind in _OPERATORS:
            return kind, self.read(node.a), self.read(node.b)
        raise NotEmulated(f"an index or condition holds {node}")

    def _terms(self, node: Any) -> tuple[list[Index], list[Index]]:
        """A sum's terms that all threads share; and the others, those of fewest loops first."""
        terms = self._flatten(node)
        varying = sorted((term for term in terms if term.varies), key=lambda term: len(term.loops))
        return [term for term in terms if not term.varies], varying

    def _flatten(self, node: Any) -> list[Index]:
        kind = type(node).__name__
        if kind == "Add":
            return self._flatten(node.a) + self._flatten(node.b)
        if kind == "Sub":
            negated = (apply("Mul", term, constant(-1)) for term in self._flatten(node.b))
            return [*self._flatten(node.a), *negated]
        return [self.read(node)]

    def address(self, node: Any) -> tuple[Callable[[Wave], Lanes], Callable[[Wave], int]]:
        """Functions for each thread's own part of an address, and for the common part."""
        shared, varying = self._terms(node)
        base = self.lanes(_total(varying)) if varying else lambda _: ZERO
        return base, self._function(_total(shared))

    def lanes(self, index: Index) -> Callable[[Wave], Lanes]:
        """The function for any index. It computes each value once, as far as memory allows."""
        if index not in self._remembered:
            self._remembered[index] = _remembering(self._function(index), index.loops)
        return self._remembered[index]

    def _function(self, index: Index) -> Callable[[Wave], Any]:
        first = index.operands[0]
        if index.kind == "Const":
            return lambda _: first
        if index.kind == "Loop":
            return lambda wave: wave.loops[first]
        if index.kind == "Coordinate":
            return lambda wave: wave.coordinate(first)
        combine = _OPERATORS[index.kind]
        parts = [self._operand(operand, index) for operand in index.operands]
        if len(parts) == 2:
            left, right = parts
            return lambda wave: combine(left(wave), right(wave))
        return lambda wave: combine(*(part(wave) for part in parts))

    def _operand(self, operand: Index, parent: Index) -> Callable[[Wave], Any]:
        if operand.varies and (operand.loops < parent.loops or not operand.loops):
            lanes = self.lanes(operand)
            return lambda wave: lanes(wave).array
        return self._function(operand)


def _remembering(compute: Callable[[Wave], Any], loops: frozenset[int]) -> Callable[[Wave], Lanes]:
    values = operator.itemgetter(*loops) if loops else lambda _: None

    def recall(wave: Wave) -> Lanes:
        key = compute, values(wave.loops)
        lanes = wave.remembered.get(key)
        if lanes is None:
            lanes = Lanes(np.atleast_2d(compute(wave)))
            if wave.remembered_bytes < _REMEMBERED_BYTES or not loops:
                wave.remembered[key] = lanes
                wave.remembered_bytes += max(lanes.array.nbytes, 512)
        return lanes

    return recall
