"""Runs under TVM 0.19. A record on standard input is built; an empty line times the last build."""

import sys

import numpy as np
import tvm
import tvm.topi  # Registers the templates.
from tvm import autotvm


def build(line):
    measured, _ = autotvm.record.decode(line)
    keys = ",".join(measured.target.keys)
    target = tvm.target.Target(
        f"llvm -keys={keys} -mcpu={tvm.target.codegen.llvm_get_system_cpu()}"
    )
    task = autotvm.task.create(measured.task.name, measured.task.args, target)
    with target:
        schedule, tensors = task.instantiate(measured.config)
    module = tvm.build(schedule, tensors, target=target)
    arrays = [tvm.nd.array(np.ones([int(n) for n in t.shape], t.dtype)) for t in tensors]
    timer = module.time_evaluator(module.entry_name, tvm.cpu(), number=1, repeat=2)
    return lambda: timer(*arrays).min


def main():
    autotvm.GLOBAL_SCOPE.in_tuning = True
    for line in sys.stdin:
        if line.strip():
            time = build(line)
        print(time(), flush=True)


if __name__ == "__main__":
    main()
