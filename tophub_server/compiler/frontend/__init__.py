"""Reads a model's file into a Relax module."""

from pathlib import Path

from tophub_server.compiler.frontend import relax_module
from tophub_server.compiler.frontend.model import Model
from tophub_server.compiler.frontend.shapes import Shapes

_ONNX_STARTS_WITH = b"\x08"
"""The tag of the format's version, which every writer puts first."""


def load(path: Path, shapes: Shapes | None = None) -> Model:
    """An ONNX file or a Relax module saved as JSON, with each input of a fixed shape."""
    with path.open("rb") as file:
        is_onnx = file.read(1) == _ONNX_STARTS_WITH or path.suffix.lower() == ".onnx"
    if not is_onnx:
        return relax_module.load(path, shapes or {})
    from tophub_server.compiler.frontend import onnx  # It takes a second to import.

    return onnx.load(path, shapes or {})
