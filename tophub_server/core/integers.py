"""Arithmetic on extents."""

import math


def divisors(number: int, at_most: float = math.inf) -> list[int]:
    """The divisors up to `at_most`, from the smallest. The first is always 1."""
    last = int(min(math.isqrt(max(1, number)), at_most))
    small = [d for d in range(1, last + 1) if number % d == 0]
    return sorted({1, *(d for each in small for d in (each, number // each) if 0 < d <= at_most)})
