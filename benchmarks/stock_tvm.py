"""What a user of TVM alone runs, on any recent release: `stock_tvm.py tune|time MODEL [DATABASE]`.

A DATABASE is a folder, or else a package of ours. `time` prints the seconds of one run.
"""

import sys
import time
from pathlib import Path

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.relax_integration import compile_relax, tune_relax

TARGET = tvm.target.Target({"kind": "llvm", "mcpu": "haswell", "num-cores": 1})
TRIALS = 4
"""For each function."""


def imported(path):
    return from_onnx(onnx.load(path), {"image": [1, 3, 224, 224]})


def tune(path, folder):
    builder = meta_schedule.builder.LocalBuilder(timeout_sec=120)
    evaluator = meta_schedule.runner.EvaluatorConfig(number=1, repeat=2, min_repeat_ms=0)
    runner = meta_schedule.runner.LocalRunner(timeout_sec=60, evaluator_config=evaluator)
    limits = {"max_trials_per_task": TRIALS, "num_trials_per_iter": TRIALS}
    tools = {"builder": builder, "runner": runner, "strategy": "replay-trace", "seed": 1}
    with TARGET:
        fused = relax.get_pipeline("zero")(imported(path))
    tune_relax(fused, {}, TARGET, folder, 10**6, **limits, **tools)


def seconds(path, source=None):
    if source is None or Path(source).is_dir():
        kinds = meta_schedule.database
        database = kinds.JSONDatabase(work_dir=source) if source else kinds.MemoryDatabase()
    else:
        from tophub_server.integrations.meta_schedule import Database

        database = Database(source, port=False)
    module = imported(path)
    main = relax.VirtualMachine(compile_relax(database, module, TARGET, None), tvm.cpu())["main"]
    shape = [int(extent) for extent in module["main"].params[0].ty.shape]
    image = tvm.runtime.tensor(np.random.default_rng(0).standard_normal(shape, "float32"))
    times = []
    while len(times) < 2 or sum(times) < 5:
        start = time.thread_time()
        main(image)
        times.append(time.thread_time() - start)
    if hasattr(database, "summary"):
        print(database.summary().partition("\n")[0], file=sys.stderr)
    return min(times)


if __name__ == "__main__":
    print({"tune": tune, "time": seconds}[sys.argv[1]](*sys.argv[2:]))
