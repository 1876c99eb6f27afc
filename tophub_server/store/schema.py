"""Brings a database to today's schema."""

from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from tophub_server.bundled import bundled
from tophub_server.core.errors import BadInput
from tophub_server.store.database import Database

_MIGRATION_LOCK = 0x746F70687562


def upgrade(database: Database) -> None:
    """Migrate in one transaction, which is safe for several processes to start at once."""
    config = Config()
    config.set_main_option("script_location", str(bundled("migrations")).replace("%", "%%"))
    with database.migrating() as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise BadInput(
                f"this database was written by a newer tophub-server; upgrade this one ({error})"
            ) from None
