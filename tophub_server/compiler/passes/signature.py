"""A library's signature: the names, types and shapes of its inputs and outputs.

The library carries it, as JSON text that its function `signature` returns.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

import tvm
from tvm import relax

INPUT_NAMES, OUTPUT_NAMES = "tophub.inputs", "tophub.outputs"
"""Attributes of a function: the names that the model's file has, which may be any text."""


@dataclass(frozen=True)
class NamedTensor:
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    """An extent that is not fixed is a name."""

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


def inputs_of(function: Any) -> list[NamedTensor]:
    names = function.attrs.get(INPUT_NAMES) or [each.name for each in function.params]
    return [
        described(str(name), each.ty) for name, each in zip(names, function.params, strict=True)
    ]


def outputs_of(function: Any) -> list[NamedTensor]:
    kinds = tensor_types(function.body.body.ty)
    names = function.attrs.get(OUTPUT_NAMES) or [f"output{at}" for at in range(len(kinds))]
    return [described(str(name), kind) for name, kind in zip(names, kinds, strict=True)]


def add_signature(module: Any) -> Any:
    if "main" not in module or "signature" in module:
        return module
    tensors = {"inputs": inputs_of(module["main"]), "outputs": outputs_of(module["main"])}
    builder = relax.BlockBuilder(module)
    with builder.function("signature", []):
        builder.emit_func_output(tvm.ir.StringImm(json.dumps(tensors, default=asdict)))
    return builder.get()


def described(name: str, kind: Any) -> NamedTensor:
    extents = (
        kind.shape.values if isinstance(getattr(kind, "shape", None), relax.ShapeExpr) else "?"
    )
    shape = tuple(
        int(e) if isinstance(e, tvm.tirx.IntImm) else str(getattr(e, "name", "?")) for e in extents
    )
    return NamedTensor(name, str(getattr(kind, "dtype", "")), shape)


def tensor_types(kind: Any) -> list[Any]:
    if isinstance(kind, relax.TupleType):
        return [each for field in kind.fields for each in tensor_types(field)]
    return [kind] if isinstance(kind, relax.TensorType) else []
