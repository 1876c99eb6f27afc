"""What the stored verdicts of a record add up to: who outranks whom, and who may refute."""

from collections.abc import Sequence

from tophub_server.core.records import Record
from tophub_server.core.verdicts import Verdict

FAULTS = ("wrong_result", "illegal", "crashed")
_STRENGTH = {"device": 5, "simulated": 4, "host": 3, "emulated": 3, "compiled": 2, "static": 1}


def ruling(verdicts: Sequence[Verdict]) -> Verdict | None:
    """Of verdicts listed oldest first: `legacy` outranks, then stronger evidence, then the newer.

    One that shows nothing about the record (a time limit, a lack of ours) outranks no other.
    """
    return max(reversed(verdicts), key=_rank, default=None)


def refutes(verdict: Verdict, record: Record) -> bool:
    """On CPU and CUDA, `current` runs our rendering of a template, so its faults only warn."""
    authoritative = (
        verdict.engine == "legacy"
        or record.format == "meta_schedule"
        or record.template.endswith(".vta")
    )
    return authoritative and verdict.verdict in FAULTS and verdict.evidence is not None


def limited_to_its_device(verdict: Verdict) -> bool:
    """Whether the fault is a launch past one device's limits, which says nothing of others."""
    return bool(verdict.metrics.get("device_limit"))


def _rank(verdict: Verdict) -> tuple[bool, bool, int]:
    telling = verdict.evidence is not None and verdict.verdict in ("correct", *FAULTS)
    return telling, verdict.engine == "legacy", _STRENGTH.get(verdict.evidence or "", 0)
