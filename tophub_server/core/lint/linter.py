"""Lint: every finding about a log, for one TVM release."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tophub_server.core.findings import Finding
from tophub_server.core.lint.costs import impossible_cost
from tophub_server.core.lint.rules import Workload, key_findings, target_findings
from tophub_server.core.lint.shadows import TargetTrials, shadowed
from tophub_server.core.records import Record, mean_cost
from tophub_server.core.records.hashed import renamed_instructions
from tophub_server.core.records.keys import Key
from tophub_server.core.records.traits import Traits
from tophub_server.core.registry import Reading, Registry, Release
from tophub_server.core.targets import parse_target

Check = Callable[[Record, Reading], Iterable[Finding]]

_ZERO_COST = Finding(
    "implausible_cost",
    "warning",
    "a cost of zero beats every real measurement, forever; remove the record, "
    "or `tophub retire` it",
)


def lint(
    records: Iterable[Record], registry: Registry, release: Release, check: Check | None = None
) -> list[Finding]:
    """Checks the records of a log, and gives the findings in line order.

    `check` is one more rule, for AutoTVM trials that succeeded and whose operator and config the
    template can use. A failed trial is never used, so its key and config are not judged.
    """
    linter = _Linter(registry, release, check)
    for record in records:
        linter.add(record)
    return linter.finish()


def on_line(finding: Finding, line: int) -> Finding:
    return Finding(finding.code, finding.severity, finding.message, line, finding.fields)


@dataclass(slots=True)
class _KeyTrials:
    """The trials of one key that succeeded."""

    workload: Workload | None
    """What follows from the key, if it is an AutoTVM key."""
    findings: dict[str, list[Finding]]
    """The findings about the key, by target."""
    by_target: dict[str, TargetTrials]
    """The trials by target. There are none if the release does not read these records."""


class _Linter:
    def __init__(self, registry: Registry, release: Release, check: Check | None) -> None:
        self._registry, self._release, self._check = registry, release, check
        self._wants_format_01 = release.reads_format_01
        self._findings: list[Finding] = []
        self._trials: dict[tuple[Key, Key | None], _KeyTrials] = {}
        self._unused = _KeyTrials(None, {}, {})

    def add(self, record: Record) -> None:
        found: list[Finding] = []
        traits = record.traits
        if record.legacy_key is None and not traits.ignores_target:
            found += target_findings(record.target, self._release)
        if record.failed:
            found.append(_failed_trial(record))
        else:
            self._add_trial(record, traits, found)
        if found:
            self._findings += [on_line(finding, record.line) for finding in found]

    def finish(self) -> list[Finding]:
        # In format 0.1, the records of sibling templates compete for one workload.
        by_workload: dict[Key, list[TargetTrials]] = {}
        for (_, legacy_key), trials in self._trials.items():
            if legacy_key is None:
                self._findings += shadowed(trials.by_target.values())
            else:
                by_workload.setdefault(legacy_key, []).extend(trials.by_target.values())
        for rivals in by_workload.values():
            self._findings += shadowed(rivals)
        return sorted(self._findings, key=lambda finding: finding.line or 0)

    def _add_trial(self, record: Record, traits: Traits, found: list[Finding]) -> None:
        # A key is slow to hash, and this way hashes it once.
        trials = self._trials.setdefault((record.key, record.legacy_key), self._unused)
        if trials is self._unused:
            self._unused = _KeyTrials(None, {}, {})
            if traits.hashed:
                found += renamed_instructions(record)
            else:
                trials.workload = Workload(record.key, self._registry, self._release)
        workload, cost, target = trials.workload, mean_cost(record.costs), record.target
        is_read = workload is None or (record.legacy_key is not None) == self._wants_format_01
        if workload is not None:
            if not (is_read and workload.is_sound):
                if target not in trials.findings:
                    trials.findings[target] = key_findings(workload, record)
                found += trials.findings[target]
            if is_read and workload.is_operator:
                self._check_config(record, workload, found)
        if cost == 0:
            found.append(_ZERO_COST)
        earlier = trials.by_target.get(target)
        is_best = earlier is None or cost < earlier.best[0]
        if is_best and (impossible := impossible_cost(record, self._registry, workload)):
            found.append(impossible)
        if earlier:
            earlier.enter(cost, record.line)
        elif is_read:
            tables = ("",) if traits.ignores_target else parse_target(target).tables
            trials.by_target[target] = TargetTrials(tables, (cost, record.line), [])

    def _check_config(self, record: Record, workload: Workload, found: list[Finding]) -> None:
        config = workload.config_finding(record.config)
        if config is not None:
            found.append(config)
        if fault := workload.template_fault(record.config):
            found.append(fault)
        if self._check is not None and (config is None or config.severity != "error"):
            found += self._check(record, workload.reading)


def _failed_trial(record: Record) -> Finding:
    cause = f" with error {record.error_no}" if record.traits.numbers_errors else ""
    message = f"the measurement failed{cause}, as some always do; the record is never served"
    return Finding("failed_trial", "info", message)
