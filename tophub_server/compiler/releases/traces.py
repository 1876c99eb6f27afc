"""Respells a trace for this release, and for a function whose blocks have other names."""

from collections.abc import Iterator, Mapping
from typing import Any

import tvm

from tophub_server.compiler.releases.modules import index_map_of
from tophub_server.core.functions.graphs import index_map_in
from tophub_server.core.functions.normal_form import NormalForm
from tophub_server.core.functions.tree import Function, Unreadable

_RENAMED = {"GetBlock": "GetSBlock"}
_ATTRIBUTES: dict[str, tuple[Any, ...]] = {
    "Split": (1, 0),
    **dict.fromkeys(("Fuse", "Blockize"), (1,)),
    **dict.fromkeys(("ComputeAt", "ReverseComputeAt"), (1, -1)),
    "Tensorize": ("", 1),
    "TransformLayout": (0, 0, None, 0),
}
"""The instructions that have gained attributes, with what each was before it could be set."""
_NAMING_CONSUMERS = ("CacheRead", "CacheWrite")


def brought(trace: Any, names: Mapping[str, str] | None = None) -> Any:
    """Raises `ValueError` for an index map that cannot be read."""
    instructions, decisions = trace
    return [[_instruction(names or {}, *each) for each in instructions], decisions]


def names_between(stored: Function, asked: Function) -> dict[str, str] | None:
    """The name in `asked` of each block and buffer of `stored`; None if their signatures differ."""
    forms = NormalForm(stored), NormalForm(asked)
    if forms[0].digest != forms[1].digest:
        return None
    old, new = (dict(_names(*pair)) for pair in zip((stored, asked), forms, strict=True))
    return {name: new[place] for place, name in old.items() if place in new}


def _names(function: Function, form: NormalForm) -> Iterator[tuple[object, str]]:
    """The blocks come last, since a buffer may have the name of one."""
    yield from ((at, operand.name) for at, operand in enumerate(function.operands))
    # Two stages may do just the same. Then their order tells them apart.
    places = [(each, form.stages[:at].count(each)) for at, each in enumerate(form.stages)]
    for place, stage in zip(places, function.stages, strict=True):
        yield from (((place, at), each.buffer.name) for at, each in enumerate(stage.writes))
    yield from ((place, stage.name) for place, stage in zip(places, function.stages, strict=True))


def _instruction(
    names: Mapping[str, str], kind: str, inputs: list[Any], attributes: list[Any], outputs: Any
) -> list[Any]:
    kind = _RENAMED.get(kind, kind)
    if kind == "GetSBlock" and attributes:
        attributes = [_renamed(str(attributes[0]), names), *attributes[1:]]
    elif kind in _NAMING_CONSUMERS and len(inputs) == 1:
        inputs = [*inputs, []]
    elif kind == "TransformLayout" and len(inputs) == 1:
        inputs, attributes = [*inputs, *attributes[2:3]], [*attributes[:2], *attributes[3:]]
    attributes = [*attributes, *_ATTRIBUTES.get(kind, ())[len(attributes) :]]
    return [kind, [*map(_index_map, inputs)], [*map(_index_map, attributes)], outputs]


def _renamed(name: str, names: Mapping[str, str]) -> str:
    """TVM names a block that it adds after another, or after a buffer: `sum_init`, `x_shared`."""
    start = name
    while start and start not in names:
        start = start.rpartition("_")[0]
    return names[start] + name[len(start) :] if start else name


def _index_map(value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith("{")):
        return value
    try:
        return tvm.ir.save_json(index_map_of(index_map_in(value)))
    except Unreadable as flaw:
        raise ValueError(f"an index map of its trace cannot be read: {flaw}") from None
