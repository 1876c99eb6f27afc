"""Programs that no template makes, against the instruction set's plain meaning."""

import numpy as np
import pytest

from tophub_server.vta.hardware import from_model
from tophub_server.vta.isa import HEAD, TRANSFER, AluOp, MemoryType, Opcode, VtaIsa
from tophub_server.vta.simulator import simulate

ISA = VtaIsa(from_model("sim_2x4_i8w8a32_10_10_11_12"))
PAGE, ENTRIES = 4096, 32
# The page of DRAM that holds each operand, and the bytes of one entry.
PLACES = {
    MemoryType.UOP: (0, 4),
    MemoryType.INP: (1, 8),
    MemoryType.WGT: (2, 16),
    MemoryType.ACC: (3, 32),
    MemoryType.ACC_8BIT: (3, 8),
    MemoryType.OUT: (4, 8),
}


def transfer(memory, count=ENTRIES, **tokens):
    page, size = PLACES[memory]
    opcode = Opcode.STORE if memory == MemoryType.OUT else Opcode.LOAD
    return TRANSFER.encode(
        opcode=opcode,
        memory=memory,
        dram_base=page * PAGE // size,
        y_size=1,
        x_size=count,
        **tokens,
    )


def execute(uops, instructions, inp, wgt, acc):
    """Returns the low byte of each accumulator, and the counters."""
    dram = np.zeros(5 * PAGE, np.int8)
    for page, array in enumerate([ISA.uop.encode(**uops).astype("<u4"), inp, wgt, acc]):
        dram[page * PAGE :][: array.nbytes] = array.ravel().view(np.int8)
    stream = [
        transfer(MemoryType.INP),
        transfer(MemoryType.WGT, push_next=1),
        transfer(MemoryType.ACC if acc.dtype == np.int32 else MemoryType.ACC_8BIT, pop_prev=1),
        transfer(MemoryType.UOP, len(uops["dst"])),
        *instructions,
        transfer(MemoryType.UOP, 0, push_next=1),
        transfer(MemoryType.OUT, pop_prev=1, push_prev=1),
        transfer(MemoryType.UOP, 0, pop_next=1),
        HEAD.encode(opcode=Opcode.FINISH),
    ]
    result = simulate(ISA, np.array(stream), dram)
    assert result.trap is None
    return dram[4 * PAGE :][: acc.size].reshape(acc.shape), result.counters


def operands(rng):
    return (
        rng.integers(-128, 128, (ENTRIES, 2, 4), np.int8),
        rng.integers(-128, 128, (ENTRIES, 4, 4), np.int8),
        rng.integers(-(2**31), 2**31, (ENTRIES, 2, 4), np.int32),
    )


def random_loops(rng, names):
    """Micro-ops, an instruction's loop fields, and the entries of each iteration in order."""
    count, outer, inner = rng.integers(1, 5, 3)
    uops = {name: rng.permutation(8)[:count] for name in names}
    fields = {f"{name}_{loop}": rng.integers(0, 4) for name in names for loop in ("out", "in")}
    iterations = [
        [uops[name][u] + y * fields[f"{name}_out"] + x * fields[f"{name}_in"] for name in names]
        for y, x, u in np.ndindex(outer, inner, count)
    ]
    return uops, fields | {"uop_end": count, "iter_out": outer, "iter_in": inner}, iterations


def test_a_gemm_of_any_pattern_equals_its_iterations_run_one_by_one():
    rng = np.random.default_rng(0)
    for _ in range(100):
        inp, wgt, acc = operands(rng)
        uops, fields, iterations = random_loops(rng, ("dst", "src", "wgt"))

        gemm = ISA.gemm.encode(opcode=Opcode.GEMM, **fields)
        output, counters = execute(uops, [gemm], inp, wgt, acc)

        for dst, src, weight in iterations:
            acc[dst] += inp[src].astype(np.int32) @ wgt[weight].T
        assert (output == acc.astype(np.int8)).all()
        assert counters["gemm_counter"] == len(iterations)


@pytest.mark.parametrize(
    ("operation", "meaning"),
    [
        (AluOp.MIN, np.minimum),
        (AluOp.MAX, np.maximum),
        (AluOp.ADD, np.add),
        (AluOp.MUL, np.multiply),
    ],
)
def test_an_alu_iteration_sees_the_results_of_those_before_it(operation, meaning):
    rng = np.random.default_rng(1)
    for _ in range(25):
        inp, wgt, acc = operands(rng)
        uops, fields, iterations = random_loops(rng, ("dst", "src"))

        alu = ISA.alu.encode(opcode=Opcode.ALU, alu_op=operation, **fields)
        output, _ = execute(uops, [alu], inp, wgt, acc)

        for dst, src in iterations:
            acc[dst] = meaning(acc[dst], acc[src])
        assert (output == acc.astype(np.int8)).all()


def everywhere(operation, immediate):
    loops = {"uop_end": 1, "iter_out": 1, "iter_in": ENTRIES, "dst_in": 1}
    return ISA.alu.encode(opcode=Opcode.ALU, alu_op=operation, use_imm=1, imm=immediate, **loops)


def test_an_accumulator_wraps_at_32_bits():
    inp, wgt, acc = operands(np.random.default_rng(2))
    acc[:] = 2**31 - 1

    steps = [everywhere(AluOp.ADD, 1), everywhere(AluOp.SHR, 28)]
    output, counters = execute({"dst": [0]}, steps, inp, wgt, acc)

    assert (output == -8).all()
    assert counters["acc_load_nbytes"] == acc.nbytes


def test_bytes_load_into_accumulators_with_their_sign_and_a_negative_shift_goes_left():
    inp, wgt, _ = operands(np.random.default_rng(3))

    steps = [everywhere(AluOp.SHR, -4), everywhere(AluOp.SHR, 8)]
    output, _ = execute({"dst": [0]}, steps, inp, wgt, inp)

    assert (output == inp >> 4).all()
