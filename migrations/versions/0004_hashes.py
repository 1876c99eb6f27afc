"""The records of functions are indexed by their hashes, since their signatures are now others.

The server reads the signatures from the stored modules when it starts.
"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    is_function = sa.text("template = 'meta_schedule'")
    op.create_index(
        op.f("ix_entries_chain_id_key"),
        "entries",
        ["chain_id", "key"],
        sqlite_where=is_function,
        postgresql_where=is_function,
    )
