"""How far apart two signatures are, weighted so that the likeliest cause of a miss is nearest."""

import itertools
import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tophub_server.core.findings import FieldDifference
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records.keys import is_tensor
from tophub_server.core.records.position import sort_keys

CLOSE = 6.0
"""Up to this distance, two workloads are probably one layer built in two ways."""

_WEIGHTS = {"output_padding": 1.0, "groups": 1.5, "bias": 1.5, "padding": 4.0}
_BATCH, _DTYPE, _LAYOUT, _OTHER = 2.0, 3.0, 3.5, 5.0
_INPUT_SIZE, _WEIGHT_SIZE, _OTHER_RANK = 4.5, 6.0, 50.0
_APPENDED = 1.0


def differences(stored: Signature, asked: Signature) -> tuple[FieldDifference, ...]:
    old, new = dict(stored.fields), dict(asked.fields)
    found = [
        FieldDifference(name, old.get(name), new.get(name))
        for name in {**old, **new}
        if old.get(name) != new.get(name)
        or (asked.family == "unknown" and (name in old) != (name in new))
    ]
    if stored.template != asked.template:
        found.append(FieldDifference("template", stored.template, asked.template))
    return tuple(found)


def extends(stored: Signature, asked: Signature) -> bool:
    """Whether two keys of an unknown template differ only by arguments at the end."""
    if stored.family != "unknown" or asked.family != "unknown":
        return False
    shorter, longer = sorted((stored.fields, asked.fields), key=len)
    return len(shorter) < len(longer) and longer[: len(shorter)] == shorter


class Distances:
    """Measures distances from the asked signature, in a time that follows the stored one alone."""

    def __init__(self, asked: Signature) -> None:
        self._asked, self._fields = asked, dict(asked.fields)
        self._by_position, self._layout = asked.family == "unknown", self._fields.get("layout")
        self._outline = asked.template, asked.family, len(asked.fields)
        # Stored signatures share most of their fields.
        self._causes: tuple[dict[object, dict[str, float]], ...] = ({}, {})

    def to(self, stored: Signature) -> float:
        if extends(stored, self._asked):
            return _APPENDED
        relaid = stored.get("layout") != self._layout and sort_keys(stored)[0] == self._place
        # A change of dtype or layout shows in several fields at once, and counts once.
        causes: dict[str, float] = {}
        known = self._causes[relaid]
        for field in stored.fields:
            if (found := known.get(field)) is None:
                found = known[field] = self._causes_in(*field, relaid)
            causes |= found
        if (stored.template, stored.family, len(stored.fields)) != self._outline:
            causes |= self._causes_of_absences(dict(stored.fields))
        if stored.template != self._asked.template:
            causes["template"] = 0.25
        return sum(causes.values())

    def _causes_in(self, name: str, was: Any, relaid: bool) -> dict[str, float]:
        now: Any = self._fields.get(name)
        if was == now and (name in self._fields or not self._by_position):
            return {}
        if is_tensor(was) and is_tensor(now):
            causes = {} if was[2] == now[2] else {"dtype": _DTYPE}
            return causes if relaid else causes | {name: _shape_distance(name, was[1], now[1])}
        if name.endswith("dtype"):
            return {"dtype": _DTYPE}
        return (
            {"layout": _LAYOUT} if name.endswith("layout") else {name: _WEIGHTS.get(name, _OTHER)}
        )

    def _causes_of_absences(self, stored: Collection[str]) -> dict[str, float]:
        """Weighs the fields that were asked, and that the stored signature lacks."""
        if self._by_position:
            shared = sum(name in self._fields for name in stored)
            return {"further": _OTHER * (len(self._fields) - shared)}
        absent = (self._causes_in(name, None, False) for name in self._fields if name not in stored)
        return {cause: weight for causes in absent for cause, weight in causes.items()}

    @cached_property
    def _place(self) -> int:
        return sort_keys(self._asked)[0]


def _shape_distance(name: str, stored: tuple[Any, ...], asked: tuple[Any, ...]) -> float:
    if stored == asked:
        return 0.0
    if len(stored) != len(asked):
        return _OTHER_RANK
    is_input = name in ("data", "arg1")
    if is_input and stored[1:] == asked[1:]:
        return _BATCH + min(0.9, _ratio(stored[0], asked[0]) / 10)
    gap = sum(itertools.starmap(_ratio, zip(stored, asked, strict=True)))
    if is_input:
        return _INPUT_SIZE + gap / 4
    # Another window makes another kind of layer; other channel counts make a wider one.
    return _WEIGHT_SIZE * (1 if stored[2:] == asked[2:] else 2) + gap / 4


def _ratio(stored: Any, asked: Any) -> float:
    if stored == asked:
        return 0.0
    if type(stored) is int and type(asked) is int and stored > 0 and asked > 0:
        return abs(math.log2(stored) - math.log2(asked))
    return 1.0
