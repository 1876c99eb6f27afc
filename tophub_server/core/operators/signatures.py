"""Signatures: what a workload means, whichever way a TVM release spells it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, value: Any) -> "Tensor":
        _, shape, dtype = value
        return cls(tuple(shape), dtype)

    def as_argument(self) -> tuple[Any, ...]:
        return "TENSOR", self.shape, self.dtype


class Signature(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """Named fields with every default filled in. Equal signatures are the same operator.

    Values are key values: numbers, strings, `None` and tuples; a tensor is
    `("TENSOR", shape, dtype)`. Every template of a family has the family's fields, and may add
    its own. A key that the registry cannot read has the family `unknown` and the fields `arg1`,
    `arg2`, …
    """

    template: str
    """The template's newest name."""
    family: str
    fields: tuple[tuple[str, Any], ...]

    def __getitem__(self, name: str) -> Any:
        return dict(self.fields)[name]

    def get(self, name: str, default: Any = None) -> Any:
        for field, value in self.fields:
            if field == name:
                return value
        return default

    def with_fields(self, fields: Iterable[tuple[str, Any]]) -> "Signature":
        return Signature(self.template, self.family, tuple(fields))

    @property
    def is_opaque(self) -> bool:
        """Whether nothing is known of what the operator computes."""
        return self.family in ("other", "unknown")

    def to_json(self) -> dict[str, Any]:
        return {"template": self.template, "family": self.family, "fields": dict(self.fields)}
