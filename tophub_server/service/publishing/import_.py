"""Import: a file becomes the named version, byte for byte."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tophub_server.core.versions import Number, checked_package
from tophub_server.service.errors import Conflict, Refused
from tophub_server.service.packages.catalog import Catalog
from tophub_server.service.processes import Processes
from tophub_server.service.publishing.receive import Received, TempList, refuse_broken_lines, unpack
from tophub_server.service.publishing.select import every_record
from tophub_server.service.publishing.transaction import Published, checked_message, publication
from tophub_server.store import chains, versions
from tophub_server.store.database import Connection, Database


@dataclass(frozen=True)
class Imports:
    database: Database
    catalog: Catalog
    processes: Processes
    stamp: str
    max_bytes: int

    def publish(
        self,
        package: str,
        number: Number,
        body: Iterable[bytes],
        *,
        publisher: str,
        message: str = "",
        force: bool = False,
    ) -> Published:
        checked_package(package)
        message = checked_message(message)
        with TempList() as raw, TempList() as staged:
            received = Received(body, self.max_bytes, raw)
            with self.database.reading() as connection:
                if repeated := _repeated(connection, package, number, received):
                    self.catalog.refresh()
                    return repeated
            found = self.processes.run(received.size, every_record, received, staged)
            refuse_broken_lines(found.broken, force)
            if not found.records:
                raise Refused("The log holds no record.", found.findings)
            with publication(self.catalog, package, publisher, message) as new:
                if repeated := _repeated(new.connection, package, number, received):
                    return repeated
                new.keep(received, None, found.tvm_version)
                content = chains.start(new.connection, found.format, self.stamp)
                chains.add_lines(new.connection, found.attachments)
                for records, _ in map(unpack, staged):
                    chains.put(new.connection, content, {r.summary.line: r for r in records})
                content = replace(content, records=found.records, last_line=found.last_line)
                published = new.add(number, "import", content, received.sha256, found.findings)
                new.note("published", number, published)
                return published


def _repeated(
    connection: Connection, package: str, number: Number, received: Received
) -> Published | None:
    version = versions.get(connection, package, number)
    if version is None:
        return None
    if version.sha256 != received.sha256:
        raise Conflict(
            f"{version} exists with other content, and a version never changes. "
            "Import this file as a later version, or upload it."
        )
    return Published(version, versions.findings(connection, version), is_new=False)
