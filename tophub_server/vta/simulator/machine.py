"""The buffers, and what each instruction does to them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tophub_server.vta.isa import AluOp, Array, MemoryType, Opcode, VtaIsa
from tophub_server.vta.simulator.products import BatchedGemm, factorise
from tophub_server.vta.simulator.steps import BUFFER_NAMES, Step, Trap

Fields = dict[str, int]

# Below this, float32 holds every integer, so BLAS sums exactly.
_EXACT_IN_FLOAT32 = 1 << 24
# A micro-op must not write the entry that one of this many before it wrote.
_PIPELINE_DEPTH = 2


def _shift_right(value: Array, by: Any) -> Array:
    """A negative distance shifts left."""
    shifted: Array = np.where(by >= 0, value >> by, value << -by)
    return shifted


_ALU: dict[int, Callable[[Array, Any], Array]] = {
    AluOp.MIN: np.minimum,
    AluOp.MAX: np.maximum,
    AluOp.ADD: np.add,
    AluOp.SHR: _shift_right,
    AluOp.MUL: np.multiply,
}


class Chip:
    """Buffers start full of noise, as a real chip's hold whatever ran last.

    Inputs and weights are read from DRAM at their true width, and then held as float32 for BLAS.
    Accumulators are integers of their true width, and wrap.
    """

    def __init__(self, isa: VtaIsa, dram: Array, seed: int) -> None:
        self._isa, self._dram = isa, dram
        self._hardware = hardware = isa.hardware
        rng = np.random.default_rng(seed)

        def noise(depth: int, rows: int, dtype: DTypeLike) -> Array:
            return rng.integers(-128, 128, (depth, rows, hardware.block), np.int8).astype(dtype)

        self._acc_type = np.dtype(f"<i{hardware.acc_bits // 8}")
        self._buffers = {
            MemoryType.UOP: np.zeros((hardware.uop_depth, 1, 1), np.uint64),
            MemoryType.INP: noise(hardware.inp_depth, hardware.batch, "float32"),
            MemoryType.WGT: noise(hardware.wgt_depth, hardware.block, "float32"),
            MemoryType.ACC: noise(hardware.acc_depth, hardware.batch, self._acc_type),
        }
        self._out_type = f"<i{hardware.inp_bits // 8}"
        # For each kind of load: its buffer, the type in DRAM, and its counter.
        self._loads: dict[int, tuple[MemoryType, DTypeLike, str]] = {
            MemoryType.UOP: (MemoryType.UOP, "<u4", "uop_load_nbytes"),
            MemoryType.INP: (MemoryType.INP, self._out_type, "inp_load_nbytes"),
            MemoryType.WGT: (MemoryType.WGT, f"<i{hardware.wgt_bits // 8}", "wgt_load_nbytes"),
            MemoryType.ACC: (MemoryType.ACC, self._acc_type, "acc_load_nbytes"),
            MemoryType.ACC_8BIT: (MemoryType.ACC, "<i1", "acc_load_nbytes"),
        }

    def compile(self, low: int, high: int) -> Step:
        fields = self._isa.decode(low, high)
        match fields["opcode"]:
            case Opcode.LOAD:
                return self._load(fields) if fields["x_size"] else Step()
            case Opcode.STORE:
                return self._store(fields) if fields["x_size"] else Step()
            case Opcode.GEMM | Opcode.ALU if not _iterations(fields):
                return Step()
            case Opcode.GEMM:
                return self._reset(fields) if fields["reset"] else self._gemm(fields)
            case Opcode.ALU:
                return self._alu(fields)
            case Opcode.FINISH:
                return Step()
        raise Trap("bad_instruction", f"has the unknown opcode {fields['opcode']}")

    def _load(self, fields: Fields) -> Step:
        if fields["memory"] not in self._loads:
            raise Trap("bad_instruction", f"loads into the unknown memory {fields['memory']}")
        memory, dtype, counter = self._loads[fields["memory"]]
        top, left = fields["y_pad_0"], fields["x_pad_0"]
        bottom, right = top + fields["y_size"], left + fields["x_size"]
        entries, region = self._region(
            memory, fields["sram_base"], bottom + fields["y_pad_1"], right + fields["x_pad_1"]
        )
        inside = region[top:bottom, left:right]
        if memory == MemoryType.WGT:
            # Held input-major, so that successive entries stack into one matrix.
            inside = inside.swapaxes(-1, -2)
        padded = inside.size < region.size
        blocks = self._dram_blocks(inside.shape, fields["x_stride"], dtype)
        addresses = len(blocks)

        def execute(address: int) -> None:
            if address >= addresses:
                raise Trap("overflow", f"loads past the end of DRAM, from entry {address:,}")
            if padded:
                region.fill(0)
            inside[...] = blocks[address]

        counted = self._acc_type if memory == MemoryType.ACC else dtype
        return Step(execute, counter, inside.size * np.dtype(counted).itemsize, {memory: entries})

    def _store(self, fields: Fields) -> Step:
        pads = any(value for name, value in fields.items() if "_pad_" in name)
        if fields["memory"] != MemoryType.OUT or pads:
            raise Trap("bad_instruction", "stores with padding, or from no output buffer")
        entries, region = self._region(
            MemoryType.ACC, fields["sram_base"], fields["y_size"], fields["x_size"]
        )
        blocks = self._dram_blocks(region.shape, fields["x_stride"], self._out_type)

        def execute(address: int) -> None:
            if address >= len(blocks):
                raise Trap("overflow", f"stores past the end of DRAM, from entry {address:,}")
            blocks[address] = region  # Keeps the low bits.

        amount = region.size * blocks.itemsize
        return Step(execute, "out_store_nbytes", amount, {MemoryType.ACC: entries})

    def _reset(self, fields: Fields) -> Step:
        dst, entries = self._operand(fields, "dst", MemoryType.ACC)
        acc, chosen = self._buffers[MemoryType.ACC], np.unique(dst)

        def execute(_: int) -> None:
            acc[chosen] = 0

        return Step(execute, touches={MemoryType.ACC: entries})

    def _gemm(self, fields: Fields) -> Step:
        dst, acc_entries = self._operand(fields, "dst", MemoryType.ACC)
        src, inp_entries = self._operand(fields, "src", MemoryType.INP)
        wgt, wgt_entries = self._operand(fields, "wgt", MemoryType.WGT)
        parts = [self._multiplier(product) for product in factorise(dst, src, wgt)]

        def execute(_: int) -> None:
            for multiply in parts:
                multiply()

        touches = {
            MemoryType.ACC: acc_entries,
            MemoryType.INP: inp_entries,
            MemoryType.WGT: wgt_entries,
        }
        return Step(execute, "gemm_counter", len(dst), touches)

    def _multiplier(self, product: BatchedGemm) -> Callable[[], None]:
        hardware, acc_type = self._hardware, self._acc_type
        batch, block = hardware.batch, hardware.block
        length = product.src.shape[1] * block
        exact = length << (hardware.inp_bits + hardware.wgt_bits - 2) <= _EXACT_IN_FLOAT32

        # An input or accumulator entry is `batch` matrix rows.
        lanes = np.arange(batch)
        inp, acc = (
            self._buffers[name].reshape(-1, block) for name in (MemoryType.INP, MemoryType.ACC)
        )
        src = product.src[:, None, :] * batch + lanes[:, None]
        dst = (product.dst[:, :, None] * batch + lanes).reshape(len(product.dst), -1)

        def multiply() -> None:
            left = inp.take(src, axis=0).reshape(-1, length)
            right = (
                self._buffers[MemoryType.WGT].take(product.wgt, axis=0).reshape(-1, length, block)
            )
            sums = left @ right if exact else np.matmul(left, right, dtype=float).astype(np.int64)
            acc[dst] += sums.astype(acc_type)

        return multiply

    def _alu(self, fields: Fields) -> Step:
        if fields["alu_op"] not in _ALU:
            raise Trap("bad_instruction", f"has the unknown ALU operation {fields['alu_op']}")
        operation, acc = _ALU[fields["alu_op"]], self._buffers[MemoryType.ACC]
        immediate = acc.dtype.type(fields["imm"]) if fields["use_imm"] else None
        dst, written = self._operand(fields, "dst", MemoryType.ACC)
        src, read = self._operand(fields, "dst" if fields["use_imm"] else "src", MemoryType.ACC)
        # An iteration that needs the result of another must run after it.
        independent = len(np.unique(dst)) == len(dst) and not np.isin(src[src != dst], dst).any()
        pairs = [(dst, src)] if independent else list(zip(dst, src, strict=True))

        def execute(_: int) -> None:
            for target, source in pairs:
                operand = acc[source] if immediate is None else immediate
                acc[target] = operation(acc[target], operand)

        entries = range(min(written.start, read.start), max(written.stop, read.stop))
        return Step(execute, "alu_counter", len(dst), {MemoryType.ACC: entries})

    def _operand(self, fields: Fields, name: str, memory: MemoryType) -> tuple[Array, range]:
        """The entry that each iteration of an instruction's loops uses, and their range."""
        begin, end = fields["uop_begin"], fields["uop_end"]
        _, uops = self._region(MemoryType.UOP, begin, 1, end - begin)
        bases = self._isa.uop.read(uops.reshape(-1, 1), name)
        if name == "dst":
            _check_pipeline(bases, begin)
        outer = np.arange(fields["iter_out"]) * fields[f"{name}_out"]
        inner = np.arange(fields["iter_in"]) * fields[f"{name}_in"]
        entries = range(int(bases.min()), int(outer[-1] + inner[-1] + bases.max()) + 1)
        self._check_range(memory, entries)
        return (outer[:, None, None] + inner[:, None] + bases).ravel(), entries

    def _region(
        self, memory: MemoryType, base: int, rows: int, columns: int
    ) -> tuple[range, Array]:
        entries, buffer = range(base, base + rows * columns), self._buffers[memory]
        self._check_range(memory, entries)
        return entries, buffer[base : entries.stop].reshape(rows, columns, *buffer.shape[1:])

    def _check_range(self, memory: MemoryType, entries: range) -> None:
        if entries.stop > (depth := len(self._buffers[memory])):
            buffer = BUFFER_NAMES[memory]
            raise Trap("overflow", f"reaches {buffer} entry {entries.stop - 1:,} of {depth:,}")

    def _dram_blocks(self, shape: tuple[int, ...], stride: int, dtype: DTypeLike) -> Array:
        """A view of DRAM whose item at each address is the strided block that starts there."""
        rows, columns, entry_rows, lanes = shape
        item = np.dtype(dtype).itemsize
        entry = entry_rows * lanes * item
        reach = max(rows - 1, 0) * stride + columns
        addresses = max(len(self._dram) // entry - reach + 1, 0)
        strides = (entry, stride * entry, entry, lanes * item, item)
        return np.ndarray((addresses, *shape), dtype, self._dram, strides=strides)


def _iterations(fields: Fields) -> int:
    return fields["iter_out"] * fields["iter_in"] * max(fields["uop_end"] - fields["uop_begin"], 0)


def _check_pipeline(written: Array, begin: int) -> None:
    for distance in range(1, _PIPELINE_DEPTH + 1):
        if len(clashes := np.flatnonzero(written[:-distance] == written[distance:])):
            first = begin + int(clashes[0])
            raise Trap(
                "hazard",
                f"runs micro-ops {first:,} and {first + distance:,}, which both write "
                f"accumulator entry {written[clashes[0]]:,}",
            )
