"""The unscheduled function as the reference, on today's TVM."""

from functools import partial
from typing import Any

import msgspec
import tvm

from tophub_server.autotvm.cuda.program import nodes
from tophub_server.compiler.traces import cause
from tophub_server.validation.failures import Unsupported
from tophub_server.validation.functions import describe
from tophub_server.validation.known_answers import Function, KnownAnswer, RunOnce, pose
from tophub_server.validation.references import Array


def known_answer_of(function: Any, seed: int) -> KnownAnswer:
    for parameter in function.params:
        if not isinstance(parameter.ty, tvm.tirx.BufferType):
            raise Unsupported("no_reference", f"its parameter {parameter.name} is not a tensor")
    facts = describe(list(function.params), nodes(function.body, tvm.s_tir.SBlock))
    return pose(msgspec.convert(facts, Function), partial(_build, function), seed)


def run_here(module: Any, inputs: list[Array]) -> list[Array]:
    """What each argument holds after one run."""
    tensors = [tvm.runtime.tensor(array) for array in inputs]
    module["main"](*tensors)
    return [tensor.numpy() for tensor in tensors]


def _build(function: Any) -> RunOnce:
    try:
        return partial(run_here, tvm.tirx.build(function, tvm.target.Target("llvm")))
    except RuntimeError as error:
        reason = f"the unscheduled function does not build: {cause(error)}"
        raise Unsupported("no_reference", reason) from None
