import itertools
from types import SimpleNamespace

import pytest

from tophub_server.execution import timing


def test_a_round_is_the_fastest_warm_run_without_what_comes_before_it():
    clock, durations = SimpleNamespace(now=0.0), iter([1e-6, 9e-4, 5e-4, 7e-4, 3.0])

    def spend(seconds):
        clock.now += seconds

    timer = timing.timer(lambda: spend(next(durations)), lambda: spend(1), lambda: clock.now)
    assert [timer(), timer()] == pytest.approx([5e-4, 3.0])


def test_timers_take_turns_at_going_first():
    ticks = itertools.count()
    rounds = timing.by_turns([ticks.__next__, ticks.__next__])
    assert list(itertools.islice(rounds, 3)) == [[0, 1], [3, 2], [4, 5]]


def test_rounds_keep_to_their_least_and_most():
    assert timing.rounds(lambda: 1.0, seconds=0, least=3) == [1.0] * 3
    assert timing.rounds(lambda: 1.0, seconds=1000, most=5) == [1.0] * 5


def test_any_callable_is_timed_after_a_warm_up():
    calls = []
    assert timing.median_seconds(lambda: calls.append(None), seconds=0) > 0
    assert len(calls) >= 4
