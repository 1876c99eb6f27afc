"""Work that goes on in the background."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tophub_server.store.database import StorageError

log = logging.getLogger("tophub")


def attempt(chore: Callable[[], object], report: bool = True) -> bool:
    """Does a chore, logs its failure if asked to, and says whether it worked."""
    try:
        chore()
    except Exception as error:
        if report:
            log.warning("%s", error, exc_info=not isinstance(error, StorageError))
        return False
    return True


@contextmanager
def repeating(chore: Callable[[], object], seconds: float, threads: int = 1) -> Iterator[None]:
    """Do a chore again and again until the block ends. A spell of failures is logged once."""
    stop = threading.Event()

    def repeat() -> None:
        worked = True
        while not stop.wait(seconds):
            worked = attempt(chore, report=worked)

    started = [threading.Thread(target=repeat, daemon=True) for _ in range(threads)]
    for thread in started:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in started:
            thread.join()
