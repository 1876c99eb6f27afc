"""The logs that were sent, kept byte for byte."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import insert, select, tuple_, update

from tophub_server.formats.compression import decompressed
from tophub_server.store.database import Connection, Database, new_id, select_as
from tophub_server.store.tables import log_chunks, logs, promoted_logs

_LOGS_A_QUERY = 50
_CHUNKS_A_QUERY = 4


@dataclass(frozen=True)
class KeptLog:
    id: int
    sha256: str
    model: str
    """The device that the upload named for its records, or empty."""
    size: int
    publisher: str
    tvm_version: str | None
    created: float


def keep(
    connection: Connection, package: str, chunks: Iterable[bytes], *, drafted: bool, **about: Any
) -> int:
    """Store compressed chunks, unless the package has this log. `about` is for a `KeptLog`."""
    identity = {"package": package, "sha256": about["sha256"], "model": about["model"]}
    known = connection.scalar(select(logs.c.id).filter_by(**identity))
    if known is not None:
        if not drafted:
            connection.execute(update(logs).filter_by(id=known).values(drafted=False))
        return int(known)
    new = insert(logs).values(**about, package=package, drafted=drafted, created=time.time())
    log_id = new_id(connection, new)
    for number, chunk in enumerate(chunks):
        connection.execute(insert(log_chunks), {"log_id": log_id, "number": number, "zstd": chunk})
    return log_id


def of_package(connection: Connection, package: str) -> list[KeptLog]:
    query = select_as(KeptLog, logs).filter_by(package=package, drafted=False)
    return [KeptLog(*row) for row in connection.execute(query.order_by(logs.c.id))]


def promote(connection: Connection, log_ids: Sequence[int], version: str | None) -> None:
    """Logs of a draft become the package's. `version` is the one that they made."""
    connection.execute(update(logs).where(logs.c.id.in_(log_ids)).values(drafted=False))
    if version:
        connection.execute(
            insert(promoted_logs), [{"log_id": n, "version": version} for n in log_ids]
        )


def promoted(connection: Connection, package: str) -> list[tuple[int, str]]:
    """Each promoted log, with a version that it made."""
    query = select(promoted_logs).join(logs).where(logs.c.package == package)
    return [(log_id, version) for log_id, version in connection.execute(query)]


def read(database: Database, log_id: int) -> Iterator[bytes]:
    return map(decompressed, chunks(database, log_id))


def chunks(database: Database, log_id: int) -> Iterator[bytes]:
    """Gives a log's chunks, compressed as they are stored."""
    return (chunk for _, chunk in chunks_of_each(database, [log_id]))


def chunks_of_each(database: Database, log_ids: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    """Gives chunks with their log's id, ascending. No connection is held while the caller works."""
    order = (log_chunks.c.log_id, log_chunks.c.number)
    for start in range(0, len(log_ids), _LOGS_A_QUERY):
        wanted, last = log_ids[start : start + _LOGS_A_QUERY], (0, 0)
        query = select(log_chunks).where(log_chunks.c.log_id.in_(wanted)).order_by(*order)
        limit = max(_CHUNKS_A_QUERY, len(wanted) + 1)
        while True:
            with database.reading() as connection:
                rows = connection.execute(query.where(tuple_(*order) > last).limit(limit)).all()
            yield from ((row.log_id, row.zstd) for row in rows)
            if len(rows) < limit:
                break
            last = rows[-1].log_id, rows[-1].number
