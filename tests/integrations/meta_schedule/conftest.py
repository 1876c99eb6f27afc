import uuid

import pytest

from tests.support.layers import function_of
from tests.support.meta_schedule import FUSED, LAYER
from tests.support.tuning import CPU, draw
from tophub_server.client import Client
from tophub_server.integrations.meta_schedule import Database


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch, records_win):
    monkeypatch.setenv("TOPHUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOPHUB_SPOOL", str(tmp_path / "spool"))


@pytest.fixture
def package():
    return f"ms-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def connect(server, package):
    def connect(**options):
        return Database(package, client=Client(server.url, server.token), **options)

    return connect


@pytest.fixture(scope="module")
def module():
    return function_of(LAYER, FUSED)


@pytest.fixture(scope="module")
def schedules(module):
    return draw(module, CPU, 3)
