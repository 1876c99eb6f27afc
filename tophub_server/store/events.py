"""Each package's event log: who did what, when and why."""

import time
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import func, insert, select

from tophub_server.store.database import Connection, select_as
from tophub_server.store.tables import events

Action = Literal[
    "published", "promoted", "discarded", "reverted", "yanked", "unyanked", "retired", "unretired"
]


@dataclass(frozen=True)
class Event:
    id: int
    action: Action
    subject: str
    """What the action was done to, such as `v0.02`, `v0.02 line 7` or `draft:nightly`."""
    version: str | None
    """The version that the action made."""
    actor: str
    reason: str
    created: float


def add(
    connection: Connection,
    package: str,
    action: Action,
    subject: str,
    actor: str,
    reason: str,
    version: str | None = None,
) -> None:
    row = {"action": action, "subject": subject, "actor": actor, "reason": reason}
    connection.execute(
        insert(events).values(**row, package=package, version=version, created=time.time())
    )


def page(connection: Connection, package: str, limit: int, offset: int) -> tuple[list[Event], int]:
    """Gives a page of a package's events, the newest first, and how many there are."""
    of_package = events.c.package == package
    query = select_as(Event, events).where(of_package)
    total = connection.execute(select(func.count()).where(of_package)).scalar_one()
    rows = connection.execute(
        query.order_by(events.c.id.desc()).limit(limit).offset(min(offset, total))
    )
    return [Event(*row) for row in rows], total


def promotion(connection: Connection, package: str, draft: str) -> str | None:
    """The version that the last promotion of a draft made."""
    query = select(events.c.version).filter_by(package=package, action="promoted", subject=draft)
    version: str | None = connection.scalar(query.order_by(events.c.id.desc()).limit(1))
    return version
