"""Folds constants, and folds batch normalisation into the weights before it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import relax

from tophub_server.compiler.passes import graph as graphs
from tophub_server.compiler.passes.graph import Graph, constant, operator, shape

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "isnan": np.isnan,
    "where": np.where,
}
CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")
TRANSPOSED_CONVOLUTIONS = tuple(f"{name}_transpose" for name in CONVOLUTIONS)


def for_inference(module: Any) -> Any:
    """Spell out batch normalisation, unless one is to use the statistics of its own batch."""
    is_training = False

    def look(node: Any) -> None:
        nonlocal is_training
        is_training |= operator(node) == "nn.batch_norm" and bool(node.attrs.training)

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, look)
    return graphs.tidy(
        module if is_training else relax.transform.DecomposeOpsForInference()(module)
    )


def fold_constants(module: Any) -> Any:
    return graphs.tidy(relax.transform.FoldConstant()(graphs.rewrite(module, _evaluate)))


def fold_scales_and_shifts(module: Any) -> Any:
    return graphs.rewrite(module, _fold_scale_and_shift)


def _evaluate(graph: Graph, call: Any) -> Any | None:
    """`FoldConstant` compiles a kernel for each shape, which for these takes most of a build."""
    name = operator(call)
    if name not in (*RESHAPES, *_ARITHMETIC, "permute_dims"):
        return None
    first = graph.constant(call.args[0])
    if first is None:
        return None
    if name in RESHAPES:
        return constant(first.reshape(shape(call)))
    if name == "permute_dims":
        axes = call.attrs.axes
        return constant(first.transpose(None if axes is None else [int(axis) for axis in axes]))
    values = [graph.constant(argument) for argument in call.args]
    is_exact = first.dtype.kind == "f" or name == "where"
    if not is_exact or any(value is None for value in values):
        return None
    with np.errstate(all="ignore"):
        return constant(np.asarray(_ARITHMETIC[name](*values)))


def _fold_scale_and_shift(graph: Graph, call: Any) -> Any | None:
    """Bring each chain of arithmetic with a constant for each channel to `x * scale + shift`."""
    step = _step(graph, call)
    if step is None:
        return None
    name, operand, value = step
    if name == "add":
        return _shifted(graph, operand, value)
    return _scaled(graph, operand, value)


def _step(graph: Graph, call: Any) -> tuple[str, Any, NDArray[Any]] | None:
    """A call as the `add` or `multiply` of an operand and a constant vector."""
    name = operator(call)
    if name not in ("add", "subtract", "multiply", "divide"):
        return None
    operand, other = call.args
    if name in ("add", "multiply") and graph.constant(operand) is not None:
        operand, other = other, operand
    value = graph.constant(other)
    if value is None or value.dtype not in (np.float32, np.float64):
        return None
    if value.ndim == 0 or value.size != max(value.shape) or shape(operand) != shape(call):
        return None
    with np.errstate(all="ignore"):
        value = -value if name == "subtract" else 1 / value if name == "divide" else value
    if not np.isfinite(value).all():
        return None
    return "add" if name in ("add", "subtract") else "multiply", operand, value


def _earlier_step(
    graph: Graph, operand: Any, value: NDArray[Any]
) -> tuple[str, Any, NDArray[Any]] | None:
    """The step that made `operand`, if its constant runs along the same axis as `value`."""
    step = _step(graph, graph.only_source(operand))
    return step if step and np.broadcast(step[2], value).size == value.size else None


def _shifted(graph: Graph, operand: Any, shift: NDArray[Any]) -> Any:
    earlier = _earlier_step(graph, operand, shift)
    if earlier and earlier[0] == "add":
        operand, shift = earlier[1], earlier[2] + shift
    return relax.op.add(operand, constant(shift))


def _scaled(graph: Graph, operand: Any, scale: NDArray[Any]) -> Any:
    if earlier := _earlier_step(graph, operand, scale):
        name, before, value = earlier
        if name == "multiply":
            return _scaled(graph, before, value * scale)
        return relax.op.add(graph.emit(_scaled(graph, before, scale)), constant(value * scale))
    source = graph.only_source(operand)
    weights = _scaled_weights(graph, source, scale)
    if source is None or weights is None:
        return relax.op.multiply(operand, constant(scale))
    return graphs.with_arguments(source, source.args[0], constant(weights))


def _scaled_weights(graph: Graph, call: Any, scale: NDArray[Any]) -> NDArray[Any] | None:
    """The weights that make a convolution's or a product's result `scale` times as large."""
    name = operator(call)
    if name not in (*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, "matmul"):
        return None
    weights, result = graph.constant(call.args[1]), shape(call)
    if weights is None or result is None or weights.dtype != scale.dtype:
        return None
    along = (1,) * (len(result) - scale.ndim) + scale.shape
    if name == "matmul":
        is_by_column = weights.ndim == 2 and along[-1] == scale.size
        return weights * scale.reshape(-1) if is_by_column else None
    layout, kernel_layout = str(call.attrs.out_layout), str(call.attrs.kernel_layout)
    if not (layout + kernel_layout).isupper() or along[layout.index("C")] != scale.size:
        return None
    filters = kernel_layout.index("O")
    if scale.size not in (1, weights.shape[filters]):
        return None
    along = tuple(-1 if axis == filters else 1 for axis in range(weights.ndim))
    return np.asarray(weights * scale.reshape(along))
