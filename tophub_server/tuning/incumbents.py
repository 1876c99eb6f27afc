"""What a build is given today, which is where tuning starts and what a winner must beat."""

from collections.abc import Sequence

from tophub_server.client import Client, ServerError
from tophub_server.core.records.record import mean_cost
from tophub_server.tuning.values import Incumbent, KernelToTune, TuningOptions


def own_source(options: TuningOptions, client: Client) -> str:
    """Where the results of earlier runs are: the draft if it exists, or else the package."""
    try:
        drafts = client.drafts(options.package) if options.draft else []
    except ServerError as error:
        if error.status != 404:
            raise
        return options.package
    is_there = any(draft["name"] == options.draft for draft in drafts)
    return options.destination if is_there else options.package


def incumbent(kernel: KernelToTune, source: str, client: Client) -> Incumbent:
    """What a build gets from `source`, or else from the packages that the kernel's builds read."""
    package = source.partition("@")[0]
    others = dict.fromkeys(each.partition("@")[0] for each in kernel.packages)
    sources = [source, *(other for other in others if other != package)]
    if kernel.function is None:
        return _template_incumbent(kernel, sources, package, client)
    # The legacy engine works without today's TVM.
    from tophub_server.tuning.functions import asking

    return asking.incumbent(kernel, sources, package, client)


def _template_incumbent(
    kernel: KernelToTune, sources: Sequence[str], package: str, client: Client
) -> Incumbent:
    query = {"target": kernel.target, "workload": kernel.workload}
    (result,) = client.lookup(
        [query], package=sources, suggest=True, count=False, prefer="device", missing_ok=True
    )
    # A record comes with a suggestion only if it is foreign.
    record = (result["suggestion"] or result)["record"]
    if record is None:
        return Incumbent()
    is_own = result["fit"] == "own" and result["source"]["package"] == package
    return Incumbent(record["config"]["entity"], mean_cost(record["result"][0]) if is_own else None)
