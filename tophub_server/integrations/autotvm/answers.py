"""Asks the server for one workload, within the lock file, and reads its Result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

from tvm.autotvm.task.space import ConfigEntity

from tophub_server.client import Client, Unreachable
from tophub_server.integrations.autotvm.lock import Lock, LockError
from tophub_server.integrations.autotvm.outcomes import Status
from tophub_server.integrations.autotvm.questions import Question

HANDICAP = 1e4
"""Seconds, added to a cost for each package before its own.

Of an operator's templates Relay takes the cheapest, but a time from another package may be from a
faster machine. So costs decide within a package, and between packages their order does.
"""

_NEVER_TUNED = "Nothing like it is stored; it needs tuning."
_UNKNOWN = "The server is down, and the cache has no answer for it."


@dataclass(frozen=True)
class Answer:
    status: Status
    config: Any = None
    source: str | None = None
    reasons: tuple[str, ...] = ()


class Asker:
    def __init__(
        self, client: Client, packages: Sequence[str], same_model: bool, lock: Lock | None
    ) -> None:
        self._client, self._packages, self._same_model = client, packages, same_model
        self._lock = lock
        self._outage: str | None = None

    def notes(self) -> list[str]:
        """What there is to say about the whole build."""
        down = f"The server was down, so answers came from the cache: {self._outage}"
        return [*([down] if self._outage else []), *(self._lock.notes if self._lock else [])]

    def stored(self, question: Question) -> Answer:
        """A miss is not counted here, since another template may yet answer the operator."""
        result = self._result(question, count=False)
        if result is None:
            return Answer("miss", reasons=(_UNKNOWN,))
        record, reasons = result["record"], _reasons(result)
        if self._lock:
            self._lock.check(question, record, reasons)
        if record is None:
            return Answer("miss", reasons=reasons or (_NEVER_TUNED,))
        version = "{package}@{version}".format_map(result["source"])
        config = _config(record, result["searched"].index(version) * HANDICAP)
        source = f"{version} line {result['source']['line']}"
        return Answer(result["status"], config, source, reasons)

    def suggested(self, question: Question) -> Answer:
        result = self._result(question, count=False, suggest=True)
        if result is None:
            return Answer("miss")
        suggestion = result["suggestion"]
        if self._lock:
            self._lock.check_suggestion(question, suggestion and suggestion["record"])
        if suggestion is None:
            why = (f["message"] for f in result["findings"] if f["code"] == "no_suggestion")
            return Answer("miss", reasons=tuple(why))
        return Answer("suggested", _config(suggestion["record"]), reasons=(suggestion["basis"],))

    def count_miss(self, question: Question) -> None:
        self._result(question, count=True)

    def _result(
        self, question: Question, *, count: bool, suggest: bool = False
    ) -> dict[str, Any] | None:
        try:
            (result,) = self._client.lookup(
                [question.to_json()],
                package=self._lock.sources(question) if self._lock else self._packages,
                suggest=suggest,
                same_model=self._same_model,
                count=count,
            )
        except Unreachable as error:
            if self._lock:
                raise LockError(f"a locked build cannot go on without answers: {error}") from None
            self._outage = self._client.outage
            return None
        self._outage = self._client.outage or self._outage
        return result


def _config(record: dict[str, Any], handicap: float = 0.0) -> Any:
    """Only the config is decoded, so the record's target need not be one that this TVM knows."""
    config = ConfigEntity.from_json_dict(record["config"])
    costs = record["result"][0]
    config.cost = sum(costs) / len(costs) + handicap
    return config


def _reasons(result: dict[str, Any]) -> tuple[str, ...]:
    """The findings worth a line in the summary, which mentions an outage once for all."""
    reasons, is_miss = [], result["record"] is None
    for finding in result["findings"]:
        if finding["code"] == "sibling_template":
            # A miss is only ever reported when no template that TVM asked had a record.
            template = finding["fields"][0]["stored"]
            reasons.append(f"It is stored under {template}, which TVM did not ask for here.")
        elif finding["code"] != "from_cache" and (is_miss or finding["severity"] != "info"):
            reasons.append(finding["message"])
    return tuple(reasons)
