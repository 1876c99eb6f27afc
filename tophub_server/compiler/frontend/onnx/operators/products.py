"""Matrix products."""

import numpy as np
from tvm import relax

from tophub_server.compiler.frontend.onnx.node import MICROSOFT, Node, converts
from tophub_server.compiler.frontend.values import Value


def matmul(a: Value, b: Value) -> Value:
    if a.is_empty or b.is_empty:
        return Value(np.matmul(np.zeros(a.shape), np.zeros(b.shape)).astype(a.dtype))
    return Value(relax.op.matmul(a.expr, b.expr))


@converts("MatMul")
def product(node: Node) -> Value:
    return matmul(node[0], node[1])


@converts("Gemm")
def general_product(node: Node) -> Value:
    a, b = transposed_as_stated(node, node[0], node[1])
    node.attribute("broadcast", None)  # Up to opset 6, it allowed what is now always allowed.
    alpha, beta, bias = node.attribute("alpha", 1), node.attribute("beta", 1), node.optional(2)
    result = _scaled(matmul(a, b), alpha)
    return result + _scaled(bias, beta) if bias and beta else result


def transposed_as_stated(node: Node, a: Value, b: Value) -> tuple[Value, Value]:
    first, second = (
        x.moved(-1, -2) if node.attribute(name, 0) and x.rank > 1 else x
        for x, name in ((a, "transA"), (b, "transB"))
    )
    return first, second


@converts("FusedMatMul", domain=MICROSOFT)
def scaled_product(node: Node) -> Value:
    node.choice("transBatchA", 0), node.choice("transBatchB", 0)
    return _scaled(
        matmul(*transposed_as_stated(node, node[0], node[1])), node.attribute("alpha", 1)
    )


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if x.is_float else (x.cast("float64") * factor).cast(x.dtype)


@converts("Einsum", wide=True)
def einsum(node: Node) -> Value:
    equation = node.attribute("equation").replace(" ", "")
    return Value(relax.op.einsum([each.expr for each in node.inputs], equation))
