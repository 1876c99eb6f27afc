import numpy as np
import pytest

from tophub_server.core.errors import BadInput
from tophub_server.vta.hardware import DEFAULT, from_model
from tophub_server.vta.isa import TRANSFER, AluOp, MemoryType, Opcode, VtaIsa

ISA = VtaIsa(DEFAULT)

# Captured from TVM's runtime, for the default hardware.
CAPTURED = [
    (
        TRANSFER,
        (0xC0000F110, 0x1101000800080005),
        {
            "opcode": Opcode.LOAD,
            "pop_next": 1,
            "memory": MemoryType.INP,
            "sram_base": 60,
            "dram_base": 768,
            "y_size": 5,
            "x_size": 8,
            "x_stride": 8,
            "y_pad_0": 1,
            "x_pad_0": 1,
            "x_pad_1": 1,
        },
    ),
    (
        TRANSFER,
        (0x600010229, 0x4000200002),
        {
            "opcode": Opcode.STORE,
            "pop_prev": 1,
            "push_prev": 1,
            "memory": MemoryType.OUT,
            "sram_base": 64,
            "dram_base": 384,
            "y_size": 2,
            "x_size": 32,
            "x_stride": 64,
        },
    ),
    (
        ISA.gemm,
        (0x600400700202A, 0x40000200400001),
        {
            "opcode": Opcode.GEMM,
            "pop_prev": 1,
            "push_prev": 1,
            "uop_begin": 32,
            "uop_end": 56,
            "iter_out": 8,
            "iter_in": 3,
            "dst_out": 1,
            "src_out": 1,
            "src_in": 1,
            "wgt_in": 1,
        },
    ),
    (
        ISA.alu,
        (0x80000807203804, 0x8B00200000800),
        {
            "opcode": Opcode.ALU,
            "uop_begin": 56,
            "uop_end": 57,
            "iter_out": 1,
            "iter_in": 64,
            "dst_in": 1,
            "src_in": 1,
            "alu_op": AluOp.SHR,
            "use_imm": 1,
            "imm": 8,
        },
    ),
]


@pytest.mark.parametrize(("form", "words", "fields"), CAPTURED)
def test_instructions_have_the_bits_that_tvms_runtime_writes(form, words, fields):
    assert form.encode(**fields).tolist() == list(words)
    assert {name: value for name, value in ISA.decode(*words).items() if value} == {
        name: value for name, value in fields.items() if value
    }


def test_a_micro_op_holds_accumulator_input_and_weight_from_the_low_bits_up():
    assert ISA.uop.encode(dst=1, src=2, wgt=3).tolist() == [1 | 2 << 11 | 3 << 22]


def test_a_value_too_large_for_its_field_loses_its_high_bits_and_spares_its_neighbours():
    words = TRANSFER.encode(y_pad_0=np.array([15, 16, 17]))

    assert TRANSFER.read(words, "y_pad_0").tolist() == [15, 0, 1]
    assert not TRANSFER.read(words, "y_pad_1").any()


def test_an_immediate_is_signed():
    assert ISA.decode(*ISA.alu.encode(opcode=Opcode.ALU, imm=-3).tolist())["imm"] == -3


def test_hardware_whose_addresses_do_not_fit_the_formats_is_refused():
    with pytest.raises(BadInput, match="32 bits of a micro-op"):
        VtaIsa(from_model("pynq_1x16_i8w8a32_15_16_19_18"))
