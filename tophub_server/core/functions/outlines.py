"""A function's signature, with as much in words as it takes to say why another one differs."""

from collections.abc import Iterator
from typing import NamedTuple

from tophub_server.core.functions import descriptions
from tophub_server.core.functions.normal_form import NormalForm
from tophub_server.core.functions.tree import Buffer, Expression, Function, Stage
from tophub_server.core.records.hashed import FUNCTION
from tophub_server.core.records.keys import Key

VERSION = 1
"""Raise this when a module gets another outline. Stores then read their modules again."""

_MOST_SHOWN = 32
_NOT_OPERATIONS = ("Var", "IntImm", "FloatImm", "Load", "Let")


class Outline(NamedTuple):
    function: Key
    """`("function", digest, operands, stages)`. Only the digest decides whether two are equal."""
    described: Key
    """The operator of a known family that it computes, or else its operands."""


def outline_of(function: Function) -> Outline:
    operands = tuple(map(_tensor, function.operands[:_MOST_SHOWN]))
    stages = tuple(map(_in_words, function.stages[:_MOST_SHOWN]))
    described = descriptions.of(function) or (FUNCTION, *operands)
    return Outline(("function", NormalForm(function).digest, operands, stages), described)


def _tensor(buffer: Buffer) -> Key:
    def extent(each: Expression) -> int | str:
        return int(each.value) if each.kind == "IntImm" and abs(each.value) < 2**63 else "?"

    return "TENSOR", tuple(map(extent, buffer.shape)), buffer.dtype


def _in_words(stage: Stage) -> str:
    """Such as `reduce add mul`, or `exp sub`."""
    words = dict.fromkeys(word for step in stage.steps for word in _operations(step.value))
    return " ".join([*["reduce"] * bool(stage.start), *words][:8])[:100] or "copy"


def _operations(value: Expression) -> Iterator[str]:
    """Those on values. Indices and conditions only say which values."""
    seen, pending = set(), [value]
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        is_choice = part.kind == "Select" or part.value == "if_then_else"
        if part.kind not in _NOT_OPERATIONS:
            yield "select" if is_choice else str(part.value or part.kind).lower()
        if part.kind != "Load":
            pending += reversed(part.operands[is_choice:])
