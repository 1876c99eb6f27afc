"""The operators of a package's uploads for which every trial failed."""

import json
from collections.abc import Iterable, Sequence

from sqlalchemy import bindparam, select

from tophub_server.core.records.identity import signature_hash
from tophub_server.core.records.keys import Key, freeze
from tophub_server.core.registry import Registry
from tophub_server.store.database import Connection, bump, upsert
from tophub_server.store.tables import failures

_TARGETS = select(failures.c.target).where(
    failures.c.package == bindparam("package"), failures.c.signature == bindparam("signature")
)


def add(
    connection: Connection, package: str, failed: Iterable[tuple[Key, str]], registry: Registry
) -> None:
    rows = [
        {"package": package, "target": target, "key": json.dumps(key)}
        | {"signature": signature_hash(registry.signature(key))}
        for key, target in failed
    ]
    if rows:
        bump(connection)  # Cached misses of these operators have something to say now.
        connection.execute(upsert(connection, failures).on_conflict_do_nothing(), rows)


def targets(connection: Connection, package: str, signature: int) -> Sequence[str]:
    return connection.scalars(_TARGETS, {"package": package, "signature": signature}).all()


def rederive(connection: Connection, registry: Registry) -> None:
    for package in connection.scalars(select(failures.c.package).distinct()).all():
        removal = failures.delete().where(failures.c.package == package)
        rows = connection.execute(
            select(failures.c.key, failures.c.target).filter_by(package=package)
        ).all()
        connection.execute(removal)
        add(connection, package, ((freeze(json.loads(k)), target) for k, target in rows), registry)
