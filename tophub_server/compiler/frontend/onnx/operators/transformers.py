"""The fused layers that onnxruntime's optimiser of transformers writes."""

import math

from tophub_server.compiler.frontend.onnx.node import MICROSOFT, Node, converts
from tophub_server.compiler.frontend.onnx.operators.activations import softmax
from tophub_server.compiler.frontend.onnx.operators.indexing import checked
from tophub_server.compiler.frontend.onnx.operators.normalisations import layer_norm, moments
from tophub_server.compiler.frontend.onnx.operators.products import matmul
from tophub_server.compiler.frontend.onnx.operators.quantisation import dequantised
from tophub_server.compiler.frontend.onnx.operators.quantised import scaled_product
from tophub_server.compiler.frontend.onnx.operators.shapes import padded, pieces
from tophub_server.compiler.frontend.values import (
    Unsupported,
    Value,
    apply,
    arange,
    clamp,
    concat,
    constant,
    reduce,
    stack,
    where,
)


@converts("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT, wide=True)
def skip_layer_norm(node: Node) -> tuple[Value, ...]:
    is_simplified, epsilon = "Simplified" in node.op_type, node.attribute("epsilon", 1e-12)
    total = node[0] + bias if (bias := node.optional(3 if is_simplified else 4)) else node[0]
    total += node[1]
    mean, variance = moments(total, [-1])
    if is_simplified:
        inverse = 1 / apply("sqrt", reduce("mean", total * total, [-1]) + epsilon)
        return total * inverse * node[2], mean * 0, inverse, total
    result = layer_norm(total, total.rank - 1, node[2], node.optional(3), epsilon)
    return result, mean, 1 / apply("sqrt", variance + epsilon), total


@converts("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT, wide=True)
def embed_layer_norm(node: Node) -> tuple[Value, ...]:
    ids, segments, mask = node[0], node.optional(1), node.optional(7)
    is_quantised = node.op_type.startswith("Q")
    node.choice("mask_index_type", 1, 0)

    def real(place: int, rows: Value | None = None) -> Value:
        x = node[place].take(rows) if rows else node[place]
        return dequantised(x, node[place + 6], node[place + 11]) if is_quantised else x

    positions = None if is_quantised else node.optional(8)
    total = real(2, ids) + real(3, positions or arange(ids.shape[1]))
    total = total + real(4, segments) if segments else total
    result = layer_norm(total, 2, real(5), real(6), node.attribute("epsilon", 1e-12))
    if mask is None:
        return result, constant(0, "int32").broadcast(ids.shape[:1]), total
    return result, reduce("sum", mask.equals(1).cast("int32"), [1], keep=False), total


@converts("Attention", "QAttention", domain=MICROSOFT, wide=True)
def attention(node: Node) -> tuple[Value, Value]:
    if node.op_type == "QAttention":
        projected = scaled_product(
            node[0], node[1], node.optional(6), node.optional(7), node[3] * node[4]
        )
        mask, past, bias = node.optional(5), node.optional(8), None
    else:
        projected = matmul(node[0], node[1])
        mask, past, bias = node.optional(3), node.optional(4), node.optional(5)
    projected = projected + own if (own := node.optional(2)) else projected
    sizes = node.attribute("qkv_hidden_sizes", [projected.shape[2] // 3] * 3)
    query, *memory = (_heads(x, node.attribute("num_heads")) for x in pieces(projected, 2, sizes))
    if past:
        memory = [concat([past.take(constant(at)), part], 2) for at, part in enumerate(memory)]
    result = _attend(node, query, memory[0], memory[1], mask, bias)
    return result, stack(memory, 0) if node.wants(1) else result


@converts("MultiHeadAttention", domain=MICROSOFT, wide=True)
def multi_head_attention(node: Node) -> tuple[Value, ...]:
    parts = [node[0], node[1], node[2]]
    if bias := node.optional(3):
        width = parts[0].shape[2]
        biases = pieces(bias, 0, [width, width, bias.size - 2 * width])
        # A key that comes split into heads has its bias already.
        parts = [x + each if x.rank == 3 else x for x, each in zip(parts, biases, strict=True)]
    query, *memory = (_heads(x, node.attribute("num_heads")) if x.rank == 3 else x for x in parts)
    if node.optional(6):
        memory = [concat([node[6 + at], part], 2) for at, part in enumerate(memory)]
    return _attend(node, query, memory[0], memory[1], node.optional(4), node.optional(5)), *memory


@converts("RotaryEmbedding", domain=MICROSOFT, wide=True)
def rotary_embedding(node: Node) -> Value:
    x, positions, half = node[0], node[1], node[2].shape[1]
    node.choice("scale", 1.0), node.choice("is_packed_batching", 0)
    heads, is_partial = node.attribute("num_heads", 0), node.attribute("rotary_embedding_dim", 0)
    if x.rank == 3:
        size = x.shape[2] // heads if is_partial else 2 * half
        x = x.reshape([*x.shape[:2], x.shape[2] // size, size]).transpose(0, 2, 1, 3)
    if positions.size == 1:
        positions = positions.reshape([1, 1]) + arange(x.shape[2])
    result = _rotated(x, node[2], node[3], positions, node.attribute("interleaved", 0))
    return result if node[0].rank == 4 else result.transpose(0, 2, 1, 3).reshape(node[0].shape)


@converts("GroupQueryAttention", domain=MICROSOFT, wide=True)
def group_query_attention(node: Node) -> tuple[Value, ...]:
    """Each row's cache is filled from its start, and its new keys end at its own length."""
    heads, groups = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if node.optional(1):
        parts = [node[0], node[1], node[2]]
    else:
        size = node[0].shape[2] // (heads + 2 * groups)
        parts = pieces(node[0], 2, [heads * size, groups * size, groups * size])
    query, key, value = map(_heads, parts, (heads, groups, groups))
    (batch, _, length, size), total = query.shape, int(node.known(6).item())
    total_of_past = node[3].shape[2] if node.optional(3) else 0
    room = max(total, total_of_past)
    ends = checked(node[5].reshape([batch, 1]), room) + 1
    starts = ends * 0 if length == total else checked(ends - length, room)
    places = starts + arange(length)
    is_interleaved = node.attribute("rotary_interleaved", 0)
    cos, sin, positions = map(node.optional, (7, 8, 9))
    if node.attribute("do_rotary", 0) and cos and sin:
        query, key = (
            _rotated(x, cos, sin, positions or places, is_interleaved) for x in (query, key)
        )

    def appended(past: Value | None, new: Value) -> Value:
        blank = constant(0, new.dtype).broadcast([batch, groups, 1, size])
        rows = concat([past, new, blank] if past else [new, blank], 2)
        at = arange(room) - starts
        at = where(at < 0, arange(room), total_of_past + clamp(at, 0, length))
        first = (arange(batch * groups) * rows.shape[2]).reshape([batch, groups, 1])
        return rows.reshape([rows.size // size, size]).take(first + at.unsqueeze(1), is_safe=True)

    key, value = appended(node.optional(3), key), appended(node.optional(4), value)
    scores = matmul(
        query.reshape([batch, groups, heads // groups * length, size]), key.transpose(0, 1, 3, 2)
    ).reshape([batch, heads, length, room]) * (node.attribute("scale", 0) or size**-0.5)
    if cap := node.attribute("softcap", 0):
        scores = apply("tanh", scores / cap) * cap
    if bias := node.optional(10):
        scores += padded(bias, [(0, 0)] * 3 + [(0, room - bias.shape[3])], constant(0, bias.dtype))
    behind = places.reshape([batch, 1, length, 1]) - arange(room)
    is_seen = (behind >= 0) & (arange(room) < ends.along(0, 4))
    if (window := node.attribute("local_window_size", -1)) >= 0:
        is_seen &= behind < window
    node.choice("smooth_softmax", -1, 0), node.choice("causal", 1)
    shares = softmax(where(is_seen, scores, -math.inf))
    result = matmul(shares.reshape([batch, groups, heads // groups * length, room]), value)
    result = result.reshape([batch, heads, length, size]).transpose(0, 2, 1, 3)
    return result.reshape([batch, length, heads * size]), key, value


def _rotated(x: Value, cos: Value, sin: Value, positions: Value, is_interleaved: bool) -> Value:
    half, turned = cos.shape[1], 2 * cos.shape[1]
    cos, sin = (table.take(positions).unsqueeze(1) for table in (cos, sin))
    pair = (
        (range(0, turned, 2), range(1, turned, 2))
        if is_interleaved
        else (range(half), range(half, turned))
    )
    a, b = (x.slice(3, places) for places in pair)
    result = stack([a * cos - b * sin, b * cos + a * sin], 4 if is_interleaved else 3)
    return concat(
        [result.reshape([*x.shape[:3], turned]), x.slice(3, range(turned, x.shape[3]))], 3
    )


def _heads(x: Value, heads: int) -> Value:
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose(0, 2, 1, 3)


def _attend(
    node: Node, query: Value, key: Value, value: Value, mask: Value | None, bias: Value | None
) -> Value:
    (batch, heads, length, size), total = query.shape, key.shape[2]
    scores = matmul(query, key.transpose(0, 1, 3, 2)) * (node.attribute("scale", 0) or size**-0.5)
    scores = scores + bias if bias else scores
    filler = constant(node.attribute("mask_filter_value", -10000.0), scores.dtype)
    if mask:
        scores = scores + where(_is_seen(mask, batch, total), 0, filler)
    if node.attribute("unidirectional", 0):
        is_earlier = arange(total) <= arange(length).unsqueeze(1) + constant(total - length)
        scores = where(is_earlier, scores, -math.inf)
    result = matmul(softmax(scores), value).transpose(0, 2, 1, 3)
    return result.reshape([batch, length, heads * value.shape[3]])


def _is_seen(mask: Value, batch: int, length: int) -> Value:
    """A mask holds each row's length, or a flag for each key, or one for each query and key."""
    if mask.shape == [batch]:
        return arange(length) < mask.cast("int64").along(0, 4)
    if mask.rank not in (2, 3):
        raise Unsupported(f"its mask cannot be honoured with the shape {mask.shape}")
    return (mask > 0).reshape([mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, length])
