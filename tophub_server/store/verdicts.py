"""What was found out about records after they were published: verdicts and retirements."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import insert, select

from tophub_server.core.records import Format, Record
from tophub_server.core.standing import FAULTS
from tophub_server.core.verdicts import Verdict
from tophub_server.store.contents import PAGE
from tophub_server.store.database import Connection, bump, upsert
from tophub_server.store.tables import lines, retirements, verdicts

_FIELDS = ("verdict", "evidence", "reason", "metrics", "engine", "tvm_version", "device")


def add(connection: Connection, judged: Sequence[tuple[bytes, Verdict]]) -> None:
    """Store verdicts, each with its record's digest."""
    if not judged:
        return
    shared = {"created": time.time(), "generation": bump(connection)}
    rows = [
        {"digest": digest, **{name: getattr(verdict, name) for name in _FIELDS}, **shared}
        for digest, verdict in judged
    ]
    connection.execute(insert(verdicts), rows)


def of_records(connection: Connection, digests: Collection[bytes]) -> dict[bytes, list[Verdict]]:
    """Each record's verdicts, oldest first."""
    found, wanted = defaultdict(list), list(digests)
    for start in range(0, len(wanted), PAGE):
        query = select(verdicts).where(verdicts.c.digest.in_(wanted[start : start + PAGE]))
        for row in connection.execute(query.order_by(verdicts.c.id)):
            found[row.digest].append(Verdict(**{name: getattr(row, name) for name in _FIELDS}))
    return dict(found)


def judged_since(connection: Connection, generation: int) -> Sequence[bytes]:
    query = select(verdicts.c.digest).where(verdicts.c.generation > generation)
    return connection.scalars(query).all()


def faulted_lines(connection: Connection) -> Sequence[bytes]:
    """The text of each record in which any verdict found a fault."""
    faulted = select(verdicts.c.digest).where(verdicts.c.verdict.in_(FAULTS))
    return connection.scalars(select(lines.c.text).where(lines.c.digest.in_(faulted))).all()


class Retirement(NamedTuple):
    package: str
    text: bytes
    format: Format
    reason: str
    retired_by: str


def retire(connection: Connection, package: str, record: Record, reason: str, by: str) -> None:
    new = upsert(connection, retirements).values(
        package=package,
        digest=record.digest,
        format=record.format,
        reason=reason,
        retired_by=by,
        created=time.time(),
        generation=bump(connection),
    )
    connection.execute(new.on_conflict_do_nothing())


def retired_since(connection: Connection, generation: int) -> list[Retirement]:
    joined = retirements.join(lines)
    columns = (retirements.c.get(name, lines.c.text) for name in Retirement._fields)
    query = select(*columns).select_from(joined).where(retirements.c.generation > generation)
    return list(map(Retirement._make, connection.execute(query)))
