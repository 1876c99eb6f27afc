"""Narrowing a diff down in the database, since most of a version is as it was."""

from sqlalchemy import bindparam, exists, func, select

from tophub_server.store.contents import HELD, parameters
from tophub_server.store.database import Connection
from tophub_server.store.tables import entries
from tophub_server.store.versions import Content

_other = entries.alias("other")
_HAS_TWIN = exists().where(
    _other.c.chain_id == bindparam("other_chain"),
    _other.c.line == entries.c.line,
    _other.c.since <= bindparam("other_step"),
    _other.c.until > bindparam("other_step"),
    _other.c.digest == entries.c.digest,
)


def touched_signatures(
    connection: Connection, old: Content, new: Content, limit: int
) -> set[int] | None:
    """Gives the signatures on the lines where two versions differ, or `None` from `limit` lines."""
    query = select(entries.c.signature).where(HELD, ~_HAS_TWIN).order_by(entries.c.line)
    touched: set[int] = set()
    for one, other in ((old, new), (new, old)):
        bound = parameters(one, other_chain=other.chain_id, other_step=other.step)
        found = connection.scalars(query.limit(limit), bound).all()
        if len(found) == limit:
            return None
        touched.update(found)
    return touched


def keys_by_target(connection: Connection, content: Content) -> dict[str, int]:
    """For each target as it is written, how many keys have a measured record."""
    measured = (
        select(entries.c.target, entries.c.key)
        .where(HELD, entries.c.cost.is_not(None))
        # In line order SQLite reads the entries as they lie; without a limit it drops the order.
        .order_by(entries.c.line)
        .limit(content.records)
        .subquery()
    )
    query = select(measured.c.target, func.count(measured.c.key.distinct()))
    rows = connection.execute(query.group_by(measured.c.target), parameters(content))
    return dict(rows.all())
