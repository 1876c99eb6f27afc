"""Builds a scheduled function as a model would hold it, and makes data to time it on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import tvm
from tvm import relax

from tophub_server.compiler.analysis.product import tensor_of
from tophub_server.compiler.passes.packing import packs_weights
from tophub_server.core.operators.signatures import Tensor
from tophub_server.execution.devices import TvmDevice
from tophub_server.validation.compare import inputs_of_a_function
from tophub_server.validation.references import Array


@dataclass(frozen=True)
class Build:
    module: Any
    arguments: tuple[Tensor, ...]
    weights: frozenset[int]
    """The arguments that it takes ready packed."""


def build(scheduled: Any, target: Any) -> Build:
    """Build a function without the packing of its weights, which a model does once, when built."""
    whole = scheduled["main"]
    function = (_prepacked(whole) if packs_weights(whole) else whole).with_attr(
        "global_symbol", "main"
    )
    names = {str(parameter.name) for parameter in whole.params}
    return Build(
        tvm.tirx.build(function, target),
        tuple(map(tensor_of, function.params)),
        frozenset(at for at, each in enumerate(function.params) if str(each.name) not in names),
    )


def tensors(builds: Sequence[Build], device: TvmDevice) -> list[list[Any]]:
    """Builds share what they can, so that neither is the luckier in its addresses."""
    wanted = {pair for each in builds for pair in enumerate(each.arguments)}
    placed = {(at, tensor): device.tensor(_values(tensor)) for at, tensor in wanted}
    return [[placed[pair] for pair in enumerate(each.arguments)] for each in builds]


@lru_cache(maxsize=16)
def _values(tensor: Tensor) -> Array:
    return inputs_of_a_function([tensor], seed=0)[0]


def _prepacked(function: Any) -> Any:
    """TVM's pass splits only a function that a Relax function calls."""
    builder = relax.BlockBuilder()
    kernel = builder.add_func(function.without_attr("global_symbol"), "kernel")
    *inputs, output = (relax.TensorType(each.shape, each.dtype) for each in function.params)
    variables = [relax.Var("input", each) for each in inputs]
    with builder.function("main", variables):
        builder.emit_func_output(relax.call_tir(kernel, variables, output))
    module = relax.transform.SplitLayoutRewritePreproc()(builder.get())
    return module["kernel_prepacked"]
