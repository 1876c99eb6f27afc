"""VTA workloads, configs and the reference stack's recorded answers, for tests and benchmarks."""

import json
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from tophub_server.core.records import Config, Knob, Record
from tophub_server.core.registry import BUILTIN
from tophub_server.core.targets import parse_target
from tophub_server.formats.autotvm import decode
from tophub_server.validation.case import Case, ValidationOptions
from tophub_server.vta.hardware import from_model
from tophub_server.vta.layer import VtaLayer, VtaTiling
from tophub_server.vta.plan import TilePlan

PYNQ = "pynq_1x16_i8w8a32_15_15_18_17"
PYNQ_4X8 = "pynq_4x8_i8w8a32_15_16_16_18"
# 256 micro-ops, 256 inputs, 64 weights and 256 accumulators, in blocks of 8.
TINY = "sim_1x8_i8w8a32_10_11_12_13"
COMPARED = ("inp_load_nbytes", "wgt_load_nbytes", "out_store_nbytes", "gemm_counter", "alu_counter")


@dataclass(frozen=True)
class Answer:
    case: Case
    verdict: str
    rule: str
    counters: dict[str, Any] | None


def answers(data, name):
    """A row with a malformed key is judged by what the reference makes of the repaired one."""
    rows = []
    for number, line in enumerate((data / "vta" / f"{name}.jsonl").read_text().splitlines(), 1):
        row = json.loads(line)
        record = decode(json.dumps(row["record"]).encode(), row.get("line", number))
        row = row.get("if_repaired", row)
        rows.append(Answer(case_of(record), row["verdict"], row["rule"], row["counters"]))
    return rows


def recorded():
    """What TVM 0.19, with VTA 0.18 and its simulator, did with small and odd layers on four builds.

    A line is `[model, key, the values of a Tiling, verdict, the compared counters]`.
    """
    rows = []
    for line in Path(__file__).with_name("vta_answers.jsonl").read_text().splitlines():
        model, key, knobs, verdict, counts = json.loads(line)
        case = _case(model, _frozen(key), VtaTiling(*knobs)._asdict())
        rows.append(Answer(case, verdict, "", counts and dict(zip(COMPARED, counts, strict=True))))
    return rows


def bytes_moved(counters):
    return sum(counters[name] for name in COMPARED if name.endswith("nbytes"))


def case_of(record, **options):
    signature = BUILTIN.signature(record.key)
    return Case(record, signature, parse_target(record.target), ValidationOptions(**options))


def with_config(case, config):
    return replace(case, record=replace(case.record, config=config))


def plan_of(case):
    layer = VtaLayer.of(case.signature)
    return TilePlan(layer, VtaTiling.of(case.record.config, layer), from_model(case.target.model))


def conv(inputs, outputs, size, kernel, stride=1, pad=0, *, groups=1, model=PYNQ, **knobs):
    """Channels are in blocks. Sizes are a number, or one for each axis; `pad` may have four."""
    data, weights = _tensors(model, (1, inputs, *_pair(size)), (outputs, inputs // groups), kernel)
    geometry = (data, weights, _pair(stride), _padding(pad), (1, 1))
    if groups > 1:
        return _case(model, ("group_conv2d_packed.vta", *geometry, groups, "int32"), knobs)
    layout = "NCHW{}n{}c".format(*data[1][-2:])
    return _case(model, ("conv2d_packed.vta", *geometry, layout, "int32"), knobs)


def transposed(inputs, outputs, size, kernel, stride=1, pad=0, *, extra=0, model=PYNQ, **knobs):
    tensors = _tensors(model, (1, inputs, *_pair(size)), (outputs, inputs), kernel)
    arguments = (*tensors, _pair(stride), _padding(pad), "int32", _pair(extra))
    return _case(model, ("conv2d_transpose_packed.vta", *arguments), knobs)


def dense(rows, inputs, outputs, *, model=PYNQ, **knobs):
    tensors = _tensors(model, (rows, inputs), (outputs, inputs), ())
    return _case(model, ("dense_packed.vta", *tensors, None, "int32"), knobs)


def random_workload(rng, model=PYNQ):
    """A small layer of any template, with TVM's default config."""
    pick = rng.choice
    inputs, outputs = pick([1, 2, 3, 4, 8]), pick([1, 2, 3, 4, 6, 8, 16])
    size, kernel = (rng.randint(4, 20), rng.randint(4, 20)), pick([1, 2, 3, 3, 4])
    stride, pad = pick([1, 1, 2, 3]), pick([0, (kernel - 1) // 2])
    match pick(["conv", "conv", "grouped", "transposed", "dense"]):
        case "conv":
            return conv(inputs, outputs, size, kernel, stride, pad, model=model)
        case "grouped":
            groups = pick([2, 3, 4])
            shape = (groups * pick([1, 2]), groups * pick([1, 2, 3, 4, 6]))
            return conv(*shape, size, kernel, stride, pad, groups=groups, model=model)
        case "transposed":
            size = (size[0] // 2 + 1, size[1] // 2)
            return transposed(inputs, outputs, size, kernel, stride, pad, model=model)
    return dense(pick([1, 2, 7, 32, 120]), 4 * inputs, outputs, model=model)


def tilings(layer):
    """The template's whole config space, less the `tile_b` that a convolution ignores."""
    choices = {name: _divisors(extent) for name, extent in layer.splits.items()}
    choices |= dict.fromkeys(layer.thread_knobs, (1, 2))
    if layer.kind != "dense":
        del choices["tile_b"]
    return [VtaTiling(**dict(zip(choices, x, strict=True))) for x in product(*choices.values())]


def _frozen(value):
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _divisors(extent):
    return [factor for factor in range(1, extent + 1) if extent % factor == 0]


def _case(model, key, knobs):
    values = VtaTiling(**knobs)._asdict()
    entities = (
        Knob(name, "sp", (-1, value)) if name.startswith("tile") else Knob(name, "ot", value)
        for name, value in values.items()
    )
    target = f"ext_dev -device=vta -keys=cpu -model={model}"
    return case_of(Record(target, key, Config(tuple(entities)), costs=(1.0,)))


def _tensors(model, data, channels, kernel):
    hardware = from_model(model)
    batch, block = hardware.batch, hardware.block
    return (
        ("TENSOR", (*data, batch, block), f"int{hardware.inp_bits}"),
        ("TENSOR", (*channels, *_pair(kernel), block, block), f"int{hardware.wgt_bits}"),
    )


def _pair(value):
    return value if isinstance(value, tuple) else (value, value)


def _padding(value):
    pads = _pair(value)
    return pads if len(pads) == 4 else pads * 2
