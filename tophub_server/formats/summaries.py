"""The functions without a tuned record, in what MetaSchedule and this project's own tools print."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tophub_server.core.audit import Fallback
from tophub_server.core.build_tags import tags_in
from tophub_server.formats.meta_schedule import META_SCHEDULE

_NAME = r"(?P<name>[\w.]{1,500})"
# Relay's interpreter runs an `intrp_` function once, to fold a constant. No tuner sees those.
_RELAY = re.compile(rf"Cannot find workload: (?!intrp_){_NAME}")
_RELAX = re.compile(rf"Tuning record is not found for primfunc: {_NAME}")
_JSON = re.compile(rf'"name": "{_NAME}", "status": "(?P<status>miss|suggested)", "source"')
"""A kernel in the document of `tophub build --json`."""
_RELAY_NAME = re.compile(r"(?=\w+$)(?P<module>\w*?)(?P<name>(?P<stem>fused\w*?)(?:_\d+)?)")


def function(name: str, line: int, is_suggested: bool = False) -> Fallback:
    """MetaSchedule prints neither a hash nor a target, so there is nothing to look up."""
    return Fallback("", (META_SCHEDULE,), line, name, is_suggested=is_suggested)


def ends_a_build(line: str) -> bool:
    """Whether the line is of the summary with which a build of ours ends."""
    return any(tags_in(line)) or '{"kernels": [' in line


@dataclass
class Functions:
    """Reads a build's output a line at a time."""

    most_untuned: tuple[int, int] = (0, 0)
    """The highest count of untuned operators that a summary gives, and its line."""
    _named: dict[str, Fallback] = field(default_factory=dict)
    _by_relay: dict[str, int] = field(default_factory=dict)

    def feed(self, line: str, number: int) -> None:
        for found in _RELAY.finditer(line):
            self._by_relay.setdefault(found["name"], number)
        statuses = {found["name"]: "miss" for found in _RELAX.finditer(line)}
        statuses |= {found["name"]: found["status"] for found in _JSON.finditer(line)}
        for tag in tags_in(line):
            self.most_untuned = max(self.most_untuned, (tag.untuned, number))
            statuses |= tag.statuses
        for name, status in statuses.items():
            self._named.setdefault(name, function(name, number, status == "suggested"))

    def fallbacks(self) -> Iterator[Fallback]:
        """Relay names a function as it rewrites layouts, and again with its module's prefix."""
        yield from self._named.values()
        parts = {name: _RELAY_NAME.fullmatch(name) for name in self._by_relay}
        lowered = {found["stem"] for found in parts.values() if found and found["module"]}
        for name, found in parts.items():
            if not found or found["module"] or found["stem"] not in lowered:
                yield function(name, self._by_relay[name])
