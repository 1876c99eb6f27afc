"""A least-recently-used cache that threads can share, bounded by the weight of its values."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import cachetools

Value = TypeVar("Value")


class MemoryCache(Generic[Value]):
    def __init__(self, capacity: int, weigh: Callable[[Value], int] = lambda _: 1) -> None:
        # A value that outweighs the whole cache is kept alone, since it is the dearest to make.
        self._held: cachetools.LRUCache[Hashable, Value] = cachetools.LRUCache(
            capacity, lambda value: min(weigh(value), capacity)
        )
        self._lock = threading.Lock()
        made = threading.Condition(self._lock)
        once = cachetools.cached(self._held, lambda key, _: key, condition=made)
        self._obtain: Callable[..., Value] = once(lambda _, make: make())

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            return self._held.get(key)

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._held[key] = value
        return value

    def obtain(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """One thread makes a missing value for all. If it fails, another takes over."""
        return self._obtain(key, make)
