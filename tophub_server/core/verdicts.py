"""Verdicts: what running a record showed, and how it was run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

Outcome = Literal["correct", "wrong_result", "illegal", "crashed", "timeout", "unsupported"]
Evidence = Literal["device", "host", "emulated", "simulated", "compiled", "static"]
Engine = Literal["current", "legacy"]

_Wrong = Literal["outputs_differ", "stray_write", "undefined_behaviour"]
_Illegal = Literal[
    "invalid_operator",
    "unusable_config",
    "out_of_bounds",
    "device_limit",
    "forbidden_instruction",
    "hash_mismatch",
    "replay_failed",
    "build_failed",
    "hardware_rule",
    "simulator_trap",
]
_Crashed = Literal["run_failed", "process_ended", "memory_limit", "worker_lost"]
FaultCode = _Wrong | _Illegal | _Crashed
LackCode = Literal[
    "unreadable_record",
    "no_template",
    "no_reference",
    "known_fault",
    "too_large",
    "not_emulated",
    "inconclusive",
    "other_release",
    "cannot_build",
    "not_installed",
    "not_enabled",
    "no_device",
    "unreachable",
    "out_of_memory",
    "engine_failed",
]
Code = Literal["outputs_equal", "time_limit"] | FaultCode | LackCode
"""The cause of a verdict, for programs to read. Each code belongs to one outcome."""
OUTCOMES: dict[str, Outcome] = {
    "outputs_equal": "correct",
    "time_limit": "timeout",
    **dict.fromkeys(get_args(_Wrong), "wrong_result"),
    **dict.fromkeys(get_args(_Illegal), "illegal"),
    **dict.fromkeys(get_args(_Crashed), "crashed"),
    **dict.fromkeys(get_args(LackCode), "unsupported"),
}
UNSTATED = "unstated"
"""The code of a verdict that a release without codes made, and whose cause is not known."""
RETRACTED = "retracted"
"""The code that a migration gives to a fault whose rule has proved wrong. It does not count."""

FAULTS = ("wrong_result", "illegal", "crashed")
_STRENGTH = {"device": 5, "simulated": 4, "host": 3, "emulated": 3, "compiled": 2, "static": 1}
_NOISE = 1.1

RULES_VERSION = 2
"""A fault carries it in its metrics, so that a migration can find those of a wrong rule."""


@dataclass(frozen=True, slots=True)
class Verdict:
    verdict: Outcome
    evidence: Evidence | None
    reason: str
    metrics: dict[str, Any] = field(default_factory=dict)
    line: int = 0
    engine: Engine = "current"
    tvm_version: str | None = None
    device: str | None = None
    """What it ran on: a processor, a GPU or a VTA configuration."""
    code: str = UNSTATED
    fields: dict[str, Any] = field(default_factory=dict)
    """The facts that the reason names, for programs to read."""

    @classmethod
    def of(
        cls,
        code: Code,
        evidence: Evidence | None,
        reason: str,
        metrics: dict[str, Any] | None = None,
        **fields: Any,
    ) -> "Verdict":
        return cls(OUTCOMES[code], evidence, reason, metrics or {}, code=code, fields=fields)

    def __post_init__(self) -> None:
        if self.verdict == "correct" and self.evidence in ("compiled", "static", None):
            raise ValueError("a record that did not run cannot be called correct")

    def to_json(self) -> dict[str, Any]:
        return {
            "line": self.line,
            "verdict": self.verdict,
            "evidence": self.evidence,
            "code": self.code,
            "fields": self.fields,
            "reason": self.reason,
            "metrics": self.metrics,
            "engine": self.engine,
            "tvm_version": self.tvm_version,
            "device": self.device,
        }


class Judged(NamedTuple):
    """A stored verdict, with the template of the schedule that it is about."""

    verdict: Verdict
    template: str
    scope: Sequence[str] | None = None
    """Patterns of the packages and drafts in which it may withdraw records; `None` for all."""


def ruling(verdicts: Sequence[Verdict]) -> Verdict | None:
    """The verdict that counts, of those listed oldest first.

    `legacy` outranks, then stronger evidence, then the newer.

    One that shows nothing about the record (a time limit, a lack of ours) outranks no other.
    One that was reached by a rule now known to be wrong does not count.
    """
    standing = [verdict for verdict in verdicts if verdict.code != RETRACTED]
    return max(reversed(standing), key=_rank, default=None)


def slower_than_default(verdict: Verdict) -> str | None:
    """A clause, if on its own device a record lost to TVM's default config by more than noise."""
    tuned, default = verdict.metrics.get("time_s"), verdict.metrics.get("default_time_s")
    if verdict.evidence == "device" and tuned and default and tuned > default * _NOISE:
        return f"it took {tuned:.3g} s, and TVM's default config {default:.3g} s"
    return None


def _rank(verdict: Verdict) -> tuple[bool, bool, int]:
    telling = verdict.evidence is not None and verdict.verdict in ("correct", *FAULTS)
    return telling, verdict.engine == "legacy", _STRENGTH.get(verdict.evidence or "", 0)
