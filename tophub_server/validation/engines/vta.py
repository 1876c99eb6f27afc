"""Validates a VTA record: the static rules first, then its instructions on our simulator."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tophub_server.core.errors import BadInput
from tophub_server.core.operators.matmul import MatrixProduct
from tophub_server.core.verdicts import Verdict
from tophub_server.validation.case import Case, refusals_as_verdicts
from tophub_server.validation.compare import compare
from tophub_server.validation.failures import Unsupported
from tophub_server.validation.references import Array, convolve, multiply
from tophub_server.vta import host
from tophub_server.vta.faults import Violation, explain
from tophub_server.vta.hardware import VtaHardware, from_config, from_model
from tophub_server.vta.layer import TEMPLATES, VtaLayer, VtaTiling
from tophub_server.vta.listing import listing
from tophub_server.vta.lowering import VtaProgram, dram_map, epilogue, lower
from tophub_server.vta.plan import TilePlan
from tophub_server.vta.rules import faults_on
from tophub_server.vta.simulator import simulate

MAX_INSTRUCTIONS = 1 << 23
MAX_DRAM_BYTES = 1 << 28


@refusals_as_verdicts
def validate(case: Case) -> Verdict:
    name = case.signature.template
    if name not in TEMPLATES or case.signature.family == "unknown":
        raise Unsupported("no_template", f"no VTA lowering reads {name}", template=name)
    config = case.options.vta_config
    try:
        hardware = from_model(case.target.model) if config is None else from_config(config)
        verdict = _judge(case, hardware)
    except BadInput as error:
        return Verdict.of("no_device", None, str(error))
    if hardware.assumed:
        note = f"-model={case.target.model} describes no hardware, so TVM's default was assumed"
        verdict = replace(verdict, reason=f"{verdict.reason}; {note}")
    return replace(verdict, device=f"VTA {hardware.name}")


def run(program: VtaProgram, layer: VtaLayer, seed: int = 0) -> Verdict:
    """Simulate a program on seeded operands, and compare its output with NumPy's."""
    hardware = program.isa.hardware
    data, kernel = operands(layer, hardware, seed)
    dram = host.fill_dram(program, layer, data, kernel)
    result = simulate(program.isa, program.stream, dram, seed)
    metrics: dict[str, Any] = {**result.counters, "instructions": len(program.stream)}
    trapped = f"the simulator reports {result.trap.kind}: {result.trap}" if result.trap else ""
    if not result.finished:
        return Verdict.of("simulator_trap", "simulated", trapped, metrics)

    actual = host.read_output(program, layer, dram)
    comparison = compare(actual, expected(layer, hardware, data, kernel))
    metrics["max_error"] = comparison.max_error
    if not comparison.ok:
        reason = "; ".join(filter(None, [comparison.reason, trapped]))
        return Verdict.of("outputs_differ", "simulated", reason, metrics, **comparison.fields)
    if trapped:
        reason = f"the output was right in this order of execution, but {trapped}"
        return Verdict.of("simulator_trap", "simulated", reason, metrics)
    reason = f"{len(program.stream):,} simulated instructions equal NumPy, bit for bit"
    return Verdict.of("outputs_equal", "simulated", reason, metrics)


def _judge(case: Case, hardware: VtaHardware) -> Verdict:
    faults = faults_on(hardware, case.signature, case.record.config)
    if refusals := [fault for fault in faults if fault.effect == "refused"]:
        return _refused(refusals, hardware)

    layer = VtaLayer.of(case.signature)
    plan = TilePlan(layer, VtaTiling.of(case.record.config, layer), hardware)
    _check_limits(plan)
    program = lower(plan)
    verdict = run(program, layer, case.options.seed)
    if faults:
        # The run decides: the excess of a rounded tile does no harm where it sums only zeros.
        verdict = replace(verdict, reason=f"{verdict.reason}; {explain(faults)}")
        verdict.metrics["rules"] = [fault.rule for fault in faults]
    if case.options.listing:
        verdict.metrics["listing"] = listing(program)
    return verdict


def _refused(faults: list[Violation], hardware: VtaHardware) -> Verdict:
    # A verdict of ours stops a record from being served, so it must not rest on a guess.
    sure = [fault for fault in faults if not (hardware.assumed and fault.depends_on_hardware)]
    if not sure:
        reason = f"name the hardware in -model or a vta_config.json: {faults[0].message}"
        return Verdict.of("inconclusive", None, reason)
    rules = {"rules": [fault.rule for fault in sure]}
    return Verdict.of("hardware_rule", "static", explain(sure), rules)


def _check_limits(plan: TilePlan) -> None:
    hardware = plan.hardware
    if {hardware.inp_bits, hardware.wgt_bits} - {8, 16} or hardware.acc_bits != 32:
        reason = "the simulator takes operands of 8 or 16 bits, and sums of 32"
        raise Unsupported("not_emulated", reason)
    for what, amount, limit in (
        ("instructions", plan.instructions, MAX_INSTRUCTIONS),
        ("bytes of DRAM", dram_map(plan).end, MAX_DRAM_BYTES),
    ):
        if amount > limit:
            reason = f"it needs {amount:,} {what}, and the simulator stops at {limit:,}"
            raise Unsupported("too_large", reason)


def operands(layer: VtaLayer, hardware: VtaHardware, seed: int) -> tuple[Array, Array]:
    """Operands whose sums just fill the output's range, since clipping would hide an error."""
    shift, ceiling = epilogue(hardware)
    terms = layer.inputs * layer.taps * hardware.block
    if layer.conv and layer.conv.transposed:
        terms = max(hardware.block, terms // math.prod(layer.conv.strides))
    # Products of two numbers that are uniform in ±a have a standard deviation of a² / 3.
    deviation = (ceiling << shift) / 2.5
    amplitude = math.ceil(math.sqrt(3 * deviation / math.sqrt(terms)))
    rng = np.random.default_rng(seed)

    def draw(shape: tuple[int, ...], dtype: str) -> Array:
        bound = min(amplitude, np.iinfo(dtype).max)
        return rng.integers(-bound, bound, shape, np.dtype(dtype), endpoint=True)

    return draw(layer.data.shape, layer.data.dtype), draw(layer.kernel.shape, layer.kernel.dtype)


def expected(layer: VtaLayer, hardware: VtaHardware, data: Array, kernel: Array) -> Array:
    """The packed output, after the tuning task's epilogue."""
    data, kernel = _unpack(data), _unpack(kernel)
    if layer.conv is None:
        sums = multiply(MatrixProduct(layer.data, layer.kernel, layer.out_dtype), data, kernel)
    else:
        if layer.conv.transposed:
            # VTA takes this kernel already flipped.
            kernel = kernel[..., ::-1, ::-1]
        sums = convolve(layer.conv, data, kernel)
    shift, ceiling = epilogue(hardware)
    clipped = np.clip(sums >> shift, 0, ceiling).astype(layer.data.dtype)
    split = clipped.reshape(layer.images, hardware.batch, -1, hardware.block, *sums.shape[2:])
    packed: Array = np.moveaxis(split, (1, 3), (-2, -1))
    return packed


def _unpack(packed: Array) -> Array:
    """NCHWnc to NCHW, and alike for kernels and matrices."""
    joined = np.moveaxis(packed, (-2, -1), (1, 3))
    return joined.reshape(joined.shape[0] * joined.shape[1], -1, *joined.shape[4:])
