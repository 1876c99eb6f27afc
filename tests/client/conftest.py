import pytest

from tests.support.client_logs import new_package, trial
from tests.support.faulty import proxy as proxy
from tophub_server.client import transport


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_PAUSE", 0.001)


@pytest.fixture
def package(server):
    """It holds the sizes 1, 2 and 3."""
    name = new_package()
    server.upload(name, trial(1) + trial(2) + trial(3)).raise_for_status()
    return name
