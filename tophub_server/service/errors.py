"""The ways in which a use case says no. Their messages are shown as they are."""

from collections.abc import Sequence

from tophub_server.core.findings import Finding


class NotFound(Exception):
    pass


class Conflict(Exception):
    pass


class Unauthorized(Exception):
    pass


class Forbidden(Exception):
    pass


class Unavailable(Exception):
    pass


class Refused(Exception):
    """A log was read, and is not published because of `findings`."""

    def __init__(self, message: str, findings: Sequence[Finding]) -> None:
        super().__init__(message)
        self.findings = findings
