"""What a tuning child serves: the calls that reach a tuner, and the race that times builds."""

from __future__ import annotations

import importlib
import itertools
import json
import statistics
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Sequence

from tophub_server.execution.protocol import Refusal, running
from tophub_server.execution.timing import Timer, by_turns
from tophub_server.tuning.child.tuner import Costs, Tuner

_MOST_ROUNDS = 15
_LEAST_ROUNDS = 2
_GLANCE_ROUNDS = 4
_OUTCLASSED = 1.5
_LONGEST_RACE_SECONDS = 10.0


class TunerCalls:
    """The calls of a tuning child. A `kernel` is JSON text, which keys its tuner and builds."""

    def __init__(self, tuner: str) -> None:
        """`tuner` names a subclass of `Tuner`, as `module:Class`."""
        module, _, name = tuner.partition(":")
        try:
            self._class = getattr(importlib.import_module(module), name)
        except ImportError as error:
            raise Refusal(f"it lacks the TVM that this engine needs: {error}") from None
        kept = lru_cache(maxsize=128)
        self._tuner: Callable[[str], Tuner] = kept(lambda kernel: self._class(json.loads(kernel)))
        self._built = kept(lambda kernel, config: self._tuner(kernel).build(config))

    def describe(self, kind: str, rpc: Any, own_triple: str | None) -> Any:
        return self._class.describe(kind, rpc, own_triple)

    def open(self, kernel: str) -> None:
        self._tuner(kernel)

    def starts(self, kernel: str, incumbent: Any) -> list[str]:
        return self._tuner(kernel).starts(incumbent)

    def propose(self, kernel: str, costs: Costs, hints: Sequence[str], count: int) -> list[str]:
        return self._tuner(kernel).propose(costs, hints, count)

    def build(self, kernel: str, configs: Sequence[str]) -> None:
        for config in configs:
            self._built(kernel, config)

    def race(self, kernel: str, configs: Sequence[str], is_final: bool) -> list[list[float]]:
        builds = [self._built(kernel, config) for config in configs]
        with running("device"):
            return race(self._tuner(kernel).timers(builds), is_final)

    def log(self, kernel: str, config: str, seconds: float) -> str:
        return self._tuner(kernel).log(config, seconds)


def race(timers: Sequence[Timer], is_final: bool) -> list[list[float]]:
    """The times of each round, for a challenger and perhaps the kernel that it must beat.

    It ends early if one is outclassed, or, in all but a final, if the challenger is behind.
    """
    rounds: list[list[float]] = []
    started = time.monotonic()
    for times in itertools.islice(by_turns(timers), _MOST_ROUNDS):
        rounds.append(times)
        ratios = [each[0] / each[-1] for each in rounds]
        is_behind = len(rounds) >= _GLANCE_ROUNDS and statistics.median(ratios) >= 1
        if len(rounds) >= _LEAST_ROUNDS and (
            min(ratios) > _OUTCLASSED
            or max(ratios) < 1 / _OUTCLASSED**2
            or (is_behind and not is_final)
            or time.monotonic() - started > _LONGEST_RACE_SECONDS
        ):
            break
    return [list(times) for times in zip(*rounds)]
