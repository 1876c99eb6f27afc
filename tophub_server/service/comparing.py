"""Diffs of stored versions, a page at a time."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tophub_server.core.diff import Change, Comparison, Kind, compare
from tophub_server.core.targets import parse_target
from tophub_server.service.diffs import described, diff_json
from tophub_server.service.hub import Hub
from tophub_server.store import contents
from tophub_server.store.versions import Version


@dataclass(frozen=True)
class Filter:
    kind: Kind | None = None
    template: str | None = None
    device: str | None = None

    def apply(self, changes: Sequence[Change]) -> Sequence[Change]:
        if self.kind:
            changes = [change for change in changes if change.kind == self.kind]
        if self.template:
            changes = [change for change in changes if change.latest.template == self.template]
        if self.device:
            changes = [c for c in changes if parse_target(c.latest.target).device == self.device]
        return changes


def comparison(hub: Hub, old: Version, new: Version) -> Comparison:
    def make() -> Comparison:
        with collector_paused(), hub.database.reading() as connection:
            return compare(*(contents.summaries(connection, v.content) for v in (old, new)))

    found: Comparison = hub.comparisons.obtain((old.content, new.content), make)
    return found


@contextmanager
def collector_paused() -> Iterator[None]:
    """Summaries form no cycles, yet searching them for some would double the time of a diff."""
    if not gc.isenabled():  # Whoever paused it will start it again.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def entries(
    hub: Hub, old: Version, new: Version, changes: Sequence[Change]
) -> list[dict[str, Any]]:
    before, after = (partial(hub.indexes.at, version.content) for version in (old, new))
    return described(changes, before, after, hub.registry)


def diff(
    hub: Hub, old: Version, new: Version, only: Filter, offset: int = 0, limit: int | None = None
) -> dict[str, Any]:
    compared = comparison(hub, old, new)
    changes = only.apply(compared.changes)
    page = changes[offset : None if limit is None else offset + limit]
    return diff_json(compared, entries(hub, old, new, page), len(changes))
