"""Whether a record is refuted or retired for the target that it was tuned on."""

from tophub_server.core.findings import Finding
from tophub_server.core.index import Entry
from tophub_server.core.records import Format, Record
from tophub_server.formats.log import decode_stored
from tophub_server.service.answers import refutation
from tophub_server.service.hub import Hub
from tophub_server.store import contents
from tophub_server.store.chains import Held
from tophub_server.store.database import Connection
from tophub_server.store.versions import Version


def withdrawal(hub: Hub, package: str, record: Record) -> str | None:
    if not _is_in_question(hub, package, record.digest):
        return None
    entry = Entry.of(record, hub.registry)
    return refutation(hub, package, entry, entry.target)


def is_withdrawn(hub: Hub, package: str, record: Record) -> bool:
    return withdrawal(hub, package, record) is not None


def is_withdrawn_line(
    hub: Hub, package: str, held: Held, format: Format, connection: Connection
) -> bool:
    if not _is_in_question(hub, package, held.digest):
        return False
    text = contents.text_of(connection, held.digest)
    return is_withdrawn(hub, package, decode_stored(text, held.summary.line, format))


def withdrawn_findings(hub: Hub, version: Version) -> list[Finding]:
    return [
        Finding("refuted", "error", f"no longer served: {reason}", record.line)
        for record in hub.indexes.records(version.content)
        if (reason := withdrawal(hub, version.package, record))
    ]


def _is_in_question(hub: Hub, package: str, digest: bytes) -> bool:
    return bool(hub.catalog.has_retirements(package) or hub.verdicts(digest))
