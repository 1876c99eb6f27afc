"""Which records never win a lookup."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from tophub_server.core.findings import Finding
from tophub_server.core.records import Record
from tophub_server.core.targets import UNKNOWN_MODEL, parse_target


@dataclass(slots=True)
class Contest:
    """The trials of one key on one target."""

    key: Hashable
    tables: tuple[Hashable, ...]
    """The tables of TVM's that these trials compete in."""
    best: tuple[float, int] | None = None
    """Cost and line: of equal costs, TVM keeps the first."""
    losers: list[int] = field(default_factory=list)

    def enter(self, cost: float, line: int) -> None:
        if self.best is None:
            self.best = (cost, line)
        elif cost < self.best[0]:
            self.losers.append(self.best[1])
            self.best = (cost, line)
        else:
            self.losers.append(line)


def tables_of(record: Record) -> tuple[Hashable, ...]:
    if record.format == "meta_schedule":
        # Its query ignores the target.
        return (None,)
    target = parse_target(record.target)
    by_model = () if target.model == UNKNOWN_MODEL else (("model", target.model),)
    return (*by_model, *target.keys) or (target.identity,)


def shadowed(contests: Iterable[Contest]) -> Iterator[Finding]:
    entered = [(contest, contest.best) for contest in contests if contest.best is not None]
    winners: dict[Hashable, tuple[float, int]] = {}
    for contest, best in entered:
        for table in contest.tables:
            slot = (table, contest.key)
            if best < winners.setdefault(slot, best):
                winners[slot] = best
    for contest, best in entered:
        rivals = [winners[table, contest.key] for table in contest.tables]
        lines = contest.losers if best in rivals else [*contest.losers, best[1]]
        if lines:
            winner = best if best in rivals else rivals[0]
            message = f"line {winner[1]} always wins over it; an upload keeps only the best"
            yield from (Finding("shadowed", "info", message, line) for line in lines)
