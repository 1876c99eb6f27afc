"""A tuning run that the server's workers do."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict

import msgspec

from tophub_server.client import Client
from tophub_server.core.errors import BadInput
from tophub_server.core.verdicts import Engine
from tophub_server.tuning.values import KernelToTune, TuningOptions, TuningProgress, TuningResult

_POLL_SECONDS = 0.5


def tune(
    kernels: Sequence[KernelToTune] | None,
    options: TuningOptions,
    engine: Engine,
    client: Client,
    progress: Callable[[TuningProgress], None],
    note: Callable[[str], None],
) -> TuningResult:
    """Tune these kernels, or else the open misses. The job goes on if this is interrupted."""
    job = client.start_tuning(
        options.package,
        None if kernels is None else [asdict(kernel) for kernel in kernels],
        minutes=options.minutes,
        threads=options.threads,
        draft=options.draft,
        engine=engine,
    )
    if devices := ", ".join(task["device"] for task in job["tasks"]):
        note(f"Job {job['id']} has {job['total']:,} kernels, for workers that have {devices}.")
    while job["status"] != "done":
        time.sleep(_POLL_SECONDS)
        job = client.tuning(job["id"])
        if running := next((task["progress"] for task in job["tasks"] if task["progress"]), None):
            progress(TuningProgress(**running))
    if job["refusal"]:
        raise BadInput(f"the results wait in the draft {job['draft']}: {job['refusal']}")
    return msgspec.convert(job, TuningResult)
