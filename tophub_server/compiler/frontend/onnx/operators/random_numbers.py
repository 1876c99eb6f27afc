"""Random numbers: a hash of each cell's place and of a key that is new for each call."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx

from tophub_server.compiler.frontend.onnx.node import Node, converts, dtype_of
from tophub_server.compiler.frontend.values import Extent, Value, apply, builder, compute, reduce
from tophub_server.compiler.kernels import OPAQUE, SCHEDULED

_COUNTER = """
@tophub_draws = weak global i64 0
define i64 @tophub_next_draw() {
  %before = atomicrmw add ptr @tophub_draws, i64 1 monotonic
  ret i64 %before
}
"""
_LOW_HALF = 0xFFFFFFFF


def _mixed(x: Any) -> Any:
    """The last step of MurmurHash3, on 32 of 64 bits, since TVM leaves an overflow undefined."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * tirx.const(factor, "uint64") & tirx.const(_LOW_HALF, "uint64")
    return x ^ (x >> 16)


def _key(seed: float | None) -> Value:
    """With a seed, each load of a library gives the same series of keys."""

    def store(_: Any, outputs: Any) -> Any:
        if seed is None:
            now, process = (
                tirx.call_extern(t, n, *a)
                for t, n, a in (
                    ("int64", "time", [tirx.const(0, "int64")]),
                    ("int32", "getpid", []),
                )
            )
            start = now.astype("uint64") ^ (process.astype("uint64") << 10)
        else:
            start = tirx.const(zlib.crc32(repr(seed).encode()), "uint64")
        draws = tirx.call_extern("uint64", "tophub_next_draw")
        key = (_mixed(start & tirx.const(_LOW_HALF, "uint64")) + draws) & tirx.const(
            _LOW_HALF, "uint64"
        )
        code = tvm.ir.StringImm(_COUNTER)
        return tirx.AttrStmt(0, "pragma_import_llvm", code, tirx.BufferStore(outputs[0], key, [0]))

    # An operand that is no constant keeps the call from being folded.
    unknown = builder().emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr([1]), "uint64", 0))
    return Value(
        builder().emit_te(
            lambda x: te.extern(x.shape, [x], store, "random_key", "uint64"),
            unknown,
            primfunc_name_hint="random_key",
            primfunc_attrs={SCHEDULED: True, "op_pattern": OPAQUE},
        )
    )


def uniform(node: Node, shape: Sequence[Extent], dtype: str = "float32") -> Value:
    """Between 0 and 1, and never either."""
    bits = 32 if dtype == "float64" else 23
    key = compute("mix", [1], lambda at, key: _mixed(key[at]), _key(node.attribute("seed", None)))
    # The key enters twice, or the numbers of two calls would be the same ones in another order.
    first = compute(
        "mix", [math.prod(shape)], lambda at, key: _mixed(at[0].astype("uint64") ^ key[0]), key
    )

    def cell(at: Any, first: Any, key: Any) -> Any:
        number = _mixed((first[at] + key[0]) & tirx.const(_LOW_HALF, "uint64")) >> (32 - bits)
        return (number.astype("int64").astype(dtype) + 0.5) * 2.0**-bits

    return compute("uniform", first.shape, cell, first, key).reshape(shape)


def _dtype(node: Node, usual: str) -> str:
    return dtype_of(code) if (code := node.attribute("dtype", 0)) else usual


@converts("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def draw(node: Node) -> Any:
    is_like = node.op_type.endswith("Like")
    shape = node[0].shape if is_like else node.attribute("shape")
    dtype = _dtype(node, node[0].dtype if is_like else "float32")
    wide = dtype if dtype == "float64" else "float32"
    if "Uniform" in node.op_type:
        low, high = node.attribute("low"), node.attribute("high")
        return (low + uniform(node, shape, wide) * (high - low)).cast(dtype)
    radius = apply("sqrt", -2 * apply("log", uniform(node, shape, wide)))
    normal = radius * apply("cos", 2 * math.pi * uniform(node, shape, wide))
    return (normal * node.attribute("scale") + node.attribute("mean")).cast(dtype)


@converts("Bernoulli")
def coin(node: Node) -> Value:
    return (uniform(node, node[0].shape) < node[0].cast("float32")).cast(
        _dtype(node, node[0].dtype)
    )


@converts("Multinomial", wide=True)
def category(node: Node) -> Value:
    logits = node[0].cast("float32")
    bounds = Value(relax.op.cumsum(relax.op.nn.softmax(logits.expr), 1)).unsqueeze(1)
    drawn = uniform(node, [logits.shape[0], node.attribute("sample_size"), 1]) * reduce(
        "max", bounds, [2]
    )
    return reduce("sum", (bounds < drawn).cast("int32"), [2], keep=False).cast(
        _dtype(node, "int32")
    )
