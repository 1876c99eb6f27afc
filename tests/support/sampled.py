"""Schedules as TVM's tuner samples them for real targets, with their verdicts."""

import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

from tests.support.tuning import draw, record_of
from tophub_server.compiler import records as wire
from tophub_server.core.registry import BUILTIN
from tophub_server.formats import log
from tophub_server.validation.case import ValidationOptions
from tophub_server.validation.engines.meta_schedule import validate
from tophub_server.validation.triage import prepare

A100 = tvm.target.Target("nvidia/nvidia-a100")
THIS_CPU = tvm.target.Target(
    {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": 2}
)
OPERATORS = {
    "matmul": ([(32, 64), (64, 32)], topi.matmul),
    "convolution": ([(1, 8, 8, 8), (8, 8, 3, 3)], lambda x, w: topi.nn.conv2d(x, w, 1, 1, 1)),
    "softmax": ([(16, 256)], topi.nn.softmax),
    "reduction": ([(4, 768)], lambda x: topi.sum(x * x, axis=1)),
}


def verdicts_on_samples(operator, target, count):
    """Each schedule with its verdict."""
    shapes, compute = OPERATORS[operator]
    inputs = [te.placeholder(shape) for shape in shapes]
    module = tvm.IRModule({"main": te.create_prim_func([*inputs, compute(*inputs)])})
    # A target's own rules only add intrinsics, which are slow to import and take no float32.
    kind = target.kind.name
    space = ms.space_generator.PostOrderApply(sch_rules=kind, postprocs=kind, mutator_probs=kind)
    schedules = draw(module, target, count, space=space)
    database = log.read([wire.stream(record_of(each, module, target) for each in schedules)])
    works = (
        prepare(record, ValidationOptions(), database.modules, BUILTIN)
        for record in database.records
    )
    return list(zip(schedules, (validate(work.case) for work in works), strict=True))
