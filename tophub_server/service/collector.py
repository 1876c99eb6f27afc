"""Pausing the garbage collector while a large structure is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Summaries and lint's tables form no cycles, yet searching them would double a diff's time."""
    if not gc.isenabled():  # Whoever paused it will start it again.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This files them as old at once; they would be searched twice on their way there.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
