"""What a lookup says of a record, whoever asks. Lint never changes a lookup's status."""

from dataclasses import replace

from tophub_server.core.findings import Finding
from tophub_server.core.lint.costs import impossible_cost
from tophub_server.core.lint.rules import Workload
from tophub_server.core.records.index import Entry
from tophub_server.core.registry import DEFAULT_RELEASE, Registry


def remarks_on(entry: Entry, registry: Registry) -> tuple[Finding, ...]:
    """Gives what any lookup says of a record. The entry keeps it, so it can be worked out early."""
    if entry.remarks is None:
        record = entry.record
        workload = Workload(record.key, registry, DEFAULT_RELEASE)
        found = invalid_operator(workload.fault)
        # A build that is about to fail should hear why.
        if (config := workload.config_finding(record.config)) and config.severity == "error":
            found.append(replace(config, severity="warning", line=record.line))
        if impossible := impossible_cost(record, registry, workload):
            found.append(impossible)
        entry.remarks = tuple(found)
    return entry.remarks


def invalid_operator(fault: str | None) -> list[Finding]:
    message = f"No such operator can exist: {fault}"
    return [Finding("invalid_operator", "error", message)] if fault else []
