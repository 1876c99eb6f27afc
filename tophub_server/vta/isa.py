"""VTA's instruction set: 128-bit instructions and 32-bit micro-ops, bit for bit.

A stream is an array of shape (n, 2): the low and the high 64-bit word of each instruction.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tophub_server.core.errors import BadInput
from tophub_server.vta.hardware import VtaHardware, log2

Array = NDArray[Any]
Stream = NDArray[np.uint64]


class Opcode(IntEnum):
    LOAD = 0
    STORE = 1
    GEMM = 2
    FINISH = 3
    ALU = 4


class MemoryType(IntEnum):
    UOP = 0
    WGT = 1
    INP = 2
    ACC = 3
    OUT = 4
    ACC_8BIT = 5


class AluOp(IntEnum):
    MIN = 0
    MAX = 1
    ADD = 2
    SHR = 3
    MUL = 4


class Unit(IntEnum):
    """The three modules run side by side. Tokens pass only between neighbours."""

    LOAD = 0
    COMPUTE = 1
    STORE = 2


class BitField(NamedTuple):
    word: int
    shift: int
    bits: int

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1


class BitFormat:
    """Bit fields as a C compiler lays them out: from bit 0 up, and never across two words."""

    def __init__(self, name: str, words: int, word_bits: int, widths: dict[str, int]) -> None:
        self._words = words
        self.fields: dict[str, BitField] = {}
        word = shift = 0
        for field, bits in widths.items():
            if shift + bits > word_bits:
                word, shift = word + 1, 0
            self.fields[field] = BitField(word, shift, bits)
            shift += bits
        if word >= words:
            raise BadInput(
                f"VTA cannot be built with buffers this deep: their addresses do not fit the "
                f"{words * word_bits} bits of {name}"
            )

    def encode(self, **values: ArrayLike) -> Stream:
        """Values broadcast. As in TVM's runtime, one that is too large loses its high bits."""
        shape = np.broadcast_shapes(*map(np.shape, values.values()))
        words = np.zeros((*shape, self._words), np.uint64)
        for name, value in values.items():
            self.write(words, name, value)
        return words

    def write(self, words: Stream, name: str, value: ArrayLike) -> None:
        """Set one field, in place."""
        field = self.fields[name]
        bits = (np.asarray(value, np.int64) & field.mask).astype(np.uint64)
        words[..., field.word] &= ~np.uint64(field.mask << field.shift)
        words[..., field.word] |= bits << np.uint64(field.shift)

    def read(self, words: Stream, name: str) -> Array:
        field = self.fields[name]
        bits = (words[..., field.word] >> np.uint64(field.shift)) & np.uint64(field.mask)
        return bits.astype(np.int64)

    def decode(self, *words: int) -> dict[str, int]:
        """All fields of one instruction."""
        return {name: words[f.word] >> f.shift & f.mask for name, f in self.fields.items()}


TOKENS = ("pop_prev", "pop_next", "push_prev", "push_next")
_HEAD = {"opcode": 3, **dict.fromkeys(TOKENS, 1)}
_PADS = ("y_pad_0", "y_pad_1", "x_pad_0", "x_pad_1")

HEAD = BitFormat("an instruction", 2, 64, _HEAD)
TRANSFER = BitFormat(
    "a load or store",
    2,
    64,
    {
        **_HEAD,
        "memory": 3,
        "sram_base": 16,
        "dram_base": 32,
        "y_size": 16,
        "x_size": 16,
        "x_stride": 16,
        **dict.fromkeys(_PADS, 4),
    },
)


class VtaIsa:
    """The formats whose address fields are as wide as one build's buffers are deep."""

    def __init__(self, hardware: VtaHardware) -> None:
        self.hardware = hardware
        uop, acc = log2(hardware.uop_depth), log2(hardware.acc_depth)
        inp, wgt = log2(hardware.inp_depth), log2(hardware.wgt_depth)
        self.uop = BitFormat("a micro-op", 1, 32, {"dst": acc, "src": max(acc, inp), "wgt": wgt})

        loops = {"reset": 1, "uop_begin": uop, "uop_end": uop + 1, "iter_out": 14, "iter_in": 14}
        looped = {**_HEAD, **loops, **_factors("dst", acc)}
        gemm = {**looped, **_factors("src", inp), **_factors("wgt", wgt)}
        alu = {**looped, **_factors("src", acc), "alu_op": 3, "use_imm": 1, "imm": 16}
        self.gemm = BitFormat("a GEMM instruction", 2, 64, gemm)
        self.alu = BitFormat("an ALU instruction", 2, 64, alu)

    def decode(self, low: int, high: int) -> dict[str, int]:
        opcode = HEAD.decode(low, high)["opcode"]
        if opcode in (Opcode.LOAD, Opcode.STORE):
            return TRANSFER.decode(low, high)
        if opcode == Opcode.GEMM:
            return self.gemm.decode(low, high)
        if opcode != Opcode.ALU:
            return HEAD.decode(low, high)
        fields = self.alu.decode(low, high)
        if fields["imm"] >= 1 << 15:
            fields["imm"] -= 1 << 16
        return fields


def queues(stream: Stream) -> Array:
    """The queue of each instruction. The compute module loads micro-ops and accumulators."""
    opcode, memory = HEAD.read(stream, "opcode"), TRANSFER.read(stream, "memory")
    operand = (opcode == Opcode.LOAD) & ((memory == MemoryType.INP) | (memory == MemoryType.WGT))
    return np.select([operand, opcode == Opcode.STORE], [Unit.LOAD, Unit.STORE], Unit.COMPUTE)


def _factors(operand: str, bits: int) -> dict[str, int]:
    return {f"{operand}_out": bits, f"{operand}_in": bits}
