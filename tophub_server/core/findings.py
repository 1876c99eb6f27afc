"""Findings: what a lookup, lint or publish has to say, in a form that scripts can act on."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

import msgspec

from tophub_server.core.values import value_class

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""The severities, the gravest first."""


@value_class
class FieldDifference:
    """One named field on which two workloads differ. `None` stands for an absent field."""

    name: str
    stored: Any
    asked: Any

    def __str__(self) -> str:
        return f"{self.name}: {show_value(self.stored)} → {show_value(self.asked)}"


def show_value(value: Any) -> str:
    """A field's value as people write it: `(0, 0)`, `float32[1, 3, 8, 8]`, `absent`."""
    if value is None:
        return "absent"
    if isinstance(value, list | tuple):
        if len(value) == 3 and value[0] == "TENSOR" and isinstance(value[1], list | tuple):
            return f"{value[2]}[{', '.join(map(str, value[1]))}]"
        return f"({', '.join(map(show_value, value))})"
    return '""' if value == "" else str(value)


@value_class
class Finding:
    code: str
    severity: Severity
    message: str
    line: int | None = None
    fields: tuple[FieldDifference, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Finding":
        return msgspec.convert(data, cls)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
