"""Leaves a server alone for a while after it has failed, so that callers wait for it once."""

from __future__ import annotations

import time
from contextlib import contextmanager
from typing import Iterator

from tophub_server.client.errors import ServerError, TopHubError, Unreachable, is_outage

SHORTEST_REST = 30.0
REST_PER_SECOND_WAITED = 20


class Outage:
    def __init__(self) -> None:
        self.cause: str | None = None
        """Why the last request failed, if it did."""
        self._until = 0.0

    @contextmanager
    def guard(self, *, insist: bool = False) -> Iterator[None]:
        """Wrap a request. Soon after a failure, raise `Unreachable` at once, unless `insist`."""
        start = time.monotonic()
        if self.cause and start < self._until and not insist:
            raise Unreachable(self.cause)
        try:
            yield
        except TopHubError as error:
            now = time.monotonic()
            self.cause, self._until = str(error) if is_outage(error) else None, now
            # A 500 may be about this request alone, and the next may well be answered.
            if not (isinstance(error, ServerError) and error.status == 500):
                self._until = now + max(SHORTEST_REST, REST_PER_SECOND_WAITED * (now - start))
            raise
        self.cause = None
