"""Drafts. One is a list of kept logs; what it offers is worked out from them when it is read."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import delete, exists, func, select

from tophub_server.core.records import Format
from tophub_server.store.database import Connection, bump, upsert
from tophub_server.store.tables import draft_logs, drafts, log_chunks, logs


class Draft(NamedTuple):
    id: int
    package: str
    name: str
    format: Format
    message: str
    created_by: str
    created: float
    updated: float
    generation: int
    """This number changes whenever the draft's logs do."""
    logs: int
    size: int


class DraftLog(NamedTuple):
    log_id: int
    model: str
    size: int
    supersedes: list[tuple[int, float]]


def every(connection: Connection, package: str | None = None) -> list[Draft]:
    query = (
        select(drafts, func.count(), func.sum(logs.c.size))
        .select_from(drafts.join(draft_logs).join(logs, logs.c.id == draft_logs.c.log_id))
        .group_by(*drafts.c)
        .order_by(drafts.c.package, drafts.c.name)
    )
    rows = connection.execute(query.where(drafts.c.package == package) if package else query)
    return [Draft._make((*row[:-1], int(row[-1]))) for row in rows]


def get(connection: Connection, package: str, name: str) -> Draft | None:
    return next((draft for draft in every(connection, package) if draft.name == name), None)


def add_log(
    connection: Connection,
    package: str,
    name: str,
    log_id: int,
    *,
    format: Format,
    by: str,
    message: str,
    supersedes: Sequence[tuple[int, float | None]],
) -> None:
    """Adds a log to a draft, and makes the draft if it is new."""
    changed: dict[str, object] = {"updated": time.time(), "generation": bump(connection)}
    changed |= {"message": message} if message else {}
    first = {"format": format, "message": "", "created_by": by, "created": changed["updated"]}
    draft = upsert(connection, drafts).values({"package": package, "name": name} | first | changed)
    draft = draft.on_conflict_do_update(index_elements=["package", "name"], set_=changed)
    connection.execute(draft)
    draft_id = connection.scalar(select(drafts.c.id).filter_by(package=package, name=name))
    link = {"draft_id": draft_id, "log_id": log_id, "supersedes": supersedes}
    connection.execute(upsert(connection, draft_logs).on_conflict_do_nothing(), link)


def logs_of(connection: Connection, draft: Draft) -> list[DraftLog]:
    """Lists a draft's logs in the order in which they were added."""
    # SQLite gives a deleted draft's id to the next.
    same = select(drafts.c.id).filter_by(id=draft.id, package=draft.package, name=draft.name)
    columns = (logs.c.id, logs.c.model, logs.c.size, draft_logs.c.supersedes)
    query = select(*columns).join_from(draft_logs, logs).where(draft_logs.c.draft_id.in_(same))
    return list(map(DraftLog._make, connection.execute(query.order_by(draft_logs.c.id))))


def remove_logs(connection: Connection, draft: Draft, log_ids: Collection[int]) -> None:
    """The draft goes with its last log, and a log that nothing else holds is deleted."""
    of_draft = draft_logs.c.draft_id == draft.id
    connection.execute(delete(draft_logs).where(of_draft, draft_logs.c.log_id.in_(log_ids)))
    connection.execute(drafts.update().filter_by(id=draft.id).values(generation=bump(connection)))
    connection.execute(delete(drafts).where(drafts.c.id == draft.id, ~exists().where(of_draft)))
    linked = exists().where(draft_logs.c.log_id == logs.c.id)
    unused = select(logs.c.id).where(logs.c.id.in_(log_ids), logs.c.drafted, ~linked)
    unused_ids = connection.scalars(unused).all()
    connection.execute(delete(log_chunks).where(log_chunks.c.log_id.in_(unused_ids)))
    connection.execute(delete(logs).where(logs.c.id.in_(unused_ids)))
