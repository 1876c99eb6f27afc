"""Loads each package's newest version before anybody asks, so that a first build does not wait."""

from tophub_server.core.lint.remarks import remarks_on
from tophub_server.core.registry import Registry
from tophub_server.service.packages.catalog import Catalog
from tophub_server.service.packages.history import StoredHistory
from tophub_server.service.packages.indexes import CACHE_BYTES, IN_MEMORY_RECORDS, Indexes
from tophub_server.store.versions import Content

_PACKAGES = 100


class Preloader:
    def __init__(
        self, registry: Registry, catalog: Catalog, indexes: Indexes, history: StoredHistory
    ) -> None:
        self._catalog, self._indexes, self._history = catalog, indexes, history
        self._registry = registry
        self._seen = self._done = -1
        self._loaded: dict[Content, int] = {}
        """The versions that are loaded, each with its weight."""

    def when_quiet(self) -> None:
        """Waits for a call at which nothing has changed since the last, as uploads come in runs."""
        seen, self._seen = self._seen, self._catalog.generation
        if seen == self._seen != self._done:
            self.load()

    def load(self) -> None:
        """Loads the packages that changed last, into up to a third of the cache."""
        generation, room, wanted = self._catalog.generation, CACHE_BYTES // 3, {}
        for version in sorted(self._catalog.matching("*"), key=lambda v: -v.created)[:_PACKAGES]:
            if (content := version.content).records <= IN_MEMORY_RECORDS:
                weight = self._loaded.get(content) or self._indexes.weight(content)
                if weight <= room:
                    wanted[content], room = weight, room - weight
        is_judged_anew = self._history.generation > self._done
        for content in wanted if is_judged_anew else wanted.keys() - self._loaded:
            entries = self._indexes.in_memory(content).entries
            self._history.preload(entries)
            for entry in entries:
                remarks_on(entry, self._registry)
        self._loaded, self._done = wanted, generation
