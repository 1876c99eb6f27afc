"""Verdicts: what running a record showed, and how it was run."""

from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["correct", "wrong_result", "illegal", "crashed", "timeout", "unsupported"]
Evidence = Literal["device", "host", "emulated", "simulated", "compiled", "static"]
Engine = Literal["current", "legacy"]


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

    def __post_init__(self) -> None:
        if self.verdict == "correct" and self.evidence in ("compiled", "static", None):
            raise ValueError("a record that did not run cannot be called correct")

    def to_json(self) -> dict[str, Any]:
        return {
            "line": self.line,
            "verdict": self.verdict,
            "evidence": self.evidence,
            "reason": self.reason,
            "metrics": self.metrics,
            "engine": self.engine,
            "tvm_version": self.tvm_version,
            "device": self.device,
        }
