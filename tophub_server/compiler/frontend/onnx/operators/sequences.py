"""Sequences and optional values, which exist only while a model is read: as lists, and as None."""

from typing import Any

from tophub_server.compiler.frontend.onnx.node import Node, converts
from tophub_server.compiler.frontend.onnx.operators.shapes import pieces
from tophub_server.compiler.frontend.values import Value, concat, constant, fixed, stack


@converts("SequenceConstruct", "SequenceEmpty")
def construct(node: Node) -> list[Value]:
    node.attribute("dtype", None)
    return node.inputs


@converts("SequenceLength")
def length(node: Node) -> Value:
    return constant(len(node.anything(0)))


@converts("SequenceAt")
def item(node: Node) -> Any:
    return node.anything(0)[node.known(1).item()]


@converts("SequenceInsert")
def insert(node: Node) -> list[Value]:
    items = list(node.anything(0))
    items.insert(node.known(2).item() if node.optional(2) else len(items), node[1])
    return items


@converts("SequenceErase")
def erase(node: Node) -> list[Value]:
    items = list(node.anything(0))
    del items[node.known(1).item() if node.optional(1) else -1]
    return items


@converts("ConcatFromSequence")
def join(node: Node) -> Value:
    items, axis = node.anything(0), node.attribute("axis")
    return stack(items, axis) if node.attribute("new_axis") else concat(items, items[0].axis(axis))


@converts("SplitToSequence")
def split(node: Node) -> list[Value]:
    x, keeps_axis = node[0], node.attribute("keepdims")
    axis, sizes = x.axis(node.attribute("axis")), node.known(1).tolist() if node.optional(1) else 1
    (extent,) = fixed([x.shape[axis]])
    if not (keeps_axis or node.optional(1)):
        return [x.take(constant(at), axis) for at in range(extent)]
    if isinstance(sizes, int):
        sizes = [min(sizes, extent - start) for start in range(0, extent, sizes)]
    return pieces(x, axis, sizes)


@converts("Optional", "OptionalGetElement")
def optional(node: Node) -> Any:
    node.attribute("type", None)
    return node.anything(0)


@converts("OptionalHasElement")
def has_element(node: Node) -> Value:
    return constant(node.anything(0) is not None, "bool")
