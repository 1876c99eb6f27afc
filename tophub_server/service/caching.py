"""A least-recently-used cache that threads can share, bounded by the weight of its values."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tophub_server.core import pacing

Value = TypeVar("Value")


class Cache(Generic[Value]):
    def __init__(self, capacity: int, weigh: Callable[[Value], int] = lambda _: 1) -> None:
        self._capacity, self._weigh = capacity, weigh
        self._items: OrderedDict[Hashable, Value] = OrderedDict()
        self._making: dict[Hashable, threading.Event] = {}
        self._weight = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            value = self._items.get(key)
            if value is not None:
                self._items.move_to_end(key)
            return value

    def put(self, key: Hashable, value: Value) -> Value:
        """Gives the value that is held: the earlier one, if there is one."""
        with self._lock:
            size = len(self._items)
            held = self._items.setdefault(key, value)
            if len(self._items) > size:
                self._weight += self._weigh(value)
            while self._weight > self._capacity and len(self._items) > 1:
                self._weight -= self._weigh(self._items.popitem(last=False)[1])
            return held

    def obtain(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """One thread makes a missing value for all. If it gives up, another takes over."""
        while (value := self.get(key)) is None:
            pacing.checkpoint()
            mine = threading.Event()
            if (done := self._making.setdefault(key, mine)) is not mine:
                pacing.pause()
                done.wait(0.1)
                continue
            try:
                value = self.get(key)
                return self.put(key, make()) if value is None else value
            finally:
                del self._making[key]
                mine.set()
        return value
