"""Writing the records of a version."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Table, bindparam, func, insert, literal, select, update

from tophub_server.core.records import Format, line_digest
from tophub_server.core.records.index import Staged, Summary
from tophub_server.store.contents import HELD, PAGE, Line, parameters
from tophub_server.store.database import Connection, new_id
from tophub_server.store.tables import FOREVER, chains, entries, lines
from tophub_server.store.versions import Content

_DERIVED = (*Summary.__struct_fields__[1:], "near_a", "near_b")


def start(connection: Connection, format: Format, stamp: str) -> Content:
    """Starts a chain, and gives its empty first step."""
    new = insert(chains).values(format=format, last_step=0, stamp=stamp)
    return Content(new_id(connection, new), 0, format, 0, 0)


def follow(connection: Connection, parent: Content, *, renumber: bool = False) -> Content:
    """Adds a step that holds what `parent` does. With `renumber`, lines move up to close gaps.

    That is free at the end of a chain. After a yank, or to close gaps, it is a copy.
    """
    chain = connection.execute(select(chains).where(chains.c.id == parent.chain_id)).one()
    last_line = parent.records if renumber else parent.last_line
    if chain.last_step == parent.step and last_line == parent.last_line:
        step = parent.step + 1
        connection.execute(update(chains).where(chains.c.id == chain.id).values(last_step=step))
        return Content(chain.id, step, parent.format, parent.records, last_line)
    chain_id = start(connection, parent.format, chain.stamp).chain_id
    kept = ("digest", *_DERIVED)
    copied = select(
        literal(chain_id),
        func.row_number().over(order_by=entries.c.line) if renumber else entries.c.line,
        literal(0),
        literal(FOREVER),
        *(entries.c[name] for name in kept),
    ).where(HELD)
    names = ["chain_id", "line", "since", "until", *kept]
    connection.execute(insert(entries).from_select(names, copied.params(parameters(parent))))
    return Content(chain_id, 0, parent.format, parent.records, last_line)


def clear(connection: Connection, content: Content, numbers: Collection[int]) -> None:
    """Take the records off these lines from this step on, so that others can be put there."""
    wanted = list(numbers)
    for first in range(0, len(wanted), PAGE):
        current = (
            entries.c.chain_id == content.chain_id,
            entries.c.line.in_(wanted[first : first + PAGE]),
            entries.c.until == FOREVER,
        )
        connection.execute(entries.delete().where(*current, entries.c.since == content.step))
        connection.execute(update(entries).where(*current).values(until=content.step))


def put(connection: Connection, content: Content, records: Mapping[int, Staged]) -> None:
    """Put records on empty lines."""
    if not records:
        return
    digests = {number: line_digest(staged.text) for number, staged in records.items()}
    add_lines(connection, {digests[number]: staged.text for number, staged in records.items()})
    rows = [
        (content.chain_id, n, content.step, FOREVER, digests[n], *new.derived)
        for n, new in records.items()
    ]
    insert_rows(connection, entries, rows)


def update_statistics(connection: Connection) -> None:
    """Until it has seen a large new chain, PostgreSQL's planner may read all of it for one row."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("ANALYZE entries (chain_id, line, signature, near_a, near_b)")


def add_lines(connection: Connection, texts: Mapping[bytes, bytes]) -> None:
    insert_rows(connection, lines, list(texts.items()), " ON CONFLICT DO NOTHING")


def insert_rows(
    connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]], clause: str = ""
) -> None:
    """Tuples in column order go straight to the driver, which is several times as fast."""
    mark = "?" if connection.dialect.paramstyle == "qmark" else "%s"
    names = ", ".join(f'"{column.name}"' for column in table.c)
    sql = f"INSERT INTO {table.name} ({names}) VALUES ({', '.join([mark] * len(table.c))}){clause}"
    if rows:
        connection.exec_driver_sql(sql, list(rows))


def stale(connection: Connection, stamp: str) -> list[tuple[int, Format]]:
    """The chains whose derived columns come from another registry."""
    rows = connection.execute(select(chains.c.id, chains.c.format).where(chains.c.stamp != stamp))
    return [(chain_id, format) for chain_id, format in rows]


def all_steps(connection: Connection, chain_id: int) -> Iterator[list[tuple[int, Line]]]:
    """Pages of every entry of a chain, each with its `since`."""
    of_chain = entries.c.chain_id == chain_id
    last = connection.scalar(select(func.max(entries.c.line)).where(of_chain)) or 0
    query = select(entries.c.since, entries.c.line, lines.c.text).join_from(entries, lines)
    for first in range(1, last + 1, PAGE):
        page = query.where(of_chain, entries.c.line.between(first, first + PAGE - 1))
        yield [(since, Line(number, text)) for since, number, text in connection.execute(page)]


def rederive(connection: Connection, chain_id: int, page: Sequence[tuple[int, Staged]]) -> None:
    change = update(entries).where(
        entries.c.chain_id == chain_id,
        entries.c.line == bindparam("at_line"),
        entries.c.since == bindparam("at_since"),
    )
    rows = [
        dict(
            zip(_DERIVED, staged.derived, strict=True),
            at_line=staged.summary.line,
            at_since=since,
        )
        for since, staged in page
    ]
    if rows:
        connection.execute(change, rows)


def restamp(connection: Connection, chain_id: int, stamp: str) -> None:
    connection.execute(update(chains).where(chains.c.id == chain_id).values(stamp=stamp))
