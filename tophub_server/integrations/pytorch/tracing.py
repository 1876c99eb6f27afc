"""Turns a graph of Dynamo's, which calls any of PyTorch's functions, into one of its operators."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from tophub_server.compiler.frontend.pytorch import graphs
from tophub_server.compiler.frontend.pytorch.conversion import quietly

IS_WEIGHT = "tophub.is_weight"
"""In the `meta` of an input that is a parameter, a buffer or a constant of the model."""

_FRAME = re.compile(r'File "(.*)", line (\d+)')


@dataclass(frozen=True)
class Inputs:
    """The places of some kinds of a graph's inputs."""

    weights: frozenset[int]
    floats: frozenset[int]
    """Python's floats, which Dynamo passes as tensors."""
    open: Sequence[int]
    """Numbers, and tensors with an open axis. Dynamo holds the rest to their shapes."""

    @classmethod
    def of(cls, graph: fx.GraphModule) -> Self:
        weights, floats, opened = set(), set(), []
        for at, node in enumerate(graphs.inputs_of(graph)):
            example = node.meta.get("example_value")
            if node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"):
                weights.add(at)
            if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
                floats.add(at)
            if at in floats or not isinstance(example, torch.Tensor) or has_free_symbols(example):
                opened.append(at)
        return cls(frozenset(weights), frozenset(floats), opened)

    def shapes_of(self, args: Sequence[Any]) -> Hashable:
        """All that a trace depends on."""

        def fixed(at: int, value: Any) -> Hashable:
            if at in self.floats:
                return repr(value.item())
            return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value

        return tuple(fixed(at, args[at]) for at in self.open)


def obstacle_in(graph: fx.GraphModule) -> str | None:
    """Why none of the graph can be built."""
    examples = {node: node.meta.get("example_value") for node in graph.graph.nodes}
    given = {id(value) for node, value in examples.items() if not node.op.startswith("call")}
    if torch.is_autocast_enabled("cpu") or any(map(_starts_autocast, examples)):
        return "a graph under autocast; convert the model to that type instead"
    if not all(
        isinstance(examples[node], torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
        for node in graphs.inputs_of(graph)
    ):
        return "a graph with an input that is no tensor or number"
    for tensor in graphs.tensors_in([*examples.values()]):
        is_plain = type(tensor) is torch._subclasses.FakeTensor and tensor.layout == torch.strided
        if tensor.device.type != "cpu" or tensor.is_nested or not is_plain:
            return "a graph with tensors that are not plain, dense and on the CPU"
        # A view of a parameter says that it requires gradients even where they are off.
        is_tracked = tensor.requires_grad and (tensor.grad_fn or not tensor._is_view())
        if is_tracked and id(tensor) not in given:
            return "a graph that needs gradients; for inference, call it under torch.no_grad()"
    return None


def place_of(graph: fx.GraphModule) -> str:
    return next(filter(None, map(_place, graph.graph.nodes)), "")


def trace(graph: fx.GraphModule, inputs: Inputs, args: Sequence[Any]) -> fx.GraphModule:
    """It takes the same arguments, and is right for these shapes and numbers only."""
    nodes = graphs.inputs_of(graph)
    numbers = {nodes[at]: args[at].item() for at in inputs.floats}
    tensors = {at: each.detach() for at, each in enumerate(args) if isinstance(each, torch.Tensor)}

    def run(*fakes: Any) -> Any:
        values = (fakes[at] if at in tensors else each for at, each in enumerate(args))
        return _Tracing(graph, numbers).run(*values)

    # Before dispatch, operators are whole, as they are in an exported program.
    tracer = make_fx(run, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)
    with quietly(), torch.no_grad():
        traced = tracer(*(tensors.get(at) for at in range(len(args))))
    written = [each.meta["val"] for node in traced.graph.nodes for each in graphs.written_by(node)]
    for at, node in enumerate(graphs.inputs_of(traced)):
        is_written = graphs.storages_in(node.meta.get("val")) & graphs.storages_in(written)
        node.meta[IS_WEIGHT] = at in inputs.weights and not is_written
    for node in list(traced.graph.nodes):
        if node.target in graphs.CHECKS_OF_TRACING:
            traced.graph.erase_node(node)
        elif node.op == "get_attr":
            node.meta[IS_WEIGHT] = True
    return traced


class _Tracing(fx.Interpreter):  # type: ignore[misc]
    def __init__(self, graph: fx.GraphModule, numbers: dict[fx.Node, float]) -> None:
        super().__init__(graph)
        self._numbers, self.extra_traceback = numbers, False

    def run_node(self, n: fx.Node) -> Any:
        if n.target == "item" and n.args[0] in self._numbers:
            return self._numbers[n.args[0]]
        if getattr(n.target, "__module__", "").startswith(("torch._functorch", "torch._C._funct")):
            raise NotImplementedError("it uses torch.func")
        value = super().run_node(n)
        for node in reversed(get_proxy_mode().tracer.graph.nodes):
            if graphs.PLACE in node.meta:
                break
            node.meta[graphs.PLACE] = _place(n)
        return value


def _starts_autocast(node: fx.Node) -> bool:
    return node.target is torch.amp._enter_autocast and bool(node.args[2])


def _place(node: fx.Node) -> str:
    """The line of source that it comes from."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else ""
