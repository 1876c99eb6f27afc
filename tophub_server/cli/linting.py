"""Reading and linting a SOURCE."""

import gc

from tophub_server.cli.sources import open_source
from tophub_server.core.findings import Finding
from tophub_server.core.registry import Registry, Release
from tophub_server.service import checks


def lint_source(text: str, registry: Registry, release: Release) -> tuple[int, list[Finding]]:
    """How many records it has, and the findings in line order."""
    source = open_source(text, registry)
    findings = source.withdrawn()
    # Records hold no cycles, yet the collector would scan them over and over as they pile up.
    gc.disable()
    try:
        log = source.log()
        findings += [*log.findings, *checks.lint(log.records, registry, release)]
        count = len(log.records)
        del log
    finally:
        gc.enable()
    return count, sorted(findings, key=lambda finding: finding.line or 0)
