"""Tune the starter packages on this CPU with TVM 0.19's own AutoTVM templates.

Usage: .venv-tvm019/bin/python schedules/tune.py [starter-cpu] [starter-resnet18]
"""

import math
import os
import random
import sys
import time
from pathlib import Path

os.environ["TVM_NUM_THREADS"] = "1"
os.environ["TOPHUB_LOCATION"] = "NONE"

import numpy as np
import tvm
import tvm.topi  # Registers the templates.
from tvm import autotvm

PROCESSOR = f"-mcpu={tvm.target.codegen.llvm_get_system_cpu()}"
X86 = f"llvm {PROCESSOR}"
# TVM's only CPU template for transposed convolution is Arm's. It runs on any processor.
ARM_TEMPLATES = f"llvm -device=arm_cpu {PROCESSOR}"

LARGEST_TILE = 512
"""Output elements. Larger tiles spill every register and can take minutes to compile."""


def tensor(*shape):
    return ("TENSOR", shape, "float32")


def conv(channels, size, filters, kernel, stride):
    operands = tensor(1, channels, size, size), tensor(filters, channels, kernel, kernel)
    window = (stride, stride), (kernel // 2,) * 4, (1, 1)
    return X86, "conv2d_NCHWc.x86", (*operands, *window, "NCHW", "NCHW", "float32")


def depthwise(channels, size):
    operands = tensor(1, channels, size, size), tensor(channels, 1, 3, 3)
    window = (1, 1), (1, 1, 1, 1), (1, 1)
    return X86, "depthwise_conv2d_NCHWc.x86", (*operands, *window, "NCHW", "NCHW", "float32")


def transposed(channels, size, filters, kernel, output_padding):
    operands = tensor(1, channels, size, size), tensor(channels, filters, kernel, kernel)
    rest = (2, 2), (1, 1, 1, 1), "float32", (output_padding, output_padding)
    return ARM_TEMPLATES, "conv2d_transpose_nchw.arm_cpu", (*operands, *rest)


GENERATOR = [transposed(128, 4, 64, 4, 0), transposed(64, 8, 32, 4, 0), transposed(32, 16, 3, 4, 0)]
RESNET18 = [
    conv(3, 224, 64, 7, 2),
    conv(64, 56, 64, 3, 1),
    conv(64, 56, 128, 3, 2),
    conv(64, 56, 128, 1, 2),
    conv(128, 28, 128, 3, 1),
    conv(128, 28, 256, 3, 2),
    conv(128, 28, 256, 1, 2),
    conv(256, 14, 256, 3, 1),
    conv(256, 14, 512, 3, 2),
    conv(256, 14, 512, 1, 2),
    conv(512, 7, 512, 3, 1),
]


def tile_size(config):
    splits = ("tile_oc", "tile_co", "tile_oh", "tile_ow")
    knobs = config.to_json_dict()["entity"]
    return math.prod(value[-1] for name, kind, value in knobs if name in splits and kind == "sp")


def measure(task, config):
    """The three fastest of twenty timings: on a shared machine the others are disturbed."""
    started = time.time()
    with task.target:
        schedule, tensors = task.instantiate(config)
    # With recent LLVMs, TVM 0.19 writes invalid debug information for a shared vector expression.
    with tvm.transform.PassContext(config={"tir.disable_cse_tir": True}):
        module = tvm.build(schedule, tensors, target=task.target)
    values = np.random.default_rng(0)
    arrays = [tvm.nd.array(values.random([int(n) for n in t.shape], "float32")) for t in tensors]
    timer = module.time_evaluator(module.entry_name, tvm.cpu(), number=1, repeat=20)
    costs = tuple(sorted(timer(*arrays).results)[:3])
    return autotvm.MeasureResult(costs, 0, time.time() - started, time.time())


def search(layer, trials):
    """Records, fastest first: random configs for half the trials, then neighbours of the best."""
    target, template, arguments = layer
    task = autotvm.task.create(template, arguments, target=target)
    space = task.config_space
    random.seed(0)
    np.random.seed(0)
    results, best = {}, None
    while len(results) < trials:
        explore = best is None or len(results) < trials // 2 or random.random() < 0.1
        index = int(space.get_rand_index() if explore else space.random_walk(best))
        if index not in results and tile_size(space.get(index)) <= LARGEST_TILE:
            results[index] = measure(task, space.get(index))
            best = min(results, key=lambda tried: np.mean(results[tried].costs))
    print(f"{np.mean(results[best].costs) * 1e3:8.3f} ms  {template} {arguments[:2]}", flush=True)
    records = [(autotvm.MeasureInput(task.target, task, space.get(i)), results[i]) for i in results]
    return sorted(records, key=lambda record: np.mean(record[1].costs))


def tune(layer, trials):
    return search(layer, trials)[0]


def without_output_padding(record):
    """The same measurement under the key that TVM used before it had `output_padding`."""
    measured, result = record
    *arguments, output_padding = measured.task.args
    assert output_padding == (0, 0), "the older key cannot spell any other output_padding"
    task = autotvm.task.Task(measured.task.name, tuple(arguments))
    return measured._replace(task=task), result


def write(name, records):
    lines = (autotvm.record.encode(*record) + "\n" for record in records)
    Path(__file__).with_name(name).write_text("".join(lines))


def starter_cpu():
    generator = [tune(layer, 24) for layer in GENERATOR]
    rekeyed = [without_output_padding(record) for record in generator]
    kept = tune(conv(3, 32, 32, 3, 1), 16)
    removed = tune(conv(32, 32, 32, 5, 1), 8)
    added = [tune(transposed(64, 8, 32, 3, 1), 24), tune(depthwise(64, 16), 16)]
    # So that the diff has a gain and a loss, one version of each holds a poor trial.
    faster, slower = search(conv(32, 32, 64, 3, 2), 16), search(conv(64, 16, 64, 1, 1), 16)
    write("starter-cpu_v0.01.log", [*rekeyed, kept, faster[12], slower[0], removed])
    write("starter-cpu_v0.02.log", [*generator, kept, faster[0], slower[12], *added])


def starter_resnet18():
    write("starter-resnet18_v0.01.log", [tune(layer, 16) for layer in RESNET18])


PACKAGES = {"starter-cpu": starter_cpu, "starter-resnet18": starter_resnet18}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PACKAGES):
        sys.exit(__doc__)
    # As in AutoTVM's tuners, weights are taken as already packed.
    autotvm.GLOBAL_SCOPE.in_tuning = True
    for package in sys.argv[1:] or PACKAGES:
        PACKAGES[package]()
