"""The channel: a version keyed for one TVM release, made once for each state of its package."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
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
from tophub_server.service.caching import Cache
from tophub_server.service.packages.downloads import Downloads
from tophub_server.service.packages.rewrite import for_tvms_cache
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


class Channel:
    def __init__(self, downloads: Downloads, registry: Registry) -> None:
        self._downloads, self._registry = downloads, registry
        self._files: Cache[ChannelFile] = Cache(CACHE_BYTES, lambda f: sum(map(len, f.zstd)) + 1000)

    def for_release(self, version: Version, release: Release) -> ChannelFile:
        """In each spelling that the release may ask for, without withdrawn records."""
        check_migratable(traits_of(version.content.format))
        served = self._served(version)
        return self._file(version.package, release, served, lambda: self._records(served))

    def with_team(
        self, package: str, version: Version | None, team: Version, release: Release
    ) -> ChannelFile:
        """The team's records for the targets that load `package`, and the package's for the rest.

        Relay takes the cheapest of an operator's templates, so a team's record replaces the
        package's under all of them.
        """
        for each in filter(None, (version, team)):
            if (traits := traits_of(each.content.format)).hashed:
                raise BadInput(f"{each} holds {traits.title} records, which TVM never downloads")
        base, teams = version and self._served(version), self._served(team)

        def own() -> Iterator[Record]:
            for record in self._records(teams):
                if not record.failed and parse_target(record.target).package in (package, None):
                    yield record

        def merged() -> Iterator[Record]:
            targets = defaultdict(set)
            for record in own():
                targets[self._operator(record)].add(parse_target(record.target))
            for record in self._records(base) if base else ():
                tuned = targets.get(self._operator(record), ())
                if not any(matches(target, parse_target(record.target)) for target in tuned):
                    yield record
            yield from own()

        # The name is the caller's, and counts only if TVM's targets load a package of that name.
        pinned = package if package in PINNED_PACKAGES else ""
        return self._file(pinned, release, (base, teams), merged)

    def _file(
        self,
        package: str,
        release: Release,
        state: Hashable,
        records: Callable[[], Iterator[Record]],
    ) -> ChannelFile:
        def make() -> ChannelFile:
            # Every official TVM downloads a pinned package, and aborts on a fork's kind of target.
            is_pinned = package in PINNED_PACKAGES
            kept = (r for r in records() if not is_pinned or parse_target(r.target).kind in KINDS)
            return ChannelFile.of(for_tvms_cache(kept, self._registry, release))

        return self._files.obtain((package, release, state), make)

    def _served(self, version: Version) -> _Served:
        return _Served(version.content, self._downloads.withdrawn_lines(version))

    def _records(self, served: _Served) -> Iterator[Record]:
        records = self._downloads.indexes.records(served.content)
        return (record for record in records if record.line not in served.withdrawn)

    def _operator(self, record: Record) -> object:
        signature = self._registry.signature(record.key)
        return signature.template if signature.is_opaque else signature.family, signature.fields
