"""What TVM's schedule makes of one tile: its buffers, transfers and micro-op loops.

The rules judge a plan, the cost model prices it and the lowering emits it, so the three agree.
All sizes and strides are in entries.
"""

import math
from functools import cached_property
from typing import Literal, NamedTuple

from tophub_server.vta.hardware import VtaHardware
from tophub_server.vta.layer import VtaLayer, VtaTiling

# Shift, clip from above, clip from below: the tuning task's epilogue.
EPILOGUE_STEPS = 3
# The transposed template unrolls its tile in patches of this many rows and columns.
PATCH_ROWS, PATCH_COLUMNS = 4, 2
_HARDWARE_LOOPS = 2


class Span(NamedTuple):
    """One dimension of a tile in DRAM."""

    unit: Literal["channel blocks", "rows", "columns"]
    extent: int
    stride: int


class Transfer(NamedTuple):
    """What one load or store can move: `y_size` runs of `x_size` entries, `x_stride` apart."""

    y_size: int
    x_size: int
    x_stride: int


class Loop(NamedTuple):
    """A loop around a GEMM step, with how far an iteration moves in each buffer."""

    extent: int
    acc: int = 0
    inp: int = 0
    wgt: int = 0
    inp_every: int = 1
    """The input moves once in this many iterations: at each new group."""


class GemmLoops(NamedTuple):
    """A GEMM instruction runs up to two loops itself. The rest are written out as micro-ops."""

    hardware: tuple[Loop, ...]
    unrolled: tuple[Loop, ...]

    @property
    def uops(self) -> int:
        return math.prod(loop.extent for loop in self.unrolled)


class TilePlan:
    def __init__(self, layer: VtaLayer, tiling: VtaTiling, hardware: VtaHardware) -> None:
        self.layer, self.tiling, self.hardware = layer, tiling, hardware
        self.threads = tiling.oc_nthread * tiling.h_nthread
        # Threads move a dense layer's whole batch inside the tile, whatever `tile_b` says.
        self.images = layer.images if layer.kind == "dense" and self.threads > 1 else tiling.tile_b
        self.window_h = layer.rows.window(tiling.tile_h)
        self.window_w = layer.columns.window(tiling.tile_w)
        self.groups = -(-tiling.tile_co // layer.group_outputs)
        # A tile over several groups loads everything from its first channel to its last.
        self.channels = (self.groups - 1) * layer.inputs + tiling.tile_ci

        self.inp_entries = self.channels * self.window_h * self.window_w
        self.wgt_entries = tiling.tile_co * tiling.tile_ci * layer.taps
        self.image_entries = tiling.tile_co * tiling.tile_h * tiling.tile_w
        self.acc_entries = self.images * self.image_entries

    @property
    def co_tiles(self) -> int:
        return self.layer.outputs // self.tiling.tile_co

    @property
    def tiles(self) -> int:
        layer = self.layer
        entries = layer.images * layer.outputs * layer.rows.out * layer.columns.out
        return entries // self.acc_entries

    @property
    def steps(self) -> int:
        """Times that one image of a tile loads operands and multiplies them."""
        return self.layer.inputs // self.tiling.tile_ci

    @property
    def padded(self) -> bool:
        return bool(self.layer.rows.padding or self.layer.columns.padding)

    @property
    def straddles_groups(self) -> bool:
        """Tiles meet the borders of groups at different places, so each needs its own kernel."""
        return self.groups > 1 and self.tiling.tile_co % self.layer.group_outputs != 0

    @property
    def gemm_variants(self) -> int:
        """The GEMM kernels of one thread."""
        if not self.straddles_groups:
            return self.images
        threads = self.tiling.oc_nthread
        repeats = threads * self.tiling.tile_co % self.layer.group_outputs == 0
        return 1 if repeats else self.co_tiles // threads

    @property
    def uops(self) -> int:
        """The micro-ops of all kernels together."""
        products = self.gemm_variants * self.gemm.uops + self.images * self.reset.uops
        return self.threads * (products + EPILOGUE_STEPS)

    @property
    def instructions(self) -> int:
        """The number of instructions, without the few that open and close the stream."""
        per_image = 1 + 3 * self.steps + 1  # Reset; load, load, GEMM; store.
        return self.tiles * (self.images * per_image + EPILOGUE_STEPS)

    @property
    def inp_spans(self) -> list[Span]:
        layer = self.layer
        tile = (self.channels, self.window_h, self.window_w)
        return _spans(*tile, layer.rows.size, layer.columns.size)

    @property
    def out_spans(self) -> list[Span]:
        layer, tiling = self.layer, self.tiling
        tile = (tiling.tile_co, tiling.tile_h, tiling.tile_w)
        return _spans(*tile, layer.rows.out, layer.columns.out)

    @cached_property
    def inp_transfer(self) -> Transfer | None:
        """The load of a padded input tile. TVM joins none of its dimensions, and needs two."""
        spans = self.inp_spans
        if not self.padded:
            return _joined(spans)
        if len(spans) != 2 or spans[1].stride != 1:
            return None
        return Transfer(spans[0].extent, spans[1].extent, spans[0].stride)

    @property
    def wgt_transfer(self) -> Transfer:
        run, stride = self.tiling.tile_ci * self.layer.taps, self.layer.inputs * self.layer.taps
        if run == stride or self.tiling.tile_co == 1:
            return Transfer(1, self.wgt_entries, self.wgt_entries)
        return Transfer(self.tiling.tile_co, run, stride)

    @cached_property
    def out_transfer(self) -> Transfer | None:
        return _joined(self.out_spans)

    @cached_property
    def gemm(self) -> GemmLoops:
        return _fold(*self._nest())

    @property
    def reset(self) -> GemmLoops:
        """Zeroes the accumulator: the same nest without the loops that sum."""
        loops, patch = ([Loop(x.extent, x.acc) for x in part if x.acc] for part in self._nest())
        return _fold(loops, patch)

    @property
    def bytes_moved(self) -> int:
        """Inputs and weights loaded, and outputs stored, over the whole layer."""
        layer, tiling, hardware = self.layer, self.tiling, self.hardware
        window = layer.rows.loaded(tiling.tile_h) * layer.columns.loaded(tiling.tile_w)
        inputs = layer.images * self.co_tiles * self.steps * self.channels * window
        tiles = self.tiles
        weights = tiles * self.images * self.steps * self.wgt_entries
        outputs = tiles * self.acc_entries
        return (inputs + outputs) * hardware.inp_entry_bytes + weights * hardware.wgt_entry_bytes

    def _nest(self) -> tuple[list[Loop], list[Loop]]:
        """The loops of a GEMM, outermost first: those that TVM keeps, and those it unrolls."""
        layer = self.layer
        _, h, w, ci, co, _, _ = self.tiling
        line, plane = self.window_w, self.window_h * self.window_w
        inputs = Loop(ci, inp=plane, wgt=layer.taps)
        outputs = Loop(co, acc=h * w, wgt=ci * layer.taps)
        if self.groups > 1:
            outputs = outputs._replace(inp=layer.inputs * plane, inp_every=layer.group_outputs)
        taps = [
            Loop(layer.columns.kernel, inp=1, wgt=1),
            Loop(layer.rows.kernel, inp=line, wgt=layer.columns.kernel),
        ]
        rows = Loop(h, acc=w, inp=layer.rows.stride * line)
        columns = Loop(w, acc=1, inp=layer.columns.stride)
        if layer.kind != "transposed":
            return [inputs, columns, *taps, outputs, rows], []
        patches_down, rows = _split(rows, PATCH_ROWS)
        patches_across, columns = _split(columns, PATCH_COLUMNS)
        return [inputs, patches_across, outputs, patches_down], [columns, *taps, rows]


def _spans(channels: int, rows: int, columns: int, height: int, width: int) -> list[Span]:
    spans = [
        Span("channel blocks", channels, height * width),
        Span("rows", rows, width),
        Span("columns", columns, 1),
    ]
    return [span for span in spans if span.extent > 1]


def _joined(spans: list[Span]) -> Transfer | None:
    """Join dimensions that follow on from one another; `None` if more than two remain."""
    y_size, x_size, x_stride = 1, 1, 1
    for span in reversed(spans):
        if y_size == 1 and span.stride == x_size:
            x_size = x_stride = x_size * span.extent
        elif y_size == 1:
            y_size, x_stride = span.extent, span.stride
        elif span.stride == y_size * x_stride:
            y_size *= span.extent
        else:
            return None
    return Transfer(y_size, x_size, x_stride)


def _split(loop: Loop, factor: int) -> tuple[Loop, Loop]:
    """The transposed template drops the bounds check of this split, so the extent rounds up."""
    outer = Loop(-(-loop.extent // factor), acc=loop.acc * factor, inp=loop.inp * factor)
    return outer, loop._replace(extent=min(loop.extent, factor))


def _fold(loops: list[Loop], patch: list[Loop]) -> GemmLoops:
    """The two outermost loops go to the hardware, as long as they move in even steps."""
    loops = [loop for loop in loops if loop.extent > 1]
    folded = 0
    while folded < min(len(loops), _HARDWARE_LOOPS) and loops[folded].inp_every == 1:
        folded += 1
    unrolled = loops[folded:] + [loop for loop in patch if loop.extent > 1]
    return GemmLoops(tuple(loops[:folded]), tuple(unrolled))
