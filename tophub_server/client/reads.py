"""Reads that the server confirms against the cache, and that the cache answers while it is down."""

from __future__ import annotations

import json
import logging
import time
from typing import Any, Callable, Mapping, Sequence

from tophub_server.client.cache import Cache, CachedAnswer
from tophub_server.client.errors import NotCached, ServerError, TopHubError, is_outage
from tophub_server.client.outage import Outage
from tophub_server.client.transport import Reply, Transport

BATCH = 500
SECONDS_PER_QUERY = 0.1
"""Each query adds this to a batch's time limit, since a miss takes time to explain."""

logger = logging.getLogger("tophub_server.client")


class Reads:
    def __init__(self, transport: Transport, cache: Cache | None, outage: Outage) -> None:
        self._transport, self._cache, self._outage = transport, cache, outage
        self._has_warned = False

    def lookup(
        self, scope: dict[str, Any], asked: list[dict[str, Any]], count: bool
    ) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = []
        try:
            for start in range(0, len(asked), BATCH):
                results += self._look_up(scope, asked[start : start + BATCH], count)
        except TopHubError as error:
            if self._cache is None or not is_outage(error):
                raise
            recalled = [self._recall(_cache_key(scope, [query])) for query in asked[len(results) :]]
            return _all_of([*results, *map(_cached_result, recalled)], error)
        return results

    def _look_up(
        self, scope: dict[str, Any], queries: list[dict[str, Any]], count: bool
    ) -> list[dict[str, Any]]:
        def has_results(_: Reply, body: bytes) -> bool:
            results = field_of(body, "results")
            return isinstance(results, list) and len(results) == len(queries)

        try:
            content = self._revalidated(
                _cache_key(scope, queries),
                "POST",
                "/v1/lookup",
                has_results,
                body=json.dumps({**scope, "count": count, "queries": queries}).encode(),
                timeout=self._transport.timeout + SECONDS_PER_QUERY * len(queries),
            )
        except ServerError as error:
            # The operator may have set a lower limit on batches.
            if error.status != 413 or len(queries) == 1:
                raise
            half = len(queries) // 2
            first = self._look_up(scope, queries[:half], count)
            return first + self._look_up(scope, queries[half:], count)
        results: list[dict[str, Any]] = json.loads(content)["results"]
        if self._cache and len(queries) > 1:
            for query, result in zip(queries, results):
                self._cache.put(
                    _cache_key(scope, [query]), "", json.dumps({"results": [result]}).encode()
                )
        return results

    def get(self, path: str, is_ours: Callable[[Reply, bytes], bool], **options: Any) -> bytes:
        key = [path, options.get("query")]
        try:
            return self._revalidated(key, "GET", path, is_ours, **options)
        except TopHubError as error:
            entry = self._recall(key) if is_outage(error) else None
            if entry is None:
                raise
            return entry.content

    def _revalidated(
        self,
        key: Any,
        method: str,
        path: str,
        is_ours: Callable[[Reply, bytes], bool],
        **options: Any,
    ) -> bytes:
        """Return the server's present answer. `is_ours` keeps a proxy's page out of the cache."""
        held = self._cache.get(key) if self._cache else None
        headers = {"If-None-Match": held.etag} if held and held.etag else {}
        with self._outage.guard():
            reply, content = self._transport.fetch(method, path, headers=headers, **options)
            is_confirmed = reply.status == 304 and bool(headers)
            if not (is_confirmed or (reply.status == 200 and is_ours(reply, content))):
                raise self._transport.stranger()
        self._has_warned = False
        if self._cache and held and is_confirmed:
            self._cache.confirm(key)
            return held.content
        if self._cache:
            self._cache.put(key, reply.headers.get("etag", ""), content)
        return content

    def _recall(self, key: Any) -> CachedAnswer | None:
        entry = self._cache.get(key) if self._cache else None
        if entry and not self._has_warned:
            self._has_warned = True
            logger.warning("TopHub is down, so cached answers are used: %s", self._outage.cause)
        return entry


def _cache_key(scope: Mapping[str, Any], queries: Sequence[Mapping[str, Any]]) -> Any:
    """A query's `calls` and `name` are for the miss list, and change no answer."""
    return [scope, [{n: v for n, v in q.items() if n not in ("calls", "name")} for q in queries]]


def field_of(content: bytes, name: str) -> Any:
    try:
        document = json.loads(content)
    except ValueError:
        return None
    return document.get(name) if isinstance(document, dict) else None


def _cached_result(entry: CachedAnswer | None) -> dict[str, Any] | None:
    if entry is None:
        return None
    result: dict[str, Any] = json.loads(entry.content)["results"][0]
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(entry.confirmed))
    message = f"The server is down; this is its answer of {when}, from the cache."
    result["findings"].append(
        {"code": "from_cache", "severity": "warning", "message": message, "fields": []}
    )
    return result


def _all_of(results: list[dict[str, Any] | None], error: TopHubError) -> list[dict[str, Any]]:
    found = [result for result in results if result is not None]
    if len(found) < len(results):
        lacking = f"{len(results) - len(found)} of {len(results)} queries"
        which = "this query" if len(results) == 1 else lacking
        raise NotCached(f"{error}; the cache has no answer to {which}", results) from None
    return found
