"""AutoTVM as a client: a dispatch context to build with, and a callback to tune with.

It needs Python 3.8, the standard library, and a TVM that has AutoTVM (0.19 was the last).
"""

from tophub_server.client.lock_file import LockError
from tophub_server.integrations.autotvm.context import TopHub
from tophub_server.integrations.autotvm.outcomes import MissingSchedule, Outcome
from tophub_server.integrations.autotvm.uploader import Uploader

__all__ = ["LockError", "MissingSchedule", "Outcome", "TopHub", "Uploader"]
