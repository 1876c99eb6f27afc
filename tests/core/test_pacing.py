import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tophub_server.core import pacing
from tophub_server.core.pacing import AT_ONCE, Errand, Interrupted, checkpoint, paced, running_as
from tophub_server.service.caching import Cache


def most_at_once(make_errand):
    running, seen = set(), []

    def work(name):
        with running_as(make_errand()):
            for _ in range(5):
                checkpoint()
                running.add(name)
                time.sleep(0.003)
                seen.append((name, len(running)))
                running.remove(name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    return max(count for _, count in seen)


def test_errands_run_one_at_a_time(monkeypatch):
    monkeypatch.setattr(pacing, "LONGEST_TURN_SECONDS", 60)
    assert most_at_once(Errand) == 1
    assert most_at_once(lambda: None) > 1


def test_an_errand_that_is_stuck_does_not_stop_the_next():
    stuck, following = Errand(), Errand()
    stuck.checkpoint()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(following.checkpoint).exception(60) is None
    following.pause()


def test_work_stops_soon_after_nobody_wants_it():
    errand, done = Errand(), []
    with pytest.raises(Interrupted), running_as(errand):
        for number in paced(range(10_000)):
            done.append(number)
            errand.is_wanted = number < 100
    assert 100 < len(done) < 200


def test_a_missing_value_is_made_once_and_by_another_if_its_maker_gives_up():
    cache, makers, asked = Cache(10), [], threading.Barrier(6)

    def make():
        makers.append(threading.get_ident())
        time.sleep(0.05)
        if len(makers) == 1:
            raise Interrupted
        return "made"

    def ask():
        asked.wait()
        return cache.obtain("key", make)

    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(ask) for _ in range(6)]
    assert [each.result() for each in answers if not each.exception()] == ["made"] * 5
    assert len(makers) == 2


def test_work_that_may_not_wait_gets_only_what_is_at_hand():
    cache = Cache(10)
    cache.put("held", 1)
    with running_as(AT_ONCE):
        assert cache.obtain("held", int) == 1
        with pytest.raises(Interrupted):
            cache.obtain("absent", int)
