"""`conv2d_nchw.cuda`: a block stages input and weights in shared memory for each step of a sum."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from tophub_server.autotvm.cuda import tiling
from tophub_server.core.records import Config


def schedule(sch: Schedule, block: SBlockRV, config: Config) -> None:
    """Schedule a block with the loops n, f, y, x, rc, ry, rx that reads data, then weights."""
    n, f, y, x, *sums = sch.get_loops(block)
    blocks, virtual, threads, inner = tiling.tile(sch, config, tile_f=f, tile_y=y, tile_x=x)
    steps = [
        tiling.split_sum(sch, loop, config, knob, 2)
        for loop, knob in zip(sums, ("tile_rc", "tile_ry", "tile_rx"), strict=True)
    ]
    outer_sums, inner_sums = zip(*steps, strict=True)
    sch.reorder(*blocks, *virtual, *threads, *outer_sums, *inner_sums, *inner)
    grid = [sch.fuse(n, blocks[0]), *blocks[1:]]
    tiling.bind_all(sch, grid, virtual, threads)

    tiling.accumulate_locally(sch, block, threads[-1])
    for operand in (0, 1):
        copy = tiling.stage(sch, block, operand, "shared", outer_sums[-1])
        tiling.inline_producers(sch, copy)
        tiling.fetch_in_runs(sch, tiling.own_loops(sch, copy), threads)
    tiling.unroll(sch, grid[0], config)
    sch.decompose_reduction(block, outer_sums[0])
