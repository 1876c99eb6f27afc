"""Fixes the open axes of a model's inputs, from what `--shape` says."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tophub_server.core.errors import BadInput

Shapes = Mapping[str, Sequence[int]]
Axes = Sequence[int | str] | None
"""An input's extents, with a name for each that is open; None if even its rank is."""

_SHAPE = re.compile(r"(.+)=([1-9][0-9]{0,9}(?:[x×][1-9][0-9]{0,9})*)")


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        found = _SHAPE.fullmatch(text)
        if not found:
            raise BadInput(f"--shape {text}: write an input's name and its extents, as in ids=1x64")
        shapes[found[1]] = tuple(map(int, re.split("[x×]", found[2])))
    return shapes


def fixed_shapes(path: Path, inputs: Mapping[str, Axes], shapes: Shapes) -> dict[str, list[int]]:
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
