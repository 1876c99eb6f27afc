"""Retired schedules and measurements. Each is stored as one record that has it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select, update

from tophub_server.core.records import Format, line_digest
from tophub_server.store.database import Connection, bump, upsert
from tophub_server.store.tables import lines, retirements


class Retirement(NamedTuple):
    text: bytes
    format: Format
    reason: str
    retired_by: str
    measurement: bool
    """Whether only the record's cost is retired, and not its schedule."""
    displaced: Sequence[tuple[int, str]] | None = ()
    """The line and hexadecimal digest of each record that was taken out, if that is known."""
    yanked: str | None = None
    """The version whose yank withdrew the record."""


def put(connection: Connection, package: str, retired: Sequence[Retirement]) -> None:
    """Stores a retirement, in place of any that the same record has."""
    stamp = {"created": time.time(), "generation": bump(connection), "undone": False}
    rows = [
        dict(zip(Retirement._fields[1:], each[1:], strict=True), **stamp)
        | {"package": package, "digest": line_digest(each.text)}
        for each in retired
    ]
    new = upsert(connection, retirements)
    changes = {name: new.excluded[name] for name in (*Retirement._fields[1:], *stamp)}
    if rows:
        connection.execute(
            new.on_conflict_do_update(index_elements=["package", "digest"], set_=changes), rows
        )


def undo(connection: Connection, package: str, retired: Sequence[Retirement]) -> None:
    change = update(retirements).values(undone=True, generation=bump(connection))
    for each in retired:
        connection.execute(change.filter_by(package=package, digest=line_digest(each.text)))


def in_force(connection: Connection, package: str) -> list[Retirement]:
    """Lists a package's retirements, oldest first."""
    columns = (retirements.c.get(name, lines.c.text) for name in Retirement._fields)
    query = select(*columns).select_from(retirements.join(lines))
    query = query.where(retirements.c.package == package, ~retirements.c.undone)
    return list(map(Retirement._make, connection.execute(query.order_by(retirements.c.created))))


def packages_changed_since(connection: Connection, generation: int) -> Sequence[str]:
    query = select(retirements.c.package).where(retirements.c.generation > generation)
    return connection.scalars(query.distinct()).all()
