"""The channel: a version keyed for one TVM release, made once for each state of its package."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from tophub_server.core.errors import BadInput
from tophub_server.core.matching.pick import matches
from tophub_server.core.migrate import check_migratable
from tophub_server.core.records import Record
from tophub_server.core.records.traits import traits_of
from tophub_server.core.registry import Registry, Release
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.kinds import KINDS, PINNED_PACKAGES
from tophub_server.formats.compression import compressed, decompressed
from tophub_server.formats.text import rechunked
from tophub_server.service.caching import MemoryCache
from tophub_server.service.packages.downloads import Downloads
from tophub_server.service.packages.indexes import Indexes
from tophub_server.service.packages.rewrite import for_tvms_cache
from tophub_server.service.processes import SHORT_READ_RECORDS, Processes
from tophub_server.store.database import Database
from tophub_server.store.versions import Content, Version

CACHE_BYTES = 64 << 20


class ChannelFile(NamedTuple):
    zstd: list[bytes]
    size: int
    sha256: str

    @classmethod
    def of(cls, lines: Iterable[bytes]) -> "ChannelFile":
        held, size, digest = [], 0, hashlib.sha256()
        for chunk in rechunked(lines):
            held.append(compressed(chunk))
            size += len(chunk)
            digest.update(chunk)
        return cls(held, size, digest.hexdigest())

    def chunks(self) -> Iterator[bytes]:
        return map(decompressed, self.zstd)


class _Served(NamedTuple):
    """All of a package's state that its channel depends on."""

    content: Content
    withdrawn: frozenset[int]

    def records(self, indexes: Indexes) -> Iterator[Record]:
        return (r for r in indexes.records(self.content) if r.line not in self.withdrawn)


class Channel:
    def __init__(
        self, database: Database, registry: Registry, downloads: Downloads, processes: Processes
    ) -> None:
        self._database, self._registry = database, registry
        self._downloads, self._processes = downloads, processes
        self._files: MemoryCache[ChannelFile] = MemoryCache(
            CACHE_BYTES, lambda file: sum(map(len, file.zstd)) + 1000
        )

    def for_release(self, version: Version, release: Release) -> ChannelFile:
        """Gives a version's served records, in each spelling that the release may ask for."""
        check_migratable(traits_of(version.content.format))
        return self._file(version.package, release, self._served(version), None)

    def with_team(
        self, package: str, version: Version | None, team: Version, release: Release
    ) -> ChannelFile:
        """Gives a package's channel with a team's records for the targets that load it."""
        for each in filter(None, (version, team)):
            if (traits := traits_of(each.content.format)).hashed:
                raise BadInput(f"{each} holds {traits.title} records, which TVM never downloads")
        base = self._served(version) if version else None
        return self._file(package, release, base, self._served(team))

    def _file(
        self, package: str, release: Release, base: _Served | None, team: _Served | None
    ) -> ChannelFile:
        # The name is the caller's, and counts only if TVM's targets load a package of that name.
        wanted = package if package in PINNED_PACKAGES else None, release, base, team

        def make() -> ChannelFile:
            if sum(side.content.records for side in (base, team) if side) > SHORT_READ_RECORDS:
                return self._processes.read(_write, self._database, *wanted)
            return _write(self._registry, self._database, *wanted)

        return self._files.obtain(wanted, make)

    def _served(self, version: Version) -> _Served:
        return _Served(version.content, self._downloads.withdrawn_lines(version))


def _write(
    registry: Registry,
    database: Database,
    pinned: str | None,
    release: Release,
    base: _Served | None,
    team: _Served | None,
) -> ChannelFile:
    indexes = Indexes(database, registry)
    records = base.records(indexes) if base else iter(())
    if team:
        records = _with_team(registry, pinned, records, partial(team.records, indexes))
    # Every official TVM downloads a pinned package, and aborts on a fork's kind of target.
    kept = (r for r in records if not pinned or parse_target(r.target).kind in KINDS)
    return ChannelFile.of(for_tvms_cache(kept, registry, release))


def _with_team(
    registry: Registry,
    pinned: str | None,
    records: Iterable[Record],
    team: Callable[[], Iterable[Record]],
) -> Iterator[Record]:
    """Relay takes an operator's cheapest template, so a team's record replaces those of all."""

    def own() -> Iterator[Record]:
        for record in team():
            if not record.failed and parse_target(record.target).package in (pinned, None):
                yield record

    def operator(record: Record) -> object:
        signature = registry.signature(record.key)
        return signature.template if signature.is_opaque else signature.family, signature.fields

    targets = defaultdict(set)
    for record in own():
        targets[operator(record)].add(parse_target(record.target))
    for record in records:
        tuned = targets.get(operator(record), ())
        if not any(matches(target, parse_target(record.target)) for target in tuned):
            yield record
    yield from own()
