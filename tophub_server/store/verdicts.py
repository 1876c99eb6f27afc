"""Verdicts. Each is stored for a line, and found by its schedule."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields

from sqlalchemy import ColumnElement, bindparam, exists, insert, select, update

from tophub_server.core.records.index import Entry
from tophub_server.core.verdicts import FAULTS, Judged, Verdict
from tophub_server.store.contents import PAGE
from tophub_server.store.database import Connection, bump
from tophub_server.store.tables import lines, verdicts

_FIELDS = [field.name for field in fields(Verdict) if field.name != "line"]


def add(
    connection: Connection,
    judged: Sequence[tuple[Entry, Verdict]],
    scope: Sequence[str] | None = None,
) -> None:
    if not judged:
        return
    shared = {"created": time.time(), "generation": bump(connection), "scope": scope}
    rows = [
        {name: getattr(verdict, name) for name in _FIELDS}
        | {"digest": entry.record.digest, **_derived(entry), **shared}
        for entry, verdict in judged
    ]
    connection.execute(insert(verdicts), rows)


def of_schedules(connection: Connection, schedules: Sequence[int]) -> dict[int, list[Judged]]:
    """The verdicts about each schedule, oldest first."""
    found: dict[int, list[Judged]] = {}
    for start in range(0, len(schedules), PAGE):
        found |= _by_schedule(connection, verdicts.c.schedule.in_(schedules[start : start + PAGE]))
    return found


def of_faulted_schedules(connection: Connection, since: int) -> dict[int, list[Judged]]:
    """All verdicts of each schedule that has a fault, and was judged after that generation."""
    new, other = verdicts.alias(), verdicts.alias()
    has_fault = exists().where(other.c.schedule == new.c.schedule, other.c.verdict.in_(FAULTS))
    changed = select(new.c.schedule).where(new.c.generation > since, has_fault)
    return _by_schedule(connection, verdicts.c.schedule.in_(changed))


def _by_schedule(connection: Connection, wanted: ColumnElement[bool]) -> dict[int, list[Judged]]:
    found = defaultdict(list)
    for row in connection.execute(select(verdicts).where(wanted).order_by(verdicts.c.id)):
        verdict = Verdict(**{name: getattr(row, name) for name in _FIELDS})
        found[row.schedule].append(Judged(verdict, row.template, row.scope))
    return dict(found)


def judged_since(connection: Connection, generation: int) -> Sequence[int]:
    query = select(verdicts.c.schedule).where(verdicts.c.generation > generation)
    return connection.scalars(query.where(verdicts.c.schedule.is_not(None))).all()


def forget_schedules(connection: Connection) -> None:
    connection.execute(update(verdicts).values(schedule=None))


def underived_lines(connection: Connection) -> Sequence[bytes]:
    """The text of some records whose verdicts have no schedule yet."""
    digests = select(verdicts.c.digest).where(verdicts.c.schedule.is_(None))
    query = select(lines.c.text).where(lines.c.digest.in_(digests)).limit(PAGE)
    return connection.scalars(query).all()


def derive(connection: Connection, judged: Sequence[Entry]) -> None:
    change = update(verdicts).where(verdicts.c.digest == bindparam("of"))
    rows = [{"of": entry.record.digest, **_derived(entry)} for entry in judged]
    connection.execute(change.values(generation=bump(connection)), rows)


def _derived(entry: Entry) -> dict[str, object]:
    return {"schedule": entry.schedule, "template": entry.signature.template}
