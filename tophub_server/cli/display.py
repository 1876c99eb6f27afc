"""Tables and progress bars."""

import sys
import time
from collections.abc import Iterable, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from tophub_server.core.terminal import printable

_GAP = 2


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """It fits the terminal and breaks no word. Into a pipe, a row stays on one line."""
    cells = [[printable("" if cell is None else cell) for cell in row] for row in rows]
    console = Console(width=None if sys.stdout.isatty() else 1_000_000)
    widths = _widths(list(zip(headers, *cells, strict=True)), console.width)
    with console.capture() as captured:
        console.print(_side_by_side(headers, cells, widths) if widths else _stacked(headers, cells))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _widths(columns: Sequence[Sequence[str]], room: int) -> list[int] | None:
    """From each column's longest word on, the narrowest grow first. `None` if words would break."""
    wanted = [max(1, *map(cell_len, column)) for column in columns]
    widths = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns]
    spare = room - sum(widths) - _GAP * (len(columns) - 1)
    if spare >= sum(wanted) - sum(widths):
        return wanted
    for _ in range(spare):
        growing = (n for n, width in enumerate(widths) if width < wanted[n])
        widths[min(growing, key=widths.__getitem__)] += 1
    return widths if spare >= 0 else None


def _side_by_side(headers: Sequence[str], cells: list[list[str]], widths: list[int]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header, width in zip(headers, widths, strict=True):
        table.add_column(header, width=width, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    return table


def _stacked(headers: Sequence[str], cells: list[list[str]]) -> Table:
    """Each row as a block, with a line for each of its cells."""
    table = Table.grid(padding=(0, _GAP))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for number, row in enumerate(cells):
        if number:
            table.add_row()
        for header, cell in zip(headers, row, strict=True):
            if cell:
                table.add_row(header, Text(cell))
    return table


def progress_bar() -> Progress:
    """On stderr, and on a terminal alone."""
    console = Console(stderr=True, markup=False)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def moment(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(timestamp))
