"""The `current` engine for CPU records: build the template on today's TVM, run it, compare."""

from dataclasses import replace
from functools import lru_cache

import tvm

from tophub_server.autotvm.bounds import out_of_bounds
from tophub_server.autotvm.cpu import TEMPLATES, render
from tophub_server.autotvm.cpu.rendering import Rendering, Unimplemented
from tophub_server.core.operators.family import Operator
from tophub_server.core.verdicts import Code, Verdict
from tophub_server.execution.devices import TvmDevice
from tophub_server.validation.case import Case, refusals_as_verdicts
from tophub_server.validation.compare import compare_products, operator_inputs
from tophub_server.validation.devices import CpuSetup
from tophub_server.validation.engines.cpu import runs
from tophub_server.validation.engines.cpu.compiler import build, cross_compile
from tophub_server.validation.references import Array, reference


def validate(case: Case) -> Verdict:
    name = case.signature.template
    if name not in TEMPLATES:
        reason = f"this engine has no {name}; try --engine legacy"
        return Verdict.of("no_template", None, reason, template=name)
    try:
        kernel = render(case.signature, case.record.config)
    except Unimplemented as lack:
        reason = f"this engine's {name} does not cover {lack}"
        return Verdict.of("no_template", None, reason, template=name)
    verdict = judge(kernel, case)
    listing = {"listing": kernel.function.script()} if case.options.listing else {}
    return replace(verdict, metrics=verdict.metrics | listing, tvm_version=tvm.__version__)


@refusals_as_verdicts
def judge(kernel: Rendering, case: Case) -> Verdict:
    if faults := out_of_bounds(kernel.function):
        reason = f"the kernel leaves its buffers: {'; '.join(faults)}"
        return Verdict.of("out_of_bounds", "static", reason)
    device, setup = runs.device_for(case)
    verdict = refusals_as_verdicts(_run)(kernel, device, setup, case.options.seed)
    if verdict.verdict == "unsupported":
        return verdict
    # The kernel has compiled once by now, so a failure here is down to its own target.
    notes = [setup.why, *([] if setup.is_own_build else [cross_compile(kernel, case.target)])]
    return replace(verdict, reason="; ".join([verdict.reason, *notes]), device=setup.device)


def _run(kernel: Rendering, device: TvmDevice, setup: CpuSetup, seed: int) -> Verdict:
    data, weights, expected = _known_answer(kernel.operator, seed)
    module = device.load(build(kernel.function, setup.options))
    arguments = runs.arguments_of(kernel, data, weights, device)
    inspected = runs.run(module, arguments, device, setup)
    output = kernel.unpack_output(inspected[-1][0])
    damage = [fault for _, faults in inspected for fault in faults]
    comparison = compare_products(output, expected, kernel.operator.terms, kernel.rounding)
    if damage or not comparison.ok:
        reason = "; ".join([*damage, *([] if comparison.ok else [comparison.reason])])
        code: Code = "stray_write" if damage else "outputs_differ"
        return Verdict.of(code, setup.evidence, reason, comparison.metrics, **comparison.fields)
    time = runs.seconds(module, arguments, device)
    baseline = runs.unscheduled_seconds(kernel.operator, data, weights, device, setup)
    return comparison.verdict(setup.evidence, time_s=time, unscheduled_time_s=baseline)


@lru_cache(maxsize=2)
def _known_answer(operator: Operator, seed: int) -> tuple[Array, Array, Array]:
    data, weights = operator_inputs(operator, seed)
    return data, weights, reference(operator, data, weights)
