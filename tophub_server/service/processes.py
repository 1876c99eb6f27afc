"""The server's child processes. They do its long work, which in a thread would slow lookups."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from tophub_server.collection import collect_rarely
from tophub_server.core.registry import BUILTIN, Registry
from tophub_server.service.errors import Unavailable

SMALL_LOG_BYTES = 1 << 18
"""Up to this size a log is parsed by the caller, in less time than a process takes to start."""
SHORT_READ_RECORDS = 2000
"""A read of up to this many records is done by the caller, for the same reason."""
PROCESSES = 2
MAX_READS = 16
"""This many long reads may be under way or waiting, and one more is refused."""

Value = TypeVar("Value")
_registry = BUILTIN


class Processes:
    def __init__(self, registry: Registry, declarations: str | None) -> None:
        """`declarations` is the TOML that made `registry`, whose functions cannot be pickled.

        With `None` no process is started, and the caller does all the work.
        """
        self._registry, self._declarations = registry, declarations
        self._places, self._reading = threading.Semaphore(MAX_READS), threading.Lock()
        self._pool: ProcessPoolExecutor | None = None
        self._starting = threading.Lock()

    def read(self, work: Callable[..., Value], *arguments: Any) -> Value:
        """Runs `work(registry, *arguments)` after the long reads that came before it.

        Anybody may ask for one, so they take one process between them and uploads keep the other.
        """
        if not self._places.acquire(blocking=False):
            raise Unavailable(f"the server is busy with {MAX_READS} long reads; try again")
        try:
            with self._reading:
                return self.run(sys.maxsize, work, *arguments)
        finally:
            self._places.release()

    def run(self, size: int, work: Callable[..., Value], *arguments: Any) -> Value:
        """Runs `work(registry, *arguments)` for a log of `size` bytes."""
        [value] = self.map(size, work, *arguments[:-1], items=arguments[-1:])
        return value

    def map(
        self, size: int, work: Callable[..., Value], *arguments: Any, items: Iterable[Any]
    ) -> Iterator[Value]:
        """Runs `work(registry, *arguments, item)` for each item in order, several at a time."""
        if size <= SMALL_LOG_BYTES or self._declarations is None or os.name != "posix":
            yield from (work(self._registry, *arguments, item) for item in items)
            return
        with self._starting:
            context = multiprocessing.get_context("spawn")
            pool = self._pool = self._pool or ProcessPoolExecutor(
                PROCESSES, context, _start, (self._declarations,)
            )
        under_way: deque[Future[Value]] = deque()
        try:
            for item in items:
                under_way.append(pool.submit(_with_registry, work, (*arguments, item)))
                if len(under_way) > 2 * PROCESSES:
                    yield under_way.popleft().result()
            while under_way:
                yield under_way.popleft().result()
        except BrokenExecutor:
            self._pool = None
            raise Unavailable("the process that did the work was ended; try again") from None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _start(declarations: str) -> None:
    global _registry
    _registry = BUILTIN.extended(declarations)
    collect_rarely()
    os.nice(5)  # Lookups come first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_server, daemon=True).start()


def _end_with_the_server() -> None:
    if server := multiprocessing.parent_process():
        server.join()
        os._exit(1)


def _with_registry(work: Callable[..., Value], arguments: tuple[Any, ...]) -> Value:
    return work(_registry, *arguments)
