"""GPU kernel launches, and what a config alone says about the launch that it will make."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Config, UnusableConfig

Extents = tuple[int, int, int]
"""The extents along x, y and z."""

DIRECT = "conv2d_nchw.cuda"
DEPTHWISE = "depthwise_conv2d_nchw.cuda"
WINOGRAD = "conv2d_nchw_winograd.cuda"
TRANSPOSED_2D = "conv2d_transpose_nchw.cuda"
TRANSPOSED_1D = "conv1d_transpose_nchw.cuda"

WINOGRAD_THREADS = 128
"""The block of Winograd's three transform kernels, whatever the config."""
_MOST_REGISTERS = 255


@dataclass(frozen=True, slots=True)
class Launch:
    grid: Extents
    block: Extents
    shared_bytes: int
    registers: int | None = None
    """The registers of each thread."""
    dynamic_bytes: int = 0
    """The part of `shared_bytes` that the launch asks for, which has a limit of its own."""

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    def to_json(self) -> dict[str, Any]:
        shape = {"grid": [*self.grid], "block": [*self.block], "shared_bytes": self.shared_bytes}
        known = {"registers": self.registers, "dynamic_bytes": self.dynamic_bytes}
        return shape | {name: value for name, value in known.items() if value}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Launch":
        return msgspec.convert(data, cls)


class _Tile(NamedTuple):
    blocks: int
    threads: int
    span: int
    """The outputs of one block."""


def planned_launch(signature: Signature, config: Config) -> Launch | None:
    """The launch that a config decides, or `None` for a template or config that tells none.

    Grid and block are exact. Shared memory is exact if the tiles divide their axes and no block
    straddles two groups, and otherwise a lower bound. So are the registers: one for each sum that
    a thread keeps.
    """
    plan = PLANS.get(signature.template)
    if plan is None or signature.family == "unknown":
        return None
    conv = Convolution.of(signature)
    try:
        return plan(conv, config) if is_plain(conv) else None
    except UnusableConfig:
        return None


def is_plain(conv: Convolution) -> bool:
    """Whether the shapes are positive numbers, in a layout without blocked axes."""
    shapes = (conv.data.shape, conv.kernel.shape)
    numbers = (*conv.data.shape, *conv.kernel.shape, *conv.strides, *conv.dilation, conv.groups)
    return (
        all(len(shape) == conv.rank + 2 for shape in shapes)
        and all(isinstance(number, int) and number > 0 for number in numbers)
        and min(conv.output_size) > 0
    )


def winograd_tile(conv: Convolution) -> int:
    """The side of an output tile. The template decides it from the input's height alone."""
    return 4 if conv.input_size[0] % 8 == 0 else 2


def winograd_refusal(conv: Convolution) -> str | None:
    """Why the Winograd template cannot compute this operator under any config."""
    height, width = (
        (n - 1) * gap + 1 for n, gap in zip(conv.kernel_size, conv.dilation, strict=True)
    )
    if conv.strides != (1, 1) or height != width or not 3 <= height <= 7:
        return "the Winograd template takes only a square kernel of 3 to 7 taps, at stride 1"
    if "int" in conv.out_dtype:
        return "Winograd's transforms hold fractions, so it cannot sum integers"
    return None


def tiled_axes(template: str, conv: Convolution) -> dict[str, int]:
    """The length of the output axis behind each four-way split of a template."""
    batch, (first, second, *_) = conv.data.shape[0], conv.kernel.shape
    spatial = dict(zip(("tile_y", "tile_x")[-conv.rank :], conv.output_size, strict=True))
    if conv.transposed:
        return {"tile_n": batch, "tile_f": second * conv.groups, **spatial}
    if template == WINOGRAD:
        tile = winograd_tile(conv)
        alpha = tile + (conv.kernel_size[0] - 1) * conv.dilation[0]
        tiles = batch * math.prod(-(-size // tile) for size in conv.output_size)
        return {"tile_b": alpha * alpha, "tile_y": first, "tile_x": tiles}
    return {"tile_f": first * second if template == DEPTHWISE else first, **spatial}


def _tiles(template: str, conv: Convolution, config: Config) -> list[_Tile]:
    tiles = []
    for knob, length in tiled_axes(template, conv).items():
        virtual, threads, inner = config.inner_factors(knob, 4)
        span = virtual * threads * inner
        tiles.append(_Tile(-(-length // span), threads, min(span, length)))
    return tiles


def _step(config: Config, knob: str, parts: int, length: int) -> int:
    """How much of a sum is staged at once."""
    return min(config.inner_factors(knob, parts)[-1], length)


def _footprint(conv: Convolution, tiles: Sequence[_Tile], taps: Sequence[int]) -> int:
    """The box around the input cells that a block reads in one channel."""
    axes = zip(tiles, conv.strides, taps, conv.dilation, strict=True)
    return math.prod((t.span - 1) * stride + (n - 1) * gap + 1 for t, stride, n, gap in axes)


def _bytes(dtype: str) -> int:
    return {"64": 8, "32": 4, "16": 2}.get(dtype[-2:], 1)


def _staged_bytes(conv: Convolution, cells: int, weights: int) -> int:
    return cells * _bytes(conv.data.dtype) + weights * _bytes(conv.kernel.dtype)


def _registers(conv: Convolution, tiles: Sequence[_Tile]) -> int:
    sums = math.prod(max(1, tile.span // tile.threads) for tile in tiles)
    return min(_MOST_REGISTERS, max(1, sums * _bytes(conv.out_dtype) // 4))


def _direct(conv: Convolution, config: Config) -> Launch:
    f, y, x = tiles = _tiles(DIRECT, conv, config)
    channels = _step(config, "tile_rc", 2, conv.kernel.shape[1])
    height, width = conv.kernel_size
    taps = (_step(config, "tile_ry", 2, height), _step(config, "tile_rx", 2, width))
    cells, weights = _footprint(conv, (y, x), taps), f.span * math.prod(taps)
    return Launch(
        (x.blocks, y.blocks, f.blocks * conv.data.shape[0]),
        (x.threads, y.threads, f.threads),
        channels * _staged_bytes(conv, cells, weights),
        _registers(conv, tiles),
    )


def _depthwise(conv: Convolution, config: Config) -> Launch:
    f, y, x = _tiles(DEPTHWISE, conv, config)
    channels = -(-f.span * conv.data.shape[1] // math.prod(conv.kernel.shape[:2]))
    cells = channels * _footprint(conv, (y, x), conv.kernel_size)
    # No sum outlives a loop here, so the config proves nothing about registers.
    return Launch(
        (x.blocks, y.blocks, f.blocks * conv.data.shape[0]),
        (x.threads, y.threads, f.threads),
        _staged_bytes(conv, cells, f.span * math.prod(conv.kernel_size)),
    )


def _winograd(conv: Convolution, config: Config) -> Launch:
    b, y, x = tiles = _tiles(WINOGRAD, conv, config)
    channels = _step(config, "tile_rc", 2, conv.kernel.shape[1])
    return Launch(
        (x.blocks, y.blocks, b.blocks),
        (x.threads, y.threads, b.threads),
        b.span * channels * (y.span + x.span) * _bytes(conv.out_dtype),
        _registers(conv, tiles),
    )


def _transposed_2d(conv: Convolution, config: Config) -> Launch:
    n, f, y, x = tiles = _tiles(TRANSPOSED_2D, conv, config)
    channels = _step(config, "tile_rc", 3, conv.data.shape[1] // conv.groups)
    return Launch(
        (x.blocks * y.blocks, f.blocks, n.blocks),
        (x.threads, y.threads, f.threads * n.threads),
        channels * _staged_bytes(conv, n.span * y.span * x.span, f.span),
        _registers(conv, tiles),
    )


def _transposed_1d(conv: Convolution, config: Config) -> Launch:
    n, f, x = tiles = _tiles(TRANSPOSED_1D, conv, config)
    return Launch((x.blocks, f.blocks, n.blocks), (x.threads, 1, 1), 0, _registers(conv, tiles))


PLANS: dict[str, Callable[[Convolution, Config], Launch]] = {
    DIRECT: _direct,
    DEPTHWISE: _depthwise,
    WINOGRAD: _winograd,
    TRANSPOSED_2D: _transposed_2d,
    TRANSPOSED_1D: _transposed_1d,
}
