"""The functions without a tuned record, in what MetaSchedule and this project's own tools print."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tophub_server.core.audit import Fallback
from tophub_server.core.pacing import paced
from tophub_server.formats.meta_schedule import META_SCHEDULE

_NAME = r"(?P<name>[\w.]{1,500})"
_START = r"(?<![\w.])"
_STATUS = r"(?P<status>miss|suggested)"
# Relay's interpreter runs an `intrp_` function once, to fold a constant. No tuner sees those.
_RELAY = re.compile(rf"Cannot find workload: (?!intrp_){_NAME}")
_OTHERS = tuple(
    map(
        re.compile,
        (
            # Database's summary and its logger
            rf"(?:^|tophub_server[\w.]*\W+)(?!\w*cache){_NAME}: {_STATUS}(?: from .*)?$",
            # tophub build
            rf"{_START}{_NAME} is built as it is: ",
            rf"{_START}{_NAME}: (?:no rule fits it, so|its schedule \(.*\) does not compile)",
        ),
    )
)
_ANYWHERE = (
    re.compile(rf"Tuning record is not found for primfunc: {_NAME}"),
    re.compile(rf'"name": "{_NAME}", "status": "{_STATUS}", "source"'),
)
_MESSAGE_CHARS = 1500
"""The other messages stand near the start of a line. Searching all of a long one takes minutes."""
_IN_SUMMARY = re.compile(rf"{_START}{_NAME}: {_STATUS}(?: from .*)?$")
_TABLE_ROW = re.compile(rf"{_START}{_NAME} +\d+ +{_STATUS}(?: |$)")
_TABLE_HEAD = re.compile(r"Kernel +Calls +Status +Source")
_TOTALS = re.compile(r"TopHub: \d+ hit, |\d tuned, \d+ ported, (?=.*missed)|\d kernels?: (?=\d)")
_UNTUNED = re.compile(r"(\d{1,9}) (?:suggested|missed|unscheduled)")
_RELAY_NAME = re.compile(r"(?=\w+$)(?P<module>\w*?)(?P<name>(?P<stem>fused\w*?)(?:_\d+)?)")


def function(name: str, line: int, is_suggested: bool = False) -> Fallback:
    """MetaSchedule prints neither a hash nor a target, so there is nothing to look up."""
    return Fallback("", (META_SCHEDULE,), line, name, is_suggested=is_suggested)


@dataclass
class Functions:
    """Reads a build's output a line at a time."""

    most_untuned: tuple[int, int] = (0, 0)
    """The highest count of untuned operators that a summary gives, and its line."""
    _named: dict[str, Fallback] = field(default_factory=dict)
    _by_relay: dict[str, int] = field(default_factory=dict)
    _patterns: tuple[re.Pattern[str], ...] = _OTHERS

    def feed(self, whole_line: str, number: int) -> None:
        for found in paced(_RELAY.finditer(whole_line)):
            self._by_relay.setdefault(found["name"], number)
        line = whole_line[:_MESSAGE_CHARS]
        if totals := _TOTALS.search(line):
            untuned = sum(map(int, _UNTUNED.findall(line, totals.end())))
            self.most_untuned = max(self.most_untuned, (untuned, number))
            self._patterns = (*_OTHERS, _IN_SUMMARY) if "ported, " in totals[0] else _OTHERS
        elif _TABLE_HEAD.search(line):
            self._patterns = (*_OTHERS, _TABLE_ROW)
        for pattern in (*self._patterns, *_ANYWHERE):
            for found in paced(pattern.finditer(whole_line if pattern in _ANYWHERE else line)):
                is_suggested = found.groupdict().get("status") == "suggested"
                self._named.setdefault(found["name"], function(found["name"], number, is_suggested))

    def fallbacks(self) -> Iterator[Fallback]:
        """Relay names a function as it rewrites layouts, and again with its module's prefix."""
        yield from self._named.values()
        parts = {name: _RELAY_NAME.fullmatch(name) for name in paced(self._by_relay)}
        lowered = {found["stem"] for found in parts.values() if found and found["module"]}
        for name, found in parts.items():
            if not found or found["module"] or found["stem"] not in lowered:
                yield function(name, self._by_relay[name])
