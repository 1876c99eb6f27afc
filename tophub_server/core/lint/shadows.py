"""Which records never win a lookup."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter

from tophub_server.core.findings import Finding


@dataclass(slots=True, eq=False)
class TargetTrials:
    """The trials of one key on one target."""

    tables: tuple[str, ...]
    """TVM's lookup tables in which these trials compete."""
    best: tuple[float, int]
    """The cost and line of the best trial. Of equal costs, TVM keeps the first."""
    losers: list[int]

    def enter(self, cost: float, line: int) -> None:
        if cost < self.best[0]:
            self.losers.append(self.best[1])
            self.best = (cost, line)
        else:
            self.losers.append(line)


def shadowed(rivals: Collection[TargetTrials]) -> list[Finding]:
    """Reports the records that never win, given the trials of one key on each target."""
    if len(rivals) == 1 and not next(iter(rivals)).losers:
        return []
    winners: dict[str, TargetTrials] = {}
    for trials in sorted(rivals, key=attrgetter("best"), reverse=True):
        winners.update(dict.fromkeys(trials.tables, trials))
    winning = set(winners.values())
    findings = []
    for trials in rivals:
        winner = trials if trials in winning else winners[trials.tables[0]]
        lines = trials.losers if winner is trials else [*trials.losers, trials.best[1]]
        if lines:
            message = f"line {winner.best[1]} always wins over it; an upload keeps only the best"
            findings += [Finding("shadowed", "info", message, line) for line in lines]
    return findings
