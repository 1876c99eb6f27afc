"""The coded line with which a build says what it left untuned, for `tophub audit` to read.

It is `[tophub untuned=3 suggested=dense,add miss=sort]`. It has no quotes, so that it comes
unchanged through a logger that writes JSON, and its count shows when it was cut short.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

_STATUSES = ("suggested", "miss")
_TAG = re.compile(r"\[tophub untuned=(\d{1,9})((?: \w+=[\w.,%~-]*)*+)(\])?")


class Tag(NamedTuple):
    untuned: int
    statuses: dict[str, str]
    """By the function's name. It may name fewer than it counts."""


def tag(statuses: Iterable[tuple[str, str]]) -> str:
    """For the name and the status of each function of a build."""
    untuned = {name: status for name, status in statuses if status in _STATUSES}
    fields = [f"untuned={len(untuned)}"]
    for status in _STATUSES:
        if names := [quote(name, safe="") for name in untuned if untuned[name] == status]:
            fields.append(f"{status}={','.join(names)}")
    return f"[tophub {' '.join(fields)}]"


def tags_in(line: str) -> Iterator[Tag]:
    for found in _TAG.finditer(line):
        pairs = (field.split("=") for field in found[2].split())
        named = [(unquote(name), status) for status, names in pairs for name in names.split(",")]
        yield Tag(int(found[1]), dict(named if found[3] else named[:-1]))
