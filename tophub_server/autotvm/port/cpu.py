"""AutoTVM's direct CPU convolutions, as schedules of a plain NCHW function.

Every template keeps a tile of outputs in registers, with output channels as vector lanes. They
differ in the tile's knobs and in the order of the loops within it. Relay changed the layouts once
for a whole model; here each function packs its own operands, since its signature must stay.
"""

from typing import Any, NamedTuple

from tophub_server.autotvm.cpu import knobs
from tophub_server.autotvm.port import fusion
from tophub_server.compiler.analysis.blocks import Block
from tophub_server.core.functions.accesses import Operand
from tophub_server.core.functions.convolution import Recognised
from tophub_server.core.records import Config


class _Tile(NamedTuple):
    rows: int
    columns: int
    lanes: int
    data_block: int = 1
    """Input channels that lie together in the packed data."""


class _Loops(NamedTuple):
    block: Any
    write_back: Any
    outer: list[Any]
    """Batch, output channels, rows and columns, a tile at a time."""
    reductions: list[Any]
    """Input channels, kernel rows and kernel columns."""
    inner: list[Any]
    """A tile's rows, columns and lanes."""


def nchwc(schedule: Any, found: Recognised, config: Config) -> None:
    conv = found.conv
    is_pointwise = conv.kernel_size == (1, 1)
    rows = knobs.rows(config) if is_pointwise else 1
    in_block = knobs.whole_tile(config, "tile_ic", conv.data.shape[1])
    lanes = knobs.whole_tile(config, "tile_oc", conv.out_channels)
    loops = _tile(schedule, found, _Tile(rows, knobs.tile(config, "tile_ow"), lanes, in_block))
    channels, kernel_row, kernel_column = loops.reductions
    chunk, channel = schedule.split(channels, [None, in_block])
    if not is_pointwise and config["unroll_kw"]:
        schedule.reorder(chunk, kernel_row, channel, kernel_column)
        schedule.unroll(kernel_column)
    else:
        schedule.reorder(chunk, kernel_row, kernel_column, channel)
    knobs.keep_in_registers(schedule, *loops.inner)
    _finish(schedule, loops, chunk)


def depthwise_nchwc(schedule: Any, found: Recognised, config: Config) -> None:
    lanes = knobs.whole_tile(config, "tile_oc", found.conv.out_channels)
    loops = _tile(schedule, found, _Tile(1, knobs.tile(config, "tile_ow"), lanes, lanes))
    if config["unroll_kw"]:
        schedule.unroll(loops.reductions[-1])
    knobs.keep_in_registers(schedule, *loops.inner)
    _finish(schedule, loops, loops.reductions[0])


def spatial_pack(schedule: Any, found: Recognised, config: Config) -> None:
    rows, columns = knobs.tile(config, "tile_oh"), knobs.tile(config, "tile_ow")
    lanes = knobs.whole_tile(config, "tile_co", found.conv.out_channels)
    loops = _tile(schedule, found, _Tile(rows, columns, lanes))
    nest = [*loops.outer, *loops.reductions, *loops.inner]
    ordered = knobs.reorder(schedule, config, "reorder_0", nest)
    knobs.annotate(schedule, config, "ann_reduce", loops.reductions[1:])
    knobs.annotate(schedule, config, "ann_spatial", loops.inner)
    _finish(schedule, loops, ordered[len(loops.outer)])


def depthwise_arm(schedule: Any, found: Recognised, config: Config) -> None:
    rows, columns = knobs.tile(config, "tile_h"), knobs.tile(config, "tile_w")
    lanes = knobs.whole_tile(config, "tile_c", found.conv.out_channels)
    loops = _tile(schedule, found, _Tile(rows, columns, lanes, lanes))
    knobs.annotate(schedule, config, "ann", loops.inner)
    _finish(schedule, loops, loops.reductions[0])


def _tile(schedule: Any, found: Recognised, tile: _Tile) -> _Loops:
    block, epilogue = fusion.flatten(schedule, found)
    _pack_data(schedule, block, found.data, tile.data_block)
    _pack_kernel(schedule, block, found, tile.lanes)
    write_back = schedule.cache_write(block, 0, "local")
    if epilogue is not None:
        schedule.compute_inline(write_back)
        write_back = epilogue
    schedule.transform_layout(block, ("write", 0), lambda n, c, h, w: (n, h, w, c))

    batch, filters, height, width, *reductions = schedule.get_loops(block)
    chunks, lane = schedule.split(filters, [None, tile.lanes])
    rows, row = schedule.split(height, [None, tile.rows])
    columns, column = schedule.split(width, [None, tile.columns])
    outer, inner = [batch, chunks, rows, columns], [row, column, lane]
    schedule.reorder(*outer, *reductions, *inner)
    return _Loops(block, write_back, outer, reductions, inner)


def _copy(schedule: Any, block: Any, operand: Operand, factor: int) -> Any:
    """One block that does the work of all an operand's stages."""
    product = Block.of(schedule, block)
    if product.operands is None:
        raise fusion.NotPortable("the convolution reads one tensor as its data and its kernel")
    read = product.read_index(product.operands[factor].source)
    copy = schedule.cache_read(block, read, "global")
    for each in reversed(operand.copies):
        schedule.compute_inline(schedule.get_sblock(each.stage.name))
    return copy


def _pack_data(schedule: Any, block: Any, data: Operand, size: int) -> None:
    copy = _copy(schedule, block, data, 0)
    batch, channels, height, width = schedule.get_loops(copy)
    chunks, channel = schedule.split(channels, [None, size])
    if size > 1:
        schedule.transform_layout(
            copy, ("write", 0), lambda n, c, h, w: (n, c // size, h, w, c % size)
        )
    schedule.reorder(batch, chunks, height, width, channel)
    schedule.parallel(schedule.fuse(batch, chunks, height))


def _pack_kernel(schedule: Any, block: Any, found: Recognised, lanes: int) -> None:
    copy = _copy(schedule, block, found.kernel, 1)
    filters, *rest = schedule.get_loops(copy)
    chunks, lane = schedule.split(filters, [None, lanes])
    schedule.transform_layout(
        copy, ("write", 0), lambda o, i, h, w: (o // lanes, i, h, w, o % lanes)
    )
    schedule.reorder(chunks, *rest, lane)
    schedule.parallel(schedule.fuse(chunks, rest[0]))


def _finish(schedule: Any, loops: _Loops, first_in_tile: Any) -> None:
    schedule.reverse_compute_at(loops.write_back, loops.outer[-1], preserve_unit_loops=True)
    schedule.parallel(schedule.fuse(*loops.outer[:-1]))
    schedule.decompose_reduction(loops.block, first_in_tile)
