"""Does tasks, in a server's own pool or in `tophub worker`."""

import functools
import os
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tophub_server.core.registry import Registry
from tophub_server.execution.children import Stopped
from tophub_server.service.background import repeating
from tophub_server.service.jobs.tasks import Machine, Task, TaskSource, Work
from tophub_server.service.jobs.tuning.work import TuningWork
from tophub_server.service.jobs.validation.work import ValidationWork
from tophub_server.service.settings import Settings
from tophub_server.validation.triage import BACKENDS

MAX_ATTEMPTS = 3
"""A task that has taken down this many workers is not given to another."""
_IDLE_SECONDS = 60
_POLL_SECONDS = 0.25


@dataclass
class _InHand:
    task: Task
    renewed: float
    progress: Any = None


class Worker:
    def __init__(self, source: TaskSource, registry: Registry, settings: Settings) -> None:
        self._source, self._settings = source, settings
        validation, self._tuning = ValidationWork(registry, settings), TuningWork(settings)
        self._kinds: dict[str, Work] = {"validation": validation, "tuning": self._tuning}
        self.slots = validation.slots
        self.machine = Machine(host=socket.gethostname(), process=os.getpid())
        self._in_hand: dict[int, _InHand] = {}
        self._last_busy, self._advertised = time.monotonic(), -float("inf")
        self._stopped = False

    def look_around(self) -> None:
        """Find out what this machine can tune. That starts TVM, so it takes seconds."""
        self.machine = self._tuning.described(self.machine)

    def advertise(self) -> None:
        if time.monotonic() - self._advertised > min(1, self._settings.lease_seconds / 5):
            self._source.advertise(self.machine)
            self._advertised = time.monotonic()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the leases of `work` alive until the block ends."""
        with repeating(self._heartbeat, min(_POLL_SECONDS, self._settings.lease_seconds / 5)):
            try:
                yield
            finally:
                self.stop()

    def stop(self) -> None:
        """End the children. Tasks in hand go back to the queue."""
        self._stopped = True
        for kind in self._kinds.values():
            kind.close()

    def work(self, backends: Collection[str], tune: bool, share_machine: bool = False) -> bool:
        """Do one task, if one is waiting.

        With `share_machine`, the tasks of this machine's other processes count against `slots`.
        """
        offer = {
            "backends": list(backends),
            "engines": self.machine.engines if tune else [],
            "slots": self.slots if share_machine else None,
        }
        task = None if self._stopped else self._source.claim(self.machine.model_copy(update=offer))
        if task is None:
            return False
        held = self._in_hand[task.id] = _InHand(task, time.monotonic())
        kind = self._kinds[task.kind]
        try:
            if task.attempts > MAX_ATTEMPTS:
                result = kind.lost(task, f"{MAX_ATTEMPTS} workers in turn were lost")
            else:
                result = kind.run(task, lambda progress: setattr(held, "progress", progress))
            self._source.finish(task.id, task.holder, result)
        except Stopped:
            self._source.release(task.id, task.holder)
        finally:
            self._in_hand.pop(task.id, None)
            self._last_busy = time.monotonic()
        return True

    def _heartbeat(self) -> None:
        now = time.monotonic()
        for held in list(self._in_hand.values()):
            task = held.task
            if now - held.renewed > task.lease_seconds / 5:
                is_held = self._source.renew(task.id, task.holder, held.progress)
                held.renewed = now
                if not is_held and task.id in self._in_hand:
                    self._kinds[task.kind].cancel()
        if not self._in_hand and now - self._last_busy > _IDLE_SECONDS:
            self._last_busy = now
            for kind in self._kinds.values():
                kind.rest()


@contextmanager
def own_pool(worker: Worker) -> Iterator[None]:
    """Do tasks in this process's children until the block ends."""

    def drain() -> None:
        while worker.work(BACKENDS, tune=True, share_machine=True):
            pass

    look_around = functools.cache(worker.look_around)

    def advertise() -> None:
        """An idle server that only validates writes nothing."""
        look_around()
        if worker.machine.engines:
            worker.advertise()

    worker.machine.backends = list(BACKENDS)
    with (
        repeating(drain, _POLL_SECONDS, threads=worker.slots),
        repeating(advertise, _POLL_SECONDS),
        worker.running(),
    ):
        yield
