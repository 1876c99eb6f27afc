"""What each function of a build was given, and the summary of that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import tvm_ffi

from tophub_server.client import TopHubError
from tophub_server.client.lock_file import LockError
from tophub_server.core.targets.devices import Fit

Status = Literal["hit", "ported", "suggested", "miss"]


@dataclass(frozen=True)
class Outcome:
    """What a function that TVM asked for was given."""

    name: str
    status: Status
    source: str | None
    """Such as `llvm@v0.04 line 4`, `team@v0.02 line 7, adapted` or `rule: convolution`."""
    reasons: tuple[str, ...]
    """Why it missed, or what was passed over."""
    fit: Fit | None = None
    """How the device that a record was tuned on suits the target; None unless a record is used."""

    def __str__(self) -> str:
        head = f"{self.name}: {self.status}" + (f" from {self.source}" if self.source else "")
        return "\n  ".join([head, *self.reasons])


class MissingSchedule(TopHubError):
    """A function has no schedule in strict mode, or a pinned version does not exist."""


# An unregistered exception would come out of TVM's passes as a RuntimeError.
tvm_ffi.register_error("tophub_server.MissingSchedule", MissingSchedule)
tvm_ffi.register_error("tophub_server.LockError", LockError)


def summarise(outcomes: Sequence[Outcome], notes: Sequence[str]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    suggested = f"{counts['suggested']} suggested, " if counts["suggested"] else ""
    head = f"{counts['hit']} tuned, {counts['ported']} ported, {suggested}{counts['miss']} missed"
    if foreign := sum(outcome.fit == "foreign" for outcome in outcomes):
        head += f"; {foreign} from foreign records, which suggest=True would pass over"
    return "\n".join([head, *notes, *map(str, outcomes)])
