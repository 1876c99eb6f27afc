"""Brings the targets that release 0.1 locked to today's form, with the same configs.

That release picked records by TVM's rule, and kept only the hash of a suggestion.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Callable, Iterator

from tophub_server.client import Client, Unreachable
from tophub_server.client.files import digest
from tophub_server.client.lock_file import LockFile
from tophub_server.integrations.autotvm import lock as locking

MAX_TRIES = 1_000_000
"""How many configs are hashed in search of a suggestion."""


def migrate(lock: LockFile, client: Client, same_model: bool) -> None:
    """Change `lock` in memory. The file is rewritten when the build has succeeded."""
    # That release's `same_model` let another processor's record win, so both may have to be tried.
    rules = [rule for rule in locking.TVM_RULES if same_model or not rule["same_model"]]
    for target in lock.targets():
        held = lock.answers(target)
        workloads = [name for name in held if name.startswith("[")]
        if not workloads or locking.MARK.keys() <= held.keys():
            continue
        try:
            versions = lock.versions(target, (), list)
            for workload in workloads:
                queries = [{"target": target, "workload": workload}]
                ask = functools.partial(client.lookup, queries, package=versions, count=False)
                _migrate_workload(held, workload, rules, ask)
        except Unreachable as error:
            raise locking.unanswered(error) from None
        held.update(locking.MARK)


def _migrate_workload(
    held: dict[str, Any], workload: str, rules: list[dict[str, Any]], ask: Callable[..., Any]
) -> None:
    """Rewrite one workload's entries. One that cannot be repeated fails only builds that ask."""
    suggestion = locking.SUGGESTION + workload
    is_hashed = isinstance(held.get(suggestion), str)
    for rule in rules:
        (result,) = ask(suggest=is_hashed, **rule)
        if locking.hash_of(result["record"]) == held[workload]:
            break
    held[locking.RULE + workload] = rule
    if is_hashed and result["suggestion"]:
        offered = result["suggestion"]["record"]["config"]["entity"]
        tries = itertools.islice(_variations(offered), MAX_TRIES)
        wanted = held[suggestion]
        held[suggestion] = next((knobs for knobs in tries if digest(knobs) == wanted), wanted)


def _variations(knobs: list[Any]) -> Iterator[list[Any]]:
    """Yield each config that a CPU template may have been given, the fewest changes first."""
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
