"""Asks the server about a function: for its tuned record, or for AutoTVM records to port."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir.meta_schedule.database import Workload
from tvm.s_tir.meta_schedule.trace_apply import schedule_using_anchor_trace

from tophub_server.autotvm.port import gpu
from tophub_server.autotvm.port.fusion import NotPortable
from tophub_server.client import Client, NotCached, ServerError, TopHubError
from tophub_server.client.lock_file import LockError, LockFile
from tophub_server.compiler import traces
from tophub_server.core.errors import BadInput
from tophub_server.core.records.keys import Key
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.devices import device_of, fit
from tophub_server.formats import autotvm, log, meta_schedule
from tophub_server.integrations.meta_schedule import porting, wire
from tophub_server.integrations.meta_schedule.outcomes import MissingSchedule
from tophub_server.integrations.meta_schedule.question import Answer, Question

MAX_BAD_RECORDS = 16
"""For one function. Past this, the fault is hardly in single records."""

_PROCESSOR_OPTIONS = ("mtriple", "mcpu", "mattr", "arch")
_NOT_PASSED_ON = ("foreign_device", "no_package", "no_suggestion")
"""The first two are said in our own words, and suggestions for a function are made here."""

logger = logging.getLogger("tophub_server.meta_schedule")

Result = dict[str, Any]


@dataclass
class Tuned(Answer):
    nearby: list[Result] = field(default_factory=list)
    """The records of other shapes that the server offers, nearest first."""
    asked: tuple[Sequence[str], Result] | None = None
    """The sources and the query that got this answer."""


class Remote:
    """`packages` may be empty, for the server's usual ones; so may `port_packages`."""

    def __init__(
        self,
        client: Client,
        packages: Sequence[str],
        port_packages: Sequence[str],
        suggest: bool,
        lock: LockFile | None,
    ) -> None:
        self._client, self._packages, self._port_packages = client, packages, port_packages
        self._suggest, self._lock = suggest, lock
        # Every function of an anchor-block database needs the same version read.
        self._parsed = lru_cache(maxsize=1)(lambda content: log.read([content]))
        self._warned: set[str] = set()
        self.absent: list[str] = []
        """A sentence for each package that did not exist at the last lookup."""

    def tuned(self, question: Question) -> Tuned:
        """The best record that this TVM can use. A miss is not counted here."""
        answer = Tuned()
        with self._failure_into(answer.reasons):
            self._search(answer, question, question.hash)
            if not answer.suits and question.anchor_hash != question.hash:
                anchored = Tuned()
                self._search(anchored, question, question.anchor_hash)
                if anchored.suits or (answer.record is None and anchored.record is not None):
                    anchored.asked, anchored.nearby = answer.asked, answer.nearby
                    return anchored
        return answer

    def count_miss(self, question: Question, answer: Tuned) -> None:
        """With a token, the function goes along, so that it can be tuned without its model."""
        if answer.asked is None:
            return
        sources, query = answer.asked
        weighed = {"name": question.name and question.name[:200], "calls": question.calls}
        with suppress(TopHubError):  # The build needs nothing that this brings.
            self._ask({**query, **weighed}, sources, count=True)
            if self._client.has_token:
                self._client.send_function([str(part) for part in question.workload.as_json()])

    def offers(self, question: Question, reasons: list[str]) -> list[porting.Offer]:
        def find(keys: Sequence[Key]) -> list[porting.Stored | None]:
            queries = [{"target": question.target_text, "workload": key} for key in keys]
            slot = f"AutoTVM records for {question.target_text}"
            # What should be tuned next is the function, so these misses are not counted.
            results = self._lookup(queries, self._sources(slot, self._port_packages, queries[0]))
            return [_stored(result, question) if result["record"] else None for result in results]

        with self._failure_into(reasons):
            if question.convolution:
                return porting.offers(question.convolution, question.target, find)
        return []

    @contextmanager
    def _failure_into(self, reasons: list[str]) -> Iterator[None]:
        """A build goes on without the server, unless it was told exactly what to use."""
        try:
            yield
        except (LockError, MissingSchedule):
            raise
        except (TopHubError, BadInput) as error:
            if self._lock:
                raise LockError(f"a locked build cannot go on without answers: {error}") from None
            reasons.append(str(error))

    def _sources(self, slot: str, packages: Sequence[str], query: Result) -> Sequence[str]:
        if self._lock is None:
            return packages
        return self._lock.versions(slot, packages, lambda: self._lookup([query], ())[0]["searched"])

    def _lookup(
        self, queries: Sequence[Result], sources: Sequence[str], count: bool = False, **options: Any
    ) -> list[Result]:
        try:
            return self._client.lookup(
                queries, package=sources, count=count, prefer="device", **options
            )
        except ServerError as error:
            if error.status == 404 and any("@" in source for source in sources):
                raise MissingSchedule(f"a pinned version cannot be read: {error}") from None
            raise

    def _ask(self, query: Result, sources: Sequence[str], count: bool = False) -> Result:
        return self._lookup([query], sources, count, suggest=self._suggest, missing_ok=True)[0]

    def _search(self, answer: Tuned, question: Question, stored_hash: str) -> None:
        query = {
            "target": question.target_text,
            "workload": [meta_schedule.META_SCHEDULE, stored_hash],
            "described": question.described,
            "tvm_version": tvm.__version__,
        }
        sources = self._sources(question.target_text, self._packages, query)
        later: list[str] = []
        bad_lines: list[int] = []
        for _ in range(MAX_BAD_RECORDS):
            asked = {**query, "skip_lines": [*bad_lines]}
            try:
                result = self._ask(asked, sources)
            except NotCached:
                if question.convolution:
                    raise
                # Release 0.1.0 described a matrix product by its arguments, and cached it so.
                result = self._ask({**asked, "described": question.arguments}, sources)
            answer.asked, answer.nearby = (sources, asked), result.get("nearby") or answer.nearby
            messages = self._messages(result)
            if result["record"] is None:
                if later:
                    sources, later, bad_lines = later, [], []
                    continue
                searched = ", ".join(sources) or "the server"
                answer.reasons += messages or [f"{searched} has no usable record of this function"]
                return
            try:
                self._load(answer, result, question)
            except (NotPortable, TopHubError, *traces.TVM_ERRORS) as error:
                writer = result["record"]["tvm_version"]
                cause = "; ".join([traces.cause(error), *messages])
                answer.reasons.append(f"{place(result)}, by TVM {writer}, was skipped: {cause}")
                # Lines count within a version, and another may be published meanwhile.
                sources = [_version(result)]
                later += [source for source in result["searched"] if source not in sources]
                bad_lines.append(result["source"]["line"])
            else:
                answer.reasons += messages
                return

    def _messages(self, result: Result) -> list[str]:
        findings = result["findings"]
        self.absent = [each["message"] for each in findings if each["code"] == "no_package"]
        for message in set(self.absent) - self._warned:
            logger.warning("%s", message)
            self._warned.add(message)
        return [each["message"] for each in findings if each["code"] not in _NOT_PASSED_ON]

    def _load(self, answer: Answer, result: Result, question: Question) -> None:
        trace, costs, tuned_for, _ = result["record"]["tuning_record"]
        asked = json.loads(question.target_text)
        is_same_processor = isinstance(tuned_for, dict) and all(
            tuned_for.get(name) == asked.get(name) for name in _PROCESSOR_OPTIONS
        )
        if not is_same_processor and traces.uses_intrinsics(trace):
            raise NotPortable("it uses a tensor intrinsic of another processor")
        if not trace[0]:
            raise NotPortable("its trace is empty")
        schedule, workload = self._replay(result, question)
        if "gpu" in asked["keys"] and tuned_for != asked and not traces.uses_intrinsics(trace):
            gpu.check_launch(schedule.mod, question.target)
        stored = parse_target(tuned_for if isinstance(tuned_for, str) else json.dumps(tuned_for))
        measured = [cost for cost in costs if cost is not None]
        answer.record = wire.scheduled_record(schedule, workload, question.target, measured)
        answer.status, answer.source = "hit", place(result)
        answer.fit, answer.device = fit(stored, question.parsed_target), device_of(stored).name

    def _replay(self, result: Result, question: Question) -> tuple[Any, Any]:
        """The schedule, and the workload whose blocks its trace names."""
        trace = result["record"]["tuning_record"][0]
        if result["record"]["hash"] != question.hash:
            # As TVM does with an anchor's trace: what else is fused is inlined or made parallel.
            anchor = traces.replay(trace, self._stored_workload(result).mod)
            schedule = tvm.s_tir.Schedule(question.module)
            schedule_using_anchor_trace(schedule, anchor.trace, question.target)
            return schedule, question.workload
        try:
            return traces.replay(trace, question.module), question.workload
        except tvm.s_tir.ScheduleError:
            # A trace finds blocks by name, and equal functions may name theirs differently.
            stored = self._stored_workload(result)
            if not tvm_ffi.structural_equal(stored.mod, question.module):
                raise NotPortable("its module is not the function that its hash names") from None
            return traces.replay(trace, stored.mod), stored

    def _stored_workload(self, result: Result) -> Any:
        version = self._parsed(self._client.download(_version(result)))
        record = {record.line: record for record in version.records}[result["source"]["line"]]
        return Workload.from_json(json.loads(version.modules[meta_schedule.module_digest(record)]))


def _stored(result: Result, question: Question) -> porting.Stored:
    record = autotvm.decode(json.dumps(result["record"]).encode(), result["source"]["line"])
    return porting.Stored.of(record, place(result), question.parsed_target)


def place(result: Result) -> str:
    return f"{_version(result)} line {result['source']['line']}"


def _version(result: Result) -> str:
    return "{package}@{version}".format_map(result["source"])
