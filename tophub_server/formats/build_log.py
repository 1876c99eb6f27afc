"""The fallbacks that a TVM build's output mentions, among whatever else it printed."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tophub_server.core.audit import BuildLog, Fallback
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.records.hashed import is_hashed
from tophub_server.core.records.keys import Key, as_typed, parse_workload
from tophub_server.core.targets import parse_target
from tophub_server.formats.ansor import key_of
from tophub_server.formats.summaries import Functions, ends_a_build

_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033)\[[0-9;?]*[A-Za-z]")
_ONE_LINE = re.compile(r"(?:Cannot find config|Config) for target=")
_ANSOR = re.compile(r"Cannot find tuned schedules? for target=")
_OUTCOME = re.compile(r"\b(?P<status>miss|suggested)(?: from .{1,200}?)?: (?P<workload>\('.*)")
_EMPTY = (
    "No build is there: the log is empty. If a good build prints nothing, have it print a line."
)
_HEADING = "Cannot find tuning records for:"
_UNNAMED = "One or more operators have not been tuned"
_TUNING_RECORD = re.compile(r'\{"(?:input|i|v|r)":|\[\d+, ?\[\[|\["-?\d+", ?"')
_TUPLE_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[()]""")
# How releases print a symbolic dimension, other than by its bare name.
_SYMBOLS = (
    (re.compile(r"\{(\w+)\|\1>=0\}"), r"\1"),
    (re.compile(r"(?<=\w): int(?:32|64)"), ""),
    (re.compile(r"T\.Any\(\)|(?<=[( ])\?(?=[,)])"), "any_dim"),
)
_DEATH = re.compile(
    r"Traceback \(most recent call last\):$|Fatal Python error: |terminate called |!!! .*Segfault"
    # A shell names a signal alone, or after a process's id. CI may put a time before each line.
    r"|(?:^|\d |\dZ )(?:tophub: |\{\"error\": |(?:Segmentation fault|Illegal instruction|Bus error"
    r"|Floating point exception|Aborted|Abort trap|Killed|Terminated)(?:$|: \d| \(core dumped|  ))"
)
_PATIENCE = 50
"""How many lines of other output may stand inside the message that spans several lines."""


def parse_lines(lines: Iterable[str]) -> BuildLog:
    """Raises `BadInput` for a tuning log, which would otherwise pass as a clean build."""
    scan = _Scan()
    only_records = None
    for number, line in enumerate(lines, 1):
        scan.feed(as_typed(_COLOUR.sub("", line)).rstrip(), number)
        if only_records is not False and line.strip() and not line.startswith("#"):
            only_records = bool(_TUNING_RECORD.match(line))
    if only_records:
        raise BadInput("this is a tuning log; give the output of a build, and the log as --against")
    return scan.finish()


def restate(fallback: Fallback) -> str | None:
    """The shortest message that reads as this fallback; `None` if only a summary has one."""
    target, key = fallback.target, fallback.key
    if fallback.is_suggested:
        return None
    if not target:
        return f"Tuning record is not found for primfunc: {fallback.name}"
    if is_hashed(key):
        return (
            f"Cannot find tuned schedules for target={target}, workload_key={json.dumps(key[1:])}"
        )
    if fallback.is_final:
        return f"{_HEADING}\ntarget={target}\nkey={key}"
    return f"Cannot find config for target={target}, workload={key}"


@dataclass
class _Scan:
    fallbacks: dict[tuple[str, Key], Fallback] = field(default_factory=dict)
    unreadable: list[Finding] = field(default_factory=list)
    hinted: bool = False
    """Whether TVM's warning that names no operator was seen."""
    detailed: bool = False
    """Whether the messages that the warning stands for were seen."""
    # Builds that run side by side interleave their lines, so several messages may be open.
    headings: deque[int] = field(default_factory=deque)
    targets: deque[tuple[int, str]] = field(default_factory=deque)
    functions: Functions = field(default_factory=Functions)
    outcome: tuple[int, re.Match[str]] | None = None
    """An entry of the `TopHub` context's summary, whose target is on the next line."""
    previous: str = ""
    lines: int = 0
    no_build: Finding | None = field(default_factory=lambda: Finding("no_build", "error", _EMPTY))

    def feed(self, line: str, number: int) -> None:
        self.lines = number
        self._feed_fate(line, number)
        # A structured logger writes a whole message as one line, with escaped line ends.
        for part in line.split("\\n"):
            self._feed_ansor(part, number)
            self._feed_outcome(part, number)
            self.functions.feed(part, number)
            self.previous = part
        self._give_up_before(number - _PATIENCE)
        self.hinted |= _UNNAMED in line
        for message in _ONE_LINE.split(line)[1:]:
            target, _, workload = message.partition(", workload=")
            self._add(target, workload, number)
        _, heading, rest = line.partition(_HEADING)
        if heading:
            self.detailed = True
            self.headings.append(number)
        if self.headings or self.targets:
            for part in (rest if heading else line).split("\\n"):
                self._continue(part)

    def finish(self) -> BuildLog:
        self._give_up_before(None)
        unnamed = self.hinted and not self.detailed
        self._feed_outcome("", self.lines)
        named = [*self.fallbacks.values(), *self.functions.fallbacks()]
        untuned, number = self.functions.most_untuned
        if untuned > len(named) + len(self.unreadable):
            self._report(f"the summary counts {untuned:,}, and names {len(named):,}", number)
        named.sort(key=lambda fallback: fallback.line)
        return BuildLog(tuple(named), unnamed, tuple(self.unreadable), self.lines, self.no_build)

    def _feed_fate(self, line: str, number: int) -> None:
        """Python reports an exception that it ignores with a traceback too."""
        if _DEATH.search(line) and not self.previous.startswith("Exception ignored"):
            message = f"No finished build is there: it died with {line.strip()[:200]!r}"
            self.no_build = Finding("no_build", "error", message, number)
        elif self.no_build and line and (self.no_build.line is None or ends_a_build(line)):
            self.no_build = None

    def _feed_ansor(self, line: str, number: int) -> None:
        for message in _ANSOR.split(line)[1:]:
            target, _, workload = message.replace('\\"', '"').partition(", workload_key=")
            # The function's name stands on the line before.
            name = re.search(r"\w*fused\w*$", self.previous[-500:])
            self._add(target, workload, number, _ansor_key, name=name[0] if name else "")

    def _feed_outcome(self, line: str, number: int) -> None:
        if self.outcome:
            (start, found), self.outcome = self.outcome, None
            is_suggested = found["status"] == "suggested"
            target = line.partition("target: ")[2]
            self._add(target, found["workload"], start, is_final=True, is_suggested=is_suggested)
        if outcome := _OUTCOME.search(line):
            self.outcome = number, outcome

    def _continue(self, part: str) -> None:
        before_key, key_mark, workload = part.partition("key=(")
        _, target_mark, target = before_key.partition("target=")
        if self.headings and target_mark and _is_target(target):
            self.targets.append((self.headings.popleft(), target))
        if self.targets and key_mark:
            number, target = self.targets.popleft()
            self._add(target, f"({workload}", number, is_final=True)

    def _add(
        self,
        target: str,
        workload: str,
        number: int,
        read: Callable[[str], Key] | None = None,
        **details: Any,
    ) -> None:
        try:
            parsed, key = parse_target(target.strip()), (read or _workload)(workload)
        except BadInput as error:
            self._report(str(error), number)
        else:
            new = Fallback(parsed.text, key, number, **details)
            first = self.fallbacks.setdefault((parsed.spelling, key), new)
            if new.is_final:
                self.fallbacks[parsed.spelling, key] = new._replace(line=first.line)

    def _give_up_before(self, number: int | None) -> None:
        while self.headings and (number is None or self.headings[0] < number):
            self._report("no target= line follows", self.headings.popleft())
        while self.targets and (number is None or self.targets[0][0] < number):
            self._report("no key= line follows", self.targets.popleft()[0])

    def _report(self, cause: str, number: int) -> None:
        message = f"TVM fell back here, but the message cannot be read: {cause}"
        self.unreadable.append(Finding("unreadable_line", "error", message, number))


def _is_target(text: str) -> bool:
    try:
        parse_target(text.strip())
    except BadInput:
        return False
    return True


def _ansor_key(text: str) -> Key:
    """The workload key that `text` starts with: a JSON list, or any other name."""
    if not text.startswith("["):
        name, ending, _ = text.partition(". A fallback")
        if not (name and ending):
            raise BadInput("it names no workload key")
        return key_of(name)
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        raise BadInput("the workload key is cut short") from None
    return key_of(text[:end])


def _workload(text: str) -> Key:
    """The tuple that `text` starts with."""
    if not text.startswith("("):
        raise BadInput("it names no workload")
    depth = 0
    for token in _TUPLE_TOKEN.finditer(text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            written = text[: token.end()]
            for pattern, name in _SYMBOLS:
                written = pattern.sub(name, written)
            return parse_workload(written)
    raise BadInput("the workload is cut short")
