import threading

from tests.support.servers import wait_until
from tophub_server.dashboard.documents.derived import Derived
from tophub_server.service.caching import MemoryCache
from tophub_server.service.processes import SHORT_READ_RECORDS

LARGE = SHORT_READ_RECORDS + 1


def test_a_large_value_is_made_once_however_often_it_is_asked_for():
    derived, release, calls = Derived(MemoryCache(10)), threading.Event(), []

    def make():
        calls.append(release.wait())
        return "made"

    assert [derived.get("key", LARGE, make) for _ in range(3)] == [None] * 3
    release.set()
    assert wait_until(lambda: derived.get("key", LARGE, make), "the value") == "made"
    assert len(calls) == 1


def test_a_failure_is_logged_and_holds_up_no_other_value(caplog):
    derived = Derived(MemoryCache(10))
    derived.get("broken", LARGE, lambda: 1 / 0)
    assert wait_until(lambda: derived.get("sound", LARGE, lambda: "made"), "the value") == "made"
    assert "ZeroDivisionError" in caplog.text
