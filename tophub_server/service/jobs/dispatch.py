"""Gets the tasks of jobs done: by the server's own pool, or by Celery workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from tophub_server.core.errors import BadInput
from tophub_server.service.background import repeating
from tophub_server.service.jobs.queue import Queue
from tophub_server.service.jobs.worker import Worker, own_pool
from tophub_server.service.settings import Settings
from tophub_server.validation.triage import BACKENDS

_POLL_SECONDS = 0.25


@contextmanager
def dispatching(queue: Queue, worker: Callable[[], Worker], settings: Settings) -> Iterator[None]:
    """What each server process does for jobs while it serves."""
    if settings.broker:
        app = _celery().celery_app(settings.broker)
        executor = repeating(lambda: _celery().call_workers(queue, app), _POLL_SECONDS)
    else:
        executor = own_pool(worker())
    with repeating(queue.recover, settings.lease_seconds / 5), executor:
        yield


def be_worker(worker: Callable[[], Worker], settings: Settings, backends: Sequence[str]) -> None:
    """Do the work of `tophub worker`, for all back ends if none is named."""
    for backend in backends:
        if backend not in BACKENDS:
            raise BadInput(f"{backend!r} is no back end; there are {', '.join(BACKENDS)}")
    if not settings.broker:
        raise BadInput(
            "a worker needs TOPHUB_BROKER, set as it is for the server, with TOPHUB_URL and "
            "TOPHUB_TOKEN; without a broker the server does the work by itself"
        )
    _celery().serve_queues(worker(), settings.broker, backends or BACKENDS)


def _celery() -> ModuleType:
    try:
        from tophub_server.service.jobs import celery_broker
    except ModuleNotFoundError:
        raise BadInput("a broker needs Celery; run pip install 'tophub-server[celery]'") from None
    return celery_broker
