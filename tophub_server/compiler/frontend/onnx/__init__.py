"""Reads an ONNX model with converters of our own, which honour a node wholly or refuse it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import PassError
from onnx_ir.passes.common import InlinePass, TopologicalSortPass
from tvm import relax

from tophub_server.compiler.frontend.model import Model, NamedTensor, Reference
from tophub_server.compiler.frontend.onnx.node import TYPES, dtype_of
from tophub_server.compiler.frontend.onnx.reference import OnnxRuntime, cut
from tophub_server.compiler.frontend.onnx.walk import Walk, name_of
from tophub_server.compiler.frontend.relax_module import described
from tophub_server.compiler.frontend.shapes import Axes, Shapes, fixed_shapes
from tophub_server.compiler.frontend.values import Unsupported, Value
from tophub_server.compiler.passes import graph as graphs
from tophub_server.compiler.passes.guards import INPUT_NAMES
from tophub_server.core.errors import BadInput

_MOST_REFUSALS_SHOWN = 50


class Refused(BadInput):
    """The model has nodes that cannot be built."""


class OnnxModel(Model):
    def __init__(self, path: Path, source: ir.Model, shapes: Shapes, is_whole: bool = True) -> None:
        self._path, self._source, self._shapes, self._is_whole = path, source, shapes, is_whole
        graph = source.graph
        given = [each for each in graph.inputs if each.const_value is None]
        fixed = fixed_shapes(path, {each.name or "": _axes(each) for each in given}, shapes)
        walk, builder = Walk(source.opset_imports), relax.BlockBuilder()
        variables = [_parameter(path, each, fixed) for each in given]
        with builder.function("main", variables, {INPUT_NAMES: [*fixed]}):
            results = _results(walk, graph, dict(zip(given, variables, strict=True)))
            builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
        if refusals := walk.refusals:
            more = len(refusals) - _MOST_REFUSALS_SHOWN
            lines = [*refusals[:_MOST_REFUSALS_SHOWN], *[f"and {more:,} more"] * (more > 0)]
            raise Refused("\n  ".join([f"{path} cannot be built:", *lines]))
        self.module = graphs.tidy(relax.transform.ConvertToDataflow(1)(builder.get()))
        self.inputs = [described(name, v.ty) for name, v in zip(fixed, variables, strict=True)]
        self.outputs = [t for each in graph.outputs for t in _tensors(each, walk.value(each))]
        self.steps = [name_of(node) for node in graph]
        self.files = [path, *_external_files(source)]
        self._computed = {
            source.name or "": _tensors(source, value)[0]
            for source, value in walk.values.items()
            if isinstance(value, Value) and value.array is None
        }

    def reference(self) -> Reference:
        names = [each.name for each in self.inputs]
        return OnnxRuntime(self._path, self._source, names, self._computed, self._is_whole)

    def until(self, step: int) -> Model:
        return OnnxModel(self._path, cut(self._source, step), self._shapes, is_whole=False)


def load(path: Path, shapes: Shapes) -> Model:
    try:
        source = ir.load(path, format="protobuf")
    except (DecodeError, ir.serde.SerdeError):
        raise BadInput(f"{path} is cut short, or is not an ONNX model") from None
    if not (source.graph.outputs and source.opset_imports):
        raise BadInput(f"{path} is cut short, or is not an ONNX model: it has no complete graph")
    if "ai.onnx" in source.opset_imports:
        source.opset_imports[""] = source.opset_imports.pop("ai.onnx")
    if source.opset_imports.get("", 0) > onnx.defs.onnx_opset_version():
        raise BadInput(
            f"{path} has opset {source.opset_imports['']}, and the newest that is known here is "
            f"{onnx.defs.onnx_opset_version()}; export it for that one, or upgrade onnx"
        )
    try:
        for tensor in _external_tensors(source):
            tensor.numpy()
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: its external weights cannot be read: {error}") from None
    try:
        InlinePass()(source)
        TopologicalSortPass()(source)
    except (PassError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a valid graph: {error.__cause__ or error}") from None
    return OnnxModel(path, source, shapes)


def _results(walk: Walk, graph: ir.Graph, variables: Mapping[ir.Value, Any]) -> list[Any]:
    def expression(value: Any) -> Any:
        if value is None:
            raise Unsupported("an optional value that is empty cannot be returned")
        return relax.Tuple([*map(expression, value)]) if isinstance(value, list) else value.expr

    try:
        walk.values.update({source: Value(each) for source, each in variables.items()})
        outputs = walk.run(graph, ())
        if not walk.refusals:
            for output in outputs:
                if isinstance(output, Value) and output.dtype not in TYPES:
                    raise Unsupported(f"the type {output.dtype} cannot be returned")
            return [*map(expression, outputs)]
    except Unsupported as error:
        walk.refusals.append(f"its inputs and outputs: {error}")
    return []


def _parameter(path: Path, value: ir.Value, shapes: Mapping[str, Sequence[int]]) -> Any:
    try:
        # A library is always given an optional input.
        given = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        if not isinstance(given, ir.TensorType):
            raise Unsupported("it is not a tensor")
        kind = relax.TensorType(shapes[value.name or ""], dtype_of(given.dtype))
    except Unsupported as error:
        raise Refused(f"{path} cannot be built: its input {value.name}: {error}") from None
    # The name ends up in generated code.
    return relax.Var(re.sub(r"^(?![a-zA-Z])|[^a-zA-Z0-9]", "_", value.name or ""), kind)


def _axes(value: ir.Value) -> Axes:
    if value.shape is None:
        return None if isinstance(value.type, ir.TensorType) else ()
    return [(d if d >= 0 else "?") if isinstance(d, int) else d.value or "?" for d in value.shape]


def _tensors(source: ir.Value, value: Value | list[Value]) -> list[NamedTensor]:
    def tensor(name: str, value: Value) -> NamedTensor:
        shape = tuple(extent if isinstance(extent, int) else "?" for extent in value.shape)
        return NamedTensor(name, value.dtype, shape)

    if isinstance(value, list):
        return [tensor(f"{source.name}[{at}]", each) for at, each in enumerate(value)]
    return [tensor(source.name or "", value)]


def _external_tensors(source: ir.Model) -> list[ir.ExternalTensor]:
    tensors = (
        each.const_value for graph in source.graphs() for each in graph.initializers.values()
    )
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def _external_files(source: ir.Model) -> set[Path]:
    return {Path(tensor.path) for tensor in _external_tensors(source)}
