"""Today's TVM as a client: a MetaSchedule database that tunes into, and compiles from, a server."""

from tophub_server.integrations.meta_schedule.database import Database, MissingSchedule, Outcome

__all__ = ["Database", "MissingSchedule", "Outcome"]
