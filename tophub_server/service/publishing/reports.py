"""What builds report of the records that failed their check."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from tophub_server.core.errors import BadInput
from tophub_server.core.verdicts import RULES_VERSION, Verdict
from tophub_server.formats import meta_schedule
from tophub_server.service.access import Caller
from tophub_server.service.eligibility import Eligibility
from tophub_server.service.errors import Conflict
from tophub_server.service.packages.catalog import Catalog
from tophub_server.service.packages.indexes import Indexes
from tophub_server.store import chains, verdicts
from tophub_server.store.versions import Version

ReportedCode = Literal[
    "outputs_differ",
    "stray_write",
    "undefined_behaviour",
    "run_failed",
    "process_ended",
    "hash_mismatch",
    "time_limit",
    "memory_limit",
]
_RAN = ("device", "host", "emulated")


@dataclass(frozen=True)
class Reports:
    catalog: Catalog
    indexes: Indexes
    eligibility: Eligibility

    def add(
        self, version: Version, trace: Any, seen: Verdict, is_own_function: bool, by: Caller
    ) -> tuple[Verdict, bool]:
        """Stores a verdict, unless it is known. Also says whether the record is now withdrawn."""
        entry = self.indexes.at(version.content, [seen.line]).get(seen.line)
        if entry is None or entry.record.format != meta_schedule.META_SCHEDULE:
            raise BadInput(f"{version} has no MetaSchedule record on line {seen.line}")
        record = entry.record
        if meta_schedule.to_json(record)["tuning_record"][0] != trace:
            raise Conflict(f"{version} line {seen.line} has another trace")
        verdict = replace(_weighed(seen, is_own_function), fields={"reported_by": by.name})
        # The word of one build counts no further than where it found the record.
        scope = [f"{version.package}@draft:*" if version.content.overlay else version.package]
        is_known = any(
            (other.code, other.reason) == (verdict.code, verdict.reason)
            for other in self.eligibility.verdicts(entry)
        )
        if not is_known or (
            verdict.evidence and not self.eligibility.objection(str(version), entry)
        ):
            with self.catalog.changing() as connection:
                chains.add_lines(connection, {record.digest: record.text})
                verdicts.add(connection, [(entry, verdict)], scope)
        return verdict, bool(self.eligibility.objection(str(version), entry))


def _weighed(seen: Verdict, is_own_function: bool) -> Verdict:
    """Only a fault that was seen on the record's own function refutes it."""
    if not is_own_function:
        reason = f"a build applied it to another function, where {seen.reason}"
    else:
        reason = f"in a build, {seen.reason}"
        if seen.code == "time_limit":
            return replace(seen, evidence=None, reason=reason)
        if seen.code == "hash_mismatch" or (seen.evidence in _RAN and seen.code != "memory_limit"):
            evidence = "static" if seen.code == "hash_mismatch" else seen.evidence
            metrics = {"rules_version": RULES_VERSION}
            return replace(seen, evidence=evidence, reason=reason, metrics=metrics)
    return replace(seen, verdict="unsupported", code="inconclusive", evidence=None, reason=reason)
