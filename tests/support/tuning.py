"""Real MetaSchedule traces, drawn from TVM's design spaces without measuring them."""

import sys
import types

import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

from tophub_server.compiler import records as wire

CPU = tvm.target.Target({"kind": "llvm", "num-cores": 2})
GPU = tvm.target.Target(
    {
        "kind": "cuda",
        "arch": "sm_70",
        "max_threads_per_block": 1024,
        "max_shared_memory_per_block": 49152,
    }
)


def draw(module, target, count=1, strategy="replay-trace", database=None, seed=1, space=None):
    # Importing the tensor intrinsics takes most of a minute, and these targets use none.
    intrinsics = "tvm.s_tir.tensor_intrin"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, intrinsics, types.ModuleType(intrinsics))
        context = ms.TuneContext(
            module,
            target=target,
            space_generator=space or "post-order-apply",
            search_strategy=strategy,
            rand_state=seed,
            num_threads=1,
        )
    context.pre_tuning(
        count, count, context.generate_design_space(), database, ms.cost_model.RandomModel(seed=0)
    )
    return [candidate.sch for candidate in context.generate_measure_candidates()]


def record_of(schedule, module, target, cost=0.001):
    return wire.scheduled_record(schedule, ms.database.Workload(module), target, [cost])
