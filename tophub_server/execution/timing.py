"""The one timer: it times any callable, from a kernel to a whole model, in short rounds."""

from __future__ import annotations

import itertools
import statistics
import time
from typing import Callable, Iterator, Sequence

Timer = Callable[[], float]
"""Runs something for one round, and gives the seconds of one run."""

ROUND_SECONDS = 0.002
LEAST_SECONDS = 1e-9
"""No time is less, so that one can always be divided by another."""
_MOST_RUNS_IN_A_ROUND = 20


def once(run: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """The seconds of one call, which must not return before its device has finished."""
    start = clock()
    run()
    return max(clock() - start, LEAST_SECONDS)


def timer(
    run: Callable[[], object],
    before: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> Timer:
    """Warm `run` up, and give a timer whose round is the fastest of a moment's calls.

    `before` is called ahead of each, and is not timed.
    """
    run()

    def fastest() -> float:
        times: list[float] = []
        while sum(times) < ROUND_SECONDS and len(times) < _MOST_RUNS_IN_A_ROUND:
            before()
            times.append(once(run, clock))
        return min(times)

    return fastest


def by_turns(timers: Sequence[Timer]) -> Iterator[list[float]]:
    """Endless rounds of all timers, so that whatever else the machine does slows them alike."""
    places = range(len(timers))
    for order in itertools.cycle((places, places[::-1])):
        times = {at: timers[at]() for at in order}
        yield [times[at] for at in places]


def rounds(timer: Timer, seconds: float, least: int = 1, most: int = 10_000) -> list[float]:
    """The times of as many rounds as fit into `seconds`, within `least` and `most`."""
    times: list[float] = []
    deadline = time.monotonic() + seconds
    while len(times) < least or (len(times) < most and time.monotonic() < deadline):
        times.append(timer())
    return times


def median_seconds(run: Callable[[], object], seconds: float = 1.0) -> float:
    """The usual time of one call: the median of at least three rounds, over about `seconds`."""
    return statistics.median(rounds(timer(run), seconds, least=3))
