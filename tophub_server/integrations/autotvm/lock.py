"""What a lock file holds for a workload: the hash of its record's config, or a suggested config."""

from __future__ import annotations

import json
from typing import Any, Sequence

from tophub_server.client import Unreachable
from tophub_server.client.files import digest
from tophub_server.client.lock_file import LockError, LockFile
from tophub_server.integrations.autotvm.questions import Question

SUGGESTION, RULE = "suggestion for ", "rule for "
"""An entry's name is its workload as JSON, after one of these prefixes or none."""
MARK = {"prefer": "device"}
"""A target's entries include this one, unless they still need `lock_migration`."""
TVM_RULES: list[dict[str, Any]] = [{"prefer": "tvm", "same_model": same} for same in (True, False)]


def rule(lock: LockFile, question: Question) -> dict[str, Any]:
    """Return the lookup options that picked the held record, if they are not the build's own."""
    name = RULE + json.dumps(question.workload)
    held = lock.answers(question.target).get(name) if question.target in lock.targets() else None
    if held is not None and held not in TVM_RULES:
        raise lock.error(f"its {name} is no rule")
    return held or {}


def hash_of(record: dict[str, Any] | None) -> str | None:
    return digest(record["config"]["entity"]) if record else None


def hold_record(
    lock: LockFile, question: Question, record: dict[str, Any] | None, why: Sequence[str]
) -> None:
    """Hold a question's first record. Raise if another comes later, as after a retirement."""
    held = lock.answers(question.target)
    held.update(MARK)
    if held.setdefault(json.dumps(question.workload), hash_of(record)) != hash_of(record):
        change = f"the server no longer gives the same config for {question.workload}"
        raise lock.error(". ".join([change, *(reason.rstrip(".") for reason in why)]))


def hold_suggestion(
    lock: LockFile, question: Question, offered: list[Any] | None
) -> list[Any] | None:
    """Return the knobs that the build was first given, whatever the server suggests today."""
    name = SUGGESTION + json.dumps(question.workload)
    held: list[Any] | None = lock.answers(question.target).setdefault(name, offered)
    if held is not None and not _are_knobs(held):
        raise lock.error(f"its {name} is no config")
    return held


def unanswered(error: Unreachable) -> LockError:
    return LockError(f"a locked build cannot go on without answers: {error}")


def _are_knobs(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(knob, list) and len(knob) == 3 and knob[1] in ("sp", "re", "an", "ot")
        for knob in value
    )
