"""Each kind of request has its own share of threads, so that none can take them all."""

import asyncio

from anyio import CapacityLimiter
from fastapi import Request

READERS = 24
"""This many reads run at once. They borrow anyio's 40 threads, and writes have the rest."""


class Threads:
    def __init__(self) -> None:
        self.lookups = CapacityLimiter(3)
        """They are few, since each thread that computes slows the event loop."""
        self.draft_lookups = CapacityLimiter(3)
        """A lookup in a draft may wait for all of the draft's logs to be read."""
        self.long_lookups = CapacityLimiter(1)
        """Batches that outlast their first slice share one thread."""
        self.health = CapacityLimiter(2)
        self.publishers = CapacityLimiter(32)
        self.readers = asyncio.Semaphore(READERS)


class CallerGone(Exception):
    """The connection has closed, so nobody waits for the answer."""


async def require_caller(request: Request) -> None:
    """Raises `CallerGone`. Call it only after the request's body, if it has one, was read."""
    if await request.is_disconnected():
        raise CallerGone
