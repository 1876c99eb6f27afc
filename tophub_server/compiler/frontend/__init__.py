"""Reads a model's file into a Relax module."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tophub_server.compiler.frontend import relax_module
from tophub_server.compiler.frontend.model import Model
from tophub_server.compiler.frontend.shapes import Shapes
from tophub_server.core.errors import BadInput
from tophub_server.formats.text import read_document

_ONNX_STARTS_WITH = b"\x08"
"""The tag of the format's version, which every writer puts first."""
_PT2_STARTS_WITH = b"PK\x03\x04"
"""It is a ZIP archive."""


def load(path: Path, shapes: Shapes | None = None) -> Model:
    """An ONNX file, binary or in text, a `.pt2` file, or a Relax module saved as JSON."""
    with path.open("rb") as file:
        start = file.read(len(_PT2_STARTS_WITH))
    if start == _PT2_STARTS_WITH or path.suffix.lower() == ".pt2":
        if not (find_spec("torch") and find_spec("onnxscript")):
            raise BadInput(f"{path} needs PyTorch; run pip install 'tophub-server[torch]'")
        from tophub_server.compiler.frontend import pytorch

        return pytorch.load(path, shapes or {})
    is_binary = start.startswith(_ONNX_STARTS_WITH)
    text = "" if is_binary else read_document(path)
    if text.lstrip().startswith("{"):
        return relax_module.load(path, text, shapes or {})
    # These take a second to import.
    from tophub_server.compiler.frontend.onnx import OnnxModel, files

    if is_binary:
        return OnnxModel(path, partial(files.read_binary, path), shapes or {}, is_in_file=True)
    return OnnxModel(path, partial(files.read_text, path, text), shapes or {})
