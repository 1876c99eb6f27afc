"""Arm's depthwise convolution: channels are packed into vector lanes, a band of rows at a time."""

from typing import Any

from tvm import te, tirx

from tophub_server.autotvm import convolution as stages
from tophub_server.autotvm.cpu import knobs
from tophub_server.autotvm.cpu.rendering import Rendering, new_schedule
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Config


def convolution(conv: Convolution, config: Config) -> Rendering:
    schedule = _define(conv, knobs.tile(config, "tile_c"))
    schedule.compute_inline("padded")
    _, chunk, h, w, lane, kh, kw = schedule.get_loops("packed_output")
    rows, row = schedule.split(h, [None, knobs.tile(config, "tile_h")])
    columns, column = schedule.split(w, [None, knobs.tile(config, "tile_w")])
    schedule.reorder(rows, columns, kh, kw, row, column, lane)
    schedule.compute_at("packed_data", rows)
    schedule.parallel(chunk)
    knobs.annotate(schedule, config, "ann", [row, column, lane])
    schedule.decompose_reduction("packed_output", kh)
    schedule.parallel(schedule.get_loops("packed_kernel")[0])
    schedule.parallel(schedule.get_loops("output")[1])
    return Rendering(conv, schedule.mod["main"])


def _define(conv: Convolution, lanes: int) -> Any:
    data, weights = stages.placeholders(conv)
    padded = stages.padded(conv, data)
    batch, channels = conv.data.shape[:2]
    per_row = conv.kernel.shape[1]
    filters = conv.kernel.shape[0] * per_row
    chunks = -(-filters // lanes)

    def filter_at(chunk: Any, lane: Any) -> Any:
        # This template takes a tile that does not divide. Spare lanes repeat the last filter.
        index = chunk * lanes + lane
        return tirx.min(index, filters - 1) if filters % lanes else index

    packed_data = te.compute(
        (batch, chunks, *stages.padded_size(conv), lanes),
        lambda n, c, h, w, lane: padded[n, filter_at(c, lane) // (filters // channels), h, w],
        name="packed_data",
    )
    packed_weights = te.compute(
        (chunks, *conv.kernel_size, lanes),
        lambda c, h, w, lane: weights[
            filter_at(c, lane) // per_row, filter_at(c, lane) % per_row, h, w
        ],
        name="packed_kernel",
    )
    tap = stages.taps(conv)

    def element(n: Any, c: Any, h: Any, w: Any, lane: Any) -> Any:
        value = packed_data(n, c, *stages.window(conv, (h, w), tap), lane)
        return te.sum(stages.product(conv, value, packed_weights(c, *tap, lane)), axis=tap)

    packed = te.compute((batch, chunks, *conv.output_size, lanes), element, name="packed_output")
    output = te.compute(
        (batch, filters, *conv.output_size),
        lambda n, f, h, w: packed[n, f // lanes, h, w, f % lanes],
        name="output",
    )
    return new_schedule(data, weights, output)
