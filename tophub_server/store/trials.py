"""What tuning has tried, so that a later run goes on from there."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from tophub_server.core.records import line_digest
from tophub_server.store.database import Connection, select_as, upsert
from tophub_server.store.tables import trials


class Trial(NamedTuple):
    config: str
    cost: float | None
    error: str | None


def add(connection: Connection, package: str, tried: Sequence[tuple[int, Trial]]) -> None:
    """Stores trials, each under its kernel. A config that the kernel has is not added again."""
    shared = {"package": package, "created": time.time()}
    rows = [
        trial._asdict()
        | shared
        | {"kernel": kernel, "config_digest": line_digest(trial.config.encode())}
        for kernel, trial in tried
    ]
    if rows:
        connection.execute(upsert(connection, trials).on_conflict_do_nothing(), rows)


def of_kernel(connection: Connection, package: str, kernel: int) -> list[Trial]:
    """Lists a kernel's trials, oldest first."""
    query = select_as(Trial, trials).filter_by(package=package, kernel=kernel)
    return list(map(Trial._make, connection.execute(query.order_by(trials.c.id))))
