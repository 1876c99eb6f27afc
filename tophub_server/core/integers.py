"""Arithmetic on extents and indices."""

import math
import operator
from collections.abc import Callable
from typing import Any

OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "And": operator.and_,
}
"""What TVM's usual nodes of an index or a condition compute, for numbers and arrays alike."""


def divisors(number: int, at_most: float = math.inf) -> list[int]:
    """The divisors up to `at_most`, from the smallest. The first is always 1."""
    last = int(min(math.isqrt(max(1, number)), at_most))
    small = [d for d in range(1, last + 1) if number % d == 0]
    return sorted({1, *(d for each in small for d in (each, number // each) if 0 < d <= at_most)})
