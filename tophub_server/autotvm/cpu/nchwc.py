"""x86's convolutions on channels packed in blocks, which become vector lanes."""

from functools import partial
from typing import Any

import numpy as np
from tvm import te

from tophub_server.autotvm import convolution as stages
from tophub_server.autotvm.cpu import knobs
from tophub_server.autotvm.cpu.rendering import Array, Rendering, Unimplemented, new_schedule
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Config


def convolution(conv: Convolution, config: Config) -> Rendering:
    conv, in_block, out_block = _blocks(conv, config)
    if conv.groups != 1:
        raise Unimplemented("grouped convolution")
    filters, channels, *size = conv.kernel.shape
    data, source = _packed_data(conv, in_block)
    shape = (filters // out_block, channels // in_block, *size, in_block, out_block)
    weights = te.placeholder(shape, conv.kernel.dtype, name="kernel")
    chunk = te.reduce_axis((0, channels // in_block), "chunk")
    channel, tap = te.reduce_axis((0, in_block), "channel"), stages.taps(conv)

    def element(n: Any, f: Any, h: Any, w: Any, lane: Any) -> Any:
        value = source(n, chunk, *stages.window(conv, (h, w), tap), channel)
        term = stages.product(conv, value, weights(f, chunk, *tap, channel, lane))
        return te.sum(term, axis=[chunk, *tap, channel])

    schedule = _define(conv, data, weights, element)
    if conv.kernel_size == (1, 1):
        _schedule_pointwise(schedule, config)
    else:
        _schedule_window(schedule, config)
    return _kernel(conv, schedule, in_block, partial(_pack_weights, in_block, out_block))


def depthwise(conv: Convolution, config: Config) -> Rendering:
    conv, in_block, out_block = _blocks(conv, config)
    filters, multiplier, *size = conv.kernel.shape
    if multiplier != 1 or filters != conv.data.shape[1]:
        raise Unimplemented("a channel multiplier, which TVM's template refuses too")
    data, source = _packed_data(conv, in_block)
    shape = (filters // out_block, 1, *size, 1, out_block)
    weights = te.placeholder(shape, conv.kernel.dtype, name="kernel")
    tap = stages.taps(conv)

    def element(n: Any, f: Any, h: Any, w: Any, lane: Any) -> Any:
        channel = f * out_block + lane
        place = stages.window(conv, (h, w), tap)
        value = source(n, channel // in_block, *place, channel % in_block)
        return te.sum(stages.product(conv, value, weights(f, 0, *tap, 0, lane)), axis=tap)

    schedule = _define(conv, data, weights, element)
    kh, kw = schedule.get_loops("output")[-2:]
    _schedule_rows(schedule, config, [kh, kw], unrolled=[kw] if config["unroll_kw"] else [])
    return _kernel(conv, schedule, in_block, partial(_pack_weights, 1, out_block))


def _blocks(conv: Convolution, config: Config) -> tuple[Convolution, int, int]:
    """The plain operator and its channel blocks, which a key with packed tensors fixes itself."""
    if len(conv.data.shape) == 4:
        in_block = knobs.whole_tile(config, "tile_ic", conv.data.shape[1])
        return conv, in_block, knobs.whole_tile(config, "tile_oc", conv.kernel.shape[0])
    batch, chunks, *size, in_block = conv.data.shape
    filters, inputs, *window, kernel_block, out_block = conv.kernel.shape
    data = (batch, chunks * in_block, *size)
    kernel = (filters * out_block, inputs * kernel_block, *window)
    return conv.with_shapes(data, kernel), in_block, out_block


def _packed_data(conv: Convolution, block: int) -> tuple[Any, Any]:
    """The argument, and the tensor that the kernel slides over."""
    batch, channels, *size = conv.data.shape
    data = te.placeholder((batch, channels // block, *size, block), conv.data.dtype, name="data")
    return data, stages.padded(conv, data) if any(conv.padding) else data


def _define(conv: Convolution, data: Any, weights: Any, element: Any) -> Any:
    shape = (data.shape[0], weights.shape[0], *conv.output_size, weights.shape[-1])
    schedule = new_schedule(data, weights, te.compute(shape, element, name="output"))
    if any(conv.padding):
        n, chunk, h, _, lane = schedule.get_loops("padded")
        schedule.vectorize(lane)
        schedule.parallel(schedule.fuse(n, chunk, h))
    return schedule


def _schedule_window(schedule: Any, config: Config) -> None:
    chunk, kh, kw, channel = schedule.get_loops("output")[-4:]
    if config["unroll_kw"]:
        _schedule_rows(schedule, config, [chunk, kh, channel, kw], unrolled=[kw])
    else:
        _schedule_rows(schedule, config, [chunk, kh, kw, channel], unrolled=[])


def _schedule_rows(
    schedule: Any, config: Config, reductions: list[Any], unrolled: list[Any]
) -> None:
    """Keep `tile_ow` vectors of one output row in registers for the whole sum."""
    n, f, h, w, lane = schedule.get_loops("output")[:5]
    columns, column = schedule.split(w, [None, knobs.tile(config, "tile_ow")])
    schedule.reorder(columns, *reductions, column, lane)
    knobs.accumulate_at(schedule, columns)
    schedule.parallel(schedule.fuse(n, f, h))
    knobs.keep_in_registers(schedule, *unrolled, column, lane)
    schedule.decompose_reduction("output", reductions[0])


def _schedule_pointwise(schedule: Any, config: Config) -> None:
    """Schedule a 1×1 convolution in tiles of `tile_oh` rows, which are written back whole."""
    n, f, h, w, lane, *reductions = schedule.get_loops("output")
    rows, row = schedule.split(h, [None, knobs.rows(config)])
    columns, column = schedule.split(w, [None, knobs.tile(config, "tile_ow")])
    schedule.reorder(rows, columns, *reductions, row, column, lane)
    knobs.accumulate_at(schedule, rows)
    schedule.parallel(schedule.fuse(n, f, rows))
    knobs.keep_in_registers(schedule, row, column, lane)
    schedule.decompose_reduction("output", reductions[0])


def _kernel(conv: Convolution, schedule: Any, in_block: int, pack_weights: Any) -> Rendering:
    pack_data = partial(_pack_data, in_block)
    return Rendering(conv, schedule.mod["main"], pack_data, pack_weights, _unpack_output)


def _pack_data(block: int, data: Array) -> Array:
    batch, _, height, width = data.shape
    return data.reshape(batch, -1, block, height, width).transpose(0, 1, 3, 4, 2)


def _pack_weights(in_block: int, out_block: int, weights: Array) -> Array:
    filters, _, height, width = weights.shape
    blocked = weights.reshape(filters // out_block, out_block, -1, in_block, height, width)
    return blocked.transpose(0, 2, 4, 5, 3, 1)


def _unpack_output(output: Array) -> Array:
    batch, _, height, width, _ = output.shape
    return np.moveaxis(output, -1, 2).reshape(batch, -1, height, width)
