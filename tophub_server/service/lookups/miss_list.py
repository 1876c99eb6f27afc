"""The miss list: what compilers asked for in vain, by the time that is at stake."""

import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.records.keys import freeze
from tophub_server.core.registry import Registry
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.devices import device_of
from tophub_server.formats.meta_schedule.workloads import checked_workload
from tophub_server.service.errors import NotFound
from tophub_server.service.lookups.answers import Result
from tophub_server.service.lookups.cached import Ask, Lookups, Scope
from tophub_server.service.lookups.questions import weight_of
from tophub_server.service.publishing.transaction import checked_message
from tophub_server.store import misses
from tophub_server.store.database import Database
from tophub_server.store.misses import STATES, Miss, MissedQuestion, State

TUNING_SECONDS = 3600
"""A miss that somebody began to tune is open again after this long."""
SHORT_READ_MISSES = 25
_BATCH = 250


class ListedMiss(NamedTuple):
    miss: Miss
    findings: list[Finding]

    def to_json(self) -> dict[str, Any]:
        miss = self.miss
        question = {"prefer": "tvm", "calls": 1, "name": None, "tvm_version": None} | miss.query
        question.pop("skipped", None)
        question.pop("function", None)
        return question | {
            "id": f"{miss.id % 2**64:016x}",
            "state": miss.state,
            "reason": miss.reason,
            "device": device_of(parse_target(miss.query["target"])).name,
            "count": miss.times,
            "stake": miss.work * miss.times,
            "has_function": miss.has_function,
            "first_seen": miss.first_seen,
            "last_seen": miss.last_seen,
            "findings": [finding.to_json() for finding in self.findings],
        }


class MissList:
    """Misses are counted in memory, off the request path, until `flush` writes them out."""

    def __init__(
        self, database: Database, registry: Registry, lookups: Lookups, capacity: int
    ) -> None:
        self._database, self._registry = database, registry
        self._lookups, self._capacity = lookups, capacity
        self._pending: dict[int, tuple[MissedQuestion, int]] = {}
        self._counting, self._flushing = threading.Lock(), threading.Lock()

    def count(self, seen: MissedQuestion, times: int = 1) -> None:
        with self._counting:
            _, before = self._pending.get(seen.id, (seen, 0))
            if before or len(self._pending) < self._capacity:
                self._pending[seen.id] = seen, before + times

    def flush(self) -> None:
        with self._flushing:
            with self._counting:
                pending, self._pending = list(self._pending.values()), {}
            if not pending:
                return
            try:
                with self._database.writing() as connection:
                    misses.count(connection, pending, self._capacity)
            except Exception:
                for seen, times in pending:
                    self.count(seen, times)
                raise

    def page(
        self, limit: int, offset: int = 0, states: Sequence[State] = ("open",)
    ) -> tuple[list[ListedMiss], int]:
        """Gives a page of the misses in these states, and how many there are."""
        return list(self.listed(limit, offset, states)), self.total(states)

    def listed(self, limit: int, offset: int, states: Sequence[State]) -> Iterator[ListedMiss]:
        """Each entry is asked again, and marked if it is answered by now."""
        self.flush()
        self._weigh()
        if "answered" in states or "given_up" in states:
            # So that those which were answered since the last look are marked.
            deque(self.listed(limit, 0, ["open"]), maxlen=0)
        given = 0
        while given < limit:
            with self._database.reading() as connection:
                start = min(offset, self._capacity) + given
                found = misses.ranked(connection, states, min(limit - given, _BATCH), start)
            if not found:
                break
            for each in self._ask_again(found):
                if each.miss.state in states:
                    given += 1
                    yield each

    def is_long_read(self, limit: int) -> bool:
        """Whether a list this long takes many lookups. It flushes, so a replica sees all counts."""
        self.flush()
        return min(limit, self.total(STATES)) > SHORT_READ_MISSES

    def total(self, states: Sequence[State]) -> int:
        with self._database.reading() as connection:
            return misses.total(connection, states)

    def stored(self) -> list[ListedMiss]:
        """The open entries, without asking each again."""
        self.flush()
        with self._database.reading() as connection:
            return [
                ListedMiss(miss, [])
                for miss in misses.ranked(connection, ["open"], self._capacity, 0)
            ]

    def set_state(self, name: str, state: State, reason: str) -> None:
        """Sets the state of the entry whose id is `name`."""
        if state == "given_up" and not reason.strip():
            raise BadInput("say why it is given up")
        miss_id, reason = self._find(name).id, checked_message(reason)
        with self._database.writing() as connection:
            misses.set_state(connection, miss_id, state, reason, TUNING_SECONDS)

    def explain(self, name: str) -> tuple[ListedMiss, Result]:
        """An entry, and the answer that its question gets now."""
        miss = self._find(name)
        return self._ask_again([miss])[0], self._lookups.result(*_question(miss))[1]

    def keep_function(self, text: bytes, by: str) -> None:
        """Stores a function, checking only its form. Whoever runs it works out its hash again."""
        name, line = checked_workload(text)
        with self._database.writing() as connection:
            misses.keep_function(connection, name, line, by, self._capacity)

    def function(self, name: str) -> bytes:
        with self._database.reading() as connection:
            text = (
                misses.function(connection, name) if re.fullmatch("-?[0-9]{1,20}", name) else None
            )
        if text is None:
            raise NotFound("no build with a token has sent that function")
        return text

    def _find(self, name: str) -> Miss:
        self.flush()
        if re.fullmatch("[0-9a-f]{16}", name):
            with self._database.reading() as connection:
                if miss := misses.get(connection, int.from_bytes(bytes.fromhex(name), signed=True)):
                    return miss
        raise NotFound(f"there is no miss {name[:40]!r}")

    def _ask_again(self, entries: Sequence[Miss]) -> list[ListedMiss]:
        listed = list(map(self._as_it_stands, entries))
        changed = [
            new.miss for new, old in zip(listed, entries, strict=True) if new.miss is not old
        ]
        if changed:
            with self._database.writing() as connection:
                for miss in sorted(changed, key=lambda miss: miss.id):
                    misses.set_state(connection, miss.id, miss.state, miss.reason)
        return listed

    def _as_it_stands(self, miss: Miss) -> ListedMiss:
        try:
            query, result = self._lookups.result(*_question(miss))
        except (NotFound, BadInput):
            return ListedMiss(miss, [])
        if miss.state in ("open", "tuning") and not result.wants_tuning(query):
            if found := result.answer.found:
                miss = miss._replace(state="answered", reason=found.place)
            else:
                miss = miss._replace(state="given_up", reason=result.futility or "")
        return ListedMiss(miss, result.findings)

    def _weigh(self) -> None:
        """Entries that an earlier release stored have no weight yet."""
        with self._database.reading() as connection:
            weights = {
                miss_id: weight_of(
                    freeze(asked["workload"]), freeze(asked["described"]), self._registry
                )
                for miss_id, asked in misses.unweighed(connection).items()
            }
        if weights:
            with self._database.writing() as connection:
                misses.weigh(connection, weights)


def _question(miss: Miss) -> tuple[Scope, Ask]:
    asked = miss.query
    packages, prefer = tuple(asked["packages"]), asked.get("prefer", "tvm")
    ask = Ask.of(asked["target"], asked["workload"], asked["described"])._replace(
        tvm_version=asked.get("tvm_version"),
        skip_schedules=tuple(asked.get("skipped", ())),
        function=msgspec.json.encode(asked.get("function")),
    )
    return Scope(packages, False, asked["same_model"], prefer, missing_ok=True), ask
