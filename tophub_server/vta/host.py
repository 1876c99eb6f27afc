"""The host's part of a run: it fills DRAM, and reads the result back."""

import math

import numpy as np

from tophub_server.vta.isa import Array
from tophub_server.vta.layer import VtaLayer
from tophub_server.vta.lowering import VtaProgram

# The epilogue clips at zero, so no output that was written has this value.
UNWRITTEN = -1


def fill_dram(program: VtaProgram, layer: VtaLayer, data: Array, kernel: Array) -> Array:
    """The bytes of DRAM before the run, given the packed operands."""
    if layer.kind == "transposed":
        data = _spread_with_zeros(layer, data)
    dram = np.full(program.dram.end, UNWRITTEN, np.int8)
    places = ((0, program.uops), (program.dram.data, data), (program.dram.kernel, kernel))
    for address, array in places:
        dram[address : address + array.nbytes] = array.ravel().view(np.int8)
    return dram


def read_output(program: VtaProgram, layer: VtaLayer, dram: Array) -> Array:
    values = dram[program.dram.output :].view(layer.data.dtype)
    return values[: math.prod(layer.out_shape)].reshape(layer.out_shape)


def _spread_with_zeros(layer: VtaLayer, data: Array) -> Array:
    """TVM does this step of a transposed convolution on the CPU."""
    assert layer.conv is not None
    places, kept = [], []
    for axis, size, stride in zip(
        (layer.rows, layer.columns), layer.conv.input_size, layer.conv.strides, strict=True
    ):
        place = np.arange(size) * stride - axis.skipped
        kept.append(np.flatnonzero((place >= 0) & (place < axis.size)))
        places.append(place[kept[-1]])
    shape = (*data.shape[:2], layer.rows.size, layer.columns.size, *data.shape[4:])
    spread = np.zeros(shape, data.dtype)
    spread[:, :, places[0][:, None], places[1]] = data[:, :, kept[0][:, None], kept[1]]
    return spread
