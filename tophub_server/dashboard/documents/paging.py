"""Pages of a list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")

PAGE_SIZE = 50


@dataclass(frozen=True)
class Page:
    number: int
    pages: int
    size: int
    total: int
    """The number of items on all pages."""

    @classmethod
    def of(cls, total: int, number: int, size: int = PAGE_SIZE) -> "Page":
        """A number past the end gives the last page, since lists shrink under shared links."""
        pages = max(1, -(-total // size))
        return cls(min(number, pages), pages, size, total)

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def take(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.offset : self.offset + self.size]
