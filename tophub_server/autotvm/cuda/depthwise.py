"""`depthwise_conv2d_nchw.cuda`: a block stages its whole input once, and threads copy from that."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from tophub_server.autotvm.cuda import tiling
from tophub_server.core.records import Config


def schedule(sch: Schedule, block: SBlockRV, config: Config) -> None:
    """Apply a config to the depthwise convolution's loops."""
    n, f, y, x, *_ = sch.get_loops(block)
    blocks, virtual, threads, inner = tiling.tile(sch, config, tile_f=f, tile_y=y, tile_x=x)
    sch.reorder(*blocks, *virtual, *threads, *inner)
    grid = [sch.fuse(n, blocks[0]), *blocks[1:]]
    tiling.bind_all(sch, grid, virtual, threads)

    tiling.accumulate_locally(sch, block, threads[-1])
    for operand in (0, 1):
        shared = sch.cache_read(block, operand, "shared")
        tiling.stage(sch, block, operand, "local", threads[-1])
        sch.compute_at(shared, grid[-1], preserve_unit_loops=True)
        tiling.inline_producers(sch, shared)
        tiling.fetch_in_turns(sch, tiling.own_loops(sch, shared), threads)
    tiling.unroll(sch, grid[0], config)
