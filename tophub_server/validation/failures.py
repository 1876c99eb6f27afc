"""The ways in which a check ends without an output to compare. Each becomes a verdict."""

from __future__ import annotations

from typing import Any

from tophub_server.execution.protocol import Refusal


class RecordFailed(Refusal):
    """The record cannot be built or run. A parent gets it as a `Refusal` with the same fields."""

    def __init__(self, verdict: str, evidence: str | None, reason: str, **metrics: Any) -> None:
        super().__init__(reason, verdict=verdict, evidence=evidence, metrics=metrics)


class Unsupported(Refusal):
    """Something that we, this TVM or this machine lack, which says nothing about the record."""
