"""The ways in which a check ends without an output to compare. Each becomes a verdict."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tophub_server.execution.protocol import Refusal

if TYPE_CHECKING:
    from tophub_server.core.verdicts import FaultCode, LackCode


class RecordFailed(Refusal):
    """The record cannot be built or run. A parent gets it as a `Refusal` with the same fields."""

    def __init__(self, code: FaultCode, evidence: str | None, reason: str, **fields: Any) -> None:
        """`fields` may hold `metrics`, as those of `Verdict.of` may."""
        super().__init__(reason, code, evidence=evidence, **fields)


class Unsupported(Refusal):
    """Something that we, this TVM or this machine lack, which says nothing about the record."""

    def __init__(self, code: LackCode, reason: str, **fields: Any) -> None:
        super().__init__(reason, code, **fields)
