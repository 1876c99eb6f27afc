"""Lint: every finding about a log, for one TVM release."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from tophub_server.core.findings import Finding
from tophub_server.core.hashed import renamed_instructions
from tophub_server.core.keys import Key
from tophub_server.core.lint.rules import Workload, key_findings, target_findings
from tophub_server.core.lint.shadows import Contest, shadowed, tables_of
from tophub_server.core.records import Record
from tophub_server.core.registry import Registry, Release
from tophub_server.core.signatures import Signature

Check = Callable[[Record, Signature], Iterable[Finding]]

_ZERO_COST = Finding(
    "implausible_cost",
    "warning",
    "a cost of zero beats every real measurement, forever; remove the record, "
    "or `tophub retire` it",
)


def lint(
    records: Iterable[Record], registry: Registry, release: Release, check: Check | None = None
) -> list[Finding]:
    """The findings, in line order.

    `check` is one more rule, for AutoTVM trials that succeeded and whose operator and config the
    template can use. A failed trial is never used, so its key and config are not judged.
    """
    linter = _Linter(registry, release, check)
    for record in records:
        linter.add(record)
    return linter.finish()


def on_line(finding: Finding, line: int) -> Finding:
    return Finding(finding.code, finding.severity, finding.message, line, finding.fields)


class _Task(NamedTuple):
    """What the records of one key on one target share."""

    findings: list[Finding]
    workload: Workload | None
    """Set if configs are to be checked."""
    contest: Contest | None
    """Set if the release reads these records."""


class _Linter:
    def __init__(self, registry: Registry, release: Release, check: Check | None) -> None:
        self._registry, self._release, self._check = registry, release, check
        self._findings: list[Finding] = []
        self._workloads: dict[Key, Workload] = {}
        self._tasks: dict[Hashable, _Task] = {}

    def add(self, record: Record) -> None:
        found = list(self._target_findings(record))
        if record.failed:
            found.append(_failed_trial(record))
        else:
            self._add_trial(record, found)
        if found:
            self._findings += [on_line(finding, record.line) for finding in found]

    def finish(self) -> list[Finding]:
        self._findings += shadowed(task.contest for task in self._tasks.values() if task.contest)
        return sorted(self._findings, key=lambda finding: finding.line or 0)

    def _add_trial(self, record: Record, found: list[Finding]) -> None:
        identity = (record.key, record.target, record.legacy_key)
        task = self._tasks.get(identity)
        if task is None:
            task = self._tasks[identity] = self._task(record)
            found += renamed_instructions(record) if record.format == "meta_schedule" else ()
        found += task.findings
        if task.workload is not None:
            config = task.workload.config_finding(record.config)
            if config is not None:
                found.append(config)
            if self._check is not None and (config is None or config.severity != "error"):
                found += self._check(record, task.workload.reading.signature)
        cost = record.cost
        if cost == 0:
            found.append(_ZERO_COST)
        if task.contest is not None:
            task.contest.enter(cost, record.line)

    def _task(self, record: Record) -> _Task:
        if record.format != "autotvm":
            return _Task([], None, Contest(record.key, tables_of(record)))
        workload = self._workloads.get(record.key)
        if workload is None:
            workload = Workload(record.key, self._registry, self._release)
            self._workloads[record.key] = workload
        is_operator = workload.reading.arguments is not None and workload.fault is None
        is_read = self._is_read(record)
        return _Task(
            list(key_findings(workload, record)),
            workload if is_operator and is_read else None,
            # A workload stands for its key, and is quicker to hash.
            Contest(record.legacy_key or workload, tables_of(record)) if is_read else None,
        )

    def _is_read(self, record: Record) -> bool:
        return (record.legacy_key is not None) == self._release.reads_format_01

    def _target_findings(self, record: Record) -> tuple[Finding, ...]:
        if record.format == "meta_schedule" or record.legacy_key is not None:
            return ()
        return target_findings(record.target, self._release)


def _failed_trial(record: Record) -> Finding:
    cause = f" with error {record.error_no}" if record.format != "meta_schedule" else ""
    message = f"the measurement failed{cause}, as some always do; the record is never served"
    return Finding("failed_trial", "info", message)
