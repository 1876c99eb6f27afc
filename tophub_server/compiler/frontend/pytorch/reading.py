"""Makes a graph of the JSON in a `.pt2` file.

PyTorch's own reader evaluates the text of each extent, calls whatever function a node names, and
puts the file's names into generated code. Here a node may only name an operator on tensors or on
extents, and every shape is worked out again from the inputs.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed
from torch import fx
from torch._export.serde import serialize

from tophub_server.compiler.frontend.pytorch.graphs import PLACE

_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|quantized_decomposed)\.(\w+)\.(\w+)")
_REACHES_OUTSIDE = ("from_file", "_print")
_HOLD_GRAPHS = (
    *("cond", "while_loop", "scan", "map_impl"),
    *("wrap_with_autocast", "wrap_with_set_grad_enabled"),
)
_OTHER_TARGETS: dict[str, Any] = {
    **{f"{each.__module__}.{each.__name__}": each for each in serialize._SYM_OPS},
    **{f"torch.ops.higher_order.{n}": getattr(torch.ops.higher_order, n) for n in _HOLD_GRAPHS},
}
_LITERALS: dict[str, Callable[[Any], Any]] = {
    **{"as_int": int, "as_float": float, "as_bool": bool, "as_string": str},
    "as_none": lambda _: None,
    "as_complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
    "as_scalar_type": serialize.deserialize_scalar_type,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT.__getitem__,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT.__getitem__,
    # A library has one device, whichever the model was exported on.
    "as_device": lambda _: torch.device("cpu"),
}
_LISTS = {
    "as_nested_tensors": "as_tensors",
    "as_int_lists": "as_ints",
    "as_float_lists": "as_floats",
}
_POSITIONAL = 1


class Reader:
    """Of one graph. It collects every node that names something else."""

    def __init__(self, refusals: list[str]) -> None:
        self._graph, self._refusals = fx.Graph(), refusals
        self._attributes: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        """By the file's names."""

    def add_input(self, name: str) -> None:
        self.values[name] = self._graph.placeholder(f"input{len(self.values)}")
        self.values[name].meta[PLACE] = name

    def add_weight(self, name: str, title: str, tensor: torch.Tensor) -> None:
        self.values[name] = self._attribute(tensor)
        self.values[name].meta[PLACE] = title

    def module(self, graph: Mapping[str, Any], outputs: Sequence[Any]) -> fx.GraphModule:
        for node in graph["nodes"]:
            self._add(node)
        results = tuple(map(self._argument, outputs))
        self._graph.output(results[0] if graph.get("is_single_tensor_return") else results)
        return fx.GraphModule(self._attributes, self._graph)

    def _add(self, source: Mapping[str, Any]) -> None:
        outputs, target = source["outputs"], _target(source["target"])
        name = source.get("name") or next(filter(None, map(name_in, outputs)), "step")
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        if target is None:
            self._refusals.append(
                f"node {name} (operator {source['target'][:200]}): "
                "only PyTorch's own operators on tensors are read, since another could run any code"
            )
            node = self._graph.call_function(operator.index)
        else:
            args, kwargs = [], {}
            for each in source["inputs"]:
                if each["kind"] == _POSITIONAL or not each["name"]:
                    args.append(self._argument(each["arg"]))
                elif each["name"].isidentifier():
                    kwargs[each["name"]] = self._argument(each["arg"])
                else:
                    raise ValueError(f"{each['name']!r} is no name of an argument")
            node = self._graph.create_node("call_function", target, tuple(args), kwargs, name)
        modules = source["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")
        node.meta[PLACE] = modules[1] if modules[1:] and "_empty_" not in modules[1] else ""
        is_single = len(outputs) == 1 and source.get("is_hop_single_tensor_return") is not False
        self._bind(node, outputs[0] if is_single else outputs)

    def _bind(self, node: fx.Node, outputs: Any) -> None:
        if isinstance(outputs, dict):
            if name := name_in(outputs):
                self.values[name] = node
            outputs = [{"as_tensor": each} for each in outputs.get("as_tensors", ())]
        for at, each in enumerate(outputs):
            if "as_none" not in each:
                self._bind(self._graph.call_function(operator.getitem, (node, at)), each)

    def _argument(self, argument: Mapping[str, Any]) -> Any:
        ((kind, value),) = argument.items()
        if name := name_in(argument):
            return self.values[name]
        if kind in _LITERALS:
            return _LITERALS[kind](value)
        if isinstance(value, list):
            return [self._argument({_LISTS.get(kind, kind[:-1]): each}) for each in value]
        if kind.startswith(("as_sym_", "as_optional_")):
            return self._argument(value)
        if kind != "as_graph":
            raise ValueError(f"an argument is {kind}, which is no tensor or number")
        inner = Reader(self._refusals)
        for at, each in enumerate(value["graph"]["inputs"]):
            inner.add_input(name_in(each) or str(at))
        return self._attribute(inner.module(value["graph"], value["graph"]["outputs"]))

    def _attribute(self, value: Any) -> fx.Node:
        name = f"attribute{len(self._attributes)}"
        self._attributes[name] = value
        return self._graph.get_attr(name)


def name_in(argument: Mapping[str, Any]) -> str | None:
    """The name of the tensor or the computed number that an argument is."""
    ((kind, value),) = argument.items()
    if kind == "as_tensor":
        return str(value["name"])
    return value.get("as_name") if kind.startswith("as_sym_") and type(value) is dict else None


def _target(text: str) -> Any | None:
    found = _OPERATOR.fullmatch(text)
    if not found:
        return _OTHER_TARGETS.get(text)
    space, name, overload = found.groups()
    # TorchScript's built-in functions, one of which writes files, are in `aten` but have no kernel.
    kernel = f"{space}::{name}.{overload}".removesuffix(".default")
    if name in _REACHES_OUTSIDE or not torch._C._dispatch_has_kernel(kernel):
        return None
    return getattr(getattr(getattr(torch.ops, space), name), overload)
