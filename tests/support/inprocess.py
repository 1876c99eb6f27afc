"""The application inside the test's own process: the same code, without a second to start it."""

import tempfile
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from fastapi.testclient import TestClient

from tests.support.servers import ADMIN_TOKEN, Calls
from tophub_server.api.app import create_app
from tophub_server.service.settings import Settings
from tophub_server.store import schema
from tophub_server.store.database import Database


class Api(Calls):
    def __init__(self, http):
        self.http = http
        self.service = http.app.state.context.service


@cache
def _migrated():
    """An empty SQLite database of today's schema. The migrations take most of a start."""
    with tempfile.TemporaryDirectory() as folder:
        with closing(Database(f"sqlite:///{folder}/empty.db")) as database:
            schema.upgrade(database)
        return Path(folder, "empty.db").read_bytes()


@contextmanager
def serving(database, **settings):
    file = Path(database.removeprefix("sqlite:///"))
    if database.startswith("sqlite:///") and not file.exists():
        file.write_bytes(_migrated())
    settings = {"starter": False, "admin_token": ADMIN_TOKEN, **settings}
    app = create_app(Settings(database=database, **settings))
    with TestClient(app, headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}) as http:
        yield Api(http)
