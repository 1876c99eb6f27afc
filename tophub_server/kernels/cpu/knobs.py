"""Reading AutoTVM's knobs, and applying them to loops as its config entities did."""

from collections.abc import Sequence
from typing import Any

from tophub_server.core.records import Config, UnusableConfig


def tile(config: Config, name: str) -> int:
    """The inner factor of a split in two."""
    return config.inner_factors(name, 2)[0]


def whole_tile(config: Config, name: str, extent: int) -> int:
    """A tile by which the template packs a buffer. TVM drops any remainder, unchecked."""
    size = tile(config, name)
    if extent % size:
        raise UnusableConfig(
            f"{name} packs an axis of {extent} in tiles of {size}, "
            f"which leaves {extent % size} of them uncomputed"
        )
    return size


def reorder(schedule: Any, config: Config, name: str, loops: Sequence[Any]) -> list[Any]:
    order = config[name]
    if not (
        type(order) is tuple
        and all(type(index) is int for index in order)
        and sorted(order) == list(range(len(loops)))
    ):
        raise UnusableConfig(f"{name} must be an order of {len(loops)} loops, not {order}")
    ordered = [loops[index] for index in order]
    schedule.reorder(*ordered)
    return ordered


def annotate(schedule: Any, config: Config, name: str, loops: Sequence[Any]) -> None:
    marks = config[name]
    if not (
        type(marks) is tuple
        and len(marks) <= len(loops)
        and all(mark in ("none", "unroll", "vec") for mark in marks)
    ):
        raise UnusableConfig(
            f"{name} must mark {len(loops)} loops as none, unroll or vec, not {marks}"
        )
    for mark, loop in zip(marks, loops, strict=False):
        if mark == "unroll":
            schedule.unroll(loop)
        elif mark == "vec":
            schedule.vectorize(loop)
