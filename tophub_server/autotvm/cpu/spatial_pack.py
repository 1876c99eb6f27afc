"""Arm's spatial pack: copy each tile's input together, then compute the tile in registers.

TVM has it for two dimensions. The same knobs serve one (`tile_ow`) and three (`tile_od` too).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import te

from tophub_server.autotvm import convolution as stages
from tophub_server.autotvm.cpu import knobs
from tophub_server.autotvm.cpu.rendering import Rendering, Unimplemented, new_schedule, pack_filters
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Config, UnusableConfig

_SPATIAL_KNOBS = ("tile_od", "tile_oh", "tile_ow")


def convolution(conv: Convolution, config: Config) -> Rendering:
    conv = _plain(conv, config)
    filters, *rest = conv.kernel.shape
    lanes = knobs.whole_tile(config, "tile_co", filters)
    weights = te.placeholder((filters // lanes, *rest, lanes), conv.kernel.dtype, name="kernel")
    schedule = _schedule(conv, config, weights, weights)
    return Rendering(conv, schedule.mod["main"], pack_weights=partial(pack_filters, lanes))


def transposed(conv: Convolution, config: Config) -> Rendering:
    """Relay cannot fold this template's packing of the weights away, so it is timed too."""
    if conv.groups != 1:
        raise Unimplemented("grouped transposed convolution")
    channels, filters, *size = conv.kernel.shape
    lanes = knobs.whole_tile(config, "tile_co", filters)
    _, weights = stages.placeholders(conv)
    packed = te.compute(
        (filters // lanes, channels, *size, lanes),
        lambda f, c, *rest: weights(c, f * lanes + rest[-1], *rest[:-1]),
        name="packed_kernel",
    )
    schedule = _schedule(conv, config, weights, packed)
    schedule.parallel(schedule.get_loops("packed_kernel")[0])
    return Rendering(conv, schedule.mod["main"])


def _plain(conv: Convolution, config: Config) -> Convolution:
    """Relay asks again after it has packed the kernel, which the key then shows."""
    if len(conv.kernel.shape) == len(conv.data.shape):
        return conv
    chunks, *rest, lanes = conv.kernel.shape
    if lanes != knobs.tile(config, "tile_co"):
        raise UnusableConfig(f"tile_co must be {lanes}, by which the key's kernel is packed")
    return conv.with_shapes(conv.data.shape, (chunks * lanes, *rest))


def _schedule(conv: Convolution, config: Config, weights: Any, packed_weights: Any) -> Any:
    names = _SPATIAL_KNOBS[-conv.rank :]
    tile = [knobs.whole_tile(config, *axis) for axis in zip(names, conv.output_size, strict=True)]
    data, _ = stages.placeholders(conv)
    tiles = _convolve_tiles(conv, stages.padded(conv, data), packed_weights, tile)
    schedule = new_schedule(data, weights, _unpack(conv, tiles, tile))

    schedule.compute_inline("padded")
    schedule.parallel(schedule.get_loops("packed_data")[1])

    # The block's loops are: batch, filters, tiles; a tile's positions, lanes; channels, taps.
    loops = schedule.get_loops("tiles")
    outer, inner = loops[: 2 + conv.rank], loops[2 + conv.rank : 3 + 2 * conv.rank]
    reductions = loops[3 + 2 * conv.rank :]
    ordered = knobs.reorder(schedule, config, "reorder_0", [*outer, *reductions, *inner])
    if set(ordered[: len(outer)]) != set(outer):
        raise Unimplemented("an order of loops that moves the tiles inside their own sums")
    schedule.reverse_compute_at("output", ordered[len(outer) - 1])
    # The template copies a finished tile out with its lanes innermost.
    _lanes_innermost(schedule, len(outer), int(tiles.shape[-1]))
    schedule.parallel(outer[1])
    knobs.annotate(schedule, config, "ann_reduce", reductions[1:], sums=True)
    knobs.annotate(schedule, config, "ann_spatial", inner)
    schedule.decompose_reduction("tiles", ordered[len(outer)])
    return schedule


def _lanes_innermost(schedule: Any, depth: int, lanes: int) -> None:
    loops = schedule.get_loops("output")[depth:]
    if lanes > 1 and len(loops) > 1:
        schedule.reorder(*loops[1:], loops[0])


def _convolve_tiles(conv: Convolution, padded: Any, weights: Any, tile: Sequence[int]) -> Any:
    rank = conv.rank
    batch, channels = conv.data.shape[:2]
    chunks, *_, lanes = weights.shape
    counts = [size // part for size, part in zip(conv.output_size, tile, strict=True)]
    dilated = any(gap > 1 for gap in conv.dilation)
    packed = (_pack_taps if dilated else _pack_patches)(conv, padded, counts, tile)
    channel, tap = te.reduce_axis((0, channels), "channel"), stages.taps(conv)

    def element(n: Any, f: Any, *index: Any) -> Any:
        which, within, lane = index[:rank], index[rank:-1], index[-1]
        place = (*tap, *within) if dilated else stages.window(conv, within, tap)
        weight = weights(f, channel, *stages.flipped(conv, tap), lane)
        term = stages.product(conv, packed(n, *which, channel, *place), weight)
        return te.sum(term, axis=[channel, *tap])

    return te.compute((batch, chunks, *counts, *tile, lanes), element, name="tiles")


def _pack_patches(conv: Convolution, padded: Any, counts: list[int], tile: Sequence[int]) -> Any:
    """For each tile and channel, the patch of input that it reads."""
    rank = conv.rank
    batch, channels = conv.data.shape[:2]
    last = stages.window(conv, [part - 1 for part in tile], [k - 1 for k in conv.kernel_size])

    def element(n: Any, *index: Any) -> Any:
        corner = _position(index[:rank], tile, [0] * rank)
        return padded(n, index[rank], *stages.window(conv, corner, index[rank + 1 :]))

    shape = (batch, *counts, channels, *(end + 1 for end in last))
    return te.compute(shape, element, name="packed_data")


def _pack_taps(conv: Convolution, padded: Any, counts: list[int], tile: Sequence[int]) -> Any:
    """A dilated kernel skips most of a patch, so each tap's inputs are copied instead."""
    rank = conv.rank
    batch, channels = conv.data.shape[:2]

    def element(n: Any, *index: Any) -> Any:
        position = _position(index[:rank], tile, index[-rank:])
        return padded(n, index[rank], *stages.window(conv, position, index[rank + 1 : -rank]))

    shape = (batch, *counts, channels, *conv.kernel_size, *tile)
    return te.compute(shape, element, name="packed_data")


def _position(which: Sequence[Any], tile: Sequence[int], within: Sequence[Any]) -> list[Any]:
    return [index * part + offset for index, part, offset in zip(which, tile, within, strict=True)]


def _unpack(conv: Convolution, tiles: Any, tile: Sequence[int]) -> Any:
    batch, chunks, *_, lanes = map(int, tiles.shape)

    def element(n: Any, f: Any, *position: Any) -> Any:
        which = [index // part for index, part in zip(position, tile, strict=True)]
        within = [index % part for index, part in zip(position, tile, strict=True)]
        return tiles(n, f // lanes, *which, *within, f % lanes)

    return te.compute((batch, chunks * lanes, *conv.output_size), element, name="output")
