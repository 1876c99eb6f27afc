"""What a server does before it answers: rebuild derived data, and load the starter packages."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tophub_server.bundled import bundled
from tophub_server.core.errors import BadInput
from tophub_server.core.records import Format, Record, line_digest
from tophub_server.core.records.index import Entry, Staged
from tophub_server.core.registry import Registry
from tophub_server.core.versions import parse_file_name
from tophub_server.formats import FORMATS
from tophub_server.formats.text import file_chunks
from tophub_server.service import checks
from tophub_server.service.packages.catalog import Catalog
from tophub_server.service.packages.indexes import Indexes
from tophub_server.service.publishing.import_ import Imports
from tophub_server.store import chains, contents, failures, renewal, verdicts, versions
from tophub_server.store.database import Connection, Database, bump

log = logging.getLogger("tophub")


@dataclass(frozen=True)
class Rebuilder:
    """Keys are the stored truth; signatures, schedules and lint findings follow the registry."""

    database: Database
    registry: Registry
    catalog: Catalog
    indexes: Indexes
    stamp: str

    def rebuild(self) -> None:
        self.catalog.refresh()
        with self.database.reading() as connection:
            stale = chains.stale(connection, self.stamp)
        if stale:
            # First, since only a stale chain would tell the next start that this is still to do.
            with self.catalog.changing() as connection:
                bump(connection, "publishes")
                failures.rederive(connection, self.registry)
                verdicts.forget_schedules(connection)
                for format in {format for _, format in stale if FORMATS[format].traits.is_program}:
                    self._read_modules_again(connection, format)
            for chain_id, format in stale:
                self._rebuild_chain(chain_id, format)
            log.info("signatures and findings were rebuilt, since the registry has changed")
        while judged := self._underived():
            with self.catalog.changing() as connection:
                verdicts.derive(connection, judged)

    def _read_modules_again(self, connection: Connection, format: Format) -> None:
        """A record holds the signature of its function, so that a lookup reads no module."""
        log_format = FORMATS[format]

        def schedule(text: bytes) -> int:
            return Entry.of(log_format.decode(text, 0), self.registry).schedule

        for page in renewal.texts(connection, format):
            module = partial(contents.text_of, connection)
            texts = {old: new for old in page if (new := log_format.renewed(old, module)) != old}
            renewal.replace(connection, {line_digest(old): new for old, new in texts.items()})
            renamed = {schedule(old): schedule(new) for old, new in texts.items()}
            renewal.rename_superseded(connection, renamed)

    def _underived(self) -> list[Entry]:
        with self.database.reading() as connection:
            texts = verdicts.underived_lines(connection)
        return [Entry.of(record, self.registry) for text in texts for record in _decoded(text)]

    def _rebuild_chain(self, chain_id: int, format: Format) -> None:
        catalog, decode = self.catalog, FORMATS[format].decode
        imports = [
            version
            for package in catalog.packages()
            for version in catalog.versions(package)
            if version.is_verbatim and version.content.chain_id == chain_id
        ]
        with catalog.changing() as connection:
            bump(connection, "publishes")
            if (chain_id, format) not in chains.stale(connection, self.stamp):
                return  # Another process has done it meanwhile.
            for page in chains.all_steps(connection, chain_id):
                staged = [(s, Staged.of(decode(text, n), self.registry)) for s, (n, text) in page]
                chains.rederive(connection, chain_id, staged)
            for version in imports:
                broken = [f for f in catalog.findings(version) if f.code == "unreadable_line"]
                records = self.indexes.records(version.content)
                linted = checks.lint_to_store(records, self.registry, broken)
                versions.set_findings(connection, version, linted)
            chains.restamp(connection, chain_id, self.stamp)


def _decoded(text: bytes) -> Iterator[Record]:
    """A verdict does not say which format its record has."""
    for log_format in FORMATS.values():
        with suppress(BadInput):
            yield log_format.decode(text, 0)


def load_starters(catalog: Catalog, imports: Imports) -> None:
    """A version that is there already stays as it is."""
    for path in sorted(bundled("schedules").glob("starter-*.log")):
        package, number = parse_file_name(path.name)
        if not catalog.matching(f"{package}@{number}"):
            message = "Starter schedules, tuned and measured by this project."
            imports.publish(package, number, file_chunks(path), publisher="tophub", message=message)
