import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tophub_server.service.caching import MemoryCache


def test_a_missing_value_is_made_once_and_by_another_if_its_maker_fails():
    cache, makers, asked = MemoryCache(10), [], threading.Barrier(6)

    def make():
        makers.append(threading.get_ident())
        time.sleep(0.05)
        if len(makers) == 1:
            raise OSError
        return "made"

    def ask():
        asked.wait()
        return cache.obtain("key", make)

    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(ask) for _ in range(6)]
    assert [each.result() for each in answers if not each.exception()] == ["made"] * 5
    assert len(makers) == 2


def test_the_least_recently_used_values_give_way_by_their_weight():
    cache = MemoryCache(10, len)
    for word in ("four", "five"):
        cache.put(word, word)
    cache.get("four")
    cache.put("six", "six")
    assert list(map(cache.get, ("four", "five", "six"))) == ["four", None, "six"]


def test_a_value_that_outweighs_the_cache_is_kept_alone():
    cache = MemoryCache(10, len)
    cache.put("small", "x")
    cache.obtain("large", lambda: "x" * 99)
    assert (cache.get("small"), cache.get("large")) == (None, "x" * 99)
