"""Which threads a request may use, so that no kind of request can take them all.

| Lane | Requests |
|---|---|
| The event loop | Lookups that are answered from memory |
| `prompt` | The start of every other lookup |
| `health` | `/healthz` |
| `reads` | All other reads, and the rest of a long lookup. They run in turns, one at a time |
| `publishers` | Uploads and imports |
| anyio's own | Other writes |
"""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tophub_server.core.pacing import Errand, Turns, running_as

PROMPT_THREADS = 8
READING_THREADS = 24
PUBLISHING_THREADS = 32
WRITING_THREADS = 32

_NEVER_WAITS = re.compile(r"/healthz|/metrics|/static/.*")
_POSTED_READS = ("/why", "/login")


class Lanes:
    def __init__(self) -> None:
        self.prompt = anyio.CapacityLimiter(PROMPT_THREADS)
        self.prompt_turns = Turns()
        self.health = anyio.CapacityLimiter(2)
        self.reads = asyncio.Semaphore(READING_THREADS)
        self.publishers = anyio.CapacityLimiter(PUBLISHING_THREADS)

    @staticmethod
    def open() -> None:
        """Reads borrow anyio's threads, so writes have what is left."""
        threads = anyio.to_thread.current_default_thread_limiter()
        threads.total_tokens = READING_THREADS + WRITING_THREADS


def own_path(scope: Scope) -> str:
    """Without the prefix under which a proxy shows the server."""
    path: str = scope.get("path", "")
    return path.removeprefix(scope.get("root_path", ""))


@asynccontextmanager
async def while_caller_waits(receive: Receive) -> AsyncIterator[tuple[Errand, asyncio.Task[None]]]:
    """Runs the block as an errand, which is interrupted if the connection closes.

    The request's body must have been received. The task ends when the caller has gone.
    """
    errand = Errand()

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        errand.is_wanted = False

    watcher = asyncio.create_task(watch())
    try:
        with running_as(errand):
            yield errand, watcher
    finally:
        watcher.cancel()


class Reads:
    """Puts reads in their lane. One holds its place while it works, and never while it sends."""

    def __init__(self, app: ASGIApp, lanes: Lanes) -> None:
        self._app, self._places = app, lanes.reads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = own_path(scope)
        is_read = scope.get("method") == "GET" or path in _POSTED_READS
        if not is_read or _NEVER_WAITS.fullmatch(path):
            await self._app(scope, receive, send)
            return
        body = await _whole_body(receive)
        async with while_caller_waits(receive) as (errand, caller_gone):
            has_place = False

            async def take_place() -> None:
                nonlocal has_place
                has_place = await self._places.acquire()

            def give_way() -> None:
                nonlocal has_place
                errand.pause()
                if has_place:
                    has_place = False
                    self._places.release()

            async def replaying() -> Message:
                if not body:
                    await asyncio.shield(caller_gone)
                    return {"type": "http.disconnect"}
                if isinstance(part := body.popleft(), HTTPException):
                    raise part
                return part

            async def sending(message: Message) -> None:
                give_way()
                await send(message)
                if message["type"] == "http.response.start" or message.get("more_body"):
                    await take_place()

            await take_place()
            try:
                await self._app(scope, replaying, sending)
            finally:
                give_way()


async def _whole_body(receive: Receive) -> deque[Message | HTTPException]:
    """A slow sender must hold no place. A refusal is kept for the route, which words it."""
    parts: deque[Message | HTTPException] = deque()
    try:
        while (message := await receive()).get("more_body"):
            parts.append(message)
        parts.append(message)
    except HTTPException as refusal:
        parts.append(refusal)
    return parts
