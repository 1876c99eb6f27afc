"""Tables, findings and progress bars for people."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from tophub_server.cli.common import printable, say

_SEVERITIES = ("error", "warning", "info")
_SHOWN_PER_CODE = 5


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("" if cell is None else cell)) for cell in row))
    # Into a pipe, a row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_findings(findings: Sequence[Mapping[str, Any]], file: str = "") -> None:
    """Grouped by code, the gravest first, and a few of each."""
    groups = defaultdict(list)
    for finding in findings:
        groups[_SEVERITIES.index(finding["severity"]), finding["code"]].append(finding)
    for (severity, code), group in sorted(groups.items()):
        for finding in group[:_SHOWN_PER_CODE]:
            name, line = finding.get("file", file), finding.get("line")
            place = f"{name}:{line}: " if name and line else f"line {line}: " if line else ""
            say(f"{place}{_SEVERITIES[severity]} {code}: {finding['message']}")
        if len(group) > _SHOWN_PER_CODE:
            say(f"… and {len(group) - _SHOWN_PER_CODE:,} more {code}; --json lists them")


def progress_bar() -> Progress:
    """On stderr, and on a terminal alone."""
    console = Console(stderr=True, markup=False)
    return Progress(console=console, transient=True, disable=not console.is_terminal)
