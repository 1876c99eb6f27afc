"""Whole models after `tophub tune` beside onnxruntime, and our search beside TVM's own.

It tunes for half an hour, on one thread. If TOPHUB_BENCH_KEEP names a folder, what was tuned stays
there, and a second run repeats only the final timings.
"""

import json
import os
import statistics
import tempfile
import time
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tvm
from tvm.s_tir import meta_schedule as ms

from benchmarks import model_zoo
from benchmarks.harness import Row
from tests.support import rules
from tests.support.outputs import max_error
from tests.support.servers import Server
from tophub_server.client import Client
from tophub_server.compiler import kernel_builds, running, targets, traces
from tophub_server.compiler.frontend import load
from tophub_server.integrations.meta_schedule import Database, compile_model
from tophub_server.tuning.functions import asking
from tophub_server.tuning.functions.tuner import FunctionTuner
from tophub_server.tuning.incumbents import incumbent
from tophub_server.tuning.placements import Placement
from tophub_server.tuning.run import tune
from tophub_server.tuning.values import TuningOptions

MODELS = ("ResNet-18", "MobileNetV2", "MiniLM")
MODEL_SECONDS, KERNEL_SECONDS = 300, 60
MODEL_ROUNDS, KERNEL_ROUNDS = 100, 60
TARGET = targets.resolve(threads=1)


def measure():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("TOPHUB_BENCH_KEEP", scratch))
        with Server(folder / "server") as server:
            client = Client(server.url, server.token, cache=False)
            runs = {
                name: kept(folder / f"{name}.json", partial(tune_model, name, folder, client))
                for name in MODELS
            }
            searches = {
                f"{name}, {kernel['name']}": kept(
                    folder / f"{name}-{kernel['name']}.json",
                    partial(search_both, kernel["function"], client),
                )
                for name, run in runs.items()
                for kernel in run["costliest"]
            }
        yield from model_rows(runs, folder)
        yield from kernel_rows(searches)


def kept(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def tune_model(name, folder, client):
    onnx.save(model_zoo.MODELS[name](), folder / f"{name}.onnx")
    module = load(folder / f"{name}.onnx").module
    options = TuningOptions(name.lower().replace("-", ""), MODEL_SECONDS / 60, threads=1, jobs=1)
    kernels = asking.kernels_of(module, TARGET, options.package, client)
    started = time.monotonic()
    result = tune(kernels, options, client)
    seconds = time.monotonic() - started
    databases = {"before": None, "after": Database(options.package, client=client, suggest=True)}
    for when, database in databases.items():
        compile_model(module, TARGET, database).export_library(str(folder / f"{name}-{when}.so"))
    pairs = zip(kernels, result.kernels, strict=True)
    ranked = sorted(pairs, key=lambda pair: -pair[1].before_s * pair[1].calls)
    costliest = [{"name": kernel.name, "function": kernel.function} for kernel, _ in ranked[:2]]
    return {"seconds": seconds, "result": asdict(result), "costliest": costliest}


def search_both(function, client):
    """Each from nothing: ours in a package of its own."""
    kernel = asking.kernel_of(rules.kernel(module_of(function), TARGET, "kernel"))
    options = TuningOptions(f"k{kernel.workload[1]}", KERNEL_SECONDS / 60, threads=1, jobs=1)
    (tuned,) = tune([kernel], options, client).kernels
    trace = incumbent(kernel, options.package, client).schedule
    ours = {"trace": trace, "trials": tuned.trials}
    return {"function": function, "ours": ours, "stock": stock_search(function)}


def module_of(function):
    return ms.database.Workload.from_json(json.loads(function)).mod


def with_free_weights(function):
    """TVM's search, too, may pack the weights for nothing. They are the second argument."""
    marked = module_of(function)["main"].with_attr("layout_free_buffers", [1])
    return tvm.IRModule({"main": marked})


def stock_search(function):
    """TVM's default space, strategy and cost model.

    To its advantage, it is charged only CPU time, and none for importing its intrinsics; and its
    candidates are built and timed in this process, which is quicker than its builder and runner.
    """
    module = with_free_weights(function)
    context = ms.TuneContext(
        module,
        target=TARGET,
        space_generator="post-order-apply",
        search_strategy="evolutionary",
        num_threads=1,
        rand_state=1,
    )
    database, model = ms.database.MemoryDatabase(), ms.cost_model.XGBModel(num_tuning_cores=1)
    tuner_of(function)
    workload, trials = database.commit_workload(module), []
    deadline = time.process_time() + KERNEL_SECONDS
    context.pre_tuning(10**6, 64, context.generate_design_space(), database, model)
    while True:
        candidates, results = context.generate_measure_candidates(), []
        for each in candidates:
            if trials and time.process_time() > deadline:
                _, trace = min(trials, key=lambda trial: trial[0])
                return {"trace": traces.to_json(trace), "trials": len(trials)}
            (timer,) = timers(function, [each.sch])
            cost = min(timer(), timer())
            trials.append((cost, each.sch.trace))
            results.append(ms.runner.RunnerResult([cost], None))
            record = ms.database.TuningRecord(each.sch.trace, workload, [cost], TARGET)
            database.commit_tuning_record(record)
        context.notify_runner_results(candidates, results)
        model.update(context, candidates, results)


def model_rows(runs, folder):
    ratios = []
    for name, run in runs.items():
        times = model_times(name, folder)
        before, after, peer = times.min(axis=0)
        # The least of a model's times moves by several percent between runs, which is all the gain.
        change, _, against_peer = np.median(times[:, [1]] / times, axis=0)
        ratios.append(against_peer)
        kernels = run["result"]["kernels"]
        detail = (
            f"{before * 1e3:.1f} ms before, {after * 1e3:.1f} ms after, onnxruntime "
            f"{peer * 1e3:.1f} ms; {sum(each['trials'] for each in kernels)} trials in "
            f"{run['seconds']:.0f} s made {sum(each['kept'] for each in kernels)} of "
            f"{len(kernels)} kernels faster"
        )
        yield Row(f"{name}, tuned against untuned", change, "×", 1.0, detail=detail)
    mean, detail = statistics.geometric_mean(ratios), ", ".join(f"{r:.2f}×" for r in ratios)
    yield Row("Tuned models against onnxruntime", mean, "×", 1.25, 1.0, detail=detail)


def model_times(name, folder):
    path = folder / f"{name}.onnx"
    inputs = model_zoo.inputs(onnx.load(path))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    peer = partial(onnxruntime.InferenceSession(path, settings).run, None, inputs)
    running.use_threads(1)
    libraries = (folder / f"{name}-{when}.so" for when in ("before", "after"))
    ours = [running.Run(tvm.runtime.load_module(each), [*inputs.values()]) for each in libraries]
    for each in ours:
        assert max_error(each.outputs(), peer()) < 1e-3, f"{name} gives another output"
    return by_turns([partial(second_run, each) for each in (*ours, peer)], MODEL_ROUNDS)


def second_run(model):
    """The first brings its weights back into the cache, as far as they fit."""
    model()
    started = time.thread_time()
    model()
    return time.thread_time() - started


def kernel_rows(searches):
    for name, found in searches.items():
        ours, stock, function = found["ours"], found["stock"], found["function"]
        schedules = (
            traces.replay(ours["trace"], module_of(function)),
            traces.replay(stock["trace"], with_free_weights(function)),
        )
        mine, theirs = by_turns(timers(function, schedules), KERNEL_ROUNDS).min(axis=0)
        detail = (
            f"{mine * 1e3:.3f} ms after {ours['trials']} trials; "
            f"{theirs * 1e3:.3f} ms after {stock['trials']}"
        )
        yield Row(f"{name}, against MetaSchedule", mine / theirs, "×", 0.7, 0.5, detail=detail)


@cache
def tuner_of(function):
    kernel = asking.kernel_of(rules.kernel(module_of(function), TARGET, "kernel"))
    return FunctionTuner(asdict(kernel) | asdict(Placement("llvm", threads=1, rpc=None)))


def timers(function, schedules):
    return tuner_of(function).timers([kernel_builds.build(each.mod, TARGET) for each in schedules])


def by_turns(timers, rounds):
    return np.array([[timer() for timer in timers] for _ in range(rounds)])
