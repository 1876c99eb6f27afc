import pytest
import tvm
from tvm.target import codegen

from tophub_server.core.targets import parse_target, processors
from tophub_server.core.targets.instruction_sets import InstructionSet
from tophub_server.core.targets.processors import Processor, processor_of

WIDTHS = {"avx512f": 64, "avx": 32, "neon": 16, "mve": 16, "dsp": 4}


def assert_as_llvm(**options):
    target = tvm.target.Target({"kind": "llvm", **options})
    features = codegen.llvm_get_cpu_features(target)
    least = 16 if "x86" in options["mtriple"] else 0
    expected = next((width for name, width in WIDTHS.items() if name in features), least)
    assert processor_of(parse_target(str(target))).vectors.vector_bytes == expected, options


@pytest.mark.parametrize("triple", ["x86_64-linux-gnu", "thumb-none-eabi"])
def test_every_x86_and_cortex_m_processor_has_the_vectors_that_llvm_gives_it(triple):
    names = codegen.llvm_get_cpu_archlist(tvm.target.Target({"kind": "llvm", "mtriple": triple}))
    chosen = [str(name) for name in names if "x86" in triple or name.startswith("cortex-m")]
    assert len(chosen) > 10
    for name in chosen:
        assert_as_llvm(mtriple=triple, mcpu=name)


@pytest.mark.parametrize(
    ("triple", "cpu", "features"),
    [
        ("x86_64-linux-gnu", "native", []),
        ("x86_64-linux-gnu", "generic", ["+avx2"]),
        ("x86_64-linux-gnu", "haswell", ["+avx512bw"]),
        ("x86_64-linux-gnu", "znver4", ["-avx512f"]),
        ("x86_64-linux-gnu", "znver4", ["-avx512vnni"]),
        ("x86_64-linux-gnu", "znver4", ["-avx"]),
        ("armv7l-linux-gnueabihf", "generic", []),
        ("aarch64-linux-gnu", "neoverse-v1", ["+sve"]),
    ],
)
def test_features_count_as_they_do_for_llvm(triple, cpu, features):
    assert_as_llvm(mtriple=triple, mcpu=cpu, mattr=features)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("llvm", ("x86_64", 16, 16, None)),
        ("llvm -mcpu=znver3 -num-cores=8", ("x86_64", 32, 16, 8)),
        ("llvm -device=arm_cpu -mcpu=znver4", ("x86_64", 64, 32, None)),
        ("llvm -mcpu=cortex-a72 -num-cores=many", ("aarch64", 16, 32, None)),
        ("llvm -device=arm_cpu -model=pynq", ("arm", 16, 16, None)),
        ("c -mcpu=cortex-m0", ("arm", 0, 16, None)),
        ("riscv/licheepi3a", ("riscv64", 32, 32, 8)),
        ("llvm -mtriple=riscv64-linux-gnu -mattr=+v,+zvl512b", ("riscv64", 64, 32, None)),
        ("qcom/hexagon-v68", ("hexagon", 128, 32, 4)),
    ],
)
def test_what_a_target_has(target, expected):
    cpu = processor_of(parse_target(target))
    assert (
        cpu.architecture,
        cpu.vectors.vector_bytes,
        cpu.vectors.registers,
        cpu.cores,
    ) == expected


@pytest.mark.parametrize("target", ["cuda", "ext_dev -device=vta -keys=cpu"])
def test_an_accelerator_is_no_cpu(target):
    assert processor_of(parse_target(target)) is None


def test_a_processor_at_hand_has_the_vectors_of_its_features():
    found = Processor("x86_64-unknown-linux-gnu", "generic", ("sse2", "avx", "avx512f"))
    assert (found.vectors.name, found.lanes("int8"), found.lanes("float64")) == ("AVX-512", 64, 8)


def test_a_new_instruction_set_is_one_more_row(monkeypatch):
    row = InstructionSet("LASX", 32, 32, "loongarch", cpus="la664", added_by="lasx$")
    monkeypatch.setattr(processors, "INSTRUCTION_SETS", (row, *processors.INSTRUCTION_SETS))
    facts = [("la664", ()), (None, ("+lasx",)), (None, ())]
    assert [Processor("loongarch64", *each).lanes() for each in facts] == [8, 8, 1]
