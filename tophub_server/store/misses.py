"""The miss list, which never grows past a given size, and the functions of its entries."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from sqlalchemy import ColumnElement, Select, case, exists, func, select, update

from tophub_server.store.database import Connection, upsert
from tophub_server.store.tables import functions, misses

State = Literal["open", "tuning", "answered", "given_up"]
STATES: tuple[State, ...] = get_args(State)
_ORPHAN_SECONDS = 3600
"""A function may arrive before another process has written out its miss."""


class MissedQuestion(NamedTuple):
    """A question that missed."""

    id: int
    query: dict[str, Any]
    work: float
    function_hash: str | None


class Miss(NamedTuple):
    id: int
    query: dict[str, Any]
    times: int
    first_seen: float
    last_seen: float
    state: State
    reason: str
    work: float
    has_function: bool


def count(
    connection: Connection, seen: Sequence[tuple[MissedQuestion, int]], capacity: int
) -> None:
    """Add to the counts. A newcomer to a full list starts level with the entry that gives way."""
    now, is_full = time.time(), total(connection, STATES) >= capacity
    floor = connection.execute(select(func.min(misses.c.priority))).scalar() if is_full else 0
    new = upsert(connection, misses)
    changes = {
        "query": new.excluded.query,
        "work": new.excluded.work,
        "function_hash": new.excluded.function_hash,
        "count": misses.c["count"] + new.excluded["count"],
        "priority": misses.c.priority + new.excluded["count"],
        "last_seen": now,
        "state": case((misses.c.state == "answered", "open"), else_=misses.c.state),
        "reason": case((misses.c.state == "answered", ""), else_=misses.c.reason),
    }
    # One order in every process, so that two of them cannot deadlock.
    rows = [
        miss._asdict()
        | {"count": n, "priority": (floor or 0) + n, "first_seen": now, "last_seen": now}
        for miss, n in sorted(seen, key=lambda each: each[0].id)
    ]
    connection.execute(new.on_conflict_do_update(index_elements=[misses.c.id], set_=changes), rows)
    if (excess := total(connection, STATES) - capacity) > 0:
        order = (misses.c.state != "answered", misses.c.priority, misses.c.last_seen)
        least = select(misses.c.id).order_by(*order).limit(excess)
        connection.execute(misses.delete().where(misses.c.id.in_(least)))


def total(connection: Connection, states: Collection[State]) -> int:
    return connection.execute(
        select(func.count()).select_from(misses).where(_in(states))
    ).scalar_one()


def ranked(
    connection: Connection, states: Collection[State], limit: int, offset: int
) -> list[Miss]:
    """Lists the misses in these states, with the most time at stake first."""
    order = ((_work() * misses.c["count"]).desc(), misses.c.last_seen.desc(), misses.c.id)
    # The ids first, so that the questions of other pages are not sorted along.
    ids = select(misses.c.id).where(_in(states)).order_by(*order).limit(limit).offset(offset)
    query = _entries().where(misses.c.id.in_(ids)).order_by(*order)
    return list(map(Miss._make, connection.execute(query)))


def get(connection: Connection, miss_id: int) -> Miss | None:
    row = connection.execute(_entries().where(misses.c.id == miss_id)).first()
    return row and Miss._make(row)


def _entries() -> Select[Any]:
    has_function = exists().where(functions.c.hash == misses.c.function_hash)
    columns = [misses.c[name] for name in ("id", "query", "count", "first_seen", "last_seen")]
    return select(*columns, _state(), misses.c.reason, _work(), has_function)


def _work() -> ColumnElement[float]:
    return func.coalesce(misses.c.work, 0.0)


def set_state(
    connection: Connection, miss_id: int, state: State, reason: str, seconds: float = 0
) -> bool:
    """Sets a miss's state, and says whether there is such a miss."""
    change = update(misses).filter_by(id=miss_id)
    due = time.time() + seconds
    return connection.execute(change.values(state=state, reason=reason, due=due)).rowcount > 0


def unweighed(connection: Connection) -> dict[int, dict[str, Any]]:
    query = select(misses.c.id, misses.c.query).where(misses.c.work.is_(None))
    return dict(connection.execute(query).all())


def weigh(connection: Connection, weights: Mapping[int, tuple[float, str | None]]) -> None:
    for miss_id, (work, function_hash) in weights.items():
        connection.execute(
            update(misses).filter_by(id=miss_id).values(work=work, function_hash=function_hash)
        )


def keep_function(connection: Connection, name: str, text: bytes, by: str, capacity: int) -> None:
    """Stores a function, and drops those whose misses have gone, and past `capacity` the oldest."""
    row = {"text": text, "sent_by": by, "created": time.time()}
    new = upsert(connection, functions).values(hash=name, **row)
    connection.execute(new.on_conflict_do_update(index_elements=["hash"], set_=row))
    is_wanted = exists().where(misses.c.function_hash == functions.c.hash)
    is_old = functions.c.created < time.time() - _ORPHAN_SECONDS
    beyond = select(functions.c.hash).order_by(functions.c.created.desc()).offset(capacity)
    connection.execute(
        functions.delete().where((is_old & ~is_wanted) | functions.c.hash.in_(beyond))
    )


def function(connection: Connection, name: str) -> bytes | None:
    text = connection.scalar(select(functions.c.text).filter_by(hash=name))
    return None if text is None else bytes(text)


def _state() -> ColumnElement[Any]:
    has_lapsed = (misses.c.state == "tuning") & (misses.c.due < time.time())
    return case((has_lapsed, "open"), else_=misses.c.state)


def _in(states: Collection[State]) -> ColumnElement[bool]:
    return _state().in_(states)
