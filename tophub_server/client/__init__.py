"""The HTTP client. It needs Python 3.8 and the standard library alone."""

from tophub_server.client.api import Client
from tophub_server.client.transport import ServerError, TopHubError, Unreachable

__all__ = ["Client", "ServerError", "TopHubError", "Unreachable"]
