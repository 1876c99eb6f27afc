"""Reads an ONNX file, binary or in text, and brings its graph to one form."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import PassError
from onnx_ir.passes.common import InlinePass, TopologicalSortPass

from tophub_server.core.errors import BadInput

_CACHE_FOLDER = "blobs"
"""Where a Hugging Face cache keeps the files that it links to."""


def read_binary(path: Path) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, ir.serde.SerdeError):
        raise BadInput(f"{path} is cut short, or is not an ONNX model") from None
    return in_one_form(path, model)


def read_text(path: Path, text: str) -> ir.Model:
    try:
        model = ir.from_proto(onnx.parser.parse_model(text))
    except (onnx.parser.ParseError, ir.serde.SerdeError, ValueError) as error:
        cause = (
            error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else str(error)
        )
        raise BadInput(
            f"{path} is cut short, or is not a model in ONNX's text syntax: "
            + " ".join(line[:100] for line in cause.splitlines())
        ) from None
    return in_one_form(path, model)


def in_one_form(path: Path, model: ir.Model) -> ir.Model:
    """With its functions inlined, its nodes in order, and its external weights found."""
    if not (model.graph.outputs and model.opset_imports):
        raise BadInput(f"{path} is cut short, or is not an ONNX model: it has no complete graph")
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if model.opset_imports.get("", 0) > onnx.defs.onnx_opset_version():
        raise BadInput(
            f"{path} has opset {model.opset_imports['']}, and the newest that is known here is "
            f"{onnx.defs.onnx_opset_version()}; export it for that one, or upgrade onnx"
        )
    try:
        _find_weights(path, model)
    except (OSError, ValueError, RuntimeError) as error:
        raise BadInput(f"{path}: its external weights cannot be read: {error}") from None
    try:
        InlinePass()(model)
        TopologicalSortPass()(model)
    except (PassError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a valid graph: {error.__cause__ or error}") from None
    return model


def external_weights(model: ir.Model) -> dict[ir.Value, ir.ExternalTensor]:
    values = (each for graph in model.graphs() for each in graph.initializers.values())
    return {v: v.const_value for v in values if isinstance(v.const_value, ir.ExternalTensor)}


def _find_weights(path: Path, model: ir.Model) -> None:
    """Links are followed, but a stranger's model must not put any file it likes in a library."""
    tensors, homes = external_weights(model), (path.parent.resolve(), path.resolve().parent)
    files = {}
    for value, tensor in tensors.items():
        location = Path(tensor.location)
        files[value] = file = (path.parent / location).resolve(strict=True)
        is_near = file.parent.name == _CACHE_FOLDER or any(map(file.is_relative_to, homes))
        if location.is_absolute() or ".." in location.parts or not is_near:
            raise ValueError(f"{location} leads out of the model's folder; copy the file there")
    folder = os.path.commonpath([file.parent for file in files.values()]) if files else ""
    for value, old in tensors.items():
        place = files[value].relative_to(folder), old.offset, old.length, old.dtype
        value.const_value = ir.ExternalTensor(
            *place, shape=old.shape, name=old.name, base_dir=folder
        )
        value.const_value.numpy()
