"""Findings: what a lookup, lint or publish has to say, in a form that scripts can act on."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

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

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "stored": self.stored, "asked": self.asked}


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
        return {
            "code": self.code,
            "severity": self.severity,
            "message": self.message,
            "line": self.line,
            "fields": [field.to_json() for field in self.fields],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Finding":
        fields = tuple(
            FieldDifference(field["name"], field["stored"], field["asked"])
            for field in data.get("fields", ())
        )
        return cls(data["code"], data["severity"], data["message"], data.get("line"), fields)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
