"""The miss list, which never grows past a given size."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import func, select

from tophub_server.store.database import Connection, upsert
from tophub_server.store.tables import misses


class Miss(NamedTuple):
    id: int
    query: dict[str, Any]
    times: int
    first_seen: float
    last_seen: float


def count(connection: Connection, seen: Sequence[Miss], capacity: int) -> None:
    """Add to the counts, then drop the least wanted entries beyond `capacity`."""
    new = upsert(connection, misses)
    added = {
        "count": misses.c["count"] + new.excluded["count"],
        "last_seen": new.excluded.last_seen,
    }
    # One order in every process, so that two of them cannot deadlock.
    rows = [dict(zip(misses.c.keys(), m, strict=True)) for m in sorted(seen, key=lambda m: m.id)]
    connection.execute(new.on_conflict_do_update(index_elements=[misses.c.id], set_=added), rows)
    excess = total(connection) - capacity
    if excess > 0:
        least = select(misses.c.id).order_by(misses.c["count"], misses.c.last_seen).limit(excess)
        connection.execute(misses.delete().where(misses.c.id.in_(least)))


def total(connection: Connection) -> int:
    return connection.execute(select(func.count()).select_from(misses)).scalar_one()


def most_wanted(connection: Connection) -> list[Miss]:
    order = (misses.c["count"].desc(), misses.c.last_seen.desc(), misses.c.id)
    return list(map(Miss._make, connection.execute(select(misses).order_by(*order))))


def forget(connection: Connection, ids: Collection[int]) -> None:
    connection.execute(misses.delete().where(misses.c.id.in_(ids)))
