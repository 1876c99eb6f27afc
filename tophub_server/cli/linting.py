"""Reading and linting a SOURCE."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tophub_server.cli import remote
from tophub_server.cli.sources import FileSource, open_source
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.records import Record
from tophub_server.core.registry import Registry, Release
from tophub_server.formats import log, text
from tophub_server.service import checks
from tophub_server.service.collector import collector_paused


def lint_source(name: str, registry: Registry, release: Release) -> tuple[int, list[Finding]]:
    """How many records it has, and the findings in line order. Records are not kept."""
    source = open_source(name, registry)
    findings = source.withdrawn()
    reader, count = log.Reader(), 0

    def records(chunks: Iterable[bytes]) -> Iterator[Record]:
        nonlocal count
        for record in reader.records(text.unpacked(chunks)):
            count += 1
            yield record

    try:
        is_file = isinstance(source, FileSource)
        chunks = log.source_chunks(Path(name)) if is_file else [remote.client().download(name)]
        with collector_paused():
            findings += checks.lint(records(chunks), registry, release)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
    return count, sorted([*findings, *reader.findings], key=lambda finding: finding.line or 0)
