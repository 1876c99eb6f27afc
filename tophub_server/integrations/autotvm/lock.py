"""What a lock file holds for a workload: the hash of its record's config, or a suggested config."""

from __future__ import annotations

import itertools
import json
import math
from typing import Any, Iterator, Sequence

from tophub_server.client.files import digest
from tophub_server.client.lock_file import LockFile
from tophub_server.integrations.autotvm.questions import Question

MAX_TRIES = 1_000_000
"""Configs that are hashed in search of one that a lock file knows by its hash alone."""


def preference(lock: LockFile, question: Question) -> str:
    """A target that release 0.1 locked keeps TVM's rule, by which its records were picked."""
    held = lock.answers(question.target)
    if not held:
        held["prefer"] = "device"
    return "device" if held.get("prefer") == "device" else "tvm"


def hold_record(
    lock: LockFile, question: Question, record: dict[str, Any] | None, why: Sequence[str]
) -> None:
    """A record that has been withdrawn must not be built from the lock, so a change is an error."""
    if differs(lock, question, record):
        raise _changed(lock, question, why)


def differs(lock: LockFile, question: Question, record: dict[str, Any] | None) -> bool:
    """From the record that is held. The first that a question gets is held from then on."""
    found = digest(record["config"]["entity"]) if record else None
    return bool(
        lock.answers(question.target).setdefault(json.dumps(question.workload), found) != found
    )


def hold_suggestion(
    lock: LockFile, question: Question, offered: list[Any] | None
) -> list[Any] | None:
    """The knobs that the build was first given, whatever the server suggests today."""
    name = f"suggestion for {json.dumps(question.workload)}"
    held = lock.answers(question.target).setdefault(name, offered)
    if isinstance(held, str):
        # Release 0.1 kept only the hash, and suggested by other rules.
        tries = itertools.islice(_variations(offered), MAX_TRIES) if offered else ()
        held = next((knobs for knobs in tries if digest(knobs) == held), None)
        if held is None:
            raise _changed(lock, question, ())
    if held is not None and not _are_knobs(held):
        raise lock.error(f"its {name} is no config")
    return held  # type: ignore[no-any-return]


def _variations(knobs: list[Any]) -> Iterator[list[Any]]:
    """All that a CPU template's suggestion may have been, those with the fewest changes first."""
    others = [[value for value in _values(knob) if value != knob[2]] for knob in knobs]
    for count in range(len(knobs) + 1):
        for changed in itertools.combinations(range(len(knobs)), count):
            values = [others[at] if at in changed else [knob[2]] for at, knob in enumerate(knobs)]
            for chosen in itertools.product(*values):
                yield [[name, kind, value] for (name, kind, _), value in zip(knobs, chosen)]


def _values(knob: list[Any]) -> list[Any]:
    _, kind, value = knob
    if kind == "sp":
        extent = math.prod(value)
        sizes = [size for size in range(1, min(extent, 1024) + 1) if extent % size == 0]
        return [[extent // size, *[1] * (len(value) - 2), size] for size in sizes]
    if kind == "an":
        marks = itertools.product(("none", "unroll", "vec"), repeat=len(value))
        return [list(each) for each in marks if each.count("vec") <= 1]
    if kind == "re":
        return [[*value[:-3], *last] for last in ((7, 8, 9), (9, 7, 8))]
    return [True, False] if isinstance(value, bool) else [1, 2]


def _are_knobs(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(knob, list) and len(knob) == 3 and knob[1] in ("sp", "re", "an", "ot")
        for knob in value
    )


def _changed(lock: LockFile, question: Question, why: Sequence[str]) -> Exception:
    change = f"the server no longer gives the same config for {question.workload}"
    return lock.error(". ".join([change, *(reason.rstrip(".") for reason in why)]))
