"""Asks TVM 0.19 about keys. Runs in that TVM's interpreter: `python FILE JOB < JSON > JSON`."""

import itertools
import json
import logging
import random
import sys

import tvm
from tvm import autotvm, relay
from tvm.relay.backend import te_compiler


def as_tuples(value):
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def trials(tasks):
    """For each task, log lines with configs that the tuner would try; none if TVM refuses it."""
    chance, lines = random.Random(0), []
    result = autotvm.MeasureResult((0.001,), 0, 1.0, 0.0)
    for target, (name, *arguments) in tasks:
        try:
            task = autotvm.task.create(name, as_tuples(arguments), target)
        except Exception:  # It needs another dtype, a GPU or a library.
            continue
        space = task.config_space
        indexes = (chance.randrange(space.range_length) for _ in range(2000))
        for index in itertools.islice(filter(space.is_index_valid, indexes), 12):
            trial = autotvm.MeasureInput(task.target, task, space.get(index))
            lines.append(autotvm.record.encode(trial, result))
    return lines


def relay_call(operator):
    """A call of the operator, given by a signature's family and fields."""
    fields = operator["fields"]
    names = ("data", "kernel" if "kernel" in fields else "weight")
    operands = [relay.var(name, shape=fields[name][1], dtype=fields[name][2]) for name in names]
    if operator["family"] == "batch_matmul":
        return relay.nn.batch_matmul(*operands)
    shared = {name: fields[name] for name in ("strides", "padding", "out_dtype")}
    if operator["family"] == "conv":
        return relay.nn.conv2d(*operands, dilation=fields["dilation"], **shared)
    return relay.nn.conv2d_transpose(*operands, output_padding=fields["output_padding"], **shared)


def finds(operator, target):
    """Whether Relay, choosing an implementation as a build does, finds a tuned record."""
    call = relay.transform.InferType()(tvm.IRModule.from_expr(relay_call(operator)))["main"].body
    inputs = [tvm.te.placeholder(a.checked_type.shape, a.checked_type.dtype) for a in call.args]
    with target:
        _, outputs = te_compiler.select_implementation(
            call.op, call.attrs, inputs, call.checked_type, target
        )
    workload = autotvm.task.get_workload(outputs)
    return not autotvm.DispatchContext.current.query(target, workload).is_fallback


def lookups(jobs):
    """For each job, whether each operator is found in a log; without one, in TopHub's."""
    answers = []
    for job in jobs:
        target = tvm.target.Target(job["target"])
        path = job.get("log")
        with autotvm.apply_history_best(path) if path else autotvm.tophub.context(target):
            answers.append([finds(operator, target) for operator in job["operators"]])
    return answers


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    job = {"trials": trials, "lookups": lookups}[sys.argv[1]]
    answer = job(json.load(sys.stdin))
    print("\n" + json.dumps(answer))
