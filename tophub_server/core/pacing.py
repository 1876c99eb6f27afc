"""Keeps long work from holding up the rest of a server, whose threads share one interpreter.

Work whose length follows stored data or a request's size calls `checkpoint` as it goes. What that
does is up to whoever started the work. By default it does nothing.
"""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, islice
from typing import TypeVar

TURN_SECONDS = 0.005
LONGEST_TURN_SECONDS = 0.1
"""After this the next in line starts regardless, since the holder may be waiting for a disk."""
_ITEMS_A_CHECKPOINT = 32

Item = TypeVar("Item")


class Interrupted(Exception):
    """The work must not go on: nobody waits for it, or it is too long for this thread."""


class Turns:
    """Errands that share these run one at a time, so other threads never compete with a crowd."""

    def __init__(self) -> None:
        self._line = threading.Lock()
        self._ended, self._deadline = threading.Event(), 0.0

    def take(self) -> threading.Event:
        """Waits for a turn, and gives the event that ends it."""
        with self._line:
            self._ended.wait(max(0.0, self._deadline - time.monotonic()))
            self._ended = threading.Event()
            self._deadline = time.monotonic() + LONGEST_TURN_SECONDS
            return self._ended


_LONG_WORK = Turns()


class Errand:
    """One piece of work that may be long."""

    def __init__(
        self, turns: Turns = _LONG_WORK, head_start: float = 0.0, limit: float = math.inf
    ) -> None:
        """It needs no turn for the first `head_start` seconds, and is interrupted after `limit`."""
        self.is_wanted, now = True, time.monotonic()
        self._turns, self._due, self._end = turns, now + head_start, now + limit
        self._turn: threading.Event | None = None

    def checkpoint(self) -> None:
        now = time.monotonic()
        if now >= self._end or not self.is_wanted:
            raise Interrupted
        if now >= self._due:
            self.pause()
            self._turn = self._turns.take()
            self._due = time.monotonic() + TURN_SECONDS

    def pause(self) -> None:
        """Lets the others run until the next checkpoint."""
        if self._turn:
            self._turn.set()
        self._due = 0.0


AT_ONCE = Errand(limit=0)
"""For work that may neither wait nor take long: its first checkpoint interrupts it."""

_errand: ContextVar[Errand | None] = ContextVar("errand", default=None)


@contextmanager
def running_as(errand: Errand | None) -> Iterator[None]:
    """With `None`, the block neither waits for a turn nor is interrupted."""
    pause()
    token = _errand.set(errand)
    try:
        yield
    finally:
        _errand.reset(token)
        if errand:
            errand.pause()


def checkpoint() -> None:
    if errand := _errand.get():
        errand.checkpoint()


def pause() -> None:
    """Call it before a wait."""
    if errand := _errand.get():
        errand.pause()


def paced(items: Iterable[Item]) -> Iterable[Item]:
    """The items, with checkpoints between them. A few pass without one."""
    errand = _errand.get()
    return chain.from_iterable(_stretches(iter(items), errand)) if errand else items


def _stretches(items: Iterator[Item], errand: Errand) -> Iterator[Iterable[Item]]:
    yield islice(items, _ITEMS_A_CHECKPOINT)
    for first in items:
        errand.checkpoint()
        yield chain([first], islice(items, _ITEMS_A_CHECKPOINT - 1))
