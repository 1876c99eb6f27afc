"""Tokens, of which only the hashes are stored."""

from typing import NamedTuple

from sqlalchemy import select, update

from tophub_server.store.database import Connection, bump, upsert
from tophub_server.store.tables import secrets, tokens


class Token(NamedTuple):
    name: str
    sha256: str
    packages: list[str]
    created: float
    revoked: bool
    drafts_only: bool = False


def add(connection: Connection, token: Token) -> bool:
    """Stores a token, and says whether its name was free."""
    bump(connection)
    new = upsert(connection, tokens).values(token._asdict()).on_conflict_do_nothing()
    return connection.execute(new.execution_options(preserve_rowcount=True)).rowcount > 0


def revoke(connection: Connection, name: str) -> bool:
    """Revokes a token, and says whether there was one."""
    bump(connection)
    change = update(tokens).where(tokens.c.name == name).values(revoked=True)
    return connection.execute(change).rowcount > 0


def every(connection: Connection) -> list[Token]:
    return list(map(Token._make, connection.execute(select(tokens).order_by(tokens.c.created))))


def signing_key(connection: Connection) -> bytes:
    return bytes(connection.execute(select(secrets.c.value).filter_by(name="tasks")).scalar_one())
