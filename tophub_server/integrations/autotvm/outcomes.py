"""What each operator of a build was given, and the summary of that."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, Sequence

from tophub_server.client import TopHubError

Status = Literal["hit", "migrated", "local", "suggested", "miss"]
Fit = Literal["own", "alike", "foreign"]

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_FOREIGN = (
    "A foreign record was tuned for another kind of processor, and may be slower than none. "
    "Tune for this one, or let suggest=True replace those that it can."
)


@dataclass(frozen=True)
class Outcome:
    """One operator, under the template that TVM chose for it."""

    status: Status
    """`local` is a record of an enclosing context, and `miss` a fallback to TVM's default."""
    target: str
    workload: tuple[Any, ...]
    source: str | None
    """Where the record is stored, such as `arm_cpu@v0.06 line 1127`."""
    reasons: tuple[str, ...]
    """What was repaired, why it missed, or what to know about the hit."""
    fit: Fit | None = None
    """How a stored record suits the target. A `foreign` one may be slower than TVM's default."""

    def __str__(self) -> str:
        source = f" from {self.source}" if self.source else ""
        status = f"foreign {self.status}" if self.fit == "foreign" else self.status
        lines = [f"{status}{source}: {self.workload}", f"target: {self.target}", *self.reasons]
        return _printable("\n    ".join(lines))


class MissingSchedule(TopHubError):
    """In strict mode, an operator would fall back to TVM's default schedule."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return f"an operator has no tuned schedule, and the build is strict\n  {self.outcome}"


def summarise(outcomes: Sequence[Outcome], notes: Sequence[str]) -> str:
    """Return the counts, then each operator that has a remark, with the misses last."""
    counts = Counter(outcome.status for outcome in outcomes)
    parts = [f"{counts['hit']} hit", f"{counts['migrated']} migrated"]
    parts += [f"{counts[status]} {status}" for status in ("local", "suggested") if counts[status]]
    parts.append(f"{counts['miss']} missed")
    if foreign := sum(outcome.fit == "foreign" for outcome in outcomes):
        parts[-1] += f"; {foreign} foreign"
        notes = [*notes, _FOREIGN]
    notable = [outcome for outcome in outcomes if outcome.reasons or outcome.fit == "foreign"]
    notable.sort(key=lambda outcome: (outcome.status == "miss", outcome.status == "suggested"))
    # The count in brackets is for `tophub audit`, which so sees when a summary is cut short.
    head = f"TopHub: {', '.join(parts)} [tophub untuned={counts['suggested'] + counts['miss']}]"
    return "\n  ".join([head, *map(_printable, notes), *map(str, notable)])


def _printable(text: str) -> str:
    """Escape control characters, so that a quoted log cannot drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
