"""Export and restore. An archive is a SQLite database, so later releases migrate it like any."""

import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import IO

from tophub_server.core.errors import BadInput
from tophub_server.service.errors import Conflict
from tophub_server.store import schema, transfer
from tophub_server.store.database import Database, DiskFull, StorageError


def export(database: Database) -> IO[bytes]:
    """Copies the database into an archive, and gives it as an open file without a name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "archive")
        with closing(Database(f"sqlite:///{path}")) as archive:
            schema.upgrade(archive)
            transfer.copy(database, archive)
        return path.open("rb")


def restore(database: Database, body: Iterable[bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "archive")
        with path.open("wb") as file:
            file.writelines(body)
        with closing(Database(f"sqlite:///{path}")) as archive:
            _open(archive)
            try:
                transfer.copy(archive, database)
            except transfer.NotEmpty:
                raise Conflict(
                    "an archive is restored into an empty database alone; start a server on a "
                    "new one with --no-starter"
                ) from None


def _open(archive: Database) -> None:
    try:
        if not transfer.is_archive(archive):
            raise BadInput("this is no archive of `tophub export`, or it is damaged")
        schema.upgrade(archive)
    except DiskFull:
        raise
    except StorageError:
        raise BadInput("this is no archive of `tophub export`, or it is damaged") from None
