"""What the client raises."""

from __future__ import annotations

from typing import Any

PASSING_STATUSES = (429, 502, 503, 504)
"""These statuses come from a server that is busy or restarting, or from its proxy."""


class TopHubError(Exception):
    """The base of all that the client raises."""


class Unreachable(TopHubError):
    """No whole answer came."""


class NotCached(Unreachable):
    """The server is down, and the cache lacks some answers. `results` has None for those."""

    def __init__(self, message: str, results: list[dict[str, Any] | None]) -> None:
        super().__init__(message)
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.results)


class ServerError(TopHubError):
    """The server answered with an error; `problem` is its RFC 9457 document."""

    def __init__(self, status: int, problem: dict[str, Any]) -> None:
        super().__init__(problem.get("detail") or f"HTTP status {status}")
        self.status = status
        self.problem = problem
        self.findings: list[dict[str, Any]] = problem.get("findings", [])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.problem)


def is_outage(error: TopHubError) -> bool:
    """Tell whether the server failed, as opposed to saying no."""
    if isinstance(error, ServerError):
        return error.status >= 500 or error.status in PASSING_STATUSES
    return isinstance(error, Unreachable)
