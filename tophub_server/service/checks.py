"""Lint and the gate's rules: the core's, with those of VTA and of verdicts added."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from tophub_server.core import lint as core_lint
from tophub_server.core import standing
from tophub_server.core.findings import Finding
from tophub_server.core.records import Record
from tophub_server.core.registry import DEFAULT_RELEASE, Reading, Registry, Release
from tophub_server.core.targets import parse_target
from tophub_server.core.verdicts import Verdict
from tophub_server.vta import rules as vta_rules

MAX_STORED_FINDINGS = 1000
_WINDOW = 20_000
_SEVERITIES = ("error", "warning", "info")


def lint(
    records: Iterable[Record], registry: Registry, release: Release = DEFAULT_RELEASE
) -> list[Finding]:
    return core_lint.lint(records, registry, release, _vta_faults)


def lint_to_store(
    records: Iterable[Record], registry: Registry, broken: Sequence[Finding]
) -> list[Finding]:
    """Lint in bounded memory, a window at a time. Only `shadowed` looks beyond one record.

    `broken` holds the reader's findings, and is looked at once the records are all read.
    """
    remaining, gravest = iter(records), Gravest()
    for first in remaining:
        gravest.add(lint(chain([first], islice(remaining, _WINDOW)), registry))
    gravest.add(broken)
    return gravest.findings()


def gate(records: Sequence[Record], registry: Registry) -> list[Finding]:
    """Lint, but only what no TVM at all could use is an error."""
    linted = [finding for finding in lint(records, registry) if finding.code != "shadowed"]
    doubtful = {finding.line for finding in linted if finding.severity == "error"}
    errors = [f for r in records if r.line in doubtful for f in unusable(r, registry)]
    said = {(finding.code, finding.line) for finding in errors}
    return errors + [
        replace(finding, severity="warning") if finding.severity == "error" else finding
        for finding in linted
        if (finding.code, finding.line) not in said
    ]


def unusable(record: Record, registry: Registry) -> list[Finding]:
    found = [f for f in core_lint.unusable(record, registry) if f.severity == "error"]
    if not found and record.template.endswith(".vta"):
        return _vta_faults(record, registry.read(record.key))
    return found


def _vta_faults(record: Record, reading: Reading) -> list[Finding]:
    if not reading.name.endswith(".vta"):
        return []
    return [
        Finding("incompatible_config", "error", str(fault), record.line)
        for fault in vta_rules.check(reading.signature, record.config, parse_target(record.target))
        if fault.rule != "unusable_config"  # The core's own check of the knobs reports that.
    ]


def about_verdict(verdict: Verdict, record: Record) -> Iterator[Finding]:
    """Warnings about a record that is still served."""
    if verdict.verdict in standing.FAULTS and not standing.limited_to_its_device(verdict):
        message = (
            f"The {verdict.engine} engine found this record {verdict.verdict}: {verdict.reason}. "
            "That does not refute it; confirm with `tophub validate --engine legacy`."
        )
        yield Finding("doubted", "warning", message, record.line)
    tuned, plain = verdict.metrics.get("time_s"), verdict.metrics.get("unscheduled_time_s")
    if verdict.evidence == "device" and tuned and plain and tuned > plain:
        message = (
            f"On its own kind of device this record took {tuned:.3g} s, and the unscheduled "
            f"operator {plain:.3g} s. Tune it again."
        )
        yield Finding("slower_than_unscheduled", "warning", message, record.line)


class Gravest:
    """Keeps the gravest of the findings that it is given, few enough to store and to send."""

    def __init__(self) -> None:
        self._kept: list[Finding] = []
        self._seen = 0

    def add(self, findings: Sequence[Finding]) -> None:
        self._seen += len(findings)
        self._kept = heapq.nsmallest(MAX_STORED_FINDINGS, [*self._kept, *findings], key=_gravity)

    def findings(self) -> list[Finding]:
        if omitted := self._seen - len(self._kept):
            message = f"{omitted:,} more findings are not listed; `tophub lint` gives them all."
            return [*self._kept, Finding("more_findings", "info", message)]
        return self._kept


def capped(findings: Sequence[Finding]) -> list[Finding]:
    gravest = Gravest()
    gravest.add(findings)
    return gravest.findings()


def _gravity(finding: Finding) -> tuple[int, int]:
    return _SEVERITIES.index(finding.severity), finding.line or 0
