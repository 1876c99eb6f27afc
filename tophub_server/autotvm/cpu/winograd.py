"""Arm's Winograd convolution, F(4×4, 3×3): a matrix product between two transforms.

The knobs tile and annotate the product, and set the transforms' vector width, as in TVM. The
transforms have no other knob, so they run one axis at a time without their zero terms, which is
a tenth of the code that TVM's template unrolls.
"""

from functools import partial
from typing import Any

import numpy as np
from tvm import te

from tophub_server.autotvm import convolution as stages
from tophub_server.autotvm.cpu import knobs
from tophub_server.autotvm.cpu.rendering import Array, Rendering, Unimplemented, new_schedule
from tophub_server.autotvm.winograd import row_times, transforms
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Config, UnusableConfig

TILE = 4
ALPHA = TILE + 2
_MATRICES = transforms(TILE, 3)

# The transforms multiply by up to 8 on each axis, and rounding errors with them.
_ROUNDING = 16.0


def convolution(conv: Convolution, config: Config) -> Rendering:
    conv = _plain(conv, config)
    if conv.kernel_size != (3, 3) or conv.strides != (1, 1) or conv.dilation != (1, 1):
        raise UnusableConfig("Arm's Winograd template takes only a 3×3 kernel at stride 1")
    if conv.out_dtype not in ("float32", "float64"):
        raise Unimplemented(f"Winograd in {conv.out_dtype}, whose rounding would hide any fault")
    filters, channels = conv.kernel.shape[:2]
    rows, columns = _tile_counts(conv)
    tile_lanes = knobs.whole_tile(config, "tile_p", conv.data.shape[0] * rows * columns)
    filter_lanes = knobs.whole_tile(config, "tile_k", filters)

    data, _ = stages.placeholders(conv)
    shape = (ALPHA, ALPHA, filters // filter_lanes, channels, filter_lanes)
    weights = te.placeholder(shape, conv.out_dtype, name="kernel")
    products = _multiply(weights, _transform_data(conv, data, tile_lanes))
    schedule = new_schedule(data, weights, _transform_back(conv, products))
    _schedule_data_transform(schedule)
    _schedule_products(schedule, config)
    pack_weights = partial(_transform_weights, filter_lanes, conv.out_dtype)
    return Rendering(conv, schedule.mod["main"], pack_weights=pack_weights, rounding=_ROUNDING)


def _plain(conv: Convolution, config: Config) -> Convolution:
    """Relay asks again after it has transformed the kernel, which the key then shows."""
    if len(conv.kernel.shape) == 4:
        return conv
    height, width, chunks, channels, lanes = conv.kernel.shape
    if lanes != knobs.tile(config, "tile_k"):
        raise UnusableConfig(f"tile_k must be {lanes}, by which the key's kernel is packed")
    kernel = (chunks * lanes, channels, height - TILE + 1, width - TILE + 1)
    return conv.with_shapes(conv.data.shape, kernel)


def _tile_counts(conv: Convolution) -> list[int]:
    return [-(-size // TILE) for size in conv.output_size]


def _transform_weights(lanes: int, dtype: str, weights: Array) -> Array:
    filters, channels = weights.shape[:2]
    both_axes = np.kron(_MATRICES.kernel, _MATRICES.kernel).astype(dtype)
    packed = weights.reshape(filters // lanes, lanes, channels, 9).transpose(3, 0, 2, 1)
    transformed: Array = both_axes @ packed.reshape(9, -1)
    return transformed.reshape(ALPHA, ALPHA, filters // lanes, channels, lanes)


def _transform_data(conv: Convolution, data: Any, lanes: int) -> Any:
    batch, channels = conv.data.shape[:2]
    rows, columns = _tile_counts(conv)
    chunks = batch * rows * columns // lanes
    padded = stages.padded(conv, data, (rows * TILE + 2, columns * TILE + 2))

    def patch(p: Any, c: Any, i: Any, j: Any, lane: Any) -> Any:
        tile = p * lanes + lane
        top, left = tile // columns % rows * TILE, tile % columns * TILE
        return padded[tile // (rows * columns), c, top + i, left + j].astype(conv.out_dtype)

    shape = (chunks, channels, ALPHA, ALPHA, lanes)
    patches = te.compute(shape, patch, name="patches")
    half = te.compute(
        shape,
        lambda p, c, i, j, lane: row_times(_MATRICES.data, i, lambda r: patches[p, c, r, j, lane]),
        name="data_rows",
    )
    return te.compute(
        (ALPHA, ALPHA, chunks, channels, lanes),
        lambda i, j, p, c, lane: row_times(_MATRICES.data, j, lambda r: half[p, c, i, r, lane]),
        name="transformed_data",
    )


def _multiply(weights: Any, data: Any) -> Any:
    _, _, filter_chunks, channels, filter_lanes = map(int, weights.shape)
    _, _, tile_chunks, _, tile_lanes = map(int, data.shape)
    c = te.reduce_axis((0, channels), "channel")
    return te.compute(
        (ALPHA, ALPHA, filter_chunks * filter_lanes, tile_chunks * tile_lanes),
        lambda i, j, f, p: te.sum(
            weights[i, j, f // filter_lanes, c, f % filter_lanes]
            * data[i, j, p // tile_lanes, c, p % tile_lanes],
            axis=c,
        ),
        name="products",
    )


def _transform_back(conv: Convolution, products: Any) -> Any:
    batch, filters = conv.data.shape[0], conv.kernel.shape[0]
    rows, columns = _tile_counts(conv)
    tiles = batch * rows * columns
    half = te.compute(
        (filters, TILE, ALPHA, tiles),
        lambda f, y, j, p: row_times(_MATRICES.output, y, lambda r: products[r, j, f, p]),
        name="output_rows",
    )
    whole = te.compute(
        (filters, TILE, TILE, tiles),
        lambda f, y, x, p: row_times(_MATRICES.output, x, lambda r: half[f, y, r, p]),
        name="output_tiles",
    )
    return te.compute(
        (batch, filters, *conv.output_size),
        lambda n, f, h, w: whole[
            f, h % TILE, w % TILE, (n * rows + h // TILE) * columns + w // TILE
        ],
        name="output",
    )


def _schedule_data_transform(schedule: Any) -> None:
    schedule.compute_inline("padded")
    i, j, chunk, channel, lane = schedule.get_loops("transformed_data")
    schedule.reorder(chunk, channel, i, j, lane)
    schedule.compute_at("data_rows", channel, preserve_unit_loops=True)
    schedule.compute_at("patches", channel, preserve_unit_loops=True)
    knobs.keep_in_registers(schedule, j, lane)
    row, _, lane = schedule.get_loops("data_rows")[-3:]
    knobs.keep_in_registers(schedule, row, lane)
    schedule.parallel(chunk)


def _schedule_products(schedule: Any, config: Config) -> None:
    """Each chunk of `tile_k` filters is multiplied and transformed back before the next."""
    n, f, _, _ = schedule.get_loops("output")
    chunk, filter_lane = schedule.split(f, [None, knobs.tile(config, "tile_k")])
    schedule.reorder(chunk, filter_lane, n)
    for block, row_loop in (("output_tiles", -2), ("output_rows", -3)):
        schedule.compute_at(block, filter_lane, preserve_unit_loops=True)
        schedule.unroll(schedule.get_loops(block)[row_loop])
    schedule.compute_at("products", chunk, preserve_unit_loops=True)
    schedule.parallel(chunk)

    f, p, c = schedule.get_loops("products")[-3:]
    channels, channel = schedule.split(c, [None, knobs.tile(config, "tile_c")])
    tiles, tile = schedule.split(p, [None, knobs.tile(config, "tile_p")])
    schedule.reorder(tiles, channels, f, channel, tile)
    knobs.annotate(schedule, config, "ann_reduce", [channel], sums=True)
    knobs.annotate(schedule, config, "ann_spatial", [f, tile])
    schedule.decompose_reduction("products", channels)
