"""What a build asks for, and what it is given. This runs in the tuner's own process."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from tvm.s_tir.meta_schedule.database import Workload

from tophub_server.client import Client
from tophub_server.compiler import preparing, targets, traces
from tophub_server.core.errors import BadInput
from tophub_server.formats.meta_schedule import META_SCHEDULE
from tophub_server.integrations.meta_schedule import Database, trials, wire
from tophub_server.tuning.values import Incumbent, Kernel
from tophub_server.tuning.workshop import Failed


@contextmanager
def _quietly() -> Iterator[None]:
    """A build warns of each miss, and of a package that does not exist. Neither is news here."""
    logger = logging.getLogger("tophub_server.meta_schedule")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@_quietly()
def kernels_of(module: Any, target: Any, source: str, client: Client) -> list[Kernel]:
    """The kernels that `tophub build` makes of a Relax module, with `source` as its package."""
    try:
        prepared = preparing.prepare(module, target, _database(client, [source]))
    except traces.TVM_ERRORS as error:
        raise BadInput(f"TVM cannot compile it: {traces.cause(error)}") from None
    return [kernel_of(each.name, each.module, target, each.calls) for each in prepared.kernels]


def kernel_of(name: str, module: Any, target: Any, calls: int = 1) -> Kernel:
    function = [str(part) for part in Workload(module).as_json()]
    workload = (META_SCHEDULE, function[0])
    return Kernel(name, wire.target_text(target), workload, json.dumps(function), calls)


@_quietly()
def incumbent(kernel: Kernel, sources: Sequence[str], package: str, client: Client) -> Incumbent:
    module = Workload.from_json(json.loads(kernel.function or "")).mod
    database = _database(client, sources)
    try:
        record = database.query_tuning_record(module, targets.resolve(kernel.target), kernel.name)
    except traces.TVM_ERRORS as error:
        raise Failed(f"a build fails on it: {traces.cause(error)}") from None
    if record is None:
        return Incumbent()
    outcome = database.outcomes[-1]
    is_own = outcome.status == "hit" and outcome.fit == "own"
    is_stored = is_own and outcome.source.startswith(f"{package}@")
    return Incumbent(traces.to_json(record.trace), trials.cost(record) if is_stored else None)


def _database(client: Client, sources: Sequence[str]) -> Any:
    return Database(sources, client=cast(Client, _Uncounted(client)), suggest=True)


class _Uncounted:
    """A client whose lookups add nothing to the miss list."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def lookup(self, *arguments: Any, **options: Any) -> Any:
        options["count"] = False
        return self._client.lookup(*arguments, **options)

    def send_function(self, *arguments: Any, **options: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)
