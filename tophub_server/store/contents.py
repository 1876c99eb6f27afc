"""Reading the records of a version, or of a draft that is laid over one."""

from collections.abc import Collection, Iterable, Iterator
from sys import intern
from typing import Any, NamedTuple, cast

import msgspec
from sqlalchemy import BigInteger, Select, and_, bindparam, func, select, union

from tophub_server.core.records.index import Summary
from tophub_server.store.database import Connection, Database
from tophub_server.store.tables import IS_FUNCTION, entries, lines
from tophub_server.store.versions import Content

PAGE = 2000
_SHORTEST_PAGE = 64
_PAGE_BYTES = 1 << 20
ALIKE_LIMIT = 24
NEIGHBOUR_LIMIT = 4


class Line(NamedTuple):
    number: int
    text: bytes


HELD = and_(
    entries.c.chain_id == bindparam("chain"),
    entries.c.since <= bindparam("step"),
    entries.c.until > bindparam("step"),
)
"""The entries of the version whose `parameters` are bound."""

SUMMARY_COLUMNS = [entries.c[name] for name in Summary.__struct_fields__]
_LINES = select(entries.c.line, lines.c.text).join_from(entries, lines).where(HELD)
_WITH_SIGNATURE = _LINES.where(entries.c.signature == bindparam("signature"))
_WITH_HASH = _LINES.where(entries.c.key == bindparam("key"), IS_FUNCTION)


def _neighbours() -> Iterator[Select[Any]]:
    held = select(entries.c.line, entries.c.digest).where(HELD)
    for name in ("near_a", "near_b"):
        column, value = entries.c[name], bindparam(name, type_=BigInteger)
        yield held.where(column == value).limit(ALIKE_LIMIT)
        yield held.where(column > value).order_by(column).limit(NEIGHBOUR_LIMIT)
        yield held.where(column < value).order_by(column.desc()).limit(NEIGHBOUR_LIMIT)
    described = bindparam("near_b", type_=BigInteger)
    yield held.where(entries.c.near_a == described).limit(NEIGHBOUR_LIMIT)


_NEAR = union(*(query.subquery().select() for query in _neighbours())).subquery()
_AROUND = select(_NEAR.c.line, lines.c.text).join_from(
    _NEAR, lines, _NEAR.c.digest == lines.c.digest
)


def parameters(content: Content, **more: object) -> dict[str, object]:
    return {"chain": content.chain_id, "step": content.step, **more}


def with_signature(connection: Connection, content: Content, signature: int) -> list[Line]:
    rows = connection.execute(_WITH_SIGNATURE, parameters(content, signature=signature))
    return _laid_over(content, map(Line._make, rows), _drafted(content, [signature]))


def with_hash(connection: Connection, content: Content, key: int) -> list[Line]:
    rows = connection.execute(_WITH_HASH, parameters(content, key=key))
    return _laid_over(content, map(Line._make, rows), _drafted(content, [key]))


def around(connection: Connection, content: Content, position: tuple[int, int]) -> list[Line]:
    """Reads the records that sort near a position: a bounded number, however large the version."""
    bound = parameters(content, near_a=position[0], near_b=position[1])
    found = map(Line._make, connection.execute(_AROUND, bound))
    return _laid_over(content, found, _drafted(content, position)[:ALIKE_LIMIT])


def at(connection: Connection, content: Content, numbers: Collection[int]) -> list[Line]:
    wanted = sorted(n for n in numbers if 0 < n <= content.last_line)
    found: list[Line] = []
    for start in range(0, len(wanted), PAGE):
        query = _LINES.where(entries.c.line.in_(wanted[start : start + PAGE]))
        found += map(Line._make, connection.execute(query, parameters(content)))
    return _laid_over(content, found, wanted)


def walk(database: Database, content: Content) -> Iterator[Line]:
    """Every record in line order, a megabyte at a time. No connection is held in between."""
    start, length = 1, _SHORTEST_PAGE
    while start <= content.last_line:
        query = _LINES.where(entries.c.line.between(start, start + length - 1))
        with database.reading() as connection:
            page = list(map(Line._make, connection.execute(query, parameters(content))))
        yield from _laid_over(content, page, range(start, start + length))
        start += length
        longest = max((len(line.text) for line in page), default=1)
        length = max(_SHORTEST_PAGE, min(PAGE, _PAGE_BYTES // longest))


def summaries(connection: Connection, content: Content) -> list[Summary]:
    query = select(*SUMMARY_COLUMNS).where(HELD).order_by(entries.c.line)
    # No column needs converting, and the driver's own rows come in half the time. Few templates
    # and targets differ, and a copy of each would take much of a summary's memory.
    with connection.execute(query, parameters(content)) as result:
        rows = cast(Iterable[tuple[Any, ...]], result.cursor)
        found = [
            Summary(line, signature, key, config, cost, intern(name), intern(target))
            for line, signature, key, config, cost, name, target in rows
        ]
    return _summaries_over(content, found, content.overlay.records) if content.overlay else found


def summaries_of(
    connection: Connection, content: Content, signatures: Collection[int]
) -> list[Summary]:
    """The records that have one of these signatures, in line order."""
    wanted = sorted(signatures)
    found: list[Summary] = []
    for start in range(0, len(wanted), PAGE):
        among = entries.c.signature.in_(wanted[start : start + PAGE])
        rows = connection.execute(select(*SUMMARY_COLUMNS).where(HELD, among), parameters(content))
        found += (Summary(*row) for row in rows)
    return _summaries_over(content, found, _drafted(content, wanted))


def same_records(connection: Connection, first: Content, second: Content) -> bool:
    """Whether two versions hold the same lines, in whatever order."""
    if first.records != second.records:
        return False
    query = select(entries.c.digest).where(HELD)
    one, other = ({*connection.scalars(query, parameters(c))} for c in (first, second))
    return one == other


def census(connection: Connection, content: Content) -> list[tuple[str, str, int]]:
    """How many records there are for each template and target."""
    group = (entries.c.template, entries.c.target)
    query = select(*group, func.count()).where(HELD).group_by(*group)
    return [(name, target, n) for name, target, n in connection.execute(query, parameters(content))]


def lines_of(connection: Connection, content: Content, groups: Collection[object]) -> list[int]:
    """The lines, in order, of these templates and targets. No record's text is read."""
    # Filtered here, since a version may have more targets than a statement can have parameters.
    named = select(entries.c.line, entries.c.template, entries.c.target)
    rows = connection.execute(named.where(HELD).order_by(entries.c.line), parameters(content))
    return [line for line, template, target in rows if (template, target) in groups]


def size_of(connection: Connection, content: Content) -> int:
    """The size of a version's records, in bytes."""
    query = select(func.sum(func.length(lines.c.text))).join_from(entries, lines).where(HELD)
    return int(connection.scalar(query, parameters(content)) or 0)


def text_of(connection: Connection, digest: bytes) -> bytes:
    query = select(lines.c.text).where(lines.c.digest == digest)
    return bytes(connection.execute(query).scalar_one())


def _drafted(content: Content, keys: Iterable[int]) -> list[int]:
    overlay = content.overlay
    return [line for key in keys for line in overlay.lines_of.get(key, ())] if overlay else []


def _laid_over(content: Content, stored: Iterable[Line], wanted: Iterable[int]) -> list[Line]:
    if content.overlay is None:
        return sorted(stored)
    drafted, texts = content.overlay.records, dict(stored)
    texts |= {line: drafted[line].text for line in (*texts, *wanted) if line in drafted}
    return sorted(map(Line._make, texts.items()))


def _summaries_over(
    content: Content, stored: list[Summary], wanted: Iterable[int]
) -> list[Summary]:
    drafted = content.overlay.records if content.overlay else {}
    own = [msgspec.structs.replace(drafted[line].summary, line=line) for line in wanted]
    return sorted([summary for summary in stored if summary.line not in drafted] + own)
