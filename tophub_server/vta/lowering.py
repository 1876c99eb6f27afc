"""Lowers a plan to the instructions and micro-ops that TVM's schedule stands for.

In one *round*, each virtual thread makes one output tile in its own part of the buffers:

    for each image of the tile:
        RESET                 waits for the last store of this part; frees the operand buffers
        for each step:
            LOAD inp, wgt     wait until the buffers are free
            GEMM              waits for the loads; frees the buffers again
    ALU × 3
    STORE for each image      waits for the ALU

Threads take turns at each line, so that one loads while the other multiplies. All rounds are
encoded at once, as arrays whose axes are round, image, step and thread.

Nothing here checks the rules: an illegal plan gives the broken program that it stands for.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tophub_server.core.errors import BadInput
from tophub_server.vta.hardware import UOP_BYTES, VtaHardware
from tophub_server.vta.isa import (
    HEAD,
    TRANSFER,
    AluOp,
    Array,
    MemoryType,
    Opcode,
    Stream,
    VtaIsa,
)
from tophub_server.vta.layer import LayerAxis
from tophub_server.vta.plan import EPILOGUE_STEPS, GemmLoops, Loop, TilePlan, Transfer

_PAGE_BYTES = 4096


class DramMap(NamedTuple):
    """Byte addresses. Micro-ops come first, at 0."""

    data: int
    kernel: int
    output: int
    end: int


@dataclass(frozen=True, slots=True)
class VtaProgram:
    isa: VtaIsa
    stream: Stream
    uops: Array
    dram: DramMap


def epilogue(hardware: VtaHardware) -> tuple[int, int]:
    """The tuning task's right shift, and the value at which it clips: 8 and 127 for int8."""
    return hardware.wgt_bits, (1 << hardware.inp_bits - 1) - 1


def dram_map(plan: TilePlan) -> DramMap:
    layer, hardware = plan.layer, plan.hardware
    data = layer.images * layer.data.shape[1] * layer.rows.size * layer.columns.size
    sizes = (
        plan.uops * UOP_BYTES,
        data * hardware.inp_entry_bytes,
        layer.outputs * layer.inputs * layer.taps * hardware.wgt_entry_bytes,
        plan.tiles * plan.acc_entries * hardware.inp_entry_bytes,
    )
    # Instructions address DRAM in entries, so each tensor must start at a whole one.
    page = max(_PAGE_BYTES, hardware.inp_entry_bytes, hardware.wgt_entry_bytes)
    pages = [-(-size // page) for size in sizes]
    return DramMap(*(page * sum(pages[: count + 1]) for count in range(len(pages))))


def lower(plan: TilePlan) -> VtaProgram:
    return _Lowering(plan).program()


class _Lowering:
    def __init__(self, plan: TilePlan) -> None:
        layer, tiling = plan.layer, plan.tiling
        self.plan, self.isa, self.dram = plan, VtaIsa(plan.hardware), dram_map(plan)
        self.kernels: list[Array] = []

        counts = (
            layer.images // plan.images,
            layer.rows.out // tiling.tile_h // tiling.h_nthread,
            plan.co_tiles // tiling.oc_nthread,
            layer.columns.out // tiling.tile_w,
        )
        self.rounds = math.prod(counts)
        batch, down, self.co_round, across = np.indices(counts).reshape(-1, self.rounds, 1, 1, 1)
        inner = (1, plan.images, plan.steps, plan.threads)
        _, self.image, self.step, self.thread = np.indices(inner, sparse=True)
        h_thread, oc_thread = np.divmod(self.thread, tiling.oc_nthread)

        # Where each thread's tile starts in the output.
        self.batch = batch * plan.images + self.image
        self.block = (self.co_round * tiling.oc_nthread + oc_thread) * tiling.tile_co
        self.row = (down * tiling.h_nthread + h_thread) * tiling.tile_h
        self.column = across * tiling.tile_w
        self.acc_base = self.thread * plan.acc_entries + self.image * plan.image_entries

    def program(self) -> VtaProgram:
        plan, rounds = self.plan, self.rounds
        images, steps, threads = plan.images, plan.steps, plan.threads

        resets = _spread(self._resets(), rounds, images, 1, threads)
        each_step = (rounds, images, steps, threads)
        loads = np.stack([_spread(x, *each_step) for x in (self._inputs(), self._weights())], 4)
        products = _join([loads, _spread(self._products(), *each_step)], kept=3)
        sums = _join([resets, products], kept=2)
        alu = _spread(self._epilogue(), rounds, threads, EPILOGUE_STEPS)
        stores = _spread(self._stores(), rounds, images, 1, threads).swapaxes(1, 3)
        body = _join([sums, alu, stores], kept=1)

        uops = np.concatenate(self.kernels)
        stream = _join([*self._opening(len(uops)), body, *self._closing()], kept=0)
        return VtaProgram(self.isa, stream, uops, self.dram)

    def _opening(self, uops: int) -> list[Stream]:
        """Load all kernels. Then empty stores, VTA's no-ops, release each thread's first reset."""
        load = TRANSFER.encode(
            opcode=Opcode.LOAD, memory=MemoryType.UOP, y_size=1, x_size=uops, x_stride=uops
        )
        free = TRANSFER.encode(opcode=Opcode.STORE, memory=MemoryType.OUT, push_prev=1)
        return [load, _spread(free, self.plan.threads)]

    def _closing(self) -> list[Stream]:
        """Wait for each thread's last store."""
        wait = TRANSFER.encode(opcode=Opcode.LOAD, memory=MemoryType.UOP, pop_next=1)
        return [_spread(wait, self.plan.threads), HEAD.encode(opcode=Opcode.FINISH)]

    def _resets(self) -> Stream:
        kernel = self.plan.reset
        begin = self._add_kernels(kernel, self.acc_base)
        return self._gemm(kernel, begin, reset=1, pop_next=self.image == 0, push_prev=1)

    def _products(self) -> Stream:
        plan, kernel = self.plan, self.plan.gemm
        inp, wgt = self.thread * plan.inp_entries, self.thread * plan.wgt_entries
        if plan.straddles_groups:
            # Each kernel is written for the first round that uses it.
            variant = self.co_round.ravel() % plan.gemm_variants
            _, first = np.unique(variant, return_index=True)
            begin = self._add_kernels(kernel, self.acc_base, inp, wgt, self.block[first])[variant]
        else:
            begin = self._add_kernels(kernel, self.acc_base, inp, wgt)
        return self._gemm(kernel, begin, pop_prev=1, push_prev=self.step < plan.steps - 1)

    def _epilogue(self) -> Stream:
        """The ALU instructions that follow the sums, in an array by thread and operation."""
        plan = self.plan
        shift, ceiling = epilogue(plan.hardware)
        base = np.repeat(self.thread.reshape(-1, 1) * plan.acc_entries, EPILOGUE_STEPS, axis=1)
        begin = self._add_kernels(GemmLoops((), ()), base, base)
        return self.isa.alu.encode(
            opcode=Opcode.ALU,
            alu_op=[AluOp.SHR, AluOp.MIN, AluOp.MAX],
            use_imm=1,
            imm=[shift, ceiling, 0],
            push_next=[0, 0, 1],
            uop_begin=begin,
            uop_end=begin + 1,
            iter_out=1,
            iter_in=plan.acc_entries,
            dst_in=1,
            src_in=1,
        )

    def _inputs(self) -> Stream:
        plan, layer = self.plan, self.plan.layer
        transfer = _expressible(plan.inp_transfer)
        row, *row_pads = _clip(layer.rows, self.row, plan.window_h)
        column, *column_pads = _clip(layer.columns, self.column, plan.window_w)
        pads: dict[str, Any] = {"rows": row_pads, "columns": column_pads, "channel blocks": (0, 0)}
        y_pads, x_pads = (pads[x.unit] for x in plan.inp_spans) if plan.padded else [(0, 0)] * 2

        channel = self.block // layer.group_outputs * layer.inputs + self.step * plan.tiling.tile_ci
        plane = self.batch * layer.data.shape[1] + channel
        offset = (plane * layer.rows.size + row) * layer.columns.size + column
        return TRANSFER.encode(
            opcode=Opcode.LOAD,
            memory=MemoryType.INP,
            pop_next=1,
            sram_base=self.thread * plan.inp_entries,
            dram_base=self.dram.data // plan.hardware.inp_entry_bytes + offset,
            y_size=transfer.y_size - sum(y_pads),
            x_size=transfer.x_size - sum(x_pads),
            x_stride=transfer.x_stride,
            y_pad_0=y_pads[0],
            y_pad_1=y_pads[1],
            x_pad_0=x_pads[0],
            x_pad_1=x_pads[1],
        )

    def _weights(self) -> Stream:
        plan, layer = self.plan, self.plan.layer
        offset = (self.block * layer.inputs + self.step * plan.tiling.tile_ci) * layer.taps
        return TRANSFER.encode(
            opcode=Opcode.LOAD,
            memory=MemoryType.WGT,
            push_next=1,
            sram_base=self.thread * plan.wgt_entries,
            dram_base=self.dram.kernel // plan.hardware.wgt_entry_bytes + offset,
            **plan.wgt_transfer._asdict(),
        )

    def _stores(self) -> Stream:
        plan, layer = self.plan, self.plan.layer
        plane = self.batch * layer.outputs + self.block
        offset = (plane * layer.rows.out + self.row) * layer.columns.out + self.column
        return TRANSFER.encode(
            opcode=Opcode.STORE,
            memory=MemoryType.OUT,
            pop_prev=self.image == 0,
            push_prev=self.image == plan.images - 1,
            sram_base=self.acc_base,
            dram_base=self.dram.output // plan.hardware.inp_entry_bytes + offset,
            **_expressible(plan.out_transfer)._asdict(),
        )

    def _gemm(self, kernel: GemmLoops, begin: Array, **fields: Any) -> Stream:
        outer, inner, *_ = (*kernel.hardware, Loop(1), Loop(1))
        return self.isa.gemm.encode(
            opcode=Opcode.GEMM,
            uop_begin=begin,
            uop_end=begin + kernel.uops,
            iter_out=outer.extent,
            iter_in=inner.extent,
            dst_out=outer.acc,
            dst_in=inner.acc,
            src_out=outer.inp,
            src_in=inner.inp,
            wgt_out=outer.wgt,
            wgt_in=inner.wgt,
            **fields,
        )

    def _add_kernels(
        self, kernel: GemmLoops, acc: Any, inp: Any = 0, wgt: Any = 0, block: Any = 0
    ) -> Array:
        """Write the kernel out once for each set of buffer offsets; return where each begins.

        `block` is the tile's first output block, which says where in it a new group starts.
        """
        acc, inp, wgt, block = (x[..., None] for x in np.broadcast_arrays(acc, inp, wgt, block))
        counters = np.indices([loop.extent for loop in kernel.unrolled]).reshape(-1, kernel.uops)
        for loop, counter in zip(kernel.unrolled, counters, strict=True):
            acc = acc + counter * loop.acc
            inp = inp + (block % loop.inp_every + counter) // loop.inp_every * loop.inp
            wgt = wgt + counter * loop.wgt
        first = sum(map(len, self.kernels))
        self.kernels.append(self.isa.uop.encode(dst=acc, src=inp, wgt=wgt).astype("<u4").ravel())
        begins = np.arange(first, first + block.size * kernel.uops, kernel.uops)
        return begins.reshape(block.shape[:-1])


def _expressible(transfer: Transfer | None) -> Transfer:
    if transfer is None:
        raise BadInput("no load or store can move this tile")
    return transfer


def _clip(axis: LayerAxis, output: Array, window: int) -> tuple[Array, Array, Array]:
    """The first input of the window that starts at `output`, and the zeros before and after."""
    start = output * axis.stride - axis.pad
    return np.maximum(start, 0), np.maximum(-start, 0), np.maximum(start + window - axis.size, 0)


def _spread(words: Array, *shape: int) -> Array:
    return np.broadcast_to(words, (*shape, words.shape[-1]))


def _join(parts: list[Stream], kept: int) -> Stream:
    """For each index of the first `kept` axes, run the parts one after another."""
    return np.concatenate([part.reshape(*part.shape[:kept], -1, 2) for part in parts], kept)
