"""What was found out about records after they were published: verdicts and retirements."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import insert, select

from tophub_server.core.verdicts import Verdict
from tophub_server.store.contents import PAGE
from tophub_server.store.database import Connection, bump, upsert
from tophub_server.store.tables import retirements, verdicts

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


def retire(connection: Connection, package: str, digest: bytes, reason: str, by: str) -> None:
    row = {"package": package, "digest": digest, "reason": reason, "retired_by": by}
    stamped = row | {"created": time.time(), "generation": bump(connection)}
    connection.execute(upsert(connection, retirements).on_conflict_do_nothing(), stamped)


def retired_since(connection: Connection, generation: int) -> dict[tuple[str, bytes], str]:
    """For each package and digest, who retired the record and why."""
    rows = connection.execute(select(retirements).where(retirements.c.generation > generation))
    return {(r.package, r.digest): f"{r.retired_by} retired it: {r.reason}" for r in rows}
