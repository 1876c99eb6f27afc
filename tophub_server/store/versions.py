"""Packages and their versions."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from sqlalchemy import ColumnElement, Row, and_, insert, select, update

from tophub_server.core.findings import Finding
from tophub_server.core.records import Format
from tophub_server.core.records.index import Staged
from tophub_server.core.versions import DraftName, Number
from tophub_server.store.database import Connection, bump, upsert
from tophub_server.store.tables import chains, packages, versions

Origin = Literal["import", "upload", "retire", "revert"]


@dataclass(frozen=True, slots=True)
class Content:
    """The records of a version. They never change."""

    chain_id: int
    step: int
    format: Format
    records: int
    last_line: int
    overlay: "Overlay | None" = None


class Overlay:
    """A draft's records, by the line that each takes in the stored step or after it."""

    def __init__(self, records: Mapping[int, Staged]) -> None:
        self.records = dict(sorted(records.items()))
        self.lines_of: dict[int, list[int]] = {}
        """The draft's lines, by signature, by key and by the first sort key."""
        for line, staged in self.records.items():
            for key in {staged.summary.signature, staged.summary.key, staged.position[0]}:
                self.lines_of.setdefault(key, []).append(line)


@dataclass(frozen=True, slots=True)
class Version:
    """A stored version, or a draft laid over the newest."""

    package: str
    number: Number | DraftName
    origin: Origin
    content: Content
    sha256: str
    log_id: int | None
    message: str
    publisher: str
    tvm_version: str | None
    created: float
    yank_reason: str | None = None
    reverted_to: str | None = None

    @property
    def rank(self) -> Number:
        """The version's place among its package's. A draft comes after them all."""
        return self.number if isinstance(self.number, Number) else Number(10**9, 0)

    @property
    def is_verbatim(self) -> bool:
        """Whether the version's file is a kept log, byte for byte."""
        return self.origin in ("import", "revert") and self.log_id is not None

    def __str__(self) -> str:
        return f"{self.package}@{self.number}"

    def to_json(self, findings: Sequence[Finding] | None = None) -> dict[str, Any]:
        """Lists of versions leave the findings out."""
        described = {
            "package": self.package,
            "version": str(self.number),
            "records": self.content.records,
            "sha256": self.sha256,
            "format": self.content.format,
            "origin": self.origin,
            "message": self.message,
            "publisher": self.publisher,
            "tvm_version": self.tvm_version,
            "created": self.created,
            "yanked": self.yank_reason,
        }
        if findings is None:
            return described
        return described | {"findings": [finding.to_json() for finding in findings]}


_OWN_COLUMNS = [field.name for field in fields(Version) if field.name in versions.c]
_CONTENT_COLUMNS = [field.name for field in fields(Content) if field.name in versions.c]
_COLUMNS = select(*(c for c in versions.c if c.name != "findings"), chains.c.format).join_from(
    versions, chains
)


def add_package(connection: Connection, name: str) -> None:
    row = {"name": name, "created": time.time()}
    connection.execute(upsert(connection, packages).on_conflict_do_nothing(), row)


def add(connection: Connection, version: Version, findings: Sequence[Finding]) -> None:
    row = {name: getattr(version, name) for name in _OWN_COLUMNS}
    row |= {name: getattr(version.content, name) for name in _CONTENT_COLUMNS}
    row |= version.rank._asdict()
    row |= {"findings": [finding.to_json() for finding in findings], "generation": bump(connection)}
    connection.execute(insert(versions), row)


def changed_since(connection: Connection, generation: int) -> list[Version]:
    rows = connection.execute(_COLUMNS.where(versions.c.generation > generation))
    return [_version(row) for row in rows]


def get(connection: Connection, package: str, number: Number) -> Version | None:
    row = connection.execute(_COLUMNS.where(_is(package, number))).first()
    return None if row is None else _version(row)


def newest(connection: Connection, package: str, *, even_yanked: bool = False) -> Version | None:
    query = _COLUMNS.where(versions.c.package == package)
    if not even_yanked:
        query = query.where(versions.c.yank_reason.is_(None))
    ordered = query.order_by(versions.c.major.desc(), versions.c.minor.desc())
    row = connection.execute(ordered.limit(1)).first()
    return None if row is None else _version(row)


def findings(connection: Connection, version: Version) -> list[Finding]:
    query = select(versions.c.findings).where(_is(version.package, version.rank))
    return [Finding.from_json(item) for item in connection.execute(query).scalar_one()]


def set_findings(connection: Connection, version: Version, found: Sequence[Finding]) -> None:
    change = update(versions).where(_is(version.package, version.rank))
    connection.execute(change.values(findings=[finding.to_json() for finding in found]))


def set_yank(connection: Connection, version: Version, reason: str | None) -> None:
    change = update(versions).where(_is(version.package, version.rank))
    connection.execute(change.values(yank_reason=reason, generation=bump(connection)))


def _is(package: str, number: Number) -> ColumnElement[bool]:
    return and_(
        versions.c.package == package,
        versions.c.major == number.major,
        versions.c.minor == number.minor,
    )


def _version(row: Row[*tuple[Any, ...]]) -> Version:
    content = Content(row.chain_id, row.step, row.format, row.records, row.last_line)
    own = {name: getattr(row, name) for name in _OWN_COLUMNS}
    return Version(number=Number(row.major, row.minor), content=content, **own)
