"""Connections and transactions, alike on SQLite and PostgreSQL."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import Connection as Connection
from sqlalchemy import (
    Engine,
    Insert,
    Select,
    Table,
    create_engine,
    event,
    exc,
    make_url,
    select,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite

from tophub_server.core.errors import BadInput
from tophub_server.store.tables import counters

LOCK_WAIT_SECONDS = 300
MAX_CONNECTIONS = 40
"""One process opens up to this many connections. Two fit in PostgreSQL's default of 100."""
OLDEST_SQLITE = (3, 32)
"""Earlier versions of SQLite take at most 999 parameters in a statement."""


class StorageError(RuntimeError):
    """The database cannot do its work just now. Nothing of the transaction was kept."""


class DiskFull(StorageError):
    pass


class Database:
    def __init__(self, url: str) -> None:
        self._url, self.engine = url, _engine(url)
        self.is_sqlite = self.engine.dialect.name == "sqlite"
        # SQLite's own wait polls, and so starves writers; within a process they queue here.
        self._writers: AbstractContextManager[Any] = (
            threading.Lock() if self.is_sqlite else nullcontext()
        )

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Each statement sees what is committed. Versions never change, so that is enough."""
        with _translated(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """All statements see one moment."""
        with self._transaction("BEGIN", "REPEATABLE READ") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._writers, self._transaction("BEGIN IMMEDIATE", "READ COMMITTED") as connection:
            yield connection

    @contextmanager
    def migrating(self) -> Iterator[Connection]:
        """SQLite alters a table by making it anew, which its foreign keys would forbid."""
        begin = "PRAGMA foreign_keys = OFF; BEGIN IMMEDIATE"
        try:
            with self._writers, self._transaction(begin, "READ COMMITTED") as connection:
                yield connection
        finally:
            self.engine.dispose()

    @contextmanager
    def _transaction(self, begin: str, isolation: str) -> Iterator[Connection]:
        with self.reading() as connection:
            if not self.is_sqlite:
                connection.execution_options(isolation_level=isolation)
            with connection.begin():
                for statement in begin.split(";") if self.is_sqlite else ():
                    connection.exec_driver_sql(statement)
                yield connection

    def close(self) -> None:
        self.engine.dispose()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the same database, once."""
        return _opened, (self._url,)


@cache
def _opened(url: str) -> Database:
    return Database(url)


def bump(connection: Connection, counter: str = "generation") -> int:
    """Count up. Others that do so wait until this transaction ends, so numbers commit in order."""
    raised = update(counters).where(counters.c.name == counter).values(value=counters.c.value + 1)
    connection.execute(raised)
    return count_of(connection, counter)


def select_as(kind: type, table: Table) -> Select[*tuple[Any, ...]]:
    """Selects the columns that a class's fields name, in their order."""
    return select(*(table.c[name] for name in kind.__annotations__))


def new_id(connection: Connection, statement: Insert) -> int:
    """Inserts one row. `RETURNING` would say the same, but SQLite lacks it before 3.35."""
    key: Any = connection.execute(statement).inserted_primary_key
    return int(key[0])


def count_of(connection: Connection, counter: str = "generation") -> int:
    query = select(counters.c.value).where(counters.c.name == counter)
    return int(connection.execute(query).scalar_one())


def upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _engine(text: str) -> Engine:
    try:
        url = make_url(text.replace("postgres://", "postgresql://", 1))
    except (exc.ArgumentError, ValueError):
        raise BadInput(
            "TOPHUB_DATABASE is no database URL; write sqlite:///PATH or "
            "postgresql://USER@HOST/NAME"
        ) from None
    pool = {"pool_size": 8, "max_overflow": MAX_CONNECTIONS - 8, "pool_timeout": LOCK_WAIT_SECONDS}
    if url.get_backend_name() == "postgresql":
        try:
            return create_engine(
                url.set(drivername="postgresql+psycopg"),
                isolation_level="AUTOCOMMIT",
                pool_pre_ping=True,
                connect_args={} if "connect_timeout" in url.query else {"connect_timeout": 5},
                **pool,
            )
        except ImportError:
            raise BadInput("PostgreSQL needs this package's extra `postgres`") from None
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise BadInput("TOPHUB_DATABASE must name a SQLite file or a PostgreSQL database")
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise BadInput(
            f"this Python has SQLite {sqlite3.sqlite_version}, and the server needs "
            f"{'.'.join(map(str, OLDEST_SQLITE))} or later; use a newer Python, or PostgreSQL"
        )
    Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
    engine = create_engine(url, connect_args={"timeout": LOCK_WAIT_SECONDS}, **pool)
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # We say BEGIN ourselves.
    _use_wal(connection)
    for pragma in (
        "synchronous = FULL",  # An acknowledged version survives a power cut.
        "foreign_keys = ON",
        "cache_size = -8192",
        "journal_size_limit = 67108864",
    ):
        connection.execute(f"PRAGMA {pragma}")


def _use_wal(connection: sqlite3.Connection) -> None:
    """When processes make a new database at once, SQLite refuses this without waiting."""
    for attempts_left in reversed(range(100)):
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not attempts_left:
                raise
            time.sleep(0.05)
        else:
            return


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except exc.TimeoutError as error:
        raise StorageError("all connections to the database are busy") from error
    except exc.DBAPIError as error:
        broken = isinstance(error, exc.OperationalError | exc.InterfaceError)
        if not (broken or error.connection_invalidated or type(error) is exc.DatabaseError):
            raise
        cause = str(error.orig).partition("\n")[0]
        if "disk is full" in cause or "No space left" in cause:
            raise DiskFull("the database's disk is full") from error
        raise StorageError(f"the database is not available: {cause}") from error
