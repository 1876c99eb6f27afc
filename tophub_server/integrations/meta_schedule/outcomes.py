"""What each function of a build was given, and the summary of that."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import tvm_ffi

from tophub_server.client.lock_file import LockError
from tophub_server.compiler.plan import Choice, Plan, Status
from tophub_server.core.build_tags import tag
from tophub_server.core.targets.devices import Fit
from tophub_server.sources.lookups import MissingSchedule

logger = logging.getLogger("tophub_server.meta_schedule")

# An unregistered exception would come out of TVM's passes as a RuntimeError.
tvm_ffi.register_error("tophub_server.MissingSchedule", MissingSchedule)
tvm_ffi.register_error("tophub_server.LockError", LockError)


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
    codes: tuple[str, ...] = ()
    """The code of each reason."""

    @classmethod
    def of(cls, choice: Choice) -> "Outcome":
        offer, reasons = choice.offer, choice.reasons
        messages, codes = tuple(r.message for r in reasons), tuple(r.code for r in reasons)
        return cls(choice.kernel.name, offer.status, offer.source, messages, offer.fit, codes)

    def __str__(self) -> str:
        head = f"{self.name}: {self.status}" + (f" from {self.source}" if self.source else "")
        return "\n  ".join([head, *self.reasons])


def log(plan: Plan) -> None:
    for choice in plan:
        outcome = Outcome.of(choice)
        is_degraded = outcome.status == "miss" or outcome.fit == "foreign" or choice.warnings
        coded = tag([(outcome.name, outcome.status)])
        logger.log(logging.WARNING if is_degraded else logging.INFO, "%s\n  %s", outcome, coded)


def summarise(outcomes: Sequence[Outcome], notes: Sequence[str]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    suggested = f"{counts['suggested']} suggested, " if counts["suggested"] else ""
    tuned = f"{counts['hit']} tuned" + f", {counts['migrated']} migrated" * bool(counts["migrated"])
    head = f"{tuned}, {counts['ported']} ported, {suggested}{counts['miss']} missed"
    if foreign := sum(outcome.fit == "foreign" for outcome in outcomes):
        head += f"; {foreign} from foreign records, which suggest=True would pass over"
    coded = tag((outcome.name, outcome.status) for outcome in outcomes)
    return "\n".join([head, *notes, *map(str, outcomes), coded])
