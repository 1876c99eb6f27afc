"""Values that are worked out from whole versions, without keeping a page waiting for them."""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tophub_server.service.caching import MemoryCache
from tophub_server.service.processes import SHORT_READ_RECORDS

Value = TypeVar("Value")

log = logging.getLogger("tophub")


class Derived(Generic[Value]):
    def __init__(self, cache: MemoryCache[Value]) -> None:
        self._cache = cache
        self._waiting: dict[Hashable, Callable[[], Value]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, records: int, make: Callable[[], Value]) -> Value | None:
        """Gives the value, or `None` while one of many records is made in the background."""
        if records <= SHORT_READ_RECORDS:
            return self._cache.obtain(key, make)
        with self._lock:
            value = self._cache.get(key)
            if value is None:
                if not self._waiting:
                    threading.Thread(target=self._work, name="derive", daemon=True).start()
                self._waiting.setdefault(key, make)
            return value

    def _work(self) -> None:
        """Makes the values that are waited for, one at a time."""
        while True:
            with self._lock:
                key, make = next(iter(self._waiting.items()))
            try:
                self._cache.obtain(key, make)
            except Exception:
                log.exception("a version could not be read for the dashboard")
            with self._lock:
                del self._waiting[key]
                if not self._waiting:
                    return
