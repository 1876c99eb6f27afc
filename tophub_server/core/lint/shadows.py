"""Which records never win a lookup."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter

from tophub_server.core.findings import Finding


@dataclass(slots=True, eq=False)
class Contest:
    """The trials of one key on one target."""

    tables: tuple[str, ...]
    """The tables of TVM's that these trials compete in."""
    best: tuple[float, int]
    """Cost and line: of equal costs, TVM keeps the first."""
    losers: list[int]

    def enter(self, cost: float, line: int) -> None:
        if cost < self.best[0]:
            self.losers.append(self.best[1])
            self.best = (cost, line)
        else:
            self.losers.append(line)


def shadowed(rivals: Collection[Contest]) -> list[Finding]:
    """The records that never win, among the contests of one key."""
    if len(rivals) == 1 and not next(iter(rivals)).losers:
        return []
    winners: dict[str, Contest] = {}
    for contest in sorted(rivals, key=attrgetter("best"), reverse=True):
        winners.update(dict.fromkeys(contest.tables, contest))
    winning = set(winners.values())
    findings = []
    for contest in rivals:
        winner = contest if contest in winning else winners[contest.tables[0]]
        lines = contest.losers if winner is contest else [*contest.losers, contest.best[1]]
        if lines:
            message = f"line {winner.best[1]} always wins over it; an upload keeps only the best"
            findings += [Finding("shadowed", "info", message, line) for line in lines]
    return findings
