"""Control flow."""

from typing import Any

from tvm import relax, tirx

from tophub_server.compiler.frontend.onnx.node import Node, converts
from tophub_server.compiler.frontend.values import Unsupported, Value, builder


@converts("If")
def branch(node: Node) -> tuple[Any, ...]:
    graphs = [node.attribute(f"{name}_branch") for name in ("then", "else")]
    if (known := node[0].known) is not None:
        return tuple(node.run(graphs[not known.item()], ()))
    condition, bodies, results = node[0].reshape([]).expr, [], []
    for graph in graphs:
        builder()._begin_binding_block()
        try:
            outputs = node.run(graph, ())
            if not all(isinstance(each, Value) for each in outputs):
                raise Unsupported("a sequence cannot come out of a branch that data chooses")
            result = builder().emit(relax.Tuple([each.expr for each in outputs]))
        finally:
            block = builder()._end_block()
        bodies.append(relax.SeqExpr([block], result))
        results.append(outputs)
    chosen = builder().emit(relax.If(condition, *bodies))
    return tuple(
        Value(builder().match_cast(relax.TupleGetItem(chosen, at), _either(*pair)))
        for at, pair in enumerate(zip(*results, strict=True))
    )


def _either(a: Value, b: Value) -> Any:
    """A type that both have, with a variable for each extent in which they may differ."""
    if (a.rank, a.dtype) != (b.rank, b.dtype):
        raise Unsupported("its branches give tensors of different ranks or types")
    shape = [
        one
        if isinstance(one, int) and isinstance(other, int) and one == other
        else tirx.Var("extent", "int64")
        for one, other in zip(a.shape, b.shape, strict=True)
    ]
    return relax.TensorType(shape, a.dtype)
