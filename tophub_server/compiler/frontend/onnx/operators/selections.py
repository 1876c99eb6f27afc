"""Operators that pick some of a tensor, so that the size of their result depends on data."""

import math
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as script

from tophub_server.compiler.frontend.onnx.node import Node, converts
from tophub_server.compiler.frontend.onnx.operators.indexing import flat_places, scattered
from tophub_server.compiler.frontend.values import (
    Extent,
    Value,
    apply,
    arange,
    builder,
    concat,
    constant,
    extents_in,
    reduce,
    stack,
    where,
)


def _true_places(flags: Value) -> Value:
    """Where a vector of booleans is true."""
    if flags.known is not None:
        return Value(np.flatnonzero(flags.known))
    ones, size = flags.cast("int64"), flags.size
    slots = where(flags, Value(relax.op.cumsum(ones.expr, 0, "int64", True)), constant(size))
    packed = scattered(constant(0).broadcast([size + 1]), slots, arange(size))
    (count,) = extents_in(reduce("sum", ones, [0]))
    return packed.take(arange(count), is_safe=True)


def _coordinates(places: Value, shape: list[Extent]) -> list[Value]:
    steps = (math.prod(shape[at + 1 :]) for at in range(len(shape)))
    pairs = zip(steps, shape, strict=True)
    return [apply("mod", places / constant(step), constant(extent)) for step, extent in pairs]


def _sorting(keys: Value, is_descending: bool = False) -> Value:
    """The order along the last axis. Equal keys keep theirs."""
    keys = keys if keys.is_float else keys.cast("int64")
    return Value(relax.op.argsort(keys.expr, keys.rank - 1, is_descending, "int64"))


@converts("NonZero", wide=True)
def non_zero(node: Node) -> Value:
    x = node[0]
    if x.is_empty:
        return constant(0).broadcast([x.rank, 0])
    return stack(_coordinates(_true_places(x.cast("bool").reshape([x.size])), x.shape or [1]), 0)


@converts("Compress")
def compress(node: Node) -> Value:
    x, axis = node[0], node.attribute("axis", None)
    x, axis = (x.reshape([x.size]), 0) if axis is None else (x, x.axis(axis))
    return x.take(_true_places(node[1]), axis)


@converts("Unique", wide=True)
def unique(node: Node) -> tuple[Value, ...]:
    x, axis = node[0], node.attribute("axis", None)
    x, axis = (x.reshape([x.size]), 0) if axis is None else (x, x.axis(axis))
    count = x.shape[axis]
    rows, order = x.moved(axis, 0).reshape([count, x.size // count]), arange(count)
    for column in reversed(range(rows.shape[1])):
        keys = rows.take(constant(column), 1).take(order, is_safe=True)
        order = order.take(_sorting(keys), is_safe=True)
    ordered = rows.take(order, is_safe=True)
    differs = ~ordered.equals(ordered.take(arange(count) - 1))
    is_first = reduce("max", differs.cast("int32"), [1], keep=False).cast("bool") | arange(
        count
    ).equals(0)
    starts, groups = (
        _true_places(is_first),
        Value(relax.op.cumsum(is_first.cast("int64").expr, 0)) - 1,
    )
    firsts = order.take(starts, is_safe=True)
    inverse = groups.take(_sorting(order), is_safe=True)
    edges = concat([starts, constant([count])], 0)
    counts = edges.take(arange(starts.size) + 1, is_safe=True) - starts
    if not node.attribute("sorted"):
        seen = _sorting(firsts)
        firsts, counts = (each.take(seen, is_safe=True) for each in (firsts, counts))
        inverse = _sorting(seen).take(inverse, is_safe=True)
    return x.take(firsts, axis, is_safe=True), firsts, inverse, counts


@converts("NonMaxSuppression")
def non_max_suppression(node: Node) -> Value:
    boxes, scores = node[0], node[1]
    most, overlap, least = (
        node[at].reshape([]) if node.optional(at) else constant(default, dtype)
        for at, default, dtype in ((2, 0, "int64"), (3, 0, "float32"), (4, -math.inf, "float32"))
    )
    first, second = (boxes.slice(2, range(at, at + 2)) for at in (0, 2))
    if node.choice("center_point_box", 0, 1):
        low, high = first - second / 2, first + second / 2
    else:
        low, high = apply("minimum", first, second), apply("maximum", first, second)
    order, shape = _sorting(scores, is_descending=True), scores.shape
    planes = [arange(shape[at]).along(at, 3) for at in (0, 1)]
    ordered = scores.reshape([scores.size]).take(flat_places([*planes, order], shape), is_safe=True)
    inputs = (low, high, order, (ordered > least).cast("int32"), most, overlap)
    kept = Value(builder().emit_te(_suppression, *(each.expr for each in inputs)))
    places = _true_places(kept.cast("bool").reshape([kept.size]))
    image, label, _ = _coordinates(places, shape)
    return stack([image, label, order.reshape([order.size]).take(places, is_safe=True)], 1)


def _suppression(low: Any, high: Any, order: Any, passes: Any, most: Any, overlap: Any) -> Any:
    """For the boxes of each class, in the order of their scores: 1 if it is kept."""

    def loops(inputs: Any, outputs: Any) -> Any:
        (low, high, order, passes, most, overlap), (kept,) = inputs, outputs
        images, labels, count = kept.shape

        def area(image: Any, a: Any, b: Any) -> Any:
            """Of what two boxes share."""
            sides = (
                tirx.min(high[image, a, at], high[image, b, at])
                - tirx.max(low[image, a, at], low[image, b, at])
                for at in (0, 1)
            )
            return math.prod(tirx.max(side, 0.0) for side in sides)

        with IRBuilder() as code, script.grid(images, labels) as (image, label):
            taken = script.decl_buffer([1], "int64", scope="local")
            script.buffer_store(taken, tirx.const(0, "int64"), [0])
            with script.serial(0, count) as at:
                script.buffer_store(kept, passes[image, label, at], [image, label, at])
            with script.serial(0, count) as at:
                is_kept = tirx.all(kept[image, label, at] == 1, taken[0] < most[()])
                script.buffer_store(kept, is_kept.astype("int32"), [image, label, at])
                with script.If(kept[image, label, at] == 1), script.Then():
                    script.buffer_store(taken, taken[0] + 1, [0])
                    with script.serial(at + 1, count) as later:
                        a, b = order[image, label, at], order[image, label, later]
                        shared = area(image, a, b)
                        union = area(image, a, a) + area(image, b, b) - shared
                        with script.If(shared / union > overlap[()]), script.Then():
                            script.buffer_store(kept, 0, [image, label, later])
        return code.get()

    inputs = [low, high, order, passes, most, overlap]
    return te.extern(order.shape, inputs, loops, "suppression", "int32")
