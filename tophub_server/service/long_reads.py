"""Runs a long read in one of the server's processes, on a replica of the service."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import cachetools

from tophub_server.core.registry import Registry
from tophub_server.service.app import Service
from tophub_server.service.publishing.receive import TempList
from tophub_server.service.settings import Settings

Value = TypeVar("Value")


def read(service: Service, work: Callable[..., Value], *arguments: Any, is_long: bool) -> Value:
    """Gives `work(service, *arguments)`. If it is long, its arguments and value are pickled."""
    if not is_long:
        return work(service, *arguments)
    value: Value = service.processes.read(_on_replica, service.settings, work, arguments)
    return value


def stream(
    service: Service, work: Callable[..., Iterable[bytes]], *arguments: Any, is_long: bool
) -> Iterator[bytes]:
    """Does the same for a value too large for memory, which comes back in a temporary file."""
    if not is_long:
        return iter(work(service, *arguments))
    with ExitStack() as unread:
        spool = unread.enter_context(TempList())
        read(service, _spool, spool, work, arguments, is_long=True)
        unread.pop_all()
    return _emptied(spool)


def _spool(
    service: Service, spool: TempList, work: Callable[..., Iterable[bytes]], arguments: Any
) -> None:
    with spool:
        for piece in work(service, *arguments):
            spool.add(piece)


def _emptied(spool: TempList) -> Iterator[bytes]:
    with spool:
        yield from spool


def _on_replica(
    registry: Registry, settings: Settings, work: Callable[..., Any], arguments: Any
) -> Any:
    service = _replica(registry, settings)
    service.catalog.refresh()
    return work(service, *arguments)


@cachetools.cached({}, key=lambda registry, _: registry)
def _replica(registry: Registry, settings: Settings) -> Service:
    return Service(settings, replica_registry=registry)
