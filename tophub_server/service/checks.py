"""Lint and the publish gate: the core's rules, with those of the formats and of VTA added."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice

from tophub_server.core import lint as core_lint
from tophub_server.core.failures import Failure, failure_of, no_valid_trial
from tophub_server.core.findings import SEVERITIES, FieldDifference, Finding
from tophub_server.core.lint.defaults import default_findings
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Format, Record
from tophub_server.core.registry import DEFAULT_RELEASE, RELEASES, Reading, Registry, Release
from tophub_server.core.registry.releases import with_autotvm
from tophub_server.core.targets import parse_target
from tophub_server.formats import FORMATS
from tophub_server.formats.meta_schedule import OTHER_RELEASE
from tophub_server.vta import rules as vta_rules

MAX_STORED_FINDINGS = 1000
_WINDOW = 20_000


Signatures = dict[int, Signature]
"""The signatures of records by line. Lint fills most in, so that no key is read twice."""


def lint(
    records: Iterable[Record],
    registry: Registry,
    release: Release | None = None,
    signatures: Signatures | None = None,
) -> list[Finding]:
    """Without a release, a log is judged for the usual one of its format."""
    found: list[Finding] = []
    judged_for = cache(partial(release_for, asked=release))
    autotvm = release if release in RELEASES else DEFAULT_RELEASE

    def checked() -> Iterator[Record]:
        for record in records:
            for obstacle in FORMATS[record.format].obstacles(record, judged_for(record.format)):
                # Only a release that was named is known to be the one that will read the log.
                is_doubtful = release is None and obstacle.code == OTHER_RELEASE
                severity = "warning" if is_doubtful else obstacle.severity
                found.append(replace(obstacle, line=record.line, severity=severity))
            found.extend(default_findings(record, registry, autotvm))
            yield record

    def noting(record: Record, reading: Reading) -> list[Finding]:
        if signatures is not None:
            signatures[record.line] = reading.signature
        return _vta_faults(record, reading) if reading.name.endswith(".vta") else []

    linted = core_lint.lint(checked(), registry, autotvm, noting)
    condemned = {finding.line for finding in linted if finding.severity == "error"}
    linted += (finding for finding in found if finding.line not in condemned)
    return sorted(linted, key=lambda finding: finding.line or 0)


def release_for(format: Format, asked: Release | None) -> Release:
    """Only a log of functions can be for a release that has no AutoTVM."""
    traits = FORMATS[format].traits
    release = asked or Release(*traits.release)
    return release if traits.is_program else with_autotvm(release)


class Census:
    """Counts a log's trials as they pass, to say if TVM would get nothing from the whole of it."""

    def __init__(self) -> None:
        self.trials = 0
        self._failures: Counter[Failure] = Counter()

    def counting(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self.trials += 1
            if record.failed:
                self._failures[failure_of(record)] += 1
            yield record

    def findings(self) -> list[Finding]:
        if not self.trials:
            return [Finding("no_record", "error", "TVM gets nothing from a log without a record")]
        return [no_valid_trial(self._failures)] if self._failures.total() == self.trials else []


def lint_to_store(
    records: Iterable[Record],
    registry: Registry,
    broken: Sequence[Finding],
    signatures: Signatures | None = None,
) -> list[Finding]:
    """Lint in bounded memory, a window at a time. Only `shadowed` looks beyond one record.

    `broken` holds the reader's findings, and is looked at once the records are all read.
    """
    census, kept = Census(), FindingList()
    remaining = census.counting(records)
    for first in remaining:
        kept.add(lint(chain([first], islice(remaining, _WINDOW)), registry, signatures=signatures))
    kept.add([*broken, *census.findings()] if census.trials else broken)
    return kept.findings()


def gate(
    records: Sequence[Record], registry: Registry, signatures: Signatures | None = None
) -> list[Finding]:
    """Lints records for publishing, where only what no TVM at all could use is an error."""
    linted = [f for f in lint(records, registry, signatures=signatures) if f.code != "shadowed"]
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
    return [
        Finding("incompatible_config", "error", str(fault), record.line)
        for fault in vta_rules.check(reading.signature, record.config, parse_target(record.target))
        if fault.rule != "unusable_config"  # The core's own check of the knobs reports that.
    ]


class FindingList:
    """Keeps the most severe of the findings that it is given, few enough to store and to send."""

    def __init__(self) -> None:
        self._kept: list[Finding] = []
        self._seen = 0
        self._errors = 0

    def add(self, findings: Sequence[Finding]) -> None:
        self._seen += len(findings)
        self._errors += sum(finding.severity == "error" for finding in findings)
        self._kept = heapq.nsmallest(MAX_STORED_FINDINGS, [*self._kept, *findings], key=by_severity)

    def findings(self) -> list[Finding]:
        if omitted := self._seen - len(self._kept):
            listed = min(self._errors, len(self._kept))
            errors = f", {self._errors - listed:,} errors among them" * (self._errors > listed)
            message = (
                f"{omitted:,} more findings are not listed{errors}; `tophub lint` gives them all."
            )
            counts = (FieldDifference("errors", listed, self._errors),)
            return [*self._kept, Finding("more_findings", "info", message, None, counts)]
        return self._kept


def capped(findings: Sequence[Finding]) -> list[Finding]:
    kept = FindingList()
    kept.add(findings)
    return kept.findings()


def by_severity(finding: Finding) -> tuple[int, int]:
    return SEVERITIES.index(finding.severity), finding.line or 0
