"""Runs a replayed CPU schedule, here or on an RPC server."""

from dataclasses import replace
from typing import Any

import tvm

from tophub_server.compiler import traces
from tophub_server.core.records.hashed import INSTRUCTIONS
from tophub_server.core.verdicts import Verdict
from tophub_server.execution.guards import Argument
from tophub_server.validation.case import Case
from tophub_server.validation.engines.cpu import runs
from tophub_server.validation.engines.cpu.compiler import llvm_target
from tophub_server.validation.failures import Unsupported
from tophub_server.validation.problem import Problem


def judge(scheduled: Any, function: Any, problem: Problem, case: Case) -> Verdict:
    device, plan = runs.device_for(case)
    if not plan.is_own_build and "Tensorize" in case.record.config[INSTRUCTIONS]:
        raise Unsupported(f"it uses an intrinsic of its own processor, and this is {plan.device}")
    target = llvm_target(plan.options)
    try:
        built = tvm.tirx.build(scheduled, target)
    except traces.TVM_ERRORS as error:
        reason = f"the scheduled function does not build: {traces.cause(error)}"
        if not plan.is_own_build:
            raise Unsupported(f"for {plan.device}, {reason}") from None
        return Verdict("illegal", "compiled", reason)
    module = device.load(built)
    arguments = [Argument("argument", array, device, writable=True) for array in problem.inputs]
    inspected = runs.run(module, arguments, device, plan)
    comparison = problem.judge([contents for contents, _ in inspected])
    times = {}
    if comparison.ok:
        times["time_s"] = runs.seconds(module, arguments, device)
        where = (plan.device, plan.options)
        if where not in problem.unscheduled_times:
            unscheduled = device.load(tvm.tirx.build(function, target))
            problem.unscheduled_times[where] = runs.seconds(unscheduled, arguments, device)
        times["unscheduled_time_s"] = problem.unscheduled_times[where]
    return replace(comparison.verdict(plan.evidence, plan.why, **times), device=plan.device)
