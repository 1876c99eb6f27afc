"""TVM's releases, and those of them that have AutoTVM."""

import re
from typing import NamedTuple

from tophub_server.core.errors import BadInput


class Release(NamedTuple):
    """A minor release. It is a tuple, so `release >= (0, 8)` works."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def reads_format_01(self) -> bool:
        """Up to 0.6 TVM reads log format 0.1 alone; from 0.7 on, format 0.2 alone."""
        return self < (0, 7)


RELEASES = tuple(Release(0, minor) for minor in range(4, 20))
OLDEST_RELEASE = RELEASES[0]
DEFAULT_RELEASE = RELEASES[-1]

_VERSION = re.compile(r"v?(\d{1,3})\.(\d{1,3})(?:\.(?:\d+|dev\d*)[\w.+-]*)?", re.ASCII)


def parse_any_release(text: str) -> Release:
    """Read `0.19`, or a version as TVM prints it: `0.19.0`, `0.8.dev0`."""
    match = _VERSION.fullmatch(text.strip())
    if match is None:
        raise BadInput(f"{text[:40]!r} is not a TVM release; write it like {DEFAULT_RELEASE}")
    return Release(int(match[1]), int(match[2]))


def parse_release(text: str) -> Release:
    return with_autotvm(parse_any_release(text))


def with_autotvm(release: Release) -> Release:
    if release not in RELEASES:
        raise BadInput(
            f"TVM {release} has no AutoTVM; name a release "
            f"from {OLDEST_RELEASE} to {DEFAULT_RELEASE}"
        )
    return release
