"""x86's dense layers, which Arm targets use too."""

from dataclasses import replace
from functools import partial
from typing import Any

from tvm import te

from tophub_server.autotvm.convolution import placeholders, product
from tophub_server.autotvm.cpu import knobs
from tophub_server.autotvm.cpu.rendering import Rendering, Unimplemented, new_schedule, pack_filters
from tophub_server.core.operators.matmul import MatrixProduct
from tophub_server.core.operators.signatures import Tensor
from tophub_server.core.records import Config


def unpacked(dense: MatrixProduct, config: Config) -> Rendering:
    """`dense_nopack`: vectors run along the sum, and their lanes are added up at the end."""
    if len(dense.weight.shape) != 2:
        raise Unimplemented("a packed weight, which TVM's template refuses too")
    (rows, columns), depth = dense.output_shape, dense.terms
    lanes = knobs.whole_tile(config, "tile_k", depth)
    data, weights = placeholders(dense)
    k, lane = te.reduce_axis((0, depth // lanes), "k"), te.reduce_axis((0, lanes), "lane")
    vectors = te.compute(
        (rows, columns, lanes),
        lambda y, x, i: te.sum(
            product(dense, data[y, k * lanes + i], weights[x, k * lanes + i]), k
        ),
        name="vectors",
    )
    output = te.compute((rows, columns), lambda y, x: te.sum(vectors[y, x, lane], lane), "output")
    schedule = new_schedule(data, weights, output)
    _schedule_unpacked(schedule, config)
    return Rendering(dense, schedule.mod["main"])


def _schedule_unpacked(schedule: Any, config: Config) -> None:
    y, x, total = schedule.get_loops("output")
    rows, row = schedule.split(y, [None, knobs.tile(config, "tile_y")])
    columns, column = schedule.split(x, [None, knobs.tile(config, "tile_x")])
    schedule.reorder(rows, columns, row, column)
    schedule.compute_at("vectors", columns, preserve_unit_loops=True)
    schedule.parallel(schedule.fuse(rows, columns))
    schedule.unroll(total)
    row, column, lane, k = schedule.get_loops("vectors")[-4:]
    schedule.reorder(k, row, column, lane)
    knobs.keep_in_registers(schedule, row, column, lane)
    schedule.decompose_reduction("vectors", k)


def packed(dense: MatrixProduct, config: Config) -> Rendering:
    """`dense_pack`: vectors run along the columns, by which the weight is packed."""
    if len(dense.weight.shape) == 2:
        lanes = knobs.whole_tile(config, "tile_x", dense.weight.shape[0], parts=3)
    else:
        chunks, depth, lanes = dense.weight.shape
        dense = replace(dense, weight=Tensor((chunks * lanes, depth), dense.weight.dtype))
    (rows, columns), depth = dense.output_shape, dense.terms
    data, _ = placeholders(dense)
    weights = te.placeholder((columns // lanes, depth, lanes), dense.weight.dtype, "kernel")
    k = te.reduce_axis((0, depth), "k")
    output = te.compute(
        (rows, columns),
        lambda y, x: te.sum(product(dense, data[y, k], weights[x // lanes, k, x % lanes]), k),
        name="output",
    )
    schedule = new_schedule(data, weights, output)
    _schedule_packed(schedule, config)
    return Rendering(dense, schedule.mod["main"], pack_weights=partial(pack_filters, lanes))


def _schedule_packed(schedule: Any, config: Config) -> None:
    y, x, k = schedule.get_loops("output")
    y_task, y_tile, row = schedule.split(y, [None, *config.inner_factors("tile_y", 3)])
    x_task, x_tile, lane = schedule.split(x, [None, *config.inner_factors("tile_x", 3)])
    steps, step = schedule.split(k, [None, knobs.tile(config, "tile_k")])
    inner = knobs.tile(config, "tile_inner")
    if inner > 1:
        bands, row = schedule.split(row, [None, inner])
        unrolled = [bands, step, row]
    else:
        unrolled = [step, row]
    schedule.reorder(x_task, y_task, y_tile, x_tile, steps, *unrolled, lane)
    knobs.accumulate_at(schedule, x_tile)
    schedule.parallel(schedule.fuse(x_task, y_task))
    knobs.keep_in_registers(schedule, *unrolled, lane)
    schedule.decompose_reduction("output", steps)
