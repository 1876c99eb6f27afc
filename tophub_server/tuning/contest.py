"""The tuning of one kernel: its trials, its leader, and the final against the incumbent."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from tophub_server.core.registry import BUILTIN
from tophub_server.core.tuned import Tuned
from tophub_server.formats import log
from tophub_server.tuning.ledger import Ledger
from tophub_server.tuning.places import Place
from tophub_server.tuning.values import Incumbent, Kernel
from tophub_server.tuning.workshop import Failed, Workshop
from tophub_server.validation.runner import Runner

LEAST_GAIN = 0.02
SHARE_OF_ROUNDS = 0.8
"""The share of rounds that a winner takes. Of two equals, one takes 12 of 15 in 2% of finals."""
REPRODUCED = 1.25
"""A stored cost stands if it is within this factor of today's."""

_RETIMED = 2
"""How many of the fastest earlier trials are timed again. A stored cost is only a hint."""
_SUSPICIOUS = 1.5
"""A candidate this much faster than the leader is validated before the search follows it."""
_FINALS = 8
_FRESH_TRIALS = 5
_TRIALS_TO_FIND_ONE = 32
"""A kernel for which no schedule runs yet comes first, for this long."""


def wins(challenger: Sequence[float], incumbent: Sequence[float]) -> bool:
    """Whether the times of the same rounds differ by more than their noise."""
    ratios = [ours / theirs for ours, theirs in zip(challenger, incumbent, strict=True)]
    is_steady = sum(ratio < 1 for ratio in ratios) >= SHARE_OF_ROUNDS * len(ratios)
    return is_steady and statistics.median(ratios) < 1 - LEAST_GAIN


@dataclass(frozen=True, slots=True)
class Tools:
    workshop: Workshop
    validator: Runner
    ledger: Ledger


class Contest:
    def __init__(self, kernel: Kernel, place: Place, tools: Tools) -> None:
        self.kernel, self._place, self._tools = kernel, place, tools
        self._spec = json.dumps(asdict(kernel) | asdict(place))
        self.trials = 0
        self.is_exhausted = False
        self._earlier_trials = 0
        self._costs: dict[str, float | None] = {}
        """A config's cost is the leader's times the ratio between them, so that drift cancels."""
        self._timed: set[str] = set()
        """The configs that have run in this run, and are not known to be wrong."""
        self._right: set[str] = set()
        self._incumbent = ""
        self._stored_cost: float | None = None
        self._last_error = self._incumbent_error = ""
        self._trials_without_gain = 0.0

    @property
    def leader(self) -> str | None:
        return min(self._timed, key=lambda config: self._costs[config] or 0, default=None)

    @property
    def cost(self) -> float:
        """The leader's seconds for one call."""
        return self._costs[self.leader] or 0 if self.leader else 0

    @property
    def seconds(self) -> tuple[float, float]:
        """The time of all its calls, with the incumbent and with the leader."""
        before = self._costs.get(self._incumbent) or self.cost
        return before * self.kernel.calls, self.cost * self.kernel.calls

    @property
    def priority(self) -> float:
        """What one more trial may gain: a share of its time, which falls as trials find nothing."""
        if self.leader is None:
            return math.inf if self.trials < _TRIALS_TO_FIND_ONE else 0
        return self.seconds[1] / (_FRESH_TRIALS + self._trials_without_gain) ** 2

    def open(self) -> None:
        """Load the kernel in a child, which fails if it cannot be tuned at all."""
        self._tools.workshop.ask("open", kernel=self._spec)

    def start(self, incumbent: Incumbent) -> None:
        """Time the incumbent, the tuner's guesses and the best of earlier runs."""
        starts = self._tools.workshop.ask("starts", kernel=self._spec, incumbent=incumbent.schedule)
        self._incumbent, self._stored_cost = starts[0], incumbent.cost
        self._costs = self._tools.ledger.earlier(self.kernel)
        self._earlier_trials = len(self._costs)
        self._trials_without_gain = len(self._costs) / 2
        fastest = sorted((cost, config) for config, cost in self._costs.items() if cost)
        for config in dict.fromkeys(starts):
            self._try([config])
        sound = 0
        for _, config in fastest[:_FINALS]:
            if config not in starts and sound < _RETIMED:
                self._try([config])
            sound += config in self._timed

    def search(self, hints: Sequence[str]) -> None:
        """Try one candidate in each child."""
        before, workshop = self.seconds[1], self._tools.workshop
        request = {"costs": self._costs, "hints": hints, "count": workshop.jobs}
        try:
            candidates = workshop.ask("propose", kernel=self._spec, **request)
        except Failed as failure:
            candidates, self._last_error = [], str(failure)
        self.is_exhausted = not candidates
        self._try(candidates)
        self._trials_without_gain += len(candidates)
        if self.seconds[1] < before * (1 - LEAST_GAIN):
            self._trials_without_gain /= 2

    def check(self) -> None:
        """Validate the leader ahead of its final."""
        if self.leader:
            self._is_right(self.leader)

    def finish(self) -> tuple[Tuned, bytes]:
        """The result, and a log of the record that is to be published, if any."""
        for _ in range(_FINALS):
            if (leader := self.leader) and (decided := self._final(leader)):
                return decided
        if self._incumbent in self._timed and (decided := self._final(self._incumbent)):
            return decided
        return self.failure(f"no schedule ran and was shown to be right: {self._last_error}"), b""

    def failure(self, reason: str) -> Tuned:
        kernel, earlier = self.kernel, self._earlier_trials
        return Tuned(
            kernel.name, self.trials, None, None, False, False, kernel.calls, earlier, reason
        )

    def _try(self, candidates: Sequence[str]) -> None:
        candidates = [config for config in candidates if not self._meets_a_known_fault(config)]
        leader = self.leader
        races = [[config, leader] if leader else [config] for config in candidates]
        outcomes = self._tools.workshop.race(self._spec, races)
        bar = self._costs[leader] if leader else None
        for config, times in zip(candidates, outcomes, strict=True):
            is_new = config not in self._costs
            self.trials += is_new
            if isinstance(times, Failed):
                self._fail(config, str(times))
                continue
            cost = statistics.median(times[0])
            ratio = statistics.median(a / b for a, b in zip(times[0], times[-1], strict=True))
            self._costs[config] = bar * ratio if bar else cost
            self._timed.add(config)
            is_doubted = ratio * _SUSPICIOUS < 1 and not self._is_right(config)
            if is_new and not is_doubted:
                self._tools.ledger.add(self.kernel, config, cost, None)

    def _meets_a_known_fault(self, config: str) -> bool:
        """TVM's template may get such a config right by luck, so it is not even tried."""
        template = BUILTIN.template(self.kernel.workload[0])
        if not (template and template.faults):
            return False
        for record in log.read([self._log(config, 1.0)]).records:
            if fault := BUILTIN.template_fault(BUILTIN.signature(record.key), record.config):
                self.trials += config not in self._costs
                self._fail(config, fault.message)
                return True
        return False

    def _final(self, leader: str) -> tuple[Tuned, bytes] | None:
        """A race on fresh timings, since the leader owes its place partly to luck."""
        has_incumbent = self._incumbent in self._timed
        entrants = list(dict.fromkeys([leader, *[self._incumbent] * has_incumbent]))
        (times,) = self._tools.workshop.race(self._spec, [entrants], is_final=True)
        if isinstance(times, Failed):
            self._fail(leader, str(times))
            return None
        kept = not has_incumbent or wins(times[0], times[-1])
        winner = leader if kept else self._incumbent
        if not self._is_right(winner):
            return None
        before = statistics.median(times[-1]) if has_incumbent else None
        after, stored_cost = statistics.median(times[0 if kept else -1]), self._stored_cost
        stands = bool(stored_cost and 1 / REPRODUCED <= after / stored_cost <= REPRODUCED)
        note = "" if has_incumbent else f"the incumbent failed: {self._incumbent_error}"
        if stored_cost is not None and not (kept or stands):
            note = f"its stored cost of {stored_cost:.3g} s could not be reproduced"
        stored = kept or not stands
        result = replace(
            self.failure(note), before_s=before, after_s=after, kept=kept, stored=stored
        )
        return result, self._log(winner, after) if stored else b""

    def _is_right(self, config: str) -> bool:
        """Validates the very record that would be published."""
        if config not in self._right:
            try:
                written = log.read([self._log(config, self._costs[config] or 1.0)])
                if written.findings:
                    raise Failed(f"its record cannot be read: {written.findings[0].message}")
                (verdict,) = self._tools.validator.validate(written.records, written.modules)
                if verdict.verdict != "correct":
                    raise Failed(f"{verdict.verdict}: {verdict.reason}")
            except Failed as failure:
                self._fail(config, str(failure))
                return False
            self._right.add(config)
        return True

    def _log(self, config: str, seconds: float) -> bytes:
        text = self._tools.workshop.ask("log", kernel=self._spec, config=config, seconds=seconds)
        return str(text).encode()

    def _fail(self, config: str, error: str) -> None:
        self._costs[config], self._last_error = None, error
        self._timed.discard(config)
        self._tools.ledger.add(self.kernel, config, None, error)
        if config == self._incumbent:
            self._incumbent_error = error
        self._tools.workshop.require_device(self._place.kind, self._place.rpc)
