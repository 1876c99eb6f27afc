"""What TVM asks a dispatch context, as plain values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple


class Question(NamedTuple):
    target: str
    workload: tuple[Any, ...]


def question_of(target: Any, workload: Any) -> Question:
    return Question(str(target), plain(workload))


def plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(plain(item) for item in value)
    if isinstance(value, int):
        # One flag is False while an operator is computed, and 0 when it is scheduled.
        return int(value)
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    # TVM's own strings, and symbolic dimensions, which the server knows by name.
    return str(value)
