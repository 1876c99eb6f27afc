"""Small value classes for the paths that make them by the million."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value_class(cls: type[_T]) -> type[_T]:
    """A dataclass that only mypy holds frozen: `frozen=True` is several times as slow to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)
