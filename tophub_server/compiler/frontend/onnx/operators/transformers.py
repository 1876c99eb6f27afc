"""The fused layers that onnxruntime's optimiser of transformers writes."""

import math
from typing import Any

from tophub_server.compiler.frontend.onnx.node import MICROSOFT, Node, converts
from tophub_server.compiler.frontend.onnx.operators.activations import softmax
from tophub_server.compiler.frontend.onnx.operators.normalisations import layer_norm, moments
from tophub_server.compiler.frontend.onnx.operators.products import matmul
from tophub_server.compiler.frontend.onnx.operators.shapes import pieces
from tophub_server.compiler.frontend.values import (
    Unsupported,
    Value,
    apply,
    arange,
    constant,
    reduce,
    where,
)


@converts("SkipLayerNormalization", domain=MICROSOFT, wide=True)
def skip_layer_norm(node: Node) -> tuple[Value, ...]:
    total, epsilon = node[0] + node[1], node.attribute("epsilon", 1e-12)
    total = total + bias if (bias := node.optional(4)) else total
    mean, variance = moments(total, [-1])
    result = layer_norm(total, total.rank - 1, node[2], node.optional(3), epsilon)
    return result, mean, 1 / apply("sqrt", variance + epsilon), total


@converts("EmbedLayerNormalization", domain=MICROSOFT, wide=True)
def embed_layer_norm(node: Node) -> tuple[Value, ...]:
    ids, segments, mask = node[0], node.optional(1), node.optional(7)
    node.choice("mask_index_type", 1, 0)
    total = node[2].take(ids) + node[3].take(node.optional(8) or arange(ids.shape[1]))
    total = total + node[4].take(segments) if segments else total
    result = layer_norm(total, 2, node[5], node[6], node.attribute("epsilon", 1e-12))
    if mask is None:
        return result, constant(0, "int32").broadcast(ids.shape[:1]), total
    return result, reduce("sum", mask.equals(1).cast("int32"), [1], keep=False), total


@converts("Attention", domain=MICROSOFT, wide=True)
def attention(node: Node) -> Any:
    projected, heads = matmul(node[0], node[1]), node.attribute("num_heads")
    projected = projected + bias if (bias := node.optional(2)) else projected
    batch, length, width = projected.shape
    query, key, value = (
        part.reshape([batch, length, heads, part.shape[2] // heads]).transpose(0, 2, 1, 3)
        for part in pieces(projected, 2, node.attribute("qkv_hidden_sizes", [width // 3] * 3))
    )
    scale = node.attribute("scale", 0) or 1 / math.sqrt(query.shape[3])
    scores = matmul(query, key.transpose(0, 1, 3, 2)) * scale
    scores = scores + extra if (extra := node.optional(5)) else scores
    filler = constant(node.attribute("mask_filter_value", -10000.0), scores.dtype)
    if mask := node.optional(3):
        scores = scores + where(_is_seen(mask, batch, length), 0, filler)
    if node.attribute("unidirectional", 0):
        scores = where(arange(length) <= arange(length).unsqueeze(1), scores, -math.inf)
    result = matmul(softmax(scores), value).transpose(0, 2, 1, 3)
    return result.reshape([batch, length, heads * value.shape[3]])


def _is_seen(mask: Value, batch: int, length: int) -> Value:
    """A mask holds each row's length, or a flag for each key, or one for each query and key."""
    if mask.shape == [batch]:
        return arange(length) < mask.cast("int64").along(0, 4)
    if mask.rank not in (2, 3):
        raise Unsupported(f"its input mask_index cannot be honoured with the shape {mask.shape}")
    return (mask > 0).reshape([mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, length])
