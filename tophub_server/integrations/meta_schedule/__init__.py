"""Today's TVM as a client: a MetaSchedule database that tunes into, and compiles from, a server."""

from tophub_server.client.lock_file import LockError
from tophub_server.compiler.compiling import compile_model
from tophub_server.integrations.meta_schedule import requirements  # noqa: F401 - it checks
from tophub_server.integrations.meta_schedule.database import Database
from tophub_server.integrations.meta_schedule.outcomes import MissingSchedule, Outcome

__all__ = ["Database", "LockError", "MissingSchedule", "Outcome", "compile_model"]
