"""The HTTP client. It needs Python 3.8 and the standard library alone."""

from tophub_server.client.api import Client
from tophub_server.client.errors import NotCached, ServerError, TopHubError, Unreachable
from tophub_server.client.spool import Spool

__all__ = ["Client", "NotCached", "ServerError", "Spool", "TopHubError", "Unreachable"]
