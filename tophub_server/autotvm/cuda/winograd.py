"""`conv2d_nchw_winograd.cuda`: two transforms, a batched product and the inverse transform.

Each is a kernel of its own, and only the product follows the config.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tophub_server.autotvm import convolution
from tophub_server.autotvm.cuda import tiling
from tophub_server.autotvm.winograd import Matrix, row_times, transforms
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Config, UnusableConfig
from tophub_server.core.targets.launches import WINOGRAD_THREADS, winograd_refusal, winograd_tile


def build(conv: Convolution, config: Config) -> Schedule:
    if refusal := winograd_refusal(conv):
        raise UnusableConfig(refusal)
    sch = Schedule(te.create_prim_func(_compute(conv)))
    sch.compute_inline(sch.get_sblock("padded"))
    for name in ("weights", "inputs"):
        row, column, *patch = sch.get_loops(sch.get_sblock(name))
        _schedule_transform(sch, patch, (row, column), (f"{name}_half", f"{name}_patch"))
    _schedule_product(sch, sch.get_sblock("product"), config)

    n, f, y, x = sch.get_loops(sch.get_sblock("output"))
    (tile_y, row), (tile_x, column) = (sch.split(a, [None, winograd_tile(conv)]) for a in (y, x))
    stages = ("inverse", "inverse_half", "inverse_patch")
    _schedule_transform(sch, (n, f, tile_y, tile_x), (row, column), stages)
    return sch


def rounding(conv: Convolution) -> float:
    """How many times a plain sum's rounding error to allow. It doubles with each point."""
    return 2.0 ** (winograd_tile(conv) + _window(conv) - 4)


def _window(conv: Convolution) -> int:
    return (conv.kernel_size[0] - 1) * conv.dilation[0] + 1


def _compute(conv: Convolution) -> list[Any]:
    data, kernel = convolution.placeholders(conv)
    batch, channels = conv.data.shape[:2]
    filters, tile = conv.kernel.shape[0], winograd_tile(conv)
    matrices = transforms(tile, _window(conv))
    alpha = len(matrices.data)
    rows, columns = (math.ceil(size / tile) for size in conv.output_size)
    tiles = batch * rows * columns
    padded = convolution.padded(conv, data, [(n - 1) * tile + alpha for n in (rows, columns)])

    def weight(i: Any, j: Any, c: Any, f: Any) -> Any:
        down, across = conv.dilation
        tap = kernel[f, c, i // down, j // across].astype(conv.out_dtype)
        is_tap = tirx.all((i % down).equal(0), (j % across).equal(0))
        return tirx.if_then_else(is_tap, tap, tirx.const(0, conv.out_dtype))

    def cell(i: Any, j: Any, c: Any, p: Any) -> Any:
        n, y, x = p // (rows * columns), p // columns % rows, p % columns
        return padded[n, c, y * tile + i, x * tile + j].astype(conv.out_dtype)

    weights = _transform("weights", matrices.kernel, weight, (channels, filters))
    inputs = _transform("inputs", matrices.data, cell, (channels, tiles))
    c = te.reduce_axis((0, channels), "channel")
    product = te.compute(
        (alpha, alpha, filters, tiles),
        lambda i, j, f, p: te.sum(weights[i, j, c, f] * inputs[i, j, c, p], axis=c),
        name="product",
    )
    inverse = _transform(
        "inverse",
        matrices.output,
        lambda i, j, n, f, y, x: product[i, j, f, (n * rows + y) * columns + x],
        (batch, filters, rows, columns),
    )
    output = te.compute(
        (batch, filters, *conv.output_size),
        lambda n, f, y, x: inverse[y % tile, x % tile, n, f, y // tile, x // tile],
        name="output",
    )
    return [data, kernel, output]


def _transform(name: str, matrix: Matrix, element: Callable[..., Any], rest: Sequence[int]) -> Any:
    """`matrix · patch · matrixᵀ` over the first two axes, in three stages."""
    high, wide = len(matrix), len(matrix[0])
    patch = te.compute((wide, wide, *rest), lambda *at: element(*at), name=f"{name}_patch")
    half = te.compute(
        (high, wide, *rest),
        lambda *at: row_times(matrix, at[0], lambda k: patch(k, *at[1:])),
        name=f"{name}_half",
    )
    return te.compute(
        (high, high, *rest),
        lambda *at: row_times(matrix, at[1], lambda k: half(at[0], k, *at[2:])),
        name=name,
    )


def _schedule_transform(
    sch: Schedule, patches: Sequence[LoopRV], within: Sequence[LoopRV], stages: Sequence[str]
) -> None:
    """One thread for each patch. It keeps `stages`, given last to first, in registers."""
    sch.reorder(*patches, *within)
    grid, thread = sch.split(sch.fuse(*patches), [None, WINOGRAD_THREADS])
    tiling.bind_all(sch, [grid], [], [thread])
    for loop in within:
        sch.unroll(loop)
    for name in stages:
        block = sch.get_sblock(name)
        sch.compute_at(block, thread, preserve_unit_loops=True)
        sch.set_scope(block, 0, "local")
        for loop in tiling.own_loops(sch, block)[:2]:
            sch.unroll(loop)


def _schedule_product(sch: Schedule, block: SBlockRV, config: Config) -> None:
    row, column, y, x, channel = sch.get_loops(block)
    grid, virtual, threads, inner = tiling.tile(
        sch, config, tile_b=sch.fuse(row, column), tile_y=y, tile_x=x
    )
    outer_sum, inner_sum = tiling.split_sum(sch, channel, config, "tile_rc", 2)
    sch.reorder(*grid, *virtual, *threads, outer_sum, inner_sum, *inner)
    tiling.bind_all(sch, grid, virtual, threads)

    tiling.accumulate_locally(sch, block, threads[-1])
    for operand in (0, 1):
        copy = tiling.stage(sch, block, operand, "shared", outer_sum)
        tiling.fetch_in_turns(sch, tiling.own_loops(sch, copy), threads)
    tiling.unroll(sch, grid[0], config)
    sch.decompose_reduction(block, outer_sum)
