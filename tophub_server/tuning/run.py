"""A tuning run: measure each kernel once, search where time is at stake, check, and publish."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from tophub_server.client import Client, ServerError
from tophub_server.core.errors import BadInput
from tophub_server.core.records.hashed import is_hashed
from tophub_server.core.records.traits import traits_of
from tophub_server.core.tuned import Skipped, Tuned
from tophub_server.formats.meta_schedule import META_SCHEDULE
from tophub_server.tuning.contest import Contest, Tools
from tophub_server.tuning.incumbents import incumbent, own_source
from tophub_server.tuning.ledger import Ledger
from tophub_server.tuning.misses import Claims
from tophub_server.tuning.places import NotHere, Place, place_for
from tophub_server.tuning.values import Kernel, Options, Progress, Result
from tophub_server.tuning.workshop import Failed, Workshop
from tophub_server.validation import case
from tophub_server.validation.runner import Runner, RunnerSettings

_LEAST_CHECK = 0.25
"""The check of a tiny kernel is mostly builds, and takes about this share of a large one's."""
_FEW_KERNELS = 4
_MOST_HINTS = 12


def tune(
    kernels: Sequence[Kernel],
    options: Options,
    client: Client,
    progress: Callable[[Progress], None] = lambda _: None,
) -> Result:
    """Tune the kernels that this machine is the device of, and make one version or one draft.

    Trials are stored as they are made. So an exception, from `progress` or from Ctrl-C, loses
    none of them: it publishes nothing, and leaves the misses open.
    """
    checks = case.ValidationOptions(
        rpc=options.rpc, device_model=options.device, python=options.python
    )
    with ExitStack() as stack:
        tools = Tools(
            stack.enter_context(Workshop(options)),
            stack.enter_context(Runner(RunnerSettings(checks, jobs=1))),
            Ledger(client, options.package),
        )
        contests, skipped = _sort_out(kernels, options, tools)
        if contests:
            _require_format(contests[0].kernel, options.package, client)
        claims = Claims(client, (contest.kernel for contest in contests))
        stack.callback(claims.release)
        stack.callback(tools.ledger.flush)

        def report(stage: Any, contest: Contest, share: float) -> None:
            tools.ledger.flush()
            claims.renew()
            before, after = map(sum, zip(*(each.seconds for each in contests), strict=True))
            trials = sum(each.trials for each in contests)
            progress(
                Progress(stage, contest.kernel.name, share, trials, before / after if after else 1)
            )

        source = own_source(options, client)
        started, budget = time.monotonic(), options.minutes * 60
        results: dict[Contest, tuple[Tuned, bytes]] = {}
        for number, contest in enumerate(contests):
            report("measuring", contest, number / len(contests))
            try:
                contest.open()
                contest.start(incumbent(contest.kernel, source, client))
            except Failed as failure:
                results[contest] = contest.failure(str(failure)), b""
        running = [contest for contest in contests if contest not in results]
        if time.monotonic() < started + budget:
            deadline = started + budget - min(_seconds_to_check(running), budget / 2)
            _search(running, deadline, report)
        for number, contest in enumerate(running):
            report("checking", contest, number / len(running))
            results[contest] = contest.finish()

        tuned = tuple(results[contest][0] for contest in contests)
        log = b"".join(results[contest][1] for contest in contests)
        version = _publish(log, tuned, options, client)
        for contest, result in zip(contests, tuned, strict=True):
            if result.after_s is None:
                claims.settle(contest.kernel, "given_up", result.note)
            else:
                claims.settle(contest.kernel, "answered", f"tuned into {options.destination}")
        return Result(tuned, version, tuple(skipped), options.draft if log else None)


def _sort_out(
    kernels: Sequence[Kernel], options: Options, tools: Tools
) -> tuple[list[Contest], list[Skipped]]:
    contests, skipped = [], []
    places: dict[str, Place | str] = {}
    for kernel in kernels:
        obstacle = _obstacle(kernel, options)
        if obstacle is None and kernel.target not in places:
            try:
                places[kernel.target] = place_for(kernel.target, options, tools.workshop)
            except NotHere as reason:
                places[kernel.target] = str(reason)
        place = obstacle or places[kernel.target]
        if isinstance(place, Place):
            contests.append(Contest(kernel, place, tools))
        else:
            skipped.append(Skipped(kernel.name, place))
    return contests, skipped


def _require_format(kernel: Kernel, package: str, client: Client) -> None:
    """The upload would be refused, but only once all the tuning is done."""
    try:
        held = traits_of(client.version(package)["format"])
    except ServerError as error:
        if error.status != 404:
            raise
        return
    if held is not (made := traits_of(kernel.workload[0])):
        raise BadInput(
            f"{package} holds {held.title} records, and this run would make {made.title} ones; "
            "name another package"
        )


def _obstacle(kernel: Kernel, options: Options) -> str | None:
    if not is_hashed(kernel.workload):
        needs = "it is an AutoTVM template, for --engine legacy"
        return None if options.engine == "legacy" else needs
    if kernel.workload[0] != META_SCHEDULE:
        return "an Ansor key names its computation, but does not hold it"
    if options.engine == "legacy":
        return "it is a MetaSchedule function, for --engine current"
    return None if kernel.function else "its function is not known; build with a token to send it"


def _seconds_to_check(contests: Sequence[Contest]) -> float:
    """An estimate, from one check of the slowest kernel. Its reference is what takes the time."""
    timed = sorted((each for each in contests if each.leader), key=lambda each: each.cost)
    if len(timed) < _FEW_KERNELS:
        return 0.0
    timed[0].check()  # This one pays for starting the validator.
    shares = [max(each.cost / timed[-1].cost, _LEAST_CHECK) for each in timed[1:]]
    started = time.monotonic()
    timed[-1].check()
    return (time.monotonic() - started) * sum(shares)


def _search(
    contests: Sequence[Contest], deadline: float, report: Callable[[Any, Contest, float], None]
) -> None:
    started = time.monotonic()
    hints: list[str] = []
    while (now := time.monotonic()) < deadline:
        waiting = [contest for contest in contests if not contest.is_exhausted]
        if not waiting:
            return
        contest = max(waiting, key=lambda each: each.priority)
        report("searching", contest, (now - started) / (deadline - started))
        leader = contest.leader
        contest.search(hints)
        if contest.leader and contest.leader != leader:
            hints = [contest.leader, *(hint for hint in hints if hint != leader)][:_MOST_HINTS]


def _publish(
    log: bytes, tuned: Sequence[Tuned], options: Options, client: Client
) -> dict[str, Any] | None:
    if not log:
        return None
    faster, stored = sum(each.kept for each in tuned), sum(each.stored for each in tuned)
    message = f"tophub tune: {faster} faster, {stored - faster} measured"
    version = client.upload(
        options.package, log, message=message, draft=options.draft, remeasured=True
    )
    return None if options.draft else version
