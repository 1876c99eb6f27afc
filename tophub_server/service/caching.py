"""A least-recently-used cache that threads can share, bounded by the weight of its values."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    def __init__(self, capacity: int, weigh: Callable[[Value], int] = lambda _: 1) -> None:
        self._capacity, self._weigh = capacity, weigh
        self._items: OrderedDict[Hashable, Value] = OrderedDict()
        self._weight = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            value = self._items.get(key)
            if value is not None:
                self._items.move_to_end(key)
            return value

    def obtain(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """`make` runs without the lock, so two threads may both make a missing value."""
        value = self.get(key)
        if value is None:
            value = make()
            with self._lock:
                if key not in self._items:
                    self._items[key] = value
                    self._weight += self._weigh(value)
                while self._weight > self._capacity and len(self._items) > 1:
                    self._weight -= self._weigh(self._items.popitem(last=False)[1])
        return value
