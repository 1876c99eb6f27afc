"""Puts a new text of a record in the place of the old, wherever that is referred to."""

from collections.abc import Iterator, Mapping

from sqlalchemy import bindparam, select, union, update

from tophub_server.core.records import Format, line_digest
from tophub_server.store.chains import add_lines
from tophub_server.store.contents import PAGE
from tophub_server.store.database import Connection, bump
from tophub_server.store.tables import chains, draft_logs, entries, lines, retirements, verdicts


def texts(connection: Connection, format: Format) -> Iterator[list[bytes]]:
    """Pages of the records that a version of this format holds, or has held."""
    held = select(entries.c.digest).join_from(entries, chains).where(chains.c.format == format)
    retired = select(retirements.c.digest).where(retirements.c.format == format)
    digests = connection.scalars(union(held, retired)).all()
    for start in range(0, len(digests), PAGE):
        page = select(lines.c.text).where(lines.c.digest.in_(digests[start : start + PAGE]))
        yield [*map(bytes, connection.scalars(page))]


def replace(connection: Connection, renewed: Mapping[bytes, bytes]) -> None:
    """`renewed` has the new text for each old digest. The old texts stay, as everything does."""
    if not renewed:
        return
    digests = {old: line_digest(text) for old, text in renewed.items()}
    add_lines(connection, {digests[old]: text for old, text in renewed.items()})
    # Only retirements are indexed by digest, so the others are found in one pass each.
    for table, key in ((entries, ("chain_id", "line", "since")), (verdicts, ("id",))):
        found = select(table.c.digest, *table.c[key]).where(table.c.digest.in_(digests))
        rows = [
            {"new": digests[bytes(old)], **{f"at_{n}": v for n, v in zip(key, place, strict=True)}}
            for old, *place in connection.execute(found)
        ]
        change = update(table).where(*(table.c[n] == bindparam(f"at_{n}") for n in key))
        if rows:
            connection.execute(change.values(digest=bindparam("new")), rows)
    names = {old.hex(): new.hex() for old, new in digests.items()}
    for row in connection.execute(select(retirements)).all():
        displaced = row.displaced and [[n, names.get(name, name)] for n, name in row.displaced]
        digest = digests.get(bytes(row.digest), row.digest)
        if (digest, displaced) != (row.digest, row.displaced):
            change = update(retirements).filter_by(package=row.package, digest=row.digest)
            new = {"digest": digest, "displaced": displaced, "generation": bump(connection)}
            connection.execute(change.values(new))


def rename_superseded(connection: Connection, schedules: Mapping[int, int]) -> None:
    """Drafts name the schedules that their trials were timed against."""
    for name, pairs in connection.execute(select(draft_logs.c.id, draft_logs.c.supersedes)).all():
        renamed = [[schedules.get(schedule, schedule), cost] for schedule, cost in pairs]
        if renamed != pairs:
            connection.execute(update(draft_logs).filter_by(id=name).values(supersedes=renamed))
