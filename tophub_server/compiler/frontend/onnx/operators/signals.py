"""Fourier transforms, as products with constant matrices."""

import math

import numpy as np

from tophub_server.compiler.analysis.blocks import largest_divisor
from tophub_server.compiler.frontend.onnx.node import Node, converts, dtype_of
from tophub_server.compiler.frontend.onnx.operators.products import matmul
from tophub_server.compiler.frontend.onnx.operators.shapes import padded
from tophub_server.compiler.frontend.values import Unsupported, Value, constant, fixed, stack

_LONGEST_DIRECT, _LONGEST_PRIME = 512, 8192


def _transformed(x: Value, sign: int, bins: int) -> Value:
    """Of rows of real numbers (…, n, 1) or of complex ones (…, n, 2): the first `bins`, complex."""
    *rest, length, parts = fixed(x.shape)
    rows = largest_divisor(length, math.isqrt(length))
    if length <= _LONGEST_DIRECT or rows == 1:
        if length > _LONGEST_PRIME:
            raise Unsupported(f"its length has the prime factor {length}; pad it to a round one")
        cos, sin = _turns(length, bins, sign, length)
        matrix = np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)][:parts], 1)
        weights = constant(matrix.reshape(length * parts, 2 * bins), x.dtype)
        return matmul(x.reshape([math.prod(rest), length * parts]), weights).reshape(
            [*rest, bins, 2]
        )
    # Cooley and Tukey: short transforms along both sides of a table, with a turn between them.
    columns = length // rows
    first = _transformed(x.reshape([*rest, rows, columns, parts]).moved(-3, -2), sign, rows)
    real, imaginary = (first.take(constant(at), first.rank - 1) for at in (0, 1))
    c, s = (constant(each, x.dtype) for each in _turns(columns, rows, sign, length))
    turned = stack([real * c - imaginary * s, real * s + imaginary * c], -1)
    second = _transformed(turned.moved(-3, -2), sign, columns)
    return second.moved(-3, -2).reshape([*rest, length, 2]).slice(len(rest), range(bins))


def _turns(rows: int, columns: int, sign: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    angles = sign * 2 * np.pi / length * (np.outer(np.arange(rows), np.arange(columns)) % length)
    return np.cos(angles), np.sin(angles)


def _with_length(x: Value, length: int) -> Value:
    widths = [*[(0, 0)] * (x.rank - 2), (0, length - x.shape[-2]), (0, 0)]
    return padded(x, widths, constant(0, x.dtype))


@converts("DFT", wide=True)
def fourier(node: Node) -> Value:
    axis = node[0].axis(int(np.ravel(node.setting("axis", 2, -2 if node.opset >= 20 else 1))[0]))
    x, is_inverse, is_one_sided = (
        node[0].moved(axis, -2),
        node.attribute("inverse"),
        node.attribute("onesided"),
    )
    usual = 2 * (x.shape[-2] - 1) if is_inverse and is_one_sided else x.shape[-2]
    length: int = node.known(1).item() if node.optional(1) else usual
    if not is_inverse:
        bins = length // 2 + 1 if is_one_sided else length
        return _transformed(_with_length(x, length), -1, bins).moved(-2, axis)
    if is_one_sided:  # Each bin but the first and the middle one also stands for its mirror image.
        at = np.arange(length)[:, None]
        counts = np.where((at == 0) | (2 * at == length), 1, 2 * (2 * at < length))
        result = _transformed(_with_length(x, length) * constant(counts, x.dtype), 1, length)
        return (result.slice(x.rank - 1, range(1)) / length).moved(-2, axis)
    return (_transformed(_with_length(x, length), 1, length) / length).moved(-2, axis)


@converts("STFT", wide=True)
def short_time_fourier(node: Node) -> Value:
    x, step, window = node[0], node.known(1).item(), node.optional(2)
    x = x.unsqueeze(2) if x.rank == 2 else x
    length = node.known(3).item() if node.optional(3) else window.size if window else x.shape[1]
    starts = np.arange(0, x.shape[1] - length + 1, step)
    frames = x.take(Value(np.add.outer(starts, np.arange(length))), 1)
    frames = frames * window.unsqueeze(1) if window else frames
    return _transformed(frames, -1, length // 2 + 1 if node.attribute("onesided") else length)


@converts("MelWeightMatrix")
def mel_weights(node: Node) -> Value:
    bands, length, rate, low, high = (node.known(at).item() for at in range(5))
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (low, high))
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    edges = ((length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate).astype("int64")
    left, centre, right, bins = (
        edges[:-2],
        edges[1:-1],
        edges[2:],
        np.arange(length // 2 + 1)[:, None],
    )
    rising, falling = (
        (bins - left) / np.maximum(centre - left, 1),
        (right - bins) / np.maximum(right - centre, 1),
    )
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling).clip(0))
    return constant(weights, dtype_of(node.attribute("output_datatype")))
