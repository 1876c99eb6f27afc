"""The server that the command line talks to."""

import os
from urllib.parse import urlsplit

from tophub_server.client import Client
from tophub_server.client.api import DEFAULT_URL
from tophub_server.service.home import local_admin_token

TIMEOUT = 600.0
REFUSALS = (409, 413, 422)
"""The statuses with which the server says no to a log, rather than to its sender."""
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def address() -> tuple[str, str | None]:
    """Gives the server's URL and the token. A local admin token never goes to another machine."""
    url = os.environ.get("TOPHUB_URL") or DEFAULT_URL
    token = os.environ.get("TOPHUB_TOKEN")
    if not token and _is_local(url):
        token = os.environ.get("TOPHUB_ADMIN_TOKEN") or local_admin_token()
    return url, token


def _is_local(url: str) -> bool:
    try:
        return urlsplit(url).hostname in _LOOPBACK
    except ValueError:
        return False


def client() -> Client:
    return Client(*address(), timeout=TIMEOUT, cache=False)
