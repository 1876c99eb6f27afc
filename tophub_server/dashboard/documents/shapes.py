"""Shapes as people type them, and as the pages, the commands and TVM print them."""

import re

from tophub_server.core.errors import BadInput

MAX_CHARS = 400
_EXTENT = r"(?:[0-9]+|\*|any_dim)"
_SHAPE = re.compile(rf"(?<![\w*]){_EXTENT}(?:\s*[,×xX]\s*{_EXTENT})*(?![\w*])")
_DTYPE = re.compile(r"\b(?:u?int|b?float)[0-9]+(?=\[)")


def patterns(text: str) -> list[re.Pattern[str]]:
    """Gives a pattern for each shape in a text, to match consecutive extents in `Facts.shapes`."""
    if len(text) > MAX_CHARS:
        raise BadInput(f"a search for shapes has at most {MAX_CHARS} characters")
    shapes = [re.findall(_EXTENT, shape) for shape in _SHAPE.findall(text)]
    if text.strip() and not shapes:
        raise BadInput(f"{text!r} is no shape; write it like 64x56x56, with * for any extent")
    if all(len(shape) == 1 for shape in shapes):
        shapes = [[extent for shape in shapes for extent in shape]]
    return [
        re.compile("".join(",[^, ]+" if e == "*" else f",{e}" for e in shape) + ",")
        for shape in shapes
        if shape
    ]


def dtypes(text: str) -> set[str]:
    """Finds the dtypes that a text writes as in `float32[1, 64]`."""
    return set(_DTYPE.findall(text))
