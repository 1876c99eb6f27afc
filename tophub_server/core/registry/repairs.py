"""The slips that hand-edited keys have, and the key that each would have been."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tophub_server.core.findings import show_value
from tophub_server.core.records.keys import Key, is_tensor
from tophub_server.core.registry.format01 import unflatten

MAX_ARGUMENTS = 32


class Repair(NamedTuple):
    key: Key
    position: int
    """Where, in the repaired key, the mended argument is."""
    was: Any
    """The mended argument as it stood before."""
    slip: str
    """The slip, in words that complete a sentence which starts with the argument's name."""


def candidate_repairs(key: Key) -> Iterator[Repair]:
    """Keys that differ by one known slip. The caller keeps those that read, if they agree."""
    if len(key) > MAX_ARGUMENTS:
        return
    for position in range(1, len(key)):
        value = key[position]
        if type(value) is str and position > 1 and key[position - 1] == value:
            once = key[:position] + key[position + 1 :]
            yield Repair(once, position - 1, (value, value), "is given twice")
        elif type(value) is tuple and len(value) == 4 and is_tensor(value[:3]):
            yield from _move_out_of_tensor(key, position)
    tensors = tuple(map(unflatten, key))
    if tensors != key:
        first = next(index for index, value in enumerate(key) if value != tensors[index])
        yield Repair(tensors, first, key[first], "is a flat shape, as in format 0.1, not a TENSOR")


def _move_out_of_tensor(key: Key, position: int) -> Iterator[Repair]:
    tensor, stray = key[position][:3], key[position][3]
    rest = (*key[:position], tensor, *key[position + 1 :])
    for place in range(position + 1, len(key) + 1):
        yield Repair(
            (*rest[:place], stray, *rest[place:]),
            place,
            f"{show_value(stray)}, inside a TENSOR",
            f"stands inside the TENSOR of argument {position}",
        )
