"""VTA: how fast records validate and suggestions come, and agreement with the reference stack."""

import random
import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import DATA, Row, median_seconds, seconds
from tests.support import vta
from tophub_server.validation.runner import Runner, RunnerSettings
from tophub_server.vta.suggest import suggest

# Axes with very many divisors. The last two have no legal config, so every candidate is tried.
AWKWARD = (
    vta.conv(720, 720, 720, 1),
    vta.conv(64, 64, (1080, 1920), 3, 1, 1),
    vta.dense(720_720, 720_720, 720_720),
    vta.conv(720, 720, 720_720, 3, 1, 1),
    vta.transposed(720, 720, (1, 719), 2),
)


def measure() -> Iterator[Row]:
    tuned = [answer for answer in vta.answers(DATA, "published") if answer.verdict == "correct"]
    yield _validation_time([answer for answer in tuned if answer.case.target.model == vta.PYNQ])
    yield _suggestion_time(tuned)
    yield _suggestion_bytes(tuned)
    with Runner() as runner:
        yield from _agreement(runner, "published", "defaults", "random")
        yield from _agreement(runner, "probes", "random-4x8")


def _validation_time(answers: list[vta.Answer]) -> Row:
    with Runner(RunnerSettings(jobs=1)) as runner:
        runner.validate([vta.dense(1, 1, 1).record])  # Starts the child.
        times = [seconds(partial(runner.validate, [answer.case.record])) for answer in answers]
    detail = f"{len(times)} published records in a warm child; the slowest {max(times):.2f} s"
    return Row("VTA validation, median", statistics.median(times), " s", 0.7, 0.1, detail=detail)


def _suggestion_time(answers: list[vta.Answer]) -> Row:
    rng = random.Random(0)
    cases = [*(x.case for x in answers), *(vta.random_workload(rng) for _ in range(200)), *AWKWARD]
    times = [1000 * median_seconds(partial(suggest, x.signature, x.target), 3) for x in cases]
    detail = f"{len(times)} workloads; the median {statistics.median(times):.2f} ms"
    return Row("VTA suggestion, slowest", max(times), " ms", 50, detail=detail)


def _suggestion_bytes(answers: list[vta.Answer]) -> Row:
    cases = [answer.case for answer in answers]
    plans = [vta.plan_of(vta.with_config(x, suggest(x.signature, x.target).config)) for x in cases]
    ratios = [
        plan.bytes_moved / vta.bytes_moved(answer.counters)
        for plan, answer in zip(plans, answers, strict=True)
    ]
    threaded = sum(plan.threads == 2 for plan in plans)
    return Row(
        "VTA bytes moved, suggested / tuned",
        statistics.geometric_mean(ratios),
        "×",
        1,
        detail=f"{len(ratios)} records; at most {max(ratios):.2f}×; {threaded} use two threads",
    )


def _agreement(runner: Runner, *names: str) -> Iterator[Row]:
    answers = [answer for name in names for answer in vta.answers(DATA, name)]
    pairs = list(zip(answers, runner.validate([x.case.record for x in answers]), strict=True))
    outcomes = [(theirs.verdict == "correct", ours.verdict == "correct") for theirs, ours in pairs]
    agreed = sum(theirs == ours for theirs, ours in outcomes)
    counted = [
        all(ours.metrics.get(name) == theirs.counters[name] for name in vta.COMPARED)
        for theirs, ours in pairs
        if theirs.counters
    ]
    sets = ", ".join(names)
    yield Row(
        f"VTA verdicts that agree ({sets})",
        100 * agreed / len(pairs),
        "%",
        99,
        higher_is_better=True,
        detail=f"{agreed} of {len(pairs)}",
    )
    yield Row(
        f"VTA faults missed, or counters unequal ({sets})",
        outcomes.count((False, True)) + counted.count(False),
        "",
        0,
        detail=f"{sum(not theirs for theirs, _ in outcomes)} faults, {len(counted)} runs counted",
    )
