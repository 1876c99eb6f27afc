"""The ways in which a request ends without an output."""

from __future__ import annotations

from typing import Any


class Failure(Exception):
    """Holds the fields of a verdict."""

    def __init__(self, verdict: str, evidence: str | None, reason: str) -> None:
        super().__init__(reason)
        self.verdict, self.evidence = verdict, evidence
        self.metrics: dict[str, Any] = {}

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "evidence": self.evidence,
            "reason": str(self),
            "metrics": self.metrics,
        }


class Lack(Failure):
    """Something that this TVM or this machine lacks, which says nothing about the record."""

    def __init__(self, reason: str) -> None:
        super().__init__("unsupported", None, reason)
