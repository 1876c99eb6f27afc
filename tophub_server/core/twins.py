"""Keys that name one operator twice: Relay asks before it packs the operands, and again after."""

from math import prod
from typing import Any

from tophub_server.core.records.keys import is_tensor
from tophub_server.core.registry import Reading

Shape = tuple[Any, ...]

_SAME_FIELDS = ("strides", "padding", "dilation", "output_padding", "out_dtype", "transpose_a")
_PADDING_TEMPLATES = ("image2d", "NHWC_quantized", "NHWC_hybrid", "gemm", ".sme", "_dsp")
"""Parts of the names of the templates that round extents up as they pack."""
_INT8_BLOCKS = ((8, 8), (1, 8))
"""The blocks of input and output channels. A dot-product instruction leaves the input alone."""
_REARRANGING_TEMPLATES = ("without_", "transposed_B")


def is_packed(reading: Reading) -> bool:
    """Whether the key's weights were rearranged ahead of time."""
    template, fields = reading.template, reading.fields
    if template is None or reading.signature.is_opaque or not {"kernel", "weight"} & {*fields}:
        return False
    weights = _weights(reading)
    if "strides" not in fields:
        is_transposed = template.family == "dense" and not template.kernel_layout
        return len(weights) > len(fields["data"][1]) or (
            is_transposed and not fields["transpose_b"]
        )
    if any(part in reading.name for part in _REARRANGING_TEMPLATES):
        return True
    return len(weights) != len(fields["strides"]) + 2


def outline(reading: Reading) -> tuple[Any, ...]:
    """What neither packing nor padding changes. Only keys with equal outlines can be twins."""
    fields = reading.fields
    family = reading.template and reading.template.family
    if not (is_tensor(fields.get("data")) and {"kernel", "weight"} & {*fields}):
        return (family,)
    return family, fields["data"][2], _input_size(reading), *map(fields.get, _SAME_FIELDS)


def may_be_padded(reading: Reading) -> bool:
    return "NHWC_quantized" in reading.name


def is_padded(plain: Reading, later: Reading) -> bool:
    """Whether `later` is `plain` with its channels rounded up, as Arm's int8 templates ask next."""
    if plain.name != later.name or not may_be_padded(plain) or is_packed(plain):
        return False
    if plain.signature.is_opaque or not all(map(_is_extent, _weights(plain))):
        return False
    (_, data, dtype), (*window, inputs, outputs) = plain.fields["data"], _weights(plain)
    for input_block, output_block in _INT8_BLOCKS:
        channels = (inputs + -inputs % input_block, outputs + -outputs % output_block)
        padded = {
            "data": ("TENSOR", (*data[:-1], channels[0]), dtype),
            "kernel": ("TENSOR", (*window, *channels), plain.fields["kernel"][2]),
        }
        if plain.fields | padded == later.fields:
            return True
    return False


def surplus(plain: Reading, packed: Reading) -> float | None:
    """How much padding it takes for `packed` to be `plain`: 1 for none, `None` if it cannot be."""
    if plain.signature.is_opaque or plain.signature.family != packed.signature.family:
        return None
    if any(plain.fields.get(name) != packed.fields.get(name) for name in _SAME_FIELDS):
        return None
    before, after = plain.fields["data"], packed.fields["data"]
    weights, packed_weights = _weights(plain), _weights(packed)
    if before[2] != after[2] or not all(map(_is_extent, weights + packed_weights)):
        return None
    window, size = _window(plain, weights), _input_size(plain)
    if size != _input_size(packed):
        return None
    may_pad = any(part in packed.name for part in _PADDING_TEMPLATES)
    if "winograd" in packed.name:
        channels = prod(weights) // prod(window)
        ratios = [
            prod(packed_weights) / (channels * tile) for tile in _tiles(packed_weights, window)
        ]
    elif may_pad or _holds(packed_weights, window):
        ratios = [prod(packed_weights) / prod(weights)]
    else:
        return None
    data_ratio = _elements(after[1]) / _elements(before[1])
    fitting = (r * data_ratio for r in ratios if min(r, data_ratio) >= 1)
    return min((ratio for ratio in fitting if may_pad or ratio == 1), default=None)


def _weights(reading: Reading) -> Shape:
    shape: Shape = reading.fields["kernel" if "kernel" in reading.fields else "weight"][1]
    return shape


def _window(reading: Reading, weights: Shape) -> Shape:
    rank = len(reading.fields.get("strides", ()))
    order = reading.template.kernel_layout if reading.template else ""
    if len(order) == len(weights):
        return tuple(extent for axis, extent in zip(order, weights, strict=True) if axis in "DHW")
    return weights[2 : 2 + rank]


def _input_size(reading: Reading) -> Shape:
    """The data's extents that no packing changes."""
    shape: Shape = reading.fields["data"][1]
    if "strides" not in reading.fields:
        return shape
    axes = zip(reading.fields["layout"], shape, strict=False)
    return tuple(extent for axis, extent in axes if axis in "DHW")


def _tiles(shape: Shape, window: Shape) -> list[int]:
    """The sizes that Winograd's transformed window may have. In 3D, its depth may be unchanged."""
    sides = {side for side in shape if shape.count(side) > 1 and side > max(window[-1:], default=0)}
    depths = (lambda side: (side, window[0])) if len(window) == 3 else (lambda _: (1,))
    return [side * side * depth for side in sides for depth in depths(side)]


def _holds(shape: Shape, window: Shape) -> bool:
    return any(shape[start : start + len(window)] == window for start in range(len(shape)))


def _elements(shape: Shape) -> int:
    return prod(extent for extent in shape if _is_extent(extent))


def _is_extent(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**40
