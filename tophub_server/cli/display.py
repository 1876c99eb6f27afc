"""Tables and progress bars."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from tophub_server.cli.output import note
from tophub_server.core.terminal import printable

_GAP = 2
_SECONDS_BETWEEN_NOTES = 30
_LONGEST_WORD = 24
"""Longer words, such as the names of fused functions, may be broken."""


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table that fits the terminal, in columns or in blocks, whichever is shorter.

    Into a pipe, a row stays on one line.
    """
    cells = [[printable("" if cell is None else cell) for cell in row] for row in rows]
    console = Console(width=None if sys.stdout.isatty() else 1_000_000)
    columns = list(zip(headers, *cells, strict=True))
    wanted = [max(1, *map(cell_len, column)) for column in columns]
    widths = _widths(columns, wanted, console.width - _GAP * (len(columns) - 1))
    tables = [_side_by_side(headers, cells, widths)] if widths else []
    tables += [_stacked(headers, cells)] if widths != wanted else []
    shown = min((_lines(console, table) for table in tables), key=len)
    print("\n".join(line.rstrip() for line in shown))


def _lines(console: Console, table: Table) -> list[str]:
    with console.capture() as captured:
        console.print(table)
    return captured.get().splitlines()


def _widths(columns: Sequence[Sequence[str]], wanted: list[int], room: int) -> list[int] | None:
    """Shares the room among the columns, the fullest first. Gives `None` if words would break."""
    if sum(wanted) <= room:
        return wanted
    texts = [" ".join(column) for column in columns]
    widths = [max(map(cell_len, text.split()), default=1) for text in texts]
    if (excess := sum(widths) - room) > 0:
        widest = widths.index(max(widths))
        widths[widest] -= excess
        return widths if widths[widest] >= _LONGEST_WORD else None
    for _ in range(room - sum(widths)):
        growing = (n for n, width in enumerate(widths) if width < wanted[n])
        widths[max(growing, key=lambda n: len(texts[n]) / widths[n])] += 1
    return widths


def _side_by_side(headers: Sequence[str], cells: list[list[str]], widths: list[int]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header, width in zip(headers, widths, strict=True):
        table.add_column(header, width=width, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    return table


def _stacked(headers: Sequence[str], cells: list[list[str]]) -> Table:
    """Lays out each row as a block, with a line for each of its cells."""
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
    """Shows a progress bar on stderr, if that is a terminal."""
    console = Console(stderr=True, markup=False)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def progress_with_notes(title: str) -> Iterator[Callable[[str, float, str], None]]:
    """A bar on a terminal, and otherwise a line now and then.

    It gives a function of a text, the share that is done, and a detail for the bar alone.
    """
    with progress_bar() as bar:
        task, noted = bar.add_task(title, total=None), time.monotonic()

        def show(text: str, share: float, detail: str) -> None:
            nonlocal noted
            bar.update(task, description=text + detail, total=1, completed=share)
            if bar.disable and time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                noted = time.monotonic()
                note(text)

        yield show


def moment(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(timestamp))
