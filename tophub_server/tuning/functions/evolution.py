"""TVM's evolutionary search, for GPUs and for functions that no rule fits. A config is a trace."""

import json
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms

from tophub_server.compiler import records, traces
from tophub_server.formats.meta_schedule import FAILED_COST
from tophub_server.tuning.child.tuner import Costs

_GENERATION = 16
_POPULATION = 64
_MOST_TRIALS = 2**30
_INTRINSICS = "tvm.s_tir.tensor_intrin"


def text_of(trace: Any) -> str:
    return json.dumps(trace, separators=(",", ":"))


class EvolutionSearch:
    def __init__(self, module: Any, target: Any, threads: int) -> None:
        self._module = module
        if target.kind.name == "llvm":
            target = tvm.target.Target({**target.export(), "num-cores": threads})
        self._target = target
        self._database = ms.database.MemoryDatabase()
        self._model: Any = None
        self._context: Any = None
        self._learned: set[str] = set()
        self._queue: list[str] = []

    def propose(self, costs: Costs, hints: Sequence[str], count: int) -> list[str]:
        self._queue = [text for text in self._queue if text not in costs]
        if not self._queue:
            self._context = self._context or self._start(seed=len(costs) + 1)
            self._learn(costs)
            candidates = self._context.generate_measure_candidates() or ()
            texts = (text_of(traces.to_json(each.sch.trace)) for each in candidates)
            self._queue = [text for text in dict.fromkeys(texts) if text not in costs]
        return self._queue[:count]

    def _start(self, seed: int) -> Any:
        self._model = ms.cost_model.XGBModel(num_warmup_samples=_GENERATION, num_tuning_cores=1)
        # Named outright, since TVM's choice for some processors and GPUs needs the intrinsics.
        kind = "llvm" if self._target.kind.name == "llvm" else "cuda"
        generator = ms.space_generator.PostOrderApply(
            sch_rules=ms.ScheduleRule.create(kind),
            postprocs=ms.Postproc.create(kind),
            mutator_probs=ms.Mutator.create(kind),
        )
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION, init_min_unmeasured=_GENERATION, genetic_num_iters=3
        )
        with without_intrinsics():
            context = ms.TuneContext(
                self._module,
                target=self._target,
                space_generator=generator,
                search_strategy=strategy,
                num_threads=1,
                rand_state=seed,
            )
        spaces = context.generate_design_space()
        context.pre_tuning(_MOST_TRIALS, _GENERATION, spaces, self._database, self._model)
        return context

    def _learn(self, costs: Costs) -> None:
        workload, arguments = (
            self._database.commit_workload(self._module),
            records.arguments(self._module),
        )
        candidates, results = [], []
        for text, cost in costs.items():
            # Only what this search made can be mutated by it.
            if text in self._learned or '"EnterPostproc"' not in text:
                continue
            self._learned.add(text)
            with suppress(*traces.TVM_ERRORS):
                schedule, seconds = (
                    traces.replay(json.loads(text), self._module),
                    cost or FAILED_COST,
                )
                record = records.scheduled_record(schedule, workload, self._target, [seconds])
                self._database.commit_tuning_record(record)
                if cost:
                    candidates.append(ms.MeasureCandidate(schedule, arguments))
                    results.append(ms.runner.RunnerResult([seconds], None))
        self._model.update(self._context, candidates, results)


@contextmanager
def without_intrinsics() -> Iterator[None]:
    """TVM's tuner imports its tensor intrinsics, which takes most of a minute."""
    stand_in = types.ModuleType(_INTRINSICS)
    sys.modules.setdefault(_INTRINSICS, stand_in)
    try:
        yield
    finally:
        if sys.modules[_INTRINSICS] is stand_in:
            del sys.modules[_INTRINSICS]
