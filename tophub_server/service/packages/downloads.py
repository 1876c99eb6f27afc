"""A version as it is stored: its file, the logs that it came from, and what is withdrawn."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat

from tophub_server.core.findings import Finding
from tophub_server.core.records.index import Entry
from tophub_server.formats import FORMATS
from tophub_server.formats.base import GAP
from tophub_server.formats.text import rechunked
from tophub_server.service.caching import MemoryCache
from tophub_server.service.eligibility import Eligibility
from tophub_server.service.errors import NotFound
from tophub_server.service.packages.indexes import Indexes
from tophub_server.store import contents, logs
from tophub_server.store.database import Database
from tophub_server.store.versions import Version


class Downloads:
    def __init__(self, database: Database, indexes: Indexes, eligibility: Eligibility) -> None:
        self._database, self._indexes, self._eligibility = database, indexes, eligibility
        self._withdrawn: MemoryCache[frozenset[int]] = MemoryCache(
            500_000, lambda lines: len(lines) + 100
        )

    def stored(self, version: Version) -> Iterator[bytes]:
        if version.is_verbatim and version.log_id is not None:
            return logs.read(self._database, version.log_id)
        write = FORMATS[version.content.format].write
        lines = write(partial(self._texts, version), self._indexes.attachment)
        return rechunked(chain.from_iterable(zip(lines, repeat(b"\n"))))

    def withdrawn_lines(self, version: Version) -> frozenset[int]:
        """The lines of the records that lookups and the channel pass over."""
        barred = self._eligibility.unpublishable(str(version))

        def find() -> frozenset[int]:
            with self._database.reading() as connection:
                held = contents.summaries(connection, version.content)
            return frozenset(summary.line for summary in held if summary in barred)

        return self._withdrawn.obtain((version.content, barred), find) if barred else frozenset()

    def withdrawn(self, version: Version) -> dict[int, Entry]:
        """The records that lookups and the channel pass over, by line."""
        lines = self.withdrawn_lines(version)
        return self._indexes.at(version.content, lines) if lines else {}

    def refutations(self, version: Version) -> list[Finding]:
        return list(self._eligibility.refutations(str(version), self.withdrawn(version).values()))

    def kept_logs(self, package: str) -> list[logs.KeptLog]:
        with self._database.reading() as connection:
            return logs.of_package(connection, package)

    def kept_log(self, package: str, log_id: int) -> Iterator[bytes]:
        if all(log.id != log_id for log in self.kept_logs(package)):
            raise NotFound(f"{package} has no such log")
        return logs.read(self._database, log_id)

    def _texts(self, version: Version) -> Iterator[bytes]:
        """A comment stands on each line whose record was taken out, so the others keep theirs."""
        last = 0
        for number, text in contents.walk(self._database, version.content):
            yield from repeat(GAP, number - last - 1)
            yield text
            last = number
