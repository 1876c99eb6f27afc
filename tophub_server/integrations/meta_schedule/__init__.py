"""Today's TVM as a client: a MetaSchedule database that tunes into, and compiles from, a server."""

from tophub_server import compiler  # noqa: F401 - it checks the version of TVM
from tophub_server.client.lock_file import LockError
from tophub_server.integrations.meta_schedule.compiling import WrongLibrary, compile_model
from tophub_server.integrations.meta_schedule.database import Database
from tophub_server.integrations.meta_schedule.outcomes import Outcome
from tophub_server.sources.lookups import MissingSchedule

__all__ = ["Database", "LockError", "MissingSchedule", "Outcome", "WrongLibrary", "compile_model"]
