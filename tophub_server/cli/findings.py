"""Findings, printed for people."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tophub_server.cli.output import say
from tophub_server.core.findings import SEVERITIES, Finding

_MESSAGES_SHOWN = {"error": 20, "warning": 5, "info": 3}
_RANGES_SHOWN = 12
_SHOWN_PER_CODE = 5


def print_findings(findings: Sequence[Mapping[str, Any]], file: str = "") -> None:
    """Prints a few findings of each code, the gravest first."""
    groups = defaultdict(list)
    for finding in findings:
        groups[SEVERITIES.index(finding["severity"]), finding["code"]].append(finding)
    for (severity, code), group in sorted(groups.items()):
        for finding in group[:_SHOWN_PER_CODE]:
            name, line = finding.get("file", file), finding.get("line")
            place = f"{name}:{line}: " if name and line else f"line {line}: " if line else ""
            say(f"{place}{SEVERITIES[severity]} {code}: {finding['message']}")
        if len(group) > _SHOWN_PER_CODE:
            say(f"… and {len(group) - _SHOWN_PER_CODE:,} more {code}; --json lists them")


def print_grouped(findings: Sequence[Finding]) -> None:
    """Prints the findings of a whole log: each message once, with all its lines."""
    groups: dict[tuple[int, str], dict[str, list[int | None]]] = defaultdict(dict)
    for finding in findings:
        group = groups[SEVERITIES.index(finding.severity), finding.code]
        group.setdefault(finding.message, []).append(finding.line)
    for (rank, code), messages in sorted(groups.items()):
        severity = SEVERITIES[rank]
        say(f"{severity} {code} ({sum(map(len, messages.values())):,})")
        shown = _MESSAGES_SHOWN[severity]
        for message, lines in list(messages.items())[:shown]:
            say(f"  {_place(lines)}{message}")
        if rest := [line for lines in list(messages.values())[shown:] for line in lines]:
            say(f"  {_place(rest)}more of these; --json lists them")
        say()


def tally(findings: Sequence[Finding]) -> str:
    counts: Counter[str] = Counter(finding.severity for finding in findings)
    nouns = {"error": "error", "warning": "warning", "info": "note"}
    return ", ".join(counted(counts[severity], nouns[severity]) for severity in SEVERITIES)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _place(lines: Sequence[int | None]) -> str:
    """Writes line numbers as the prefix of a message, such as `lines 65–67, 79: `."""
    numbers = sorted({line for line in lines if line})
    if not numbers:
        return ""
    consecutive = groupby(enumerate(numbers), key=lambda item: item[1] - item[0])
    runs = [[number for _, number in run] for _, run in consecutive]
    ranges = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if hidden := sum(map(len, runs[_RANGES_SHOWN:])):
        ranges[_RANGES_SHOWN:] = [f"and {hidden:,} more"]
    return f"line{'s' if len(numbers) > 1 else ''} {', '.join(ranges)}: "
