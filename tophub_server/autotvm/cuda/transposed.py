"""`conv2d_transpose_nchw.cuda` and `conv1d_transpose_nchw.cuda`."""

from typing import Any

from tvm import te, tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from tophub_server.autotvm import convolution
from tophub_server.autotvm.cuda import tiling
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Config, UnusableConfig


def schedule_2d(sch: Schedule, block: SBlockRV, config: Config) -> None:
    """Apply a config in two dimensions. Shared memory is refilled for every tap of the kernel."""
    if config["fuse_yx"]:
        raise UnusableConfig("with fuse_yx set, TVM's template fuses two loops twice, and fails")
    n, f, y, x, channel, *taps = sch.get_loops(block)
    blocks, virtual, threads, inner = tiling.tile(
        sch, config, tile_n=n, tile_f=f, tile_y=y, tile_x=x
    )
    *outer_sums, inner_sum = tiling.split_sum(sch, channel, config, "tile_rc", 3)
    sch.reorder(*blocks, *virtual, *threads, *outer_sums, *taps, inner_sum, *inner)
    grid = [*blocks[:2], sch.fuse(*blocks[2:])]
    virtual = [sch.fuse(*virtual[:2]), *virtual[2:]]  # There are three names for virtual threads.
    threads = [sch.fuse(*threads[:2]), *threads[2:]]
    tiling.bind_all(sch, grid, virtual, threads)

    tiling.accumulate_locally(sch, block, threads[-1])
    for operand in (0, 1):
        copy = tiling.stage(sch, block, operand, "shared", taps[-1])
        tiling.inline_producers(sch, copy)
        tiling.fetch_in_runs(sch, tiling.own_loops(sch, copy)[1:], threads)
    tiling.unroll(sch, grid[0], config)
    sch.decompose_reduction(block, outer_sums[0])


def build_1d(conv: Convolution, config: Config) -> Schedule:
    """Each output sums only the taps that meet an input: every stride-th one."""
    data, kernel = convolution.placeholders(conv)
    batch, channels, width = conv.data.shape
    _, filters, size = conv.kernel.shape
    (stride,), (out_width,) = conv.strides, conv.output_size
    channel = te.reduce_axis((0, channels), "channel")
    step = te.reduce_axis((0, -(-size // stride)), "step")

    def element(n: Any, f: Any, x: Any) -> Any:
        uncropped = x + conv.padding[0]
        source, tap = uncropped // stride - step, uncropped % stride + step * stride
        term = convolution.product(conv, data[n, channel, source], kernel[channel, f, tap])
        meets = tirx.all(source >= 0, source < width, tap < size)
        zero = tirx.const(0, conv.out_dtype)
        return te.sum(tirx.if_then_else(meets, term, zero), axis=[channel, step])

    output = te.compute((batch, filters, out_width), element, name="output")
    sch = Schedule(te.create_prim_func([data, kernel, output]))
    schedule_1d(sch, sch.get_sblock("output"), config)
    return sch


def schedule_1d(sch: Schedule, block: SBlockRV, config: Config) -> None:
    """Apply a config to the loops n, f, x, rc and rx. No shared memory is used."""
    n, f, x, channel, tap = sch.get_loops(block)
    tiling.inline_producers(sch, block)
    grid, virtual, threads, inner = tiling.tile(sch, config, tile_n=n, tile_f=f, tile_x=x)
    *outer_sums, inner_sum = tiling.split_sum(sch, channel, config, "tile_rc", 3)
    sch.reorder(*grid, *virtual, *threads, *outer_sums, tap, inner_sum, *inner)
    # The template binds only x, so the thread factors of n and f are plain loops.
    tiling.bind_all(sch, grid, virtual, threads[-1:])

    tiling.accumulate_locally(sch, block, threads[-1])
    tiling.unroll(sch, grid[0], config)
    sch.decompose_reduction(block, outer_sums[0])
