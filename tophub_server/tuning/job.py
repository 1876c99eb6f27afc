"""What a worker's child serves: it describes the machine, or does one task of a tuning job."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from tophub_server.client import Client, TopHubError
from tophub_server.core.errors import BadInput
from tophub_server.core.records.keys import freeze
from tophub_server.execution.protocol import CallFailed, Refusal, report
from tophub_server.tuning import run
from tophub_server.tuning.misses import kernels_for
from tophub_server.tuning.pool import TuningPool
from tophub_server.tuning.values import KernelToTune, TuningOptions
from tophub_server.validation.case import rpc_address

_TIMEOUT = 600.0


@contextmanager
def _foreseen_errors() -> Iterator[None]:
    try:
        yield
    except (BadInput, CallFailed, TopHubError) as error:
        raise Refusal(str(error)) from None


@_foreseen_errors()
def describe(options: dict[str, Any]) -> Any:
    """The processor, and the GPU if there is one."""
    where = {"rpc": rpc_address(options["rpc"]), "own_triple": None}
    with TuningPool(TuningOptions("", **options)) as pool:
        pool.start()
        with suppress(CallFailed):
            return pool.ask("describe", kind="cuda", **where)
        return pool.ask("describe", kind="llvm", **where)


@_foreseen_errors()
def tune(
    wanted: list[dict[str, Any]], options: dict[str, Any], url: str, token: str
) -> dict[str, Any]:
    """Do one tuning run. Each of `wanted` is a miss or a kernel."""
    client = Client(url, token, timeout=_TIMEOUT, cache=False)
    misses = [each for each in wanted if "id" in each]
    kernels = [
        KernelToTune(**each | {"workload": freeze(each["workload"])})
        for each in wanted
        if "id" not in each
    ]
    result = run.tune(
        [*kernels, *kernels_for(misses, client)],
        TuningOptions(**options),
        client,
        lambda progress: report(asdict(progress)),
    )
    return asdict(result)
