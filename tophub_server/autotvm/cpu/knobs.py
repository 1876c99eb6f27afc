"""Reading AutoTVM's knobs, and applying them to loops as its config entities did."""

from collections.abc import Sequence
from typing import Any

from tophub_server.core.records import Config, UnusableConfig


def tile(config: Config, name: str) -> int:
    """The inner factor of a split in two."""
    return config.inner_factors(name, 2)[0]


def whole_tile(config: Config, name: str, extent: int, parts: int = 2) -> int:
    """A tile by which the template packs a buffer. TVM drops any remainder, unchecked."""
    size = config.inner_factors(name, parts)[-1]
    if extent % size:
        raise UnusableConfig(
            f"{name} packs an axis of {extent} in tiles of {size}, "
            f"which leaves {extent % size} of them uncomputed"
        )
    return size


def rows(config: Config) -> int:
    """The rows of a tile of x86's 1×1 convolution, which are a number and no split."""
    height = config["tile_oh"]
    if type(height) is not int or height < 1:
        raise UnusableConfig(f"tile_oh must be a number of rows, not {height}")
    return height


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


def annotate(
    schedule: Any, config: Config, name: str, loops: Sequence[Any], sums: bool = False
) -> None:
    """Apply an annotation knob to loops, which are those of a reduction if `sums` is set."""
    marks = config[name]
    if not (
        type(marks) is tuple
        and len(marks) <= len(loops)
        and all(mark in ("none", "unroll", "vec") for mark in marks)
    ):
        raise UnusableConfig(
            f"{name} must mark {len(loops)} loops as none, unroll or vec, not {marks}"
        )
    marked = list(zip(marks, loops, strict=False))
    widths = [int(schedule.get(loop).extent) for mark, loop in marked if mark == "vec"]
    if sums and widths:
        raise UnusableConfig(f"{name} vectorises a sum, which TVM refuses")
    if sum(width > 1 for width in widths) > 1:
        raise UnusableConfig(f"{name} vectorises one loop inside another, which TVM refuses")
    for mark, loop in marked:
        if mark == "unroll":
            schedule.unroll(loop)
        elif mark == "vec":
            schedule.vectorize(loop)


def accumulate_at(schedule: Any, loop: Any) -> None:
    """Sum in a buffer that lives for one turn of `loop`, and write it back in vectors."""
    write_back = schedule.cache_write("output", 0, "global")
    schedule.reverse_compute_at(write_back, loop, preserve_unit_loops=True)
    schedule.vectorize(schedule.get_loops(write_back)[-1])


def keep_in_registers(schedule: Any, *loops: Any) -> None:
    """Unroll a tile's loops, and make the last of them a vector."""
    for loop in loops[:-1]:
        schedule.unroll(loop)
    schedule.vectorize(loops[-1])
