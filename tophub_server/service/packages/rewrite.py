"""Logs rewritten for one TVM release: `migrate`, `pull --for-tvm` and the channel."""

import codecs
from collections.abc import Iterable, Iterator

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.migrate import Migration, target_change
from tophub_server.core.records import Record
from tophub_server.core.registry import Registry, Release
from tophub_server.formats import FORMATS, log, text


def for_tvms_cache(
    records: Iterable[Record], registry: Registry, release: Release
) -> Iterator[bytes]:
    """The lines of a log that has each record under every key that `release` may ask for."""
    migration = Migration(registry, release, every_spelling=True)
    for record in records:
        for spelled in migration.apply(record):
            yield FORMATS[spelled.format].loadable(spelled, release).text + b"\n"
        migration.findings.clear()


def rewrite_file(
    chunks: Iterable[bytes], registry: Registry, release: Release
) -> tuple[list[bytes], list[Finding]]:
    """The lines of a log for `release`, with the file's comments where they stood.

    Blank and unreadable lines are left out, since either stops TVM's loader.
    """
    content = list(text.unpacked(chunks))
    reader = log.Reader()
    migrated, findings = _migrated(reader.records(content), registry, release)
    if reader.findings and reader.format is None:
        first = reader.findings[0]
        raise BadInput(f"no line is a record; line {first.line}: {first.message}")
    numbered = [*_comments(content), *((r.line, r.text + b"\n") for r in migrated)]
    numbered.sort(key=lambda item: item[0])
    findings = sorted([*findings, *reader.findings], key=lambda finding: finding.line or 0)
    return [line for _, line in numbered], findings


def _migrated(
    records: Iterable[Record], registry: Registry, release: Release
) -> tuple[list[Record], list[Finding]]:
    """The core respells keys, and then each format writes a line that TVM loads."""
    migration = Migration(registry, release)
    migrated = [new for record in records for new in migration.apply(record)]
    written, findings = [], migration.findings
    for record in migrated:
        written.append(new := FORMATS[record.format].loadable(record, release))
        if record.text and new is not record:
            is_same = new.target == record.target
            change = (
                "rewritten so that TVM loads it"
                if is_same
                else target_change(record.target, new.target)
            )
            findings.append(Finding("migrated", "info", change, record.line))
    return written, findings


def _comments(content: Iterable[bytes]) -> Iterable[tuple[int, bytes]]:
    lines = (line for block, _ in text.line_blocks(content) for line in block)
    for number, line in enumerate(lines, 1):
        comment = line.removeprefix(codecs.BOM_UTF8).lstrip().rstrip(b"\r\n")
        if comment.startswith(b"#"):
            # TVM reads a log as UTF-8, comments included.
            yield number, comment.decode(errors="replace").encode() + b"\n"
