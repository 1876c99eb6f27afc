"""Reads a model, an ONNX file or a Relax module saved as JSON, and fixes its inputs' shapes."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tophub_server.compiler import traces
from tophub_server.core.errors import BadInput
from tophub_server.formats.text import read_document

Shapes = Mapping[str, Sequence[int]]
Axes = Sequence[int | str] | None
"""An input's extents, with a name for each that is open; None if even its rank is."""

_SHAPE = re.compile(r"(.+)=([1-9][0-9]{0,9}(?:[x×][1-9][0-9]{0,9})*)")
_ONNX_STARTS_WITH = b"\x08"
"""The tag of the format's version, which every writer puts first."""


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        found = _SHAPE.fullmatch(text)
        if not found:
            raise BadInput(f"--shape {text}: write an input's name and its extents, as in ids=1x64")
        shapes[found[1]] = tuple(map(int, re.split("[x×]", found[2])))
    return shapes


def load(path: Path, shapes: Shapes | None = None) -> Any:
    """A Relax module whose `main` takes the model's inputs, each of a fixed shape."""
    with path.open("rb") as file:
        is_onnx = file.read(1) == _ONNX_STARTS_WITH or path.suffix.lower() == ".onnx"
    return (_load_onnx if is_onnx else _load_relax)(path, shapes or {})


def _load_onnx(path: Path, shapes: Shapes) -> Any:
    import onnx
    from google.protobuf.message import DecodeError
    from tvm.relax.frontend.onnx import from_onnx

    try:
        model = onnx.load(path, format="protobuf")
    except DecodeError:
        raise BadInput(f"{path} is cut short, or is not an ONNX model") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise BadInput(f"{path}: its external weights cannot be read: {error}") from None
    if not (model.graph.output and model.opset_import):
        raise BadInput(f"{path} is cut short, or is not an ONNX model: it has no complete graph")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {each.name: _onnx_axes(each) for each in model.graph.input if each.name not in weights}
    fixed = _fixed(path, inputs, shapes)
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
            return from_onnx(model, fixed)
    except Exception as error:  # The importer raises every kind, and prints the operator's name.
        named = re.search(r"Error converting operator (\w+)", printed.getvalue())
        what = f"its operator {named[1]}" if named else "it"
        raise BadInput(f"{path}: TVM cannot import {what}: {traces.cause(error)}") from None


def _onnx_axes(value: Any) -> Axes:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim]


def _load_relax(path: Path, shapes: Shapes) -> Any:
    try:
        module = tvm.ir.load_json(read_document(path))
    except traces.TVM_ERRORS as error:
        raise BadInput(
            f"{path} is cut short, or is neither an ONNX model nor a Relax module as "
            f"tvm.ir.save_json writes it: {traces.cause(error)}"
        ) from None
    has_main = isinstance(module, tvm.IRModule) and "main" in module
    if not has_main or not isinstance(module["main"], relax.Function):
        raise BadInput(f"{path} holds no module with a Relax function named main")
    parameters = module["main"].params
    for parameter in parameters:
        kind = parameter.ty
        if not (isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr)):
            raise BadInput(f"{path}: the input {parameter.name} is not a tensor with a shape")
    inputs = {
        str(each.name): [
            int(axis) if isinstance(axis, tvm.tirx.IntImm) else str(getattr(axis, "name", "?"))
            for axis in each.ty.shape.values
        ]
        for each in parameters
    }
    fixed = _fixed(path, inputs, shapes)
    values = {
        axis: tvm.tirx.IntImm("int64", extent)
        for each in parameters
        for axis, extent in zip(each.ty.shape.values, fixed[str(each.name)], strict=True)
        if isinstance(axis, tvm.ir.Var)
    }
    try:
        return relax.transform.BindSymbolicVars(values, "main")(module) if values else module
    except traces.TVM_ERRORS as error:
        raise BadInput(f"{path} does not take these shapes: {traces.cause(error)}") from None


def _fixed(path: Path, inputs: Mapping[str, Axes], shapes: Shapes) -> dict[str, list[int]]:
    """Every input's shape. An axis that is fixed for one input is fixed wherever it is named."""
    named: dict[int | str, int | str] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise BadInput(f"{path} has no input {name}; it has {', '.join(inputs) or 'none'}")
        axes = inputs[name]
        if axes is None:
            continue
        is_fit = len(axes) == len(shape) and all(
            axis == "?" or extent == (named.setdefault(axis, extent) if type(axis) is str else axis)
            for axis, extent in zip(axes, shape, strict=True)
        )
        if not is_fit:
            known = _spelled([named.get(axis, axis) for axis in axes])
            raise BadInput(
                f"{path}: the input {name} is {known}, so it cannot be {_spelled(shape)}"
            )
    fixed = {}
    for name, axes in inputs.items():
        if name not in shapes and axes is None:
            raise BadInput(f"{path}: the input {name} has no shape; give it with --shape {name}=…")
        extents: Sequence[int | str] = shapes.get(name) or [
            named.get(axis, axis) for axis in axes or ()
        ]
        if open_axes := [axis for axis in extents if isinstance(axis, str)]:
            example = _spelled([1 if isinstance(axis, str) else axis for axis in extents])
            raise BadInput(
                f"{path}: the input {name} has an open axis ({', '.join(open_axes)}); "
                f"fix its shape, as in --shape {name}={example}"
            )
        fixed[name] = [int(extent) for extent in extents]
    return fixed


def _spelled(axes: Sequence[int | str]) -> str:
    return "x".join(str(axis) if isinstance(axis, int) else f"<{axis}>" for axis in axes)
