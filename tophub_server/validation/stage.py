"""Lets an engine say that a kernel is running, so that a death is blamed on the right party."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tophub_server.core.verdicts import Evidence

listeners: list[Callable[[Evidence | None], None]] = []
"""Told of each change. A child process adds one that tells its parent."""


@contextmanager
def running(evidence: Evidence) -> Iterator[None]:
    """Wrap the execution of a built kernel, and nothing else.

    A crash inside is the kernel's. One outside may be ours or the compiler's, so its verdict
    carries no evidence and refutes nothing.
    """
    announce(evidence)
    try:
        yield
    finally:
        announce(None)


def announce(evidence: Evidence | None) -> None:
    for listener in listeners:
        listener(evidence)
